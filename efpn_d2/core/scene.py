"""A labelled scene. Every format is read into these."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from efpn_d2.core.geometry import bounds

# Values of Labels.difficulty. The first three are DOTA's; a crowd is COCO's one label for many objects.
PLAIN, DIFFICULT, CUT, CROWD = 0, 1, 2, 3


@dataclass(frozen=True)
class Labels:
    """The objects of one scene: (N, 4, 2) polygons, (N,) class indices and (N,) difficulty.

    `limits` are (N, 4) upright boxes that hold the objects too, and may be tighter than the polygons' own: a
    rectangle's corners can lie outside the image, or stick out past the outline that it was fitted to.
    """

    polygons: np.ndarray = field(default_factory=lambda: np.zeros((0, 4, 2)))
    classes: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    difficulty: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    limits: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.classes)

    def __getitem__(self, index: Any) -> "Labels":
        limits = None if self.limits is None else self.limits[index]
        return Labels(self.polygons[index], self.classes[index], self.difficulty[index], limits)

    @property
    def boxes(self) -> np.ndarray:
        """(N, 4): the upright box around each object."""
        return bounds(self.polygons) if self.limits is None else self.limits

    @property
    def whole(self) -> "Labels":
        """Without the cut pieces and crowds."""
        return self[self.difficulty < CUT]

    @staticmethod
    def join(parts: "list[Labels]") -> "Labels":
        return Labels(
            np.concatenate([part.polygons for part in parts]),
            np.concatenate([part.classes for part in parts]),
            np.concatenate([part.difficulty for part in parts]),
            np.concatenate([part.boxes for part in parts]),
        )


@dataclass(frozen=True)
class Source:
    """The entry of a mix that a scene came from.

    Attributes:
        weight: how often training crops come from it, against the weights of the others.
        zoom: the least and the most that its scenes are resized by, before a crop is cut.
    """

    name: str = ""
    weight: float = 1.0
    zoom: tuple[float, float] = (1.0, 1.0)


@dataclass(frozen=True)
class Scene:
    """One image and its objects, in the frame that image viewers show.

    Attributes:
        image: None, with a size of 0, for a scene from a bare folder of labels.
        labels: repaired, with their boxes inside the image.
        published: as the file gave them.
        oriented: whether its dataset's polygons follow their objects. If not, they only bound them.
        labelled_classes: the `class_key` of each class that its dataset labels. None: all.
        area: the part of the image that was labelled and belongs to this split; see `core.areas`. None: all.
    """

    name: str
    image: Path | None
    width: int
    height: int
    labels: Labels = field(default_factory=Labels)
    published: Labels = field(default_factory=Labels)
    coco_id: int | str | None = None
    oriented: bool = False
    labelled_classes: frozenset[str] | None = None
    area: Any = None
    source: Source = Source()

    @property
    def image_id(self) -> int | str:
        """What COCO files and Detectron2 call this scene."""
        return self.name if self.coco_id is None else self.coco_id
