"""Four small views as one training sample. A small object needs little ground, so a step can see four times as many."""

from dataclasses import dataclass

import numpy as np

from efpn_d2.core.scene import Scene
from efpn_d2.data.view import Targets, View
from efpn_d2.images.cache import SceneImages

_CORNERS = np.array([[0, 0], [1, 0], [0, 1], [1, 1]])


@dataclass(frozen=True)
class Mosaic:
    """Square `cells` of one size, row by row. Their scenes label the same classes, and in the same shape."""

    cells: tuple[View, ...]

    @property
    def scene(self) -> Scene:
        return self.cells[0].scene

    def targets(self, min_visible: float) -> Targets:
        parts = []
        for cell, corner in zip(self.cells, _CORNERS * self.cells[0].size):
            own = cell.targets(min_visible)
            parts.append(own._replace(boxes=own.boxes + np.tile(corner, 2), polygons=own.polygons + corner))
        return Targets(*map(np.concatenate, zip(*parts)))

    def pixels(self, images: SceneImages) -> np.ndarray:
        cells = [cell.pixels(images) for cell in self.cells]
        return np.vstack([np.hstack(cells[:2]), np.hstack(cells[2:])])
