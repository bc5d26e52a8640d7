"""Whether a dataset's objects may be brighter than their ground at one time, and darker at another."""

from collections.abc import Iterator

import numpy as np

from efpn_d2.core.dataset import Dataset
from efpn_d2.core.scene import Scene
from efpn_d2.data.view import View
from efpn_d2.images.bands import Rendering
from efpn_d2.images.cache import SceneImages

_SCENES, _OBJECTS_IN_EACH = 40, 5
_NEARLY_ALL = 0.97
_CELL = 8  # pixels. A patch is four cells wide, and its object fills the middle two


def keeps_its_contrast(dataset: Dataset, rendering: Rendering) -> bool:
    """True if nearly all objects are brighter than the ground around them, as ships are in radar, or all darker."""
    images = SceneImages(rendering)
    brighter = [contrast > 0 for scene in dataset.sample(_SCENES) for contrast in _contrasts(scene, images)]
    return bool(brighter) and max(sum(brighter), brighter.count(False)) >= _NEARLY_ALL * len(brighter)


def _contrasts(scene: Scene, images: SceneImages) -> Iterator[float]:
    """For a few objects: how much brighter the middle of each is than all of a patch of twice its size."""
    boxes = scene.labels.whole.boxes
    for box in boxes[:: max(1, len(boxes) // _OBJECTS_IN_EACH)][:_OBJECTS_IN_EACH]:
        margin = (box[2:] - box[:2]) / 2 + 1
        low = (box[:2] - margin).clip(0)
        high = np.minimum(box[2:] + margin, (scene.width, scene.height))
        x0, y0, x1, y1 = np.concatenate([low, high]).round().astype(int).tolist()
        patch = View(scene, (x0, y0, x1, y1), (4 * _CELL, 4 * _CELL)).pixels(images)
        middle = slice(3 * _CELL // 2, 5 * _CELL // 2)
        yield float(patch[middle, middle].mean() - patch.mean())
