"""Boxes and polygons as arrays.

A box is (x0, y0, x1, y1), in pixels from the top left corner of the top left pixel.
A polygon is four (x, y) corners.
"""

import numpy as np
import shapely

_ROWS_IN_CACHE = 4096


def bounds(polygons: np.ndarray) -> np.ndarray:
    """(N, 4, 2) polygons to the (N, 4) boxes around them."""
    boxes = np.empty((len(polygons), 4), polygons.dtype)
    for start in range(0, len(polygons), _ROWS_IN_CACHE):
        rows = slice(start, start + _ROWS_IN_CACHE)
        by_corner = polygons[rows].transpose(1, 2, 0).copy()  # NumPy reduces a short inner axis slowly
        boxes[rows, :2], boxes[rows, 2:] = by_corner.min(axis=0).T, by_corner.max(axis=0).T
    return boxes


def corners(boxes: np.ndarray) -> np.ndarray:
    """(N, 4) boxes as (N, 4, 2) polygons, clockwise from the top left."""
    return boxes.take([0, 1, 2, 1, 2, 3, 0, 3], axis=1).reshape(-1, 4, 2)


def sides(boxes: np.ndarray) -> np.ndarray:
    return boxes[:, 2:] - boxes[:, :2]


def area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2] - boxes[:, 0]).clip(0) * (boxes[:, 3] - boxes[:, 1]).clip(0)


def is_upright(polygons: np.ndarray) -> np.ndarray:
    """Whether each polygon is simply a box."""
    edges = polygons - np.roll(polygons, 1, axis=1)
    return (np.abs(edges) < 1e-6).any(axis=2).all(axis=1)


def intersection(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Row by row. Where two boxes do not meet, the result has no area."""
    return np.hstack([np.maximum(first[:, :2], second[:, :2]), np.minimum(first[:, 2:], second[:, 2:])])


def touching_pairs(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Indices (i, j) of each box in `first` and box in `second` that meet, in near-linear time."""
    others = shapely.box(*second.T)
    i, j = shapely.STRtree(others).query(others if first is second else shapely.box(*first.T))
    return i, j


def separate_groups(boxes: np.ndarray, groups: np.ndarray, spacing: float | None = None) -> np.ndarray:
    """Move each group of boxes to a place of its own, so that one search finds pairs within groups only.

    Two sets of boxes that are to be compared need the same `spacing`.
    """
    spacing = spacing or 2 * np.abs(boxes).max(initial=0) + 1
    row, column = np.divmod(groups, 1024)
    return boxes + np.stack([column, row, column, row], axis=1) * float(spacing)


def best_in_groups(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The index of the highest value in each group; the first, among equals."""
    if len(groups) == 0:
        return np.zeros(0, int)
    order = np.argsort(groups, kind="stable")
    ordered = values[order]
    starts = np.diff(groups[order], prepend=groups.min() - 1) != 0
    run = starts.cumsum() - 1
    highest = np.flatnonzero(ordered == np.maximum.reduceat(ordered, np.flatnonzero(starts))[run])
    return order[highest[np.diff(run[highest], prepend=-1) != 0]]
