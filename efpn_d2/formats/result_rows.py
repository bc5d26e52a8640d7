"""What readers of any tool's detections share: their rows, and the scenes and classes that names in them mean."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from efpn_d2.core.dataset import Dataset, class_key
from efpn_d2.core.errors import UserError, suggestion
from efpn_d2.formats.entries import MAX_COORDINATE
from efpn_d2.images.finding import is_image


class ResultRows(NamedTuple):
    scene: np.ndarray  # (N,)
    label: np.ndarray  # (N,), -1 for a class that the dataset lacks
    values: np.ndarray  # (N, 5): score, x0, y0, x1, y1; or (N, 9): score and four corners

    @property
    def oriented(self) -> bool:
        return bool(self.values.shape[1] == 9)


def plausible(values: np.ndarray) -> np.ndarray:
    in_range = (np.abs(values) <= MAX_COORDINATE).all(axis=1)
    if values.shape[1] == 9:
        return in_range
    _, x0, y0, x1, y1 = values.T
    return in_range & (x1 >= x0) & (y1 >= y0)


class SceneIndex:
    """Finds a dataset's scenes and classes by the names and ids that a detections file has for them.

    `renamed` gives the dataset's name for some of the file's classes.
    """

    def __init__(self, dataset: Dataset, renamed: Mapping[str, str]) -> None:
        self.dataset = dataset
        if dataset.repeats_a_scene_name:
            raise UserError(f"{dataset.name} has two scenes of one name. Score one split at a time.")
        self.scenes = {scene.name.casefold(): i for i, scene in enumerate(dataset.scenes)}
        self.scenes |= {scene.name: i for i, scene in enumerate(dataset.scenes)}
        # COCO ids, or names that are numbers: 000123 is 123 in a results file.
        ids = [str(scene.image_id) for scene in dataset.scenes]
        self.ids = {str(int(text)): i for i, text in enumerate(ids) if text.isdecimal()}
        self.ids |= {text: i for i, text in enumerate(ids)}
        self.classes = {class_key(name): i for i, name in enumerate(dataset.classes)}
        self.classes = {
            **self.classes,
            **{class_key(old): self.classes.get(class_key(new), -1) for old, new in renamed.items()},
        }
        self.unknown_classes: dict[str, None] = {}

    def scene(self, name: str) -> int:
        """-1 if there is none."""
        stem = Path(name).stem if is_image(name) else name
        return next((self.scenes[key] for key in (name, stem, stem.casefold()) if key in self.scenes), -1)

    def no_scene(self, name: object, where: str) -> UserError:
        dataset = self.dataset
        if not dataset.split:
            hint = suggestion(str(name), (scene.name for scene in dataset.scenes))
            return UserError(f"{where}: {dataset.name} has no scene {name}.{hint} Are these for another split?")
        path = dataset.name.removesuffix(f":{dataset.split}")
        return UserError(
            f"{where}: the {dataset.split} split of {path} has no scene {name}. "
            f"Name another split, as in {path}:test, or every one with {path}:all."
        )

    def label(self, name: str) -> int:
        if class_key(name) not in self.classes:
            self.unknown_classes[name] = None
        return self.classes.get(class_key(name), -1)
