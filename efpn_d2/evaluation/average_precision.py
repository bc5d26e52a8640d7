"""Pascal VOC's matching and average precision, on arrays."""

from typing import NamedTuple

import numpy as np

from efpn_d2.core.geometry import best_in_groups, separate_groups, sides, touching_pairs
from efpn_d2.core.polygons import centroids
from efpn_d2.core.shapes import Shapes

IOU_THRESHOLD = 0.5
_CENTROID_REACH = 0.15  # of a box's sides. The worst case, the wide end of a triangle, needs 0.14.
_PAIRS_AT_ONCE = 1 << 16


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

    def precision_at(self, recalls: np.ndarray) -> np.ndarray:
        """The envelope at each recall; 0 where that is never reached."""
        return np.append(self.envelope(), 0)[np.searchsorted(self.recall, recalls)]

    def eleven_point(self) -> float:
        # arange's rounding puts 0.3, 0.6 and 0.7 a hair high. The benchmarks' scripts have it too.
        return float(self.precision_at(np.arange(0.0, 1.1, 0.1)).mean())

    def all_point(self) -> float:
        return float((np.diff(self.recall, prepend=0) * self.envelope()).sum())


def nearest_objects(
    found: Shapes, groups: np.ndarray, truth: Shapes, truth_groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each shape, the true one of its group that it overlaps most, and their IoU; -1 and 0 if half or less."""
    nearest, best_overlap = np.full(len(found), -1), np.zeros(len(found))
    if len(found) == 0 or len(truth) == 0:
        return nearest, best_overlap
    shape, other = _candidate_pairs(found, groups, truth, truth_groups)
    chunks = (slice(start, start + _PAIRS_AT_ONCE) for start in range(0, len(shape) + 1, _PAIRS_AT_ONCE))
    overlap = np.concatenate([found[shape[rows]].iou(truth[other[rows]]) for rows in chunks])
    close = np.flatnonzero(overlap > IOU_THRESHOLD)
    close = close[np.argsort(other[close], kind="stable")]  # of equal overlaps, the first object wins
    best = close[best_in_groups(shape[close], overlap[close])]
    nearest[shape[best]], best_overlap[shape[best]] = other[best], overlap[best]
    return nearest, best_overlap


def inside_crowds(found: Shapes, groups: np.ndarray, crowds: np.ndarray, crowd_groups: np.ndarray) -> np.ndarray:
    """Whether over half of each shape lies in one crowd's box of its group. As in COCO, a crowd excuses any number."""
    inside = np.zeros(len(found), bool)
    if len(crowds) and len(candidates := np.flatnonzero(np.isin(groups, crowd_groups))):
        boxes = found.boxes[candidates]
        spacing = 2 * np.ptp(np.vstack([boxes, crowds])) + 1
        apart = separate_groups(boxes, groups[candidates], spacing), separate_groups(crowds, crowd_groups, spacing)
        box, crowd = touching_pairs(*apart)
        shapes = found[candidates[box]]
        inside[candidates[box[shapes.area_within(crowds[crowd]) > IOU_THRESHOLD * shapes.areas]]] = True
    return inside


def _candidate_pairs(
    found: Shapes, groups: np.ndarray, truth: Shapes, truth_groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A box that covers over half of another holds its centre. For any convex polygon, it nearly does."""
    row_height = 4 * float(np.median(truth.boxes[:, 3] - truth.boxes[:, 1]))
    if truth.turned is None:
        centres = (truth.boxes[:, :2] + truth.boxes[:, 2:]) / 2
        return _near_centres(found.boxes, groups, centres, truth_groups, row_height)
    reach = _CENTROID_REACH * sides(found.boxes)
    grown = found.boxes + np.hstack([-reach, reach])
    return _near_centres(grown, groups, centroids(truth.turned), truth_groups, row_height / 4)


def _near_centres(
    boxes: np.ndarray, groups: np.ndarray, centres: np.ndarray, truth_groups: np.ndarray, row_height: float
) -> tuple[np.ndarray, np.ndarray]:
    """Pairs that include each box with every centre of its group that it holds.

    The centres are sorted along the rows of a grid, so a box's candidates are one run for each row that it
    crosses. Building a million shapely boxes would take longer than all the rest of the scoring.
    """
    origin, extent = centres.min(axis=0), np.ptp(centres, axis=0)
    cell = np.maximum([1, row_height], extent / [1 << 20, 1 << 10] + 1e-9)
    columns, rows = (extent / cell).astype(int) + 1

    def place(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        column, row = ((x - origin[0]) / cell[0]).clip(0, columns - 1), ((y - origin[1]) / cell[1]).clip(0, rows - 1)
        return column.astype(int), row.astype(int)

    column, row = place(*centres.T)
    keys = (truth_groups * rows + row) * columns + column
    order = np.argsort(keys)
    (left, top), (right, bottom) = place(*boxes[:, :2].T), place(*boxes[:, 2:].T)
    box, row = _ranges(top, bottom + 1)
    row_start = (groups[box] * rows + row) * columns
    run, position = _ranges(*(np.searchsorted(keys[order], row_start + x[box]) for x in (left, right + 1)))
    return box[run], order[position]


def _ranges(starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every integer of every range, each with the index of its range."""
    lengths = (ends - starts).clip(0)
    owner = np.repeat(np.arange(len(starts)), lengths)
    return owner, np.arange(len(owner)) + (starts - lengths.cumsum() + lengths)[owner]


def first_claims(nearest: np.ndarray) -> np.ndarray:
    """Whether each detection, best first, is the first to find its object."""
    claiming = np.flatnonzero(nearest >= 0)
    hits = np.zeros(len(nearest), bool)
    hits[claiming[np.unique(nearest[claiming], return_index=True)[1]]] = True
    return hits
