"""An image as square JPEG tiles at every zoom, for a viewer that pans and zooms."""

import math
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import compress, product
from pathlib import Path

import numpy as np
from PIL import Image

from efpn_d2.core.areas import Area, touches
from efpn_d2.core.files import make_folder
from efpn_d2.images.bands import as_picture
from efpn_d2.images.source import ImageSource

TILE_SIDE = 512
_QUALITY = 85
_WAITING = 8  # tiles read and not yet saved


def write_pyramid(image: ImageSource, area: Area, folder: Path) -> int:
    """Write `folder`/zoom/x_y.jpg for the tiles that touch `area`. Zoom 0 is one tile; the deepest is returned."""
    full_zoom = max(0, math.ceil(math.log2(max(image.width, image.height) / TILE_SIDE)))
    for zoom in range(full_zoom + 1):
        make_folder(folder / str(zoom))
    # Row by row, which is the only order in which a striped file is decoded once.
    starts = product(range(0, image.height, TILE_SIDE), range(0, image.width, TILE_SIDE))
    windows = [(x, y, min(x + TILE_SIDE, image.width), min(y + TILE_SIDE, image.height)) for y, x in starts]
    windows = windows if area is None else list(compress(windows, touches(area, np.array(windows))))

    with ThreadPoolExecutor() as encoders:
        saving: deque[Future[None]] = deque()
        for x0, y0, x1, y1 in windows:
            pixels = image.overview(TILE_SIDE, (x0, y0, x1, y1))
            saving.append(encoders.submit(_save, pixels, _path(folder, full_zoom, x0 // TILE_SIDE, y0 // TILE_SIDE)))
            if len(saving) > _WAITING:
                saving.popleft().result()
        for future in saving:
            future.result()
        places = {(x0 // TILE_SIDE, y0 // TILE_SIDE) for x0, y0, _, _ in windows}
        for zoom in reversed(range(full_zoom)):
            places = {(x // 2, y // 2) for x, y in places}
            for future in [encoders.submit(_join_four, folder, zoom, x, y) for x, y in places]:
                future.result()
    return full_zoom


def _path(folder: Path, zoom: int, x: int, y: int) -> Path:
    return folder / str(zoom) / f"{x}_{y}.jpg"


def _save(pixels: np.ndarray, path: Path) -> None:
    """Padded with black, or the viewer would stretch a tile at the image's edge."""
    as_picture(pixels).crop((0, 0, TILE_SIDE, TILE_SIDE)).save(path, quality=_QUALITY)


def _join_four(folder: Path, zoom: int, x: int, y: int) -> None:
    joined, half = Image.new("RGB", (TILE_SIDE, TILE_SIDE)), TILE_SIDE // 2
    for right, down in product((0, 1), repeat=2):
        if (path := _path(folder, zoom + 1, 2 * x + right, 2 * y + down)).exists():
            with Image.open(path) as finer:
                finer.draft("RGB", (half, half))  # a JPEG decodes straight to half its size
                joined.paste(finer, (right * half, down * half))
    joined.save(_path(folder, zoom, x, y), quality=_QUALITY)
