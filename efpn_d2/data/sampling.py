"""Which view of which scene each training sample is.

Sample i depends only on the seed and i, so a resumed run sees what an unbroken one would, with any
number of loader workers.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np
from detectron2.config import CfgNode

from efpn_d2.core.affine import Flips
from efpn_d2.core.dataset import Dataset
from efpn_d2.core.errors import UserError
from efpn_d2.core.scene import CUT, Scene
from efpn_d2.data.scales import finest_that_fits, settle_scales
from efpn_d2.data.view import View
from efpn_d2.tiling.adaptive_scale import training_tiles
from efpn_d2.tiling.clipping import clip_labels, shows_enough
from efpn_d2.tiling.grid import Tile, Tiling

_VIEWS, _ORDER = 0, 1  # independent random streams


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

    def __getitem__(self, index: int) -> View:
        random = np.random.default_rng([self.seed, _VIEWS, index])
        view = self._place(index, random)
        flip_x, flip_y, transpose = (random.random(3) < 0.5).tolist()
        if self.quarter_turns:
            return replace(view, flips=Flips(flip_x, flip_y, transpose))
        return replace(view, flips=Flips(flip_x and self.flip == "horizontal", flip_y and self.flip == "vertical"))

    @abstractmethod
    def _place(self, index: int, random: np.random.Generator) -> View: ...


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
        pieces = clip_labels(labels, np.array([tile.window for tile in tiles]))
        occupied = set(pieces.window[shows_enough(pieces.share, self.min_visible)].tolist())
        for index, tile in enumerate(tiles):
            (self.occupied if index in occupied else self.empty).append((scene, tile))

    def _place(self, index: int, random: np.random.Generator) -> View:
        epoch, position = divmod(index, len(self))
        if self._epoch[0] != epoch:
            order = np.random.default_rng([self.seed, _ORDER, epoch])
            tiles = self.occupied + [self.empty[i] for i in order.permutation(len(self.empty))[: self.empty_per_epoch]]
            self._epoch = epoch, [tiles[i] for i in order.permutation(len(tiles))]
        scene, tile = self._epoch[1][position]
        zoom = replace(self.tiling, short_edge=int(random.choice(self.short_edges))).zoom(*tile.size)
        return View(scene, tile.window, (max(1, round(tile.size[0] * zoom)), max(1, round(tile.size[1] * zoom))))


class CropSampler(ViewSampler):
    """Small crops around objects, each class as often as any other: most of a scene teaches little.

    The zoom range is that of the finest test scale. An object too large for it is shown at a coarser one.
    """

    def __init__(self, cfg: CfgNode, dataset: Dataset) -> None:
        super().__init__(cfg, dataset)
        self.size = cfg.EFPN.CROPS.SIZE
        self.scales, zoom = settle_scales(cfg, dataset)
        self.log_zoom = np.log(zoom)
        self.rotation = cfg.EFPN.AUGMENT.ROTATION
        scene_of, labels = dataset.all_labels()
        whole = labels.difficulty < CUT
        self.scene_of, self.boxes, classes = scene_of[whole], labels.boxes[whole], labels.classes[whole]
        self.by_class = [np.flatnonzero(classes == label) for label in np.unique(classes)]

    def _place(self, index: int, random: np.random.Generator) -> View:
        span = self.size / math.exp(random.uniform(*self.log_zoom))
        angle = random.uniform(-math.pi / 4, math.pi / 4) if random.random() < self.rotation else 0.0
        if random.random() < self.background_share:
            scene = self.scenes[random.integers(len(self.scenes))]
            centre = random.random(2) * (scene.width, scene.height)
            span *= max(self.scales) / self.scales[random.integers(len(self.scales))]
        else:
            chosen = random.choice(self.by_class[random.integers(len(self.by_class))])
            scene, box = self.scenes[self.scene_of[chosen]], self.boxes[chosen]
            extent = box[2:] - box[:2]
            span *= max(self.scales) / finest_that_fits(self.scales, extent.max(), self.size)
            if self.adaptive_scale:
                span = max(span, extent.max())
            # A turned crop surely holds only the circle inside it.
            slack = (span / (abs(math.cos(angle)) + abs(math.sin(angle))) - extent).clip(0)
            centre = (box[:2] + box[2:]) / 2 + random.uniform(-0.5, 0.5, 2) * slack
        side = max(1, math.ceil(span))
        room = np.array([scene.width, scene.height]) - side
        x, y = np.clip(centre - side / 2, np.minimum(room, 0), np.maximum(room, 0)).round().astype(int).tolist()
        return View(scene, (x, y, x + side, y + side), (self.size, self.size), angle)


def build_view_sampler(cfg: CfgNode, dataset: Dataset) -> ViewSampler:
    return (CropSampler if cfg.EFPN.CROPS.SIZE else TileSampler)(cfg, dataset)
