"""Quadrilaterals at any angle, as (N, 4, 2) corners: their areas, their overlap and the order of their corners."""

import numpy as np
import shapely

from efpn_d2.core.geometry import corners

_ROWS_IN_CACHE = 1024
_VERTICAL = 1e-12  # pixels across
_NEXT = [1, 2, 3, 0]


def signed_area(polygons: np.ndarray) -> np.ndarray:
    """Positive where the corners run clockwise on the screen."""
    x, y = polygons[..., 0], polygons[..., 1]
    return ((x[:, 2] - x[:, 0]) * (y[:, 3] - y[:, 1]) - (y[:, 2] - y[:, 0]) * (x[:, 3] - x[:, 1])) / 2


def centroids(polygons: np.ndarray) -> np.ndarray:
    """(N, 2) centres of mass. A polygon with no area gives its first corner."""
    halves = polygons[:, [0, 1, 2, 2]], polygons[:, [0, 2, 3, 3]]  # triangles
    moments = sum(signed_area(half)[:, None] * (half[:, 1] + half[:, 2] - 2 * half[:, 0]) / 3 for half in halves)
    total = signed_area(polygons)[:, None]
    return polygons[:, 0] + moments / np.where(total == 0, np.inf, total)


def shared_area(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Row by row, for any polygons that do not cross themselves."""
    areas = np.empty(len(first))
    for start in range(0, len(first), _ROWS_IN_CACHE):
        rows = slice(start, start + _ROWS_IN_CACHE)
        origin = first[rows, :1].astype(float)
        areas[rows] = _shared_area_near_origin(first[rows] - origin, second[rows] - origin)
    return areas


def _shared_area_near_origin(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Half the signed sum, over all 16 pairs of edges, of the area that lies between the two edges.

    On a vertical line two intervals share (|a₀ − b₁| + |a₁ − b₀| − |a₀ − b₀| − |a₁ − b₁|) / 2, and this is that
    integrated over x. No corner of the intersection is needed, so shared edges and corners are no special case.
    """
    left, right, slope, intercept, direction = (value[:, None] for value in _edges(first))  # (4, 1, N) each
    other_left, other_right, other_slope, other_intercept, other_direction = _edges(second)  # (4, N) each
    start, end = np.maximum(left, other_left), np.minimum(right, other_right)  # (4, 4, N) from here on
    slope, intercept = slope - other_slope, intercept - other_intercept
    gap_at_start, gap_at_end = intercept + slope * start, intercept + slope * end
    both_gaps = np.abs(gap_at_start) + np.abs(gap_at_end)
    crossing = np.minimum(gap_at_start * gap_at_end, 0)  # edges that cross enclose two triangles, not a trapezoid
    mean_gap = both_gaps / 2 + crossing / (both_gaps + 1e-300)
    between = mean_gap * np.maximum(end - start, 0)
    return np.abs((between * (direction * other_direction)).sum(axis=(0, 1))) / 2


def _edges(polygons: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each edge's least and greatest x, its line, and whether it runs right (1) or left (-1). All are (4, N)."""
    x, y = polygons.transpose(2, 1, 0).copy()
    next_x = x[_NEXT]
    across = next_x - x
    slope = (y[_NEXT] - y) / np.where(np.abs(across) < _VERTICAL, np.inf, across)
    return np.minimum(x, next_x), np.maximum(x, next_x), slope, y - slope * x, np.sign(across)


def contain(polygons: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Whether each convex polygon holds all of its row of (N, P, 2) points, to within rounding."""
    edges = (polygons[:, _NEXT] - polygons)[:, :, None]  # (N, 4, 1, 2)
    offsets = points[:, None] - polygons[:, :, None]  # (N, 4, P, 2)
    side = edges[..., 0] * offsets[..., 1] - edges[..., 1] * offsets[..., 0]
    return (side * np.sign(signed_area(polygons))[:, None, None] > -1e-6).all(axis=(1, 2))


def least_rectangles(shapes: np.ndarray) -> np.ndarray:
    """The rectangle of least area around each shapely geometry. A point or a line gives its upright box."""
    rectangles = shapely.oriented_envelope(shapes)
    polygons = corners(shapely.bounds(shapes))
    solid = shapely.area(rectangles) > 0
    polygons[solid] = shapely.get_coordinates(rectangles[solid]).reshape(-1, 5, 2)[:, :4]
    return polygons


def long_side_first(polygons: np.ndarray) -> np.ndarray:
    """The same rectangles, clockwise on the screen, beginning with the long side that runs to the right."""
    polygons = np.where(signed_area(polygons)[:, None, None] < 0, polygons[:, ::-1], polygons)
    first_side, second_side = polygons[:, 1] - polygons[:, 0], polygons[:, 2] - polygons[:, 1]
    second_is_longer = np.hypot(*second_side.T) > np.hypot(*first_side.T)
    x, y = np.where(second_is_longer[:, None], second_side, first_side).T
    runs_left = (x < 0) | ((x == 0) & (y < 0))
    start = second_is_longer + 2 * runs_left
    return polygons[np.arange(len(polygons))[:, None], (start[:, None] + np.arange(4)) % 4]
