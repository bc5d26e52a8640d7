"""Which tiles of a scene a model is to see."""

import math
from itertools import compress

import numpy as np
import shapely

from efpn_d2.core.areas import Area, touches, window_around
from efpn_d2.core.errors import UserError
from efpn_d2.inference.settings import ModelSettings
from efpn_d2.tiling.grid import Tile

MAX_TILES = 2_000_000


def plan_tiles(
    settings: ModelSettings, width: int, height: int, resampling: tuple[float, float], area: Area
) -> list[Tile]:
    """At each of the model's scales: those of the whole scene, or those around `area`."""
    tiling, scales = settings.tiling, dict.fromkeys(settings.scales)
    x0, y0, x1, y1 = (0, 0, 0, 0) if area is not None and area.is_empty else window_around(area, (width, height))
    pixels = (x1 - x0) * (y1 - y0) * math.prod(resampling) * sum(scale**2 for scale in scales)
    if pixels / (tiling.size - tiling.overlap) ** 2 > MAX_TILES:
        finest = max(scales) * max(resampling)
        raise UserError(f"At scale {finest:g} the scene makes over {MAX_TILES:,} tiles. Use a smaller one.")
    if area is None:
        return [tile for scale in scales for tile in tiling.tiles(width, height, scale, True, resampling)]
    tiles: list[Tile] = []
    for scale in scales:
        # An object on the area's edge is then seen as whole as one on a seam is.
        margin = tiling.overlap / 2 / (scale * min(resampling))
        for part in shapely.get_parts(area.buffer(margin, quad_segs=1)):
            grid = tiling.tiles(width, height, scale, True, resampling, window_around(part, (width, height)))
            tiles += compress(grid, touches(area, np.array([tile.window for tile in grid])))
    return tiles
