"""The one path from a scene to its detections: tile, detect, merge."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import NamedTuple, Protocol

import numpy as np

from efpn_d2.core.affine import Flips, Size, Window
from efpn_d2.core.areas import Area, holds_centres
from efpn_d2.core.detections import Detections
from efpn_d2.core.geometry import area as box_area
from efpn_d2.core.geometry import bounds, corners, sides
from efpn_d2.core.polygons import long_side_first
from efpn_d2.images.source import ImageSource, is_blank
from efpn_d2.inference.planning import plan_tiles
from efpn_d2.inference.settings import ModelSettings
from efpn_d2.inference.sharing import SharedScene
from efpn_d2.tiling.grid import Tile
from efpn_d2.tiling.merging import merge
from efpn_d2.tiling.parts import discount_parts
from efpn_d2.tiling.size_ranges import SizeRange

logger = logging.getLogger(__name__)

_LIKELY_SCORE = 0.3
OnProgress = Callable[[int, int], None]
_Read = Callable[[Window, Size], np.ndarray]


class TileResult(NamedTuple):
    """In the tile's pixels. `proposals` are (N, 4) boxes, best first."""

    detections: Detections
    proposals: np.ndarray | None = None


class TileModel(Protocol):
    """Anything that detects on tiles.

    Attributes:
        runs_on: its device and precision, for the user.
        label_offset: how far right and down its training labels lay from their objects, in the scene's pixels.
    """

    batch_size: int
    label_offset: tuple[float, float]
    runs_on: str

    def __call__(self, tiles: Sequence[np.ndarray]) -> list[TileResult]:
        """Detect in (height, width, bands) tiles that are all the same size."""


class SceneResult(NamedTuple):
    detections: Detections
    tile_proposals: list[np.ndarray]


@dataclass
class _Sightings:
    """What the tiles have shown so far, in the scene's pixels. A tile is listed once for each way it was laid."""

    size_ranges: dict[float, SizeRange]
    resampling: tuple[float, float]
    tiles: list[Tile] = field(default_factory=list)
    found: list[Detections] = field(default_factory=list)
    proposals: list[np.ndarray] = field(default_factory=list)

    def add(self, tile: Tile, flips: Flips, result: TileResult, keep_proposals: bool) -> None:
        to_scene = flips.of_points(tile.size).inverse().then(tile.to_scene)
        polygons = to_scene(result.detections.polygons)
        if flips:
            polygons = polygons[:, [1, 0, 3, 2]]  # clockwise again
        found = replace(result.detections, polygons=polygons)
        self.tiles.append(tile)
        boxes, sizes = found.boxes, self.size_ranges.get(tile.scale, SizeRange())
        self.found.append(found[(box_area(boxes) > 0) & sizes.holds((sides(boxes) * self.resampling).max(axis=1))])
        if keep_proposals and not flips and result.proposals is not None:
            self.proposals.append(bounds(to_scene(corners(result.proposals))))


@dataclass
class SceneDetector:
    """Runs a tile model over whole scenes. A tile that holds more objects than the model can report is split."""

    model: TileModel
    settings: ModelSettings

    def __call__(
        self,
        image: ImageSource,
        *,
        resampling: tuple[float, float] = (1.0, 1.0),
        area: Area = None,
        keep_proposals: bool = False,
        on_progress: OnProgress | None = None,
        shared: SharedScene | None = None,
    ) -> SceneResult:
        """Detect in a whole image.

        Args:
            resampling: multiplies every scale, across and down.
            area: only objects whose centre lies in it are found, and little else is read.
            on_progress: gets the tiles done, and their total.
            shared: the ranks that each take some of the tiles. All get the whole result.
        """
        tiles = plan_tiles(self.settings, image.width, image.height, resampling, area)
        sightings = _Sightings(self.settings.size_ranges, resampling)
        # A model that learnt from enlarged scenes does best with the blur that they had, so this is not for all.
        is_enlarged_by_choice = self.settings.enlarging > 1 and max(resampling) > 1
        read = image.read_sharply if is_enlarged_by_choice else image.read
        self._look(read, shared.own_part(tiles) if shared else tiles, sightings, keep_proposals, on_progress)
        parts = shared.gather(sightings) if shared else [sightings]
        # In an order of their own, so that equal scores fall the same way with any number of ranks.
        seen = sorted((pair for part in parts for pair in zip(part.tiles, part.found)), key=lambda pair: pair[0])
        found = merge([tile for tile, _ in seen], [own for _, own in seen], image.width, image.height)
        if any(self.model.label_offset):
            found = _shifted(found, np.divide(self.model.label_offset, resampling), image)
        if area is not None:
            found = found[holds_centres(area, found.polygons)]
        if self.settings.discount_parts:
            found = discount_parts(found)
        if found.oriented or self.settings.oriented:  # the second, in case every tile was blank
            found = replace(found, polygons=long_side_first(found.polygons), oriented=True)
        return SceneResult(found, sightings.proposals)

    def _look(
        self,
        read: _Read,
        pending: list[Tile],
        sightings: _Sightings,
        keep_proposals: bool,
        on_progress: OnProgress | None,
    ) -> None:
        done, total, overfull = 0, len(pending), 0
        while pending:
            smaller: list[Tile] = []
            for passed, tiles, pixels in self._read_ahead(read, pending):
                for tile, results in zip(tiles, self._detect(pixels)):
                    crowded = any(map(self._is_crowded, results.values()))
                    if crowded and (parts := self.settings.tiling.split(tile)):
                        smaller += parts
                        continue
                    overfull += crowded
                    for flips, result in results.items():
                        sightings.add(tile, flips, result, keep_proposals)
                done += passed
                if on_progress:
                    on_progress(done, total + len(smaller))
            pending, total = smaller, total + len(smaller)
        if overfull:
            logger.warning(
                "%d small tiles hold more objects than the model can report. Raise MODEL.RPN.PRE_NMS_TOPK_TEST, "
                "MODEL.RPN.POST_NMS_TOPK_TEST and TEST.DETECTIONS_PER_IMAGE.",
                overfull,
            )

    def _detect(self, pixels: list[np.ndarray]) -> list[dict[Flips, TileResult]]:
        """For each tile, its result in each way that it is laid."""
        if not pixels:
            return []
        ways = [Flips(), Flips(x=True)] if self.settings.flip else [Flips()]
        by_way = [self.model([flips.of_pixels(tile) for tile in pixels]) for flips in ways]
        return [dict(zip(ways, results)) for results in zip(*by_way)]

    def _is_crowded(self, result: TileResult) -> bool:
        return bool((result.detections.scores >= _LIKELY_SCORE).sum() >= self.settings.capacity)

    def _read_ahead(self, read: _Read, tiles: list[Tile]) -> Iterator[tuple[int, list[Tile], list[np.ndarray]]]:
        """Yield (the size of a batch, its tiles that show anything, their pixels) while the next is read."""

        def read_batch(batch: list[Tile]) -> tuple[int, list[Tile], list[np.ndarray]]:
            pixels = {tile: read(tile.window, tile.size) for tile in batch}
            shown = [tile for tile in batch if not is_blank(pixels[tile])]
            return len(batch), shown, [pixels[tile] for tile in shown]

        # A batch never mixes sizes: padding would change GroupNorm's statistics, and so the detections.
        runs = [list(run) for _, run in groupby(tiles, key=lambda tile: tile.size)]
        size = self.model.batch_size
        first, *others = (run[start : start + size] for run in runs for start in range(0, len(run), size))
        with ThreadPoolExecutor(1) as reader:
            upcoming = reader.submit(read_batch, first)
            for batch in others:
                ready, upcoming = upcoming.result(), reader.submit(read_batch, batch)
                yield ready
            yield upcoming.result()


def _shifted(found: Detections, offset: np.ndarray, image: ImageSource) -> Detections:
    """An upright box stays inside the image, as its label would."""
    if found.oriented:
        return replace(found, polygons=found.polygons + offset)
    moved = replace(found, polygons=(found.polygons + offset).clip(0, (image.width, image.height)))
    return moved[box_area(moved.boxes) > 0]
