"""How many steps a dataset gets."""

import math

from efpn_d2.core.dataset import Dataset

_SMALL_DATASET = 5000  # objects


def steps_for(dataset: Dataset, base_steps: int) -> int:
    """`base_steps` for a small dataset, and more by the root of its size: each object teaches less than the last."""
    objects = sum(len(scene.labels) for scene in dataset.scenes)
    growth = math.sqrt(max(objects / _SMALL_DATASET, 1))
    return round(base_steps * round(growth, 1))  # coarse, so that losing a scene seldom changes a run that resumes
