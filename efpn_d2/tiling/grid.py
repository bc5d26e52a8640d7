"""Where the tiles of a scene lie."""

from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

from efpn_d2.core.affine import Affine, Size, Window

_SIDE_MULTIPLE = 32
_LEAST_SIDE_TO_SPLIT = 160


class Tile(NamedTuple):
    """A `window` of the scene, to be read at `size`. It belongs to the grid over the scene resized by `scale`."""

    window: Window
    size: Size
    scale: float

    @property
    def to_scene(self) -> Affine:
        return Affine.to_window(self.size, self.window)


@dataclass(frozen=True)
class Tiling:
    """Tiles of at most `size` pixels that overlap by at least `overlap`.

    With `short_edge` and `long_edge`, tiles are then enlarged or shrunk as Detectron2 would resize one of them
    at scale 1. The same zoom serves at every other scale, or it would undo that scale.
    """

    size: int = 1024
    overlap: int = 200
    short_edge: int = 0
    long_edge: int = 0

    def tiles(
        self,
        width: int,
        height: int,
        scale: float = 1.0,
        least_overlap: bool = False,
        resampling: tuple[float, float] = (1.0, 1.0),
        region: Window | None = None,
    ) -> list[Tile]:
        """Row by row, all the same size.

        Args:
            least_overlap: shrink the tiles until they overlap no more than they must.
            resampling: a further scale across and down, which brings the scene to a ground resolution.
            region: the part of the scene to cover, if not all.
        """
        zoom = self.zoom(min(self.size, width), min(self.size, height))
        left, top, right, bottom = region or (0, 0, width, height)
        width, height = right - left, bottom - top
        scaled_width = max(1, round(width * scale * resampling[0]))
        scaled_height = max(1, round(height * scale * resampling[1]))
        xs, tile_width = self._spans(scaled_width, least_overlap)
        ys, tile_height = self._spans(scaled_height, least_overlap)
        size = max(1, round(tile_width * zoom)), max(1, round(tile_height * zoom))
        columns = [_to_scene(x, tile_width, scaled_width, width) for x in xs]
        rows = [_to_scene(y, tile_height, scaled_height, height) for y in ys]
        return [Tile((left + x0, top + y0, left + x1, top + y1), size, scale) for y0, y1 in rows for x0, x1 in columns]

    def zoom(self, width: int, height: int) -> float:
        if not self.short_edge:
            return 1.0
        return min(self.short_edge / min(width, height), self.long_edge / max(width, height))

    def split(self, tile: Tile) -> list[Tile]:
        """Smaller tiles that cover `tile` at the same scale; none if it is too small to split."""
        if max(tile.size) < _LEAST_SIDE_TO_SPLIT:
            return []
        left, top, right, bottom = tile.window
        xs, width = self._halves(tile.size[0])
        ys, height = self._halves(tile.size[1])
        columns = [_to_scene(x, width, tile.size[0], right - left) for x in xs]
        rows = [_to_scene(y, height, tile.size[1], bottom - top) for y in ys]
        windows = [(left + x0, top + y0, left + x1, top + y1) for y0, y1 in rows for x0, x1 in columns]
        return [Tile(window, (width, height), tile.scale) for window in windows]

    def _halves(self, length: int) -> tuple[list[int], int]:
        if length < _LEAST_SIDE_TO_SPLIT:
            return [0], length
        side = (length + min(self.overlap, length // 3) + 1) // 2
        return [0, length - side], side

    def _spans(self, length: int, least_overlap: bool) -> tuple[list[int], int]:
        """Along one axis: where each tile starts, and their one side."""
        if length <= self.size:
            return [0], length
        count = ceil((length - self.overlap) / (self.size - self.overlap))
        if not least_overlap:  # DOTA's own grid: the last tile moves back to end at the edge
            return [min(i * (self.size - self.overlap), length - self.size) for i in range(count)], self.size
        needed = (length + (count - 1) * self.overlap) / count
        side = min(self.size, ceil(needed / _SIDE_MULTIPLE) * _SIDE_MULTIPLE)
        return [i * (length - side) // (count - 1) for i in range(count)], side


def _to_scene(start: int, side: int, scaled_length: int, length: int) -> tuple[int, int]:
    """Rounded outwards, so that tiles overlap no less than planned."""
    return start * length // scaled_length, -(-(start + side) * length // scaled_length)
