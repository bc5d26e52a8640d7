"""The objects found in one scene."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from efpn_d2.core.geometry import bounds, corners
from efpn_d2.core.shapes import Shapes

CONFIDENT = 0.5  # the score threshold of a class for which none was chosen


@dataclass(frozen=True)
class Detections:
    """Index it like an array: `found[found.scores > 0.8]`.

    Attributes:
        polygons: (N, 4, 2) corners in pixels.
        scores: (N,), from 0 to 1.
        classes: (N,) indices into `class_names`.
        oriented: whether the polygons are turned to follow their objects. If not, they are upright boxes.
    """

    polygons: np.ndarray = field(default_factory=lambda: np.zeros((0, 4, 2)))
    scores: np.ndarray = field(default_factory=lambda: np.zeros(0))
    classes: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    class_names: tuple[str, ...] = ()
    oriented: bool = field(default=False, kw_only=True)

    @classmethod
    def from_boxes(
        cls, boxes: np.ndarray, scores: np.ndarray, classes: np.ndarray, class_names: Sequence[str] = ()
    ) -> Self:
        return cls(corners(boxes), scores, classes, tuple(class_names))

    def reach(self, thresholds: np.ndarray | float) -> np.ndarray:
        """Whether each scores at least its threshold: one for all classes, or one for each."""
        return self.scores >= (thresholds[self.classes] if isinstance(thresholds, np.ndarray) else thresholds)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: Any) -> Self:
        index = [index] if isinstance(index, int | np.integer) else index
        return replace(self, polygons=self.polygons[index], scores=self.scores[index], classes=self.classes[index])

    @cached_property
    def boxes(self) -> np.ndarray:
        """(N, 4): the upright box around each polygon, as x0, y0, x1, y1."""
        return bounds(self.polygons)

    @property
    def shapes(self) -> Shapes:
        return Shapes(self.boxes, self.polygons if self.oriented else None)

    @property
    def names(self) -> list[str]:
        """The class name of each detection."""
        return [self.class_names[index] for index in self.classes.tolist()]

    def counts(self) -> dict[str, int]:
        return dict(Counter(self.names).most_common())

    @staticmethod
    def join(parts: Sequence["Detections"]) -> "Detections":
        if not parts:
            return Detections()
        return Detections(
            np.concatenate([part.polygons for part in parts]),
            np.concatenate([part.scores for part in parts]),
            np.concatenate([part.classes for part in parts]),
            parts[0].class_names,
            oriented=any(part.oriented for part in parts),
        )
