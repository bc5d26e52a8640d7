"""Choosing a score threshold for each class, and what a user gets at it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from efpn_d2.core.console import format_table
from efpn_d2.core.dataset import Dataset
from efpn_d2.core.detections import CONFIDENT, Detections
from efpn_d2.core.geometry import corners
from efpn_d2.evaluation.truth import gather_detections, gather_truth, judge


class Mistakes(NamedTuple):
    """One scene's outlines, each (N, 4, 2)."""

    hits: np.ndarray
    misses: np.ndarray
    false_alarms: np.ndarray


@dataclass(frozen=True)
class Tally:
    """What the detections that reach `thresholds` come to. The three counts are (scenes, classes)."""

    classes: tuple[str, ...]
    thresholds: np.ndarray
    objects: np.ndarray
    hits: np.ndarray
    false_alarms: np.ndarray

    def worst_scenes(self, count: int) -> list[int]:
        """Those with the most misses and false alarms, if they have any."""
        mistakes = (self.objects - self.hits + self.false_alarms).sum(axis=1)
        return [scene for scene in np.argsort(-mistakes, kind="stable")[:count].tolist() if mistakes[scene]]

    def as_json(self) -> dict[str, dict[str, Any]]:
        """By class, with shares in percent. Errors of opposite sign in two scenes do not cancel in `count_error`."""
        detected = self.hits + self.false_alarms
        objects, hits, reported = (counts.sum(axis=0) for counts in (self.objects, self.hits, detected))
        miscounted = np.abs(detected - self.objects).sum(axis=0)
        return {
            name: {
                "threshold": float(self.thresholds[index]),
                "objects": int(objects[index]),
                "detected": int(reported[index]),
                "precision": _percent(hits[index], reported[index]),
                "recall": _percent(hits[index], objects[index]),
                "F1": _percent(2 * hits[index], objects[index] + reported[index]),
                "count_error": _percent(miscounted[index], objects[index]),
            }
            for index, name in enumerate(self.classes)
            if objects[index] or reported[index]
        }

    def table(self) -> str:
        shares = ("precision", "recall", "F1", "count_error")
        rows = [
            (name, f"{own['threshold']:.3f}", own["objects"], own["detected"], *(_cell(own[key]) for key in shares))
            for name, own in self.as_json().items()
        ]
        return format_table(("class", "threshold", "objects", "detected", *shares[:-1], "count error %"), rows)


class JudgedDetections:
    """A dataset's detections, each a hit or a false alarm at IoU 0.5, whatever the threshold will be.

    Rectangles are judged as such only by oriented labels, since upright ones cannot judge an angle.
    """

    def __init__(self, dataset: Dataset, found: Mapping[str, Detections], protocol: str) -> None:
        self.classes, self.scene_count = dataset.classes, len(dataset.scenes)
        self.truth = truth = gather_truth(dataset, protocol)
        scene, detections = gather_detections(dataset, found)
        best_first = np.argsort(-detections.scores, kind="stable")
        self.scene, self.found = scene[best_first], detections[best_first]
        compared = self.found
        if not dataset.oriented:
            compared = replace(compared, polygons=corners(compared.boxes), oriented=False)
        self.groups = self.scene * len(self.classes) + compared.classes
        self.truth_groups = truth.scene * len(self.classes) + truth.classes
        self.nearest, self.hit, self.false_alarm = judge(truth, compared, self.groups, self.truth_groups)

    def best_thresholds(self) -> np.ndarray:
        """For each class, the threshold with the highest F1; 0.5 if none of its objects is found."""
        objects = np.bincount(self.truth.classes[self.truth.counted], minlength=len(self.classes)).tolist()
        by_class = ((self.found.classes == label) & (self.hit | self.false_alarm) for label in range(len(objects)))
        return np.array([_best_cut(self.found.scores[own], self.hit[own], n) for own, n in zip(by_class, objects)])

    def tally(self, thresholds: np.ndarray) -> Tally:
        kept, shape = self.found.reach(thresholds), (self.scene_count, len(self.classes))
        groups = (
            self.truth_groups[self.truth.counted],
            self.groups[kept & self.hit],
            self.groups[kept & self.false_alarm],
        )
        counts = (np.bincount(own, minlength=shape[0] * shape[1]).reshape(shape) for own in groups)
        return Tally(self.classes, thresholds, *counts)

    def mistakes(self, scene: int, thresholds: np.ndarray) -> Mistakes:
        kept = self.found.reach(thresholds) & (self.scene == scene)
        missed = self.truth.counted & (self.truth.scene == scene)
        missed[self.nearest[kept & self.hit]] = False
        polygons = self.found.polygons
        return Mistakes(polygons[kept & self.hit], self.truth.polygons[missed], polygons[kept & self.false_alarm])


def _best_cut(scores: np.ndarray, hits: np.ndarray, objects: int) -> float:
    """Midway between the last score to keep and the next, which leaves the most room for other scenes to differ."""
    if not hits.any():
        return CONFIDENT
    f1 = 2 * hits.cumsum() / (objects + np.arange(1, len(hits) + 1))
    following = np.append(scores[1:], 0)
    last = np.argmax(np.where(scores > following, f1, -1))  # no threshold can part equal scores
    return float((scores[last] + following[last]) / 2)


def _percent(part: int, whole: int) -> float | None:
    return float(100 * part / whole) if whole else None


def _cell(share: float | None) -> str:
    return "-" if share is None else f"{share:.1f}"
