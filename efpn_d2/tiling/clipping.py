"""The pieces of objects that fall inside windows."""

from typing import NamedTuple

import numpy as np
import shapely

from efpn_d2.core.geometry import area, bounds, corners, intersection, touching_pairs
from efpn_d2.core.polygons import contain
from efpn_d2.core.scene import Labels


class Pieces(NamedTuple):
    """For each piece: its window, its object, the box around it, and the share of the object's area in it."""

    window: np.ndarray
    object: np.ndarray
    boxes: np.ndarray
    share: np.ndarray


def clip(polygons: np.ndarray, windows: np.ndarray, limits: np.ndarray | None = None) -> Pieces:
    """Cut every polygon by every window that it reaches.

    With `limits`, (N, 4, 2) convex polygons, an object is only the part of its polygon that lies within its limit.
    """
    whole = bounds(polygons)
    if len(windows) == 1:  # a training sample: not worth a tree
        index = np.flatnonzero(area(intersection(whole, windows)) > 0)
        window = np.zeros_like(index)
    else:
        window, index = touching_pairs(windows, whole)
    boxes, share = whole[index].astype(float), np.ones(len(index))
    limited = np.zeros(len(index), bool) if limits is None else ~contain(limits[index], polygons[index])
    cut = limited | (intersection(boxes, windows[window]) != boxes).any(axis=1)
    shapes = shapely.polygons(polygons[index[cut]])
    if limits is not None:
        shapes[limited[cut]] = shapely.intersection(shapes[limited[cut]], shapely.polygons(limits[index[limited]]))
    inside = shapely.intersection(shapes, shapely.polygons(corners(windows[window[cut]])))
    boxes[cut], share[cut] = shapely.bounds(inside), shapely.area(inside) / np.maximum(shapely.area(shapes), 1e-12)
    present = share > 0
    return Pieces(window[present], index[present], boxes[present], share[present])


def clip_labels(labels: Labels, windows: np.ndarray) -> Pieces:
    """`clip`, for which a corner that lies outside the image is no part of its object."""
    return clip(labels.polygons, windows, corners(labels.boxes))


def shows_enough(share: np.ndarray, min_visible: float) -> np.ndarray:
    """Whether each piece is enough of its object to count as that object."""
    return share >= min_visible - 1e-9
