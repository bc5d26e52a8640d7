"""From the coordinates that labelling tools write to our one shape, and whether those shapes are oriented."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import shapely

from efpn_d2.core.geometry import area, bounds, corners, is_upright
from efpn_d2.core.polygons import least_rectangles, signed_area

_ORIENTED_SHARE = 0.1  # of a dataset's labels: with more than this tilted, the others are upright on purpose
# The area of an outline's least rectangle, as a share of its upright box's.
_ROUND, _CLEARLY_TILTED = 0.995, 0.9


class Drawn(NamedTuple):
    """(N, 4, 2) `polygons`, and (N, 4) `boxes`. An outline's box is its own, and tighter than its rectangle's."""

    polygons: np.ndarray
    boxes: np.ndarray
    oriented: bool


def as_polygons(coordinates: Sequence[Sequence[float]]) -> Drawn:
    """Each item is x, y, x, y, …: two opposite corners of a box, four corners, or an outline of any other count."""
    counts = np.array([len(values) for values in coordinates], int)
    polygons = np.zeros((len(counts), 4, 2))
    for count, columns in ((4, [0, 1, 2, 1, 2, 3, 0, 3]), (8, slice(None))):
        rows = np.flatnonzero(counts == count)
        given = np.array([coordinates[row] for row in rows.tolist()]).reshape(-1, count)
        polygons[rows] = given[:, columns].reshape(-1, 4, 2)
    boxes, tilted = bounds(polygons), ~is_upright(polygons)

    rows = np.flatnonzero((counts != 4) & (counts != 8))
    if len(rows):
        points = np.concatenate([coordinates[row] for row in rows.tolist()]).reshape(-1, 2)
        outlines = shapely.multipoints(points, indices=np.repeat(np.arange(len(rows)), counts[rows] // 2))
        boxes[rows], rectangles = shapely.bounds(outlines), least_rectangles(outlines)
        share = np.abs(signed_area(rectangles)) / np.maximum(area(boxes[rows]), 1e-12)
        # Any angle suits a round outline, so it gets none.
        polygons[rows] = np.where(share[:, None, None] < _ROUND, rectangles, corners(boxes[rows]))
        tilted[rows] = share < _CLEARLY_TILTED
    return Drawn(polygons, boxes, bool(tilted.sum() > _ORIENTED_SHARE * len(counts)))
