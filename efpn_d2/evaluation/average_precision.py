"""Pascal VOC's matching and average precision, on arrays."""

from typing import NamedTuple

import numpy as np

from efpn_d2.geometry import best_in_groups, iou, separate_groups, touching_pairs

IOU_THRESHOLD = 0.5
_INCLUSIVE = np.array([0, 0, 1, 1])  # VOC counts both end pixels


class Curve(NamedTuple):
    recall: np.ndarray
    precision: np.ndarray

    @classmethod
    def from_hits(cls, hits: np.ndarray, objects: int) -> "Curve":
        """From whether each detection, best first, found a new object."""
        found = hits.cumsum()
        return cls(found / objects, found / np.arange(1, len(hits) + 1))

    def envelope(self) -> np.ndarray:
        """At each point, the best precision at that recall or beyond."""
        return np.maximum.accumulate(self.precision[::-1])[::-1]

    def eleven_point(self) -> float:
        # arange's rounding puts 0.3, 0.6 and 0.7 a hair high. The benchmarks' scripts have it too.
        reached = np.searchsorted(self.recall, np.arange(0.0, 1.1, 0.1))
        return float(np.append(self.envelope(), 0)[reached].mean())

    def all_point(self) -> float:
        return float((np.diff(self.recall, prepend=0) * self.envelope()).sum())


def nearest_objects(boxes: np.ndarray, groups: np.ndarray, truth: np.ndarray, truth_groups: np.ndarray) -> np.ndarray:
    """For each box, the true box of its group that it overlaps most, or -1 if that is by half or less."""
    nearest = np.full(len(boxes), -1)
    if len(boxes) == 0 or len(truth) == 0:
        return nearest
    boxes, truth = boxes + _INCLUSIVE, truth + _INCLUSIVE
    spacing = 4 * max(np.abs(boxes).max(), np.abs(truth).max())
    # Over half IoU, each box holds the other's centre. That rules out most boxes that merely touch.
    centres = np.tile((truth[:, :2] + truth[:, 2:]) / 2, 2)
    box, other = touching_pairs(
        separate_groups(boxes, groups, spacing), separate_groups(centres, truth_groups, spacing)
    )
    overlap = iou(boxes[box], truth[other])
    close = np.flatnonzero(overlap > IOU_THRESHOLD)
    close = close[np.argsort(other[close], kind="stable")]  # of equal overlaps, the first object wins
    best = close[best_in_groups(box[close], overlap[close])]
    nearest[box[best]] = other[best]
    return nearest


def first_claims(nearest: np.ndarray) -> np.ndarray:
    """Whether each detection, best first, is the first to find its object."""
    claiming = np.flatnonzero(nearest >= 0)
    hits = np.zeros(len(nearest), bool)
    hits[claiming[np.unique(nearest[claiming], return_index=True)[1]]] = True
    return hits
