"""What a training crop shows: which object or ground, at which zoom and angle."""

import math
from typing import NamedTuple

import numpy as np
from detectron2.config import CfgNode

from efpn_d2.core.areas import random_point
from efpn_d2.core.dataset import Dataset
from efpn_d2.core.geometry import sides
from efpn_d2.core.scene import CUT, Scene
from efpn_d2.core.settings import flatten
from efpn_d2.data.scales import Scales, finest_that_fits
from efpn_d2.inference.settings import configured_size_ranges
from efpn_d2.tiling.size_ranges import SizeRange

_ROOMY = 0.7  # of a crop's side: a longer object has too little ground around it
_CLASS_SIZE_POWER = 0.25


class Spot(NamedTuple):
    """`extent` is the object's width and height in the scene, and None for ground that was picked at random."""

    scene: Scene
    centre: np.ndarray
    extent: np.ndarray | None
    zoom: float
    angle: float
    sizes: SizeRange

    def fits(self, side: int) -> bool:
        return self.extent is None or self.extent.max() * self.zoom <= _ROOMY * side


class SpotPicker:
    """Picks in scenes of one source.

    The zoom range is that of the finest test scale. An object that a coarser one is to find is shown at that.
    """

    def __init__(self, cfg: CfgNode, dataset: Dataset, scales: Scales) -> None:
        self.scenes, self.crop = dataset.scenes, cfg.EFPN.CROPS.SIZE
        self.scales, zoom = scales
        self.resizing = self.scenes[0].source.zoom
        self.size_ranges = configured_size_ranges(flatten(cfg))
        self.log_zoom = np.log(zoom)
        self.rotation, self.background_share = cfg.EFPN.AUGMENT.ROTATION, cfg.EFPN.TILES.BACKGROUND_SHARE
        self.upright_angle = cfg.EFPN.AUGMENT.UPRIGHT_ANGLE
        scene_of, labels = dataset.all_labels()
        whole = labels.difficulty < CUT
        self.scene_of, self.boxes, classes = scene_of[whole], labels.boxes[whole], labels.classes[whole]
        self.by_class = [np.flatnonzero(classes == label) for label in np.unique(classes)]
        finest = self.size_ranges.get(max(self.scales), SizeRange())
        self.too_long = np.flatnonzero(sides(self.boxes).max(axis=1) > finest.longest)
        by_objects = cfg.EFPN.CROPS.BY_OBJECTS and len(classes)
        self.running_chances = _chances(self.scene_of, classes).cumsum() if by_objects else None

    def pick(self, random: np.random.Generator) -> Spot:
        zoom = math.exp(random.uniform(*self.log_zoom))
        angle = random.uniform(-math.pi / 4, math.pi / 4) if random.random() < self.rotation else 0.0
        least, most = self.resizing
        resized = least if least == most else math.exp(random.uniform(math.log(least), math.log(most)))
        if random.random() < self.background_share or not len(self.boxes):
            (scene, centre), extent = self._pick_ground(random), None
            scale = self.scales[random.integers(len(self.scales))]
        else:
            chosen = self._pick_object(random)
            scene, box = self.scenes[self.scene_of[chosen]], self.boxes[chosen]
            centre, extent = (box[:2] + box[2:]) / 2, box[2:] - box[:2]
            scale = self._scale_for(extent.max() * resized, random)
        angle *= 1 if scene.oriented else self.upright_angle / 45
        shortest, longest = self.size_ranges.get(scale, SizeRange())
        sizes = SizeRange(shortest / resized, longest / resized)  # in the scene as it is stored
        return Spot(scene, centre, extent, zoom * resized * scale / max(self.scales), angle, sizes)

    def _pick_ground(self, random: np.random.Generator) -> tuple[Scene, np.ndarray]:
        """Anywhere; or, half the time, inside an object that the finest scale must learn not to find parts of."""
        if len(self.too_long) and random.random() < 0.5:
            chosen = random.choice(self.too_long)
            return self.scenes[self.scene_of[chosen]], random.uniform(self.boxes[chosen, :2], self.boxes[chosen, 2:])
        scene = self.scenes[random.integers(len(self.scenes))]
        if scene.area is not None:
            return scene, random_point(scene.area, random)
        return scene, random.random(2) * (scene.width, scene.height)

    def _pick_object(self, random: np.random.Generator) -> int:
        if self.running_chances is None:
            return int(random.choice(self.by_class[random.integers(len(self.by_class))]))
        return int(np.searchsorted(self.running_chances, random.random() * self.running_chances[-1]))

    def _scale_for(self, length: np.ndarray, random: np.random.Generator) -> float:
        if len(self.size_ranges) < 2:
            return finest_that_fits(self.scales, float(length), self.crop)
        return float(random.choice([scale for scale, sizes in self.size_ranges.items() if sizes.holds(length)]))


def _chances(scene_of: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """For each object, unscaled. A crop of a car park shows many of its cars, so n in one scene count as √n.

    A class comes up by a low power of its count, since a rare one must be learnt too.
    """
    _, group, counts = np.unique(scene_of * (classes.max() + 1) + classes, return_inverse=True, return_counts=True)
    in_scene = counts[group] ** -0.5
    return in_scene / np.bincount(classes, in_scene)[classes] ** (1 - _CLASS_SIZE_POWER)
