"""What a set of training images has in common: its bands, and its resolution on the ground."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from efpn_d2.images.bands import MAX_BANDS, Rendering
from efpn_d2.images.geography import metres_per_pixel
from efpn_d2.images.opening import is_plain_picture
from efpn_d2.images.raster import RasterImage

_LOOKED_AT = 5  # images, for whether a band is alpha
_SAMPLE_SIDE = 256
_PARTLY_CLEAR_SHARE = 0.1  # of an alpha band's pixels, at the most: those of a feathered edge


class Facts(NamedTuple):
    """`bands` has red, green and blue first. `metres` are those of a pixel, across and down, if they are known."""

    bands: tuple[int, ...] = (1, 2, 3)
    alpha: int | None = None
    metres: tuple[float, float] | None = None
    is_deep: bool = False


def facts_of(path: Path) -> Facts:
    return Facts() if is_plain_picture(path) else _read_facts(path.absolute(), path.stat().st_mtime_ns)


def bands_in_all(paths: Sequence[Path]) -> list[int]:
    """Every band of data, if the images all have the same ones. None are listed for grey and RGB images."""
    kinds = {(facts.bands, facts.alpha) for facts in map(facts_of, paths)}
    if len({bands for bands, _ in kinds}) > 1:
        return []
    bands, alphas = next(iter(kinds))[0], {alpha for _, alpha in kinds if alpha}
    looked_at = paths[:: max(1, len(paths) // _LOOKED_AT)]
    masks = {alpha for alpha in alphas if all(_is_a_mask(path, alpha) for path in looked_at)}
    data = [band for band in bands if band not in masks]
    return [] if len(data) in (1, 3) else data[:MAX_BANDS]


@lru_cache(maxsize=1 << 18)
def _read_facts(path: Path, modified: int) -> Facts:
    with RasterImage(path) as image:
        colours, place = [colour.name for colour in image.file.colorinterp], image.georeference
        bands = tuple(dict.fromkeys([*image.bands, *range(1, len(colours) + 1)]))
        alpha = colours.index("alpha") + 1 if "alpha" in colours else None
        metres = metres_per_pixel(place, image.width, image.height) if place and place.has_metres else None
        return Facts(bands, alpha, metres, image.file.dtypes[0] != "uint8")


def _is_a_mask(path: Path, band: int) -> bool:
    """GDAL calls the fourth band of an 8-bit TIFF alpha even when it is infrared, so its values must tell."""
    with RasterImage(path, Rendering((band,), (0, 1))) as image:
        x, y = (max(0, (side - _SAMPLE_SIDE) // 2) for side in (image.width, image.height))
        window = x, y, min(x + _SAMPLE_SIDE, image.width), min(y + _SAMPLE_SIDE, image.height)
        values = image.read(window, (window[2] - x, window[3] - y))
    return bool(np.mean((values > 0) & (values < 255)) < _PARTLY_CLEAR_SHARE)
