"""Images read through rasterio."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from rasterio.enums import MaskFlags, Resampling
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.windows import Window as RasterWindow

from efpn_d2.core.affine import Affine, Size, Window
from efpn_d2.core.errors import UserError
from efpn_d2.images.bands import AS_STORED, Rendering, choose_bands
from efpn_d2.images.geography import Georeference
from efpn_d2.images.source import MAX_PIXELS, MAX_PIXELS_IN_MEMORY, ArrayImage, ImageSource, resize, valid_and_finite
from efpn_d2.images.stretch import Stretch, sample_scene

# These can only be decoded from the top, so a window costs as much as all the rows above it.
SEQUENTIAL_DRIVERS = frozenset({"PNG", "JPEG", "WEBP", "GIF", "BIGGIF"})
_BLOCK_CACHE_BYTES = 64 << 20
_LARGEST_WINDOW = 4096 * 4096


@contextmanager
def reading(path: Path | str, cache_bytes: int = _BLOCK_CACHE_BYTES) -> Iterator[None]:
    """Bound GDAL's cache, which would take 5% of the machine's memory, and name the file in errors."""
    try:
        with rasterio.Env(GDAL_CACHEMAX=cache_bytes, GDAL_ERROR_ON_LIBJPEG_WARNING=True):
            yield
    except RasterioError as error:
        raise UserError(f"Cannot read the image {path}: {error.__cause__ or error}") from None


def open_raster(path: Path, *arguments: Any, **profile: Any) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", NotGeoreferencedWarning)
        return rasterio.open(path, *arguments, **profile)


class RasterImage(ImageSource):
    """Holds only the window being read, unless the format cannot be read that way."""

    def __init__(self, path: Path, rendering: Rendering = AS_STORED) -> None:
        self.path, self.value_range = path, rendering.value_range
        with reading(path):
            self.file = file = open_raster(path)
            self.width, self.height = file.width, file.height
            self.sequential = file.driver in SEQUENTIAL_DRIVERS
            limit = MAX_PIXELS_IN_MEMORY if self.sequential else MAX_PIXELS
            if self.width * self.height > limit:
                raise UserError(f"{path} has over {limit:,} pixels, the limit for a {file.driver} file.")
            if file.count == 0:
                raise UserError(f"{path} has no bands of its own. Convert one of its subdatasets to GeoTIFF.")
            colours = [colour.name for colour in file.colorinterp]
            try:
                self.bands = choose_bands(file.count, rendering.bands, colours)
            except UserError as error:
                raise UserError(f"{path}: {error}") from None
            self.palette = _palette(file)
            # GDAL calls the fourth band of an 8-bit TIFF alpha even when it is infrared: only zero is empty.
            self.masked = MaskFlags.all_valid not in file.mask_flag_enums[self.bands[0] - 1]
            self.georeference = _georeference(file)
        self._decoded: ArrayImage | None = None

    @property
    def stretch(self) -> Stretch | None:
        if self.palette is not None or self.file.dtypes[self.bands[0] - 1] == "uint8":
            return None
        if self.value_range:
            return Stretch.given(self.value_range)
        if self.sequential:
            return self._whole().stretch
        return _scene_stretch(self.path.absolute(), self.path.stat().st_mtime_ns, tuple(self.bands))

    def read(self, window: Window, size: Size) -> np.ndarray:
        if self.sequential:
            return self._whole().read(window, size)
        # Resizing as other images do gives the same detections in any format. Only a window too large to
        # hold is left to GDAL, which can use overviews.
        too_large = (window[2] - window[0]) * (window[3] - window[1]) > _LARGEST_WINDOW
        pixels, valid = self._read_raw(window, size if too_large else None)
        if stretch := self.stretch:
            pixels = stretch.apply(pixels)
        return resize(pixels if valid is None or valid.all() else pixels * valid[..., None], size)

    def has_data(self, window: Window) -> bool:
        if not self.masked and np.dtype(self.file.dtypes[0]).kind != "f":
            return True
        if self.sequential:
            return self._whole().has_data(window)
        x0, y0, x1, y1 = window
        valid = self._read_raw(window, (min(x1 - x0, 4096), min(y1 - y0, 4096)))[1]
        return valid is None or bool(valid.any())

    def close(self) -> None:
        self.file.close()
        self._decoded = None

    def _whole(self) -> ArrayImage:
        if self._decoded is None:
            pixels, valid = self._read_raw((0, 0, self.width, self.height))
            self._decoded = ArrayImage(pixels, Rendering(value_range=self.value_range), valid)
        return self._decoded

    def _read_raw(self, window: Window, size: Size | None = None) -> tuple[np.ndarray, np.ndarray | None]:
        """The chosen bands in the file's own type, and which pixels hold data (None: all)."""
        x0, y0, x1, y1 = window
        width, height = size or (x1 - x0, y1 - y0)
        where = RasterWindow(x0, y0, x1 - x0, y1 - y0)
        pixels = np.empty((height, width, 3), self.file.dtypes[self.bands[0] - 1])
        # A striped file needs a whole band of rows cached, or each tile across decodes them again.
        row_bytes = 0 if self.sequential else self.file.block_shapes[0][1] * self.file.count * pixels.itemsize
        with reading(self.path, _BLOCK_CACHE_BYTES + row_bytes * min(y1 - y0, 2048)):
            resampling = Resampling.bilinear if self.palette is None else Resampling.nearest
            self.file.read(self.bands, out=pixels.transpose(2, 0, 1), window=where, resampling=resampling)
            valid = None
            if self.masked:
                valid = self.file.read_masks(self.bands, out_shape=(3, height, width), window=where).any(axis=0)
        if pixels.dtype.kind == "c":
            pixels = np.abs(pixels)  # radar amplitude
        valid = valid_and_finite(valid, pixels)
        return pixels if self.palette is None else self.palette[pixels[..., 0]], valid

    def _fit_stretch(self) -> Stretch:
        pixels, valid = sample_scene(self._read_raw, self.width, self.height)
        if not valid.any():  # the data lies between the samples
            pixels, mask = self._read_raw((0, 0, self.width, self.height), (2048, 2048))
            assert mask is not None
            valid = mask
        return Stretch.fit(pixels, valid)


@lru_cache(maxsize=65536)
def _scene_stretch(path: Path, modified: int, bands: tuple[int, ...]) -> Stretch:
    """Remembered, because training opens a scene anew for each sample."""
    with RasterImage(path, Rendering(bands)) as image:
        return image._fit_stretch()


def _palette(file: Any) -> np.ndarray | None:
    """The colour of each value, for an indexed image or a grey one of under 8 bits."""
    bits = int(file.tags(1, "IMAGE_STRUCTURE").get("NBITS", 8))
    if file.colorinterp[0].name == "palette":
        colours = np.zeros((65536, 3), np.uint8)
        for index, colour in file.colormap(1).items():
            colours[index] = colour[:3]
        return colours
    return np.linspace([0] * 3, [255] * 3, 2**bits, dtype=np.uint8) if bits < 8 and file.count == 1 else None


def _georeference(file: Any) -> Georeference | None:
    """None also for control points and RPCs: an affine fit to those would misplace objects."""
    if not file.crs or file.transform.is_identity:
        return None
    return Georeference(Affine(*file.transform[:6]), file.crs)
