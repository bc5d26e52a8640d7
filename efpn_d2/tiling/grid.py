"""Where the tiles of a scene lie."""

from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

from efpn_d2.images.source import Size, Window

_SIDE_MULTIPLE = 32


class Tile(NamedTuple):
    """A `window` of the scene, to be read at `size`. It belongs to the grid over the scene resized by `scale`."""

    window: Window
    size: Size
    scale: float


@dataclass(frozen=True)
class Tiling:
    """Tiles of at most `size` pixels that overlap by at least `overlap`.

    With `short_edge`, tiles are then resized as Detectron2 resizes an image.
    """

    size: int = 1024
    overlap: int = 200
    short_edge: int = 0
    long_edge: int = 0

    def tiles(self, width: int, height: int, scale: float = 1.0, snug: bool = False) -> list[Tile]:
        """Row by row, all the same size. `snug` shrinks them until they overlap no more than they must."""
        scaled = [max(1, round(side * scale)) for side in (width, height)]
        (xs, tile_width), (ys, tile_height) = (self._spans(side, snug) for side in scaled)
        zoom = self.zoom(min(self.size, scaled[0]), min(self.size, scaled[1]))
        size = max(1, round(tile_width * zoom)), max(1, round(tile_height * zoom))
        columns = [_to_scene(x, tile_width, scaled[0], width) for x in xs]
        rows = [_to_scene(y, tile_height, scaled[1], height) for y in ys]
        return [Tile((x0, y0, x1, y1), size, scale) for y0, y1 in rows for x0, x1 in columns]

    def zoom(self, width: int, height: int) -> float:
        if not self.short_edge:
            return 1.0
        return min(self.short_edge / min(width, height), self.long_edge / max(width, height))

    def _spans(self, length: int, snug: bool) -> tuple[list[int], int]:
        if length <= self.size:
            return [0], length
        count = ceil((length - self.overlap) / (self.size - self.overlap))
        if not snug:  # DOTA's own grid: the last tile moves back to end at the edge
            return [min(i * (self.size - self.overlap), length - self.size) for i in range(count)], self.size
        needed = (length + (count - 1) * self.overlap) / count
        side = min(self.size, ceil(needed / _SIDE_MULTIPLE) * _SIDE_MULTIPLE)
        return [i * (length - side) // (count - 1) for i in range(count)], side


def _to_scene(start: int, side: int, scaled_length: int, length: int) -> tuple[int, int]:
    """Rounded outwards, so that tiles overlap no less than planned."""
    return start * length // scaled_length, -(-(start + side) * length // scaled_length)
