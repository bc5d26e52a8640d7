"""Greedy suppression: of the detections of one object, the likeliest stays."""

import numpy as np

from efpn_d2.core.detections import Detections
from efpn_d2.core.geometry import separate_groups, touching_pairs
from efpn_d2.core.shapes import Shapes

_FIRST_BLOCK = 128


def suppress(found: Detections, threshold: float, limit: int = -1) -> np.ndarray:
    """Indices, best first, of the detections that no better one of their class overlaps by over `threshold` IoU.

    They are taken in blocks that double. Most of a block falls to those already kept, so the many detections
    of one object are never all compared with each other. A `limit` of -1 is none.
    """
    order = np.argsort(-found.scores, kind="stable")
    shapes = found.shapes[order]
    apart = separate_groups(shapes.boxes, found.classes[order])
    kept, start = np.zeros(0, int), 0
    while start < len(order):
        end = min(max(2 * start, _FIRST_BLOCK), len(order))
        block = np.arange(start, end)
        _, beaten = _overlapping(shapes, apart, kept, block, threshold)
        block = np.delete(block, beaten)
        winner, loser = _overlapping(shapes, apart, block, block, threshold)
        kept, start = np.concatenate([kept, block[survivors(len(block), winner, loser)]]), end
    return order[kept if limit < 0 else kept[:limit]]


def _overlapping(
    shapes: Shapes, apart: np.ndarray, better: np.ndarray, worse: np.ndarray, threshold: float
) -> tuple[np.ndarray, np.ndarray]:
    """Positions in `better` and in `worse` of the pairs that are one object. Both list ranks."""
    first, second = touching_pairs(apart[better], apart[worse])
    ranked = better[first] < worse[second]
    first, second = first[ranked], second[ranked]
    same = shapes[better[first]].iou(shapes[worse[second]]) > threshold
    return first[same], second[same]


def survivors(count: int, winner: np.ndarray, loser: np.ndarray) -> np.ndarray:
    """Which of `count` detections stay, if one goes when one that stays beats it."""
    keep = np.ones(count, bool)
    while True:
        updated = np.ones(count, bool)
        updated[loser[keep[winner]]] = False
        if (updated == keep).all():
            return keep
        keep = updated
