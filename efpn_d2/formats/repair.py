"""Making labels fit to train on, and counting what that took."""

from collections import Counter

import numpy as np
import shapely

from efpn_d2.core.geometry import is_upright
from efpn_d2.core.scene import Labels
from efpn_d2.core.shapes import Shapes

_ROUNDING = 0.01  # pixels
_NO_AREA = 1e-6


def repair(labels: Labels, image_sizes: np.ndarray, notes: Counter[str]) -> tuple[Labels, np.ndarray]:
    """Clip boxes to their images, untangle crossed polygons, and drop those with no area. Also says which were kept.

    A tilted polygon keeps the corners that lie outside its image: moving them in would bend it.
    `image_sizes` is (N, 2), with 0 where the size is unknown.
    """
    images = np.hstack([np.zeros_like(image_sizes), image_sizes])
    images = np.where(image_sizes[:, :1] > 0, images, labels.boxes)
    low, high = images[:, None, :2], images[:, None, 2:]
    boxes = labels.boxes.reshape(-1, 2, 2).clip(low, high).reshape(-1, 4)
    clipped = (np.abs(boxes - labels.boxes) > _ROUNDING).any(axis=1)
    polygons = np.where(is_upright(labels.polygons)[:, None, None], labels.polygons.clip(low, high), labels.polygons)

    tangled = _are_tangled(polygons)
    hulls = shapely.convex_hull(shapely.multipoints(polygons[tangled]))
    keep = np.ones(len(labels), bool)
    keep[tangled] = shapely.area(hulls) > 0
    for index, hull in zip(np.flatnonzero(tangled & keep), hulls[keep[tangled]]):
        polygons[index] = shapely.get_coordinates(hull)[:4]  # a triangle repeats its first corner
    keep[clipped] &= Shapes.of_polygons(polygons[clipped]).area_within(boxes[clipped]) > _NO_AREA

    notes["objects clipped to the image"] += int((clipped & keep).sum())
    notes["self-crossing polygons repaired"] += int((tangled & keep).sum())
    notes["objects with no area dropped"] += int((~keep).sum())
    return Labels(polygons, labels.classes, labels.difficulty, boxes)[keep], keep


def _are_tangled(polygons: np.ndarray) -> np.ndarray:
    """A polygon that turns the same way at every corner is sound. Only the few others need shapely."""
    edges = np.roll(polygons, -1, axis=1) - polygons
    following = np.roll(edges, -1, axis=1)
    turns = edges[..., 0] * following[..., 1] - edges[..., 1] * following[..., 0]
    tangled = ~((turns > 0).all(axis=1) | (turns < 0).all(axis=1))
    tangled[tangled] = ~shapely.is_valid(shapely.polygons(polygons[tangled]))
    return tangled
