"""How much objects overlap, for suppression, merging, scoring and training alike."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import shapely

from efpn_d2.core.geometry import area, bounds, corners, intersection
from efpn_d2.core.polygons import least_rectangles, shared_area, signed_area


@dataclass(frozen=True)
class Shapes:
    """N outlines. The methods compare them row by row.

    Attributes:
        boxes: (N, 4), upright.
        turned: (N, 4, 2) polygons inside those boxes; None where the boxes are the shapes, which is faster.
    """

    boxes: np.ndarray
    turned: np.ndarray | None = None

    @staticmethod
    def of_polygons(polygons: np.ndarray) -> "Shapes":
        return Shapes(bounds(polygons), polygons)

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, index: np.ndarray) -> "Shapes":
        rows = np.flatnonzero(index) if index.dtype == bool else index
        return Shapes(self.boxes.take(rows, axis=0), None if self.turned is None else self.turned.take(rows, axis=0))

    @property
    def polygons(self) -> np.ndarray:
        return corners(self.boxes) if self.turned is None else self.turned

    @cached_property
    def areas(self) -> np.ndarray:
        return area(self.boxes) if self.turned is None else np.abs(signed_area(self.turned))

    def shared_area(self, other: "Shapes") -> np.ndarray:
        shared = area(intersection(self.boxes, other.boxes))
        if self.turned is not None or other.turned is not None:
            near = np.flatnonzero(shared)
            shared = shared.astype(float)
            shared[near] = shared_area(self.polygons.take(near, axis=0), other.polygons.take(near, axis=0))
        return shared

    def area_within(self, windows: np.ndarray) -> np.ndarray:
        """Of each shape's part in its row of (N, 4) `windows`."""
        inside = intersection(self.boxes, windows)
        if self.turned is None:
            return area(inside)
        cut = np.flatnonzero((inside != self.boxes).any(axis=1))
        areas = self.areas.copy()
        areas[cut] = self[cut].shared_area(Shapes(windows[cut]))
        return areas

    def iou(self, other: "Shapes", within: np.ndarray | None = None) -> np.ndarray:
        """With `within`, only the parts inside those (N, 4) windows are compared."""
        shared = self.shared_area(other)
        if within is None:
            own_areas, other_areas = self.areas, other.areas
        else:
            own_areas, other_areas = self.area_within(within), other.area_within(within)
            # Exact unless both shapes leave the window at the same place, and then a little generous.
            shared = np.minimum(shared, np.minimum(own_areas, other_areas))
        return shared / np.maximum(own_areas + other_areas - shared, 1e-12)

    def with_unions(self, members: np.ndarray, heads: np.ndarray) -> "Shapes":
        """A copy in which each of `heads` is the least box or rectangle around all the `members` listed with it."""
        boxes = self.boxes.copy()
        if self.turned is None:
            np.minimum.at(boxes[:, :2], heads, boxes[members, :2])
            np.maximum.at(boxes[:, 2:], heads, boxes[members, 2:])
            return Shapes(boxes)
        turned = self.turned.copy()
        if len(members):
            order = np.argsort(heads, kind="stable")
            grown, owner = np.unique(heads[order], return_inverse=True)
            points = turned[members[order]].reshape(-1, 2)
            turned[grown] = least_rectangles(shapely.linestrings(points, indices=np.repeat(owner, 4)))
            boxes[grown] = bounds(turned[grown])
        return Shapes(boxes, turned)
