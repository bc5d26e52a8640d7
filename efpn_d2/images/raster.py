"""Images read through rasterio."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from rasterio.enums import MaskFlags, Resampling
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.windows import Window as RasterWindow

from efpn_d2.core.affine import Affine, Box, Size
from efpn_d2.core.errors import UserError
from efpn_d2.images.bands import AS_STORED, Rendering, choose_bands
from efpn_d2.images.geography import Georeference
from efpn_d2.images.references import open_checked
from efpn_d2.images.source import (
    MAX_PIXELS,
    MAX_PIXELS_IN_MEMORY,
    ArrayImage,
    ImageSource,
    enclosing,
    valid_and_finite,
)
from efpn_d2.images.stretch import Stretch, sample_scene

# These can only be decoded from the top, so a window costs as much as all the rows above it.
SEQUENTIAL_DRIVERS = frozenset({"PNG", "JPEG", "WEBP", "GIF", "BIGGIF"})
_BLOCK_CACHE_BYTES = 64 << 20
_LARGEST_WINDOW = 4096 * 4096
_LEAST_OVERVIEW = 2  # times smaller than the image
_GDAL_OPTIONS = {
    "GDAL_ERROR_ON_LIBJPEG_WARNING": True,
    "CPL_VSIL_CURL_ALLOWED_FILENAME": "none",  # which no URL is, so GDAL fetches nothing, whatever a file refers to
    "GDAL_DISABLE_READDIR_ON_OPEN": "TRUE",  # or it would take sidecars of other spellings than those we check
}


@contextmanager
def reading(path: object, cache_bytes: int = _BLOCK_CACHE_BYTES) -> Iterator[None]:
    """Bound GDAL's cache, which would take 5% of the machine's memory, and name the file in errors."""
    try:
        with rasterio.Env(GDAL_CACHEMAX=cache_bytes, **_GDAL_OPTIONS):
            yield
    except RasterioError as error:
        raise UserError(f"Cannot read the image {path}: {error.__cause__ or error}") from None


def open_raster(path: Path | str, *arguments: Any, **profile: Any) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", NotGeoreferencedWarning)
        return rasterio.open(path, *arguments, **profile)


class RasterImage(ImageSource):
    """Holds only the window being read, unless the format cannot be read that way."""

    def __init__(self, path: Any, rendering: Rendering = AS_STORED) -> None:
        self.path, self.value_range = path, rendering.value_range
        with self._reading():
            self.file = file = self._open()
            self.width, self.height, self.band_count = file.width, file.height, file.count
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
            flags = file.mask_flag_enums[self.bands[0] - 1]
            alpha_is_data = MaskFlags.alpha in flags and any(colours[band - 1] == "alpha" for band in self.bands)
            self.masked = MaskFlags.all_valid not in flags and not alpha_is_data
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
        return self._own_stretch()

    @cached_property
    def has_overviews(self) -> bool:
        with self._reading():
            return bool(self.file.overviews(self.bands[0]))

    def read(self, window: Box, size: Size) -> np.ndarray:
        if self.sequential:
            return self._whole().read(window, size)
        if self._is_shrunk_by_gdal(window, size):
            return self._rendered(*self._read_raw(window, size), (0, 0, *size), size)
        return self._rendered(*self._read_raw(enclosing(window)), window, size)

    def close(self) -> None:
        self.file.close()
        self._decoded = None

    def _open(self) -> Any:
        return open_checked(self.path)

    def _reading(self, cache_bytes: int = _BLOCK_CACHE_BYTES) -> AbstractContextManager[None]:
        return reading(self.path, cache_bytes)

    def _own_stretch(self) -> Stretch:
        return _scene_stretch(self.path.absolute(), self.path.stat().st_mtime_ns, tuple(self.bands))

    def _is_shrunk_by_gdal(self, window: Box, size: Size) -> bool:
        """Resizing as other images do gives the same detections in any format, so GDAL's must gain much."""
        width, height = window[2] - window[0], window[3] - window[1]
        far_smaller = min(width / size[0], height / size[1]) >= _LEAST_OVERVIEW
        return width * height > _LARGEST_WINDOW or (far_smaller and self.has_overviews)

    def _whole(self) -> ArrayImage:
        if self._decoded is None:
            pixels, valid = self._read_raw((0, 0, self.width, self.height))
            self._decoded = ArrayImage(pixels, Rendering(tuple(range(1, len(self.bands) + 1)), self.value_range), valid)
        return self._decoded

    def _read_raw(self, window: Box, size: Size | None = None) -> tuple[np.ndarray, np.ndarray | None]:
        """The chosen bands in the file's own type, and which pixels hold data (None: all)."""
        x0, y0, x1, y1 = window
        width, height = size or (int(x1 - x0), int(y1 - y0))
        where = RasterWindow(x0, y0, x1 - x0, y1 - y0)
        pixels = np.empty((height, width, len(self.bands)), self.file.dtypes[self.bands[0] - 1])
        # A striped file needs a whole band of rows cached, or each tile across decodes them again.
        row_bytes = 0 if self.sequential else self.file.block_shapes[0][1] * self.file.count * pixels.itemsize
        with self._reading(_BLOCK_CACHE_BYTES + row_bytes * min(int(y1 - y0), 2048)):
            resampling = Resampling.bilinear if self.palette is None else Resampling.nearest
            self.file.read(self.bands, out=pixels.transpose(2, 0, 1), window=where, resampling=resampling)
            valid = None
            if self.masked:
                shape = len(self.bands), height, width
                valid = self.file.read_masks(self.bands, out_shape=shape, window=where).any(axis=0)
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
