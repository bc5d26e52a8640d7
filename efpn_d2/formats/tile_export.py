"""Cutting a dataset into DOTA-format tiles on disk, for other tools. Training here does not need it."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely

from efpn_d2.core.affine import Affine
from efpn_d2.core.console import track
from efpn_d2.core.dataset import Dataset
from efpn_d2.core.errors import UserError
from efpn_d2.core.files import atomic_path, make_folder, safe_name, write_text
from efpn_d2.core.geometry import is_upright
from efpn_d2.core.polygons import least_rectangles
from efpn_d2.core.scene import CUT, Labels, Scene
from efpn_d2.formats.dota import label_text
from efpn_d2.images.bands import as_picture
from efpn_d2.images.opening import open_image
from efpn_d2.tiling.adaptive_scale import training_tiles
from efpn_d2.tiling.clipping import clip_labels, shows_enough
from efpn_d2.tiling.grid import Tile, Tiling

_SAVE_OPTIONS: dict[str, dict[str, int]] = {"png": {"compress_level": 1}, "jpg": {"quality": 95}}
_MAX_SCENES_AT_ONCE = 8  # each may be held whole in memory


@dataclass
class TileWriter:
    """Writes `folder`/images and `folder`/labelTxt.

    Args:
        min_visible: a piece with less of its object is marked as cut.
        adaptive_scale: also write shrunken tiles where an object needs them.
    """

    folder: Path
    tiling: Tiling
    min_visible: float = 0.7
    adaptive_scale: bool = False
    image_format: str = "png"

    def refuse_if_used(self) -> None:
        if any(any((self.folder / part).glob("*")) for part in ("images", "labelTxt")):
            raise UserError(f"{self.folder} already holds images or labels. Choose an empty folder.")

    def write(self, dataset: Dataset) -> int:
        """Write every tile of every scene, and return how many there were."""
        self.refuse_if_used()
        if dataset.repeats_a_scene_name:
            raise UserError(f"{dataset.name} has two scenes of one name, whose tiles would share names too.")
        if any(scene.area is not None for scene in dataset.scenes):
            raise UserError(f"Only part of the ground of {dataset.name} is labelled, which tiles cannot record.")
        if dataset.partly_labelled:
            raise UserError(f"Some scenes of {dataset.name} do not label every class, which tiles cannot record.")
        make_folder(self.folder)
        cores = os.cpu_count() or 1
        # Decoding and encoding release the GIL, so threads are enough.
        with (
            ThreadPoolExecutor(cores) as encoders,
            ThreadPoolExecutor(min(cores, _MAX_SCENES_AT_ONCE)) as readers,
        ):
            counts = readers.map(lambda scene: self._write_scene(scene, dataset, encoders, cores), dataset.scenes)
            return sum(track(counts, "Cutting scenes", len(dataset.scenes)))

    def _write_scene(self, scene: Scene, dataset: Dataset, encoders: ThreadPoolExecutor, cores: int) -> int:
        assert scene.image is not None
        if self.adaptive_scale:
            tiles = training_tiles(scene.labels, scene.width, scene.height, self.tiling, self.min_visible)
        else:
            tiles = self.tiling.tiles(scene.width, scene.height)
        names = [tile_name(scene.name, tile) for tile in tiles]
        with open_image(scene.image) as image:
            saving = []
            for tile, name in zip(tiles, names):
                saving.append(encoders.submit(self._save, image.read(tile.window, tile.size), name))
                if len(saving) > 2 * cores:
                    saving.pop(0).result()
            for future in saving:
                future.result()
        if dataset.labelled:
            for name, labels in zip(names, tile_labels(scene.labels, tiles, self.min_visible)):
                write_text(self.folder / "labelTxt" / f"{name}.txt", label_text(labels, dataset.classes))
        return len(tiles)

    def _save(self, pixels: np.ndarray, name: str) -> None:
        with atomic_path(self.folder / "images" / f"{name}.{self.image_format}") as partial:
            as_picture(pixels).save(partial, None, **_SAVE_OPTIONS[self.image_format])


def tile_name(scene_name: str, tile: Tile) -> str:
    """As DOTA_devkit names them: the scale, then the corner in the scaled scene."""
    x, y = (round(value * tile.scale) for value in tile.window[:2])
    return f"{safe_name(scene_name)}__{tile.scale:.6g}__{x}___{y}"


def tile_labels(labels: Labels, tiles: Sequence[Tile], min_visible: float) -> list[Labels]:
    """Each tile's objects in its own pixels. Pieces under `min_visible` are marked CUT.

    A tilted object that counts keeps its whole shape, even where that leaves the tile.
    """
    windows = np.array([tile.window for tile in tiles], float)
    pieces = clip_labels(labels, windows)
    found, own = labels[pieces.object], windows[pieces.window]
    polygons, counts = found.polygons, shows_enough(pieces.share, min_visible)
    cut = np.flatnonzero((pieces.share < 1) & (is_upright(polygons) | ~counts))
    shapes = shapely.convex_hull(shapely.intersection(shapely.polygons(polygons[cut]), shapely.box(*own[cut].T)))
    polygons[cut] = least_rectangles(shapes)
    difficulty = np.where(counts, found.difficulty, CUT)
    order = np.lexsort((pieces.object, pieces.window))
    parts = np.split(order, np.searchsorted(pieces.window[order], range(1, len(tiles))))
    return [
        Labels(Affine.from_window(tile.window, tile.size)(polygons[part]), found.classes[part], difficulty[part])
        for tile, part in zip(tiles, parts)
    ]
