"""A dataset's objects and detections as flat arrays, and which object each detection finds."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from efpn_d2.core.areas import holds_centres
from efpn_d2.core.dataset import Dataset, class_key
from efpn_d2.core.detections import Detections
from efpn_d2.core.geometry import corners
from efpn_d2.core.scene import CROWD, CUT, PLAIN, Labels, Scene
from efpn_d2.core.shapes import Shapes
from efpn_d2.evaluation.average_precision import first_claims, inside_crowds, nearest_objects
from efpn_d2.evaluation.protocols import PROTOCOLS

_INCLUSIVE = np.array([0, 0, 1, 1])  # for upright boxes, VOC counts both end pixels


class Matches(NamedTuple):
    """For each detection: the object that it finds or -1, their IoU, and whether it lies in a crowd."""

    nearest: np.ndarray
    iou: np.ndarray
    in_crowd: np.ndarray


class Truth(NamedTuple):
    """Every object of a dataset. One that is not `counted` is neither missed nor found."""

    scene: np.ndarray
    polygons: np.ndarray
    boxes: np.ndarray
    classes: np.ndarray
    counted: np.ndarray
    crowd: np.ndarray

    def match(self, found: Detections, groups: np.ndarray, own_groups: np.ndarray) -> Matches:
        """A detection is compared only with the objects of its group: by polygon if it is oriented, else by box."""
        single, crowd = np.flatnonzero(~self.crowd), self.crowd
        if found.oriented:
            shapes, objects = found.shapes, Shapes.of_polygons(self.polygons[single])
        else:
            shapes, objects = Shapes(found.boxes + _INCLUSIVE), Shapes(self.boxes[single] + _INCLUSIVE)
        nearest, iou = nearest_objects(shapes, groups, objects, own_groups[single])
        in_crowd = inside_crowds(found.shapes, groups, self.boxes[crowd], own_groups[crowd])
        return Matches(np.append(single, -1)[nearest], iou, in_crowd)


def gather_truth(dataset: Dataset, protocol: str) -> Truth:
    rules = PROTOCOLS[protocol]
    labels = [scene.published if rules.published_labels else scene.labels for scene in dataset.scenes]
    objects = Labels.join(labels)
    return Truth(
        scene=np.repeat(np.arange(len(labels)), [len(part) for part in labels]),
        polygons=objects.polygons,
        boxes=objects.boxes,
        classes=objects.classes,
        counted=objects.difficulty < CUT if rules.counts_difficult else objects.difficulty == PLAIN,
        crowd=objects.difficulty == CROWD,
    )


def gather_detections(dataset: Dataset, found: Mapping[str, Detections]) -> tuple[np.ndarray, Detections]:
    """The scene of each detection, and the detections, scene by scene."""
    keys = [class_key(name) for name in dataset.classes]
    parts = [_where_labelled(found.get(scene.name, Detections()), scene, keys) for scene in dataset.scenes]
    if dataset.oriented:
        parts = [part if scene.oriented else _laid_level(part) for part, scene in zip(parts, dataset.scenes)]
    return np.repeat(np.arange(len(parts)), [len(part) for part in parts]), Detections.join(parts)


def _where_labelled(found: Detections, scene: Scene, class_keys: list[str]) -> Detections:
    """Nothing is known of the ground and the classes that were not labelled."""
    if scene.labelled_classes is not None:
        found = found[np.array([key in scene.labelled_classes for key in class_keys])[found.classes]]
    return found if scene.area is None else found[holds_centres(scene.area, found.polygons)]


def _laid_level(found: Detections) -> Detections:
    """For a mix's upright labels, which cannot judge an angle."""
    return replace(found, polygons=corners(found.boxes))


class Verdicts(NamedTuple):
    """For each detection: the object that it overlaps or -1, and whether it is a hit, a false alarm or neither."""

    nearest: np.ndarray
    hit: np.ndarray
    false_alarm: np.ndarray


def judge(truth: Truth, found: Detections, groups: np.ndarray, truth_groups: np.ndarray) -> Verdicts:
    """`found` are best first."""
    nearest, _, in_crowd = truth.match(found, groups, truth_groups)
    first = first_claims(nearest)
    judged = are_judged(nearest, first, in_crowd, truth.counted)
    return Verdicts(nearest, first & judged, ~first & judged)


def are_judged(
    nearest: np.ndarray, first: np.ndarray, in_crowd: np.ndarray, counted: np.ndarray, misses: np.ndarray | bool = True
) -> np.ndarray:
    """A detection of an object that is not `counted`, or inside a crowd, is neither right nor wrong.

    `first` marks those that are the first to find their object, and `misses` those that count if they find none.
    """
    return np.where(nearest >= 0, counted[nearest], misses) & (first | ~in_crowd)
