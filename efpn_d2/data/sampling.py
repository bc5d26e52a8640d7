"""Which view of which scene each training sample is.

Sample i depends only on the seed and i, so a resumed run sees what an unbroken one would, with any
number of loader workers.
"""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import replace
from itertools import chain, compress, islice, repeat

import numpy as np
from detectron2.config import CfgNode

from efpn_d2.core.affine import Flips
from efpn_d2.core.areas import touches
from efpn_d2.core.dataset import Dataset
from efpn_d2.core.errors import UserError
from efpn_d2.core.scene import Scene
from efpn_d2.data.mosaic import Mosaic
from efpn_d2.data.scales import settle_scales
from efpn_d2.data.spots import Spot, SpotPicker
from efpn_d2.data.view import View
from efpn_d2.tiling.adaptive_scale import training_tiles
from efpn_d2.tiling.clipping import clip_labels, shows_enough
from efpn_d2.tiling.grid import Tile, Tiling

_VIEWS, _ORDER = 0, 1  # independent random streams
_MOSAIC_TRIES = 40  # to find three more cells, after which the first object comes again


class ViewSampler(ABC):
    """An endless list of views. A subclass says where each lies, and this class flips it."""

    def __init__(self, cfg: CfgNode, dataset: Dataset) -> None:
        self.scenes = dataset.scenes
        self.seed = max(cfg.SEED, 0)
        self.min_visible = cfg.EFPN.TILES.MIN_VISIBLE
        self.background_share = cfg.EFPN.TILES.BACKGROUND_SHARE
        self.adaptive_scale = cfg.EFPN.TILES.ADAPTIVE_SCALE
        self.quarter_turns = cfg.EFPN.AUGMENT.QUARTER_TURNS
        self.flip = cfg.INPUT.RANDOM_FLIP
        if not any(len(scene.labels.whole) for scene in self.scenes):
            raise UserError(f"{dataset.name} has no labelled objects to train on.")

    def __getitem__(self, index: int) -> View | Mosaic:
        random = np.random.default_rng([self.seed, _VIEWS, index])
        views = tuple(self._flipped(view, random) for view in self._place(index, random))
        return views[0] if len(views) == 1 else Mosaic(views)

    def _flipped(self, view: View, random: np.random.Generator) -> View:
        flip_x, flip_y, transpose = (random.random(3) < 0.5).tolist()
        if self.quarter_turns:
            return replace(view, flips=Flips(flip_x, flip_y, transpose))
        return replace(view, flips=Flips(flip_x and self.flip == "horizontal", flip_y and self.flip == "vertical"))

    @abstractmethod
    def _place(self, index: int, random: np.random.Generator) -> list[View]:
        """One view, or the four cells of a mosaic."""


class TileSampler(ViewSampler):
    """The paper's way: each epoch is every tile that holds an object, and a few that hold none."""

    def __init__(self, cfg: CfgNode, dataset: Dataset) -> None:
        super().__init__(cfg, dataset)
        self.tiling = Tiling(cfg.EFPN.TILES.SIZE, cfg.EFPN.TILES.OVERLAP, long_edge=cfg.INPUT.MAX_SIZE_TRAIN)
        self.short_edges = list(cfg.INPUT.MIN_SIZE_TRAIN)
        if cfg.INPUT.MIN_SIZE_TRAIN_SAMPLING == "range":
            self.short_edges = list(range(self.short_edges[0], self.short_edges[-1] + 1))
        self.occupied: list[tuple[Scene, Tile]] = []
        self.empty: list[tuple[Scene, Tile]] = []
        for scene in self.scenes:
            self._add_tiles(scene)
        if not self.occupied:
            raise UserError("No tile holds enough of any object. Raise EFPN.TILES.SIZE or turn on ADAPTIVE_SCALE.")
        wanted = math.ceil(len(self.occupied) * self.background_share / (1 - self.background_share))
        self.empty_per_epoch = min(len(self.empty), wanted)
        self._epoch: tuple[int, list[tuple[Scene, Tile]]] = (-1, [])

    def __len__(self) -> int:
        return len(self.occupied) + self.empty_per_epoch

    def _add_tiles(self, scene: Scene) -> None:
        labels = scene.labels.whole
        if self.adaptive_scale:
            tiles = training_tiles(labels, scene.width, scene.height, self.tiling, self.min_visible)
        else:
            tiles = self.tiling.tiles(scene.width, scene.height)
        if scene.area is not None:
            tiles = list(compress(tiles, touches(scene.area, np.array([tile.window for tile in tiles]))))
        pieces = clip_labels(labels, np.array([tile.window for tile in tiles]))
        occupied = set(pieces.window[shows_enough(pieces.share, self.min_visible)].tolist())
        for index, tile in enumerate(tiles):
            (self.occupied if index in occupied else self.empty).append((scene, tile))

    def _place(self, index: int, random: np.random.Generator) -> list[View]:
        epoch, position = divmod(index, len(self))
        if self._epoch[0] != epoch:
            order = np.random.default_rng([self.seed, _ORDER, epoch])
            tiles = self.occupied + [self.empty[i] for i in order.permutation(len(self.empty))[: self.empty_per_epoch]]
            self._epoch = epoch, [tiles[i] for i in order.permutation(len(tiles))]
        scene, tile = self._epoch[1][position]
        zoom = replace(self.tiling, short_edge=int(random.choice(self.short_edges))).zoom(*tile.size)
        return [View(scene, tile.window, (max(1, round(tile.size[0] * zoom)), max(1, round(tile.size[1] * zoom))))]


class CropSampler(ViewSampler):
    """Small crops around objects, because most of a scene teaches little."""

    def __init__(self, cfg: CfgNode, dataset: Dataset) -> None:
        super().__init__(cfg, dataset)
        self.size, self.mosaic_share = cfg.EFPN.CROPS.SIZE, cfg.EFPN.CROPS.MOSAIC
        by_source = defaultdict(list)
        for scene in dataset.scenes:
            by_source[scene.source].append(scene)
        scales = settle_scales(cfg, dataset)
        self.pickers = [SpotPicker(cfg, replace(dataset, scenes=scenes), scales) for scenes in by_source.values()]
        weights = np.array([source.weight for source in by_source])
        self.chances = weights / weights.sum()

    def _place(self, index: int, random: np.random.Generator) -> list[View]:
        picker = self.pickers[random.choice(len(self.pickers), p=self.chances) if len(self.pickers) > 1 else 0]
        first, cell = picker.pick(random), self.size // 2
        if not (self.mosaic_share and first.fits(cell) and random.random() < self.mosaic_share):
            return [self._crop(first, self.size, random)]
        others = (picker.pick(random) for _ in range(_MOSAIC_TRIES))
        suitable = (spot for spot in others if spot.fits(cell) and _labelled_alike(spot.scene, first.scene))
        spots = islice(chain([first], suitable, repeat(first)), 4)
        return [self._crop(spot, cell, random) for spot in spots]

    def _crop(self, spot: Spot, size: int, random: np.random.Generator) -> View:
        span, centre = size / spot.zoom, spot.centre
        if spot.extent is not None:
            if self.adaptive_scale:
                span = max(span, spot.extent.max())
            # A turned crop surely holds only the circle inside it.
            slack = (span / (abs(math.cos(spot.angle)) + abs(math.sin(spot.angle))) - spot.extent).clip(0)
            centre = centre + random.uniform(-0.5, 0.5, 2) * slack
        side = max(1, math.ceil(span))
        room = np.array([spot.scene.width, spot.scene.height]) - side
        x, y = np.clip(centre - side / 2, np.minimum(room, 0), np.maximum(room, 0)).round().astype(int).tolist()
        return View(spot.scene, (x, y, x + side, y + side), (size, size), spot.angle, sizes=spot.sizes)


def _labelled_alike(scene: Scene, other: Scene) -> bool:
    return scene.labelled_classes == other.labelled_classes and scene.oriented == other.oriented


def build_view_sampler(cfg: CfgNode, dataset: Dataset) -> ViewSampler:
    return (CropSampler if cfg.EFPN.CROPS.SIZE else TileSampler)(cfg, dataset)
