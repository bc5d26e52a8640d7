"""What every image offers; the kind that is held in memory; and the kind that EXIF turns."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property, reduce
from typing import Self

import numpy as np
from PIL import Image

from efpn_d2.core.affine import Box, Flips, Size, Window
from efpn_d2.core.errors import UserError
from efpn_d2.images.bands import AS_STORED, Rendering, choose_bands, through_pillow
from efpn_d2.images.geography import Georeference
from efpn_d2.images.stretch import Stretch, sample_scene

MAX_PIXELS_IN_MEMORY = 2_000_000_000
MAX_PIXELS = 1_000_000_000_000


def valid_and_finite(valid: np.ndarray | None, pixels: np.ndarray) -> np.ndarray | None:
    """The mask `valid`, less the pixels that are NaN or infinite. None stands for every pixel."""
    if pixels.dtype.kind != "f":
        return valid
    finite = reduce(np.logical_and, np.isfinite(pixels).transpose(2, 0, 1))  # far quicker than `all` over three
    return finite if valid is None else finite & valid


def is_blank(pixels: np.ndarray) -> bool:
    """Of one colour: nodata, or the undeclared fill around a mosaic. For real ground, the first row settles it."""
    first_row = pixels[0]
    return bool((first_row == first_row[0]).all() and (pixels == first_row).all())


def enclosing(box: Box) -> Window:
    """The whole pixels that `box` touches."""
    x0, y0, x1, y1 = (round(value, 6) for value in box)
    return math.floor(x0), math.floor(y0), math.ceil(x1), math.ceil(y1)


def resize(pixels: np.ndarray, box: Box, size: Size) -> np.ndarray:
    """`box` at `size`, from the `pixels` of the window that encloses it."""
    (left, top, *_), (height, width) = enclosing(box), pixels.shape[:2]
    x0, y0, x1, y1 = np.clip(np.subtract(box, [left, top] * 2), 0, [width, height] * 2).tolist()
    if (x0, y0, x1, y1) == (0, 0, *size) and size == (width, height):
        return pixels
    return through_pillow(pixels, lambda image: image.resize(size, Image.Resampling.BILINEAR, (x0, y0, x1, y1)))


class ImageSource(ABC):
    """An image of any depth and band count, read in 8 bits: as RGB, or else as the bands that were asked for."""

    width: int
    height: int
    georeference: Georeference | None = None
    bands: Sequence[int] = (1, 2, 3)  # those that are read, from 1
    band_count = 3
    sequential = True  # whether reading any window means decoding the whole image

    @abstractmethod
    def read(self, window: Box, size: Size) -> np.ndarray:
        """The pixels of `window`, resized to `size`: (height, width, bands)."""

    def read_sharply(self, window: Window, size: Size) -> np.ndarray:
        """`read`, but with less blur where it enlarges."""
        own_size = window[2] - window[0], window[3] - window[1]
        if math.prod(size) <= math.prod(own_size):
            return self.read(window, size)
        return through_pillow(self.read(window, own_size), lambda image: image.resize(size, Image.Resampling.LANCZOS))

    @property
    def stretch(self) -> Stretch | None:
        """What brings its values to 8 bits; None if they have 8 already."""
        return None

    def close(self) -> None:  # noqa: B027
        pass

    def _rendered(self, pixels: np.ndarray, valid: np.ndarray | None, box: Box, size: Size) -> np.ndarray:
        """`resize`, in 8 bits and with black for the pixels that are not `valid`."""
        if valid is not None and not valid.any():
            return np.zeros((size[1], size[0], pixels.shape[2]), np.uint8)
        if stretch := self.stretch:
            pixels = stretch.apply(pixels)
        if valid is not None and not valid.all():
            pixels = pixels * valid[..., None]
        return resize(pixels, box, size)

    def overview(self, longest_side: int, window: Window | None = None) -> np.ndarray:
        """The image, or a `window` of it, as RGB."""
        x0, y0, x1, y1 = window = window or (0, 0, self.width, self.height)
        zoom = min(1, longest_side / max(x1 - x0, y1 - y0))
        size = max(1, round((x1 - x0) * zoom)), max(1, round((y1 - y0) * zoom))
        return self.read(window, size)[..., :3]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class ArrayImage(ImageSource):
    """Pixels in memory: (height, width) or (height, width, bands), in RGB order.

    `valid` marks the pixels that hold data. Any that are not finite hold none.
    """

    def __init__(self, pixels: np.ndarray, rendering: Rendering = AS_STORED, valid: np.ndarray | None = None) -> None:
        if pixels.ndim not in (2, 3) or pixels.size == 0 or pixels.dtype.kind not in "buif":
            raise UserError(f"An image must be (height, width, bands) numbers, not {pixels.dtype} {pixels.shape}.")
        pixels = np.atleast_3d(pixels)
        self.height, self.width, count = pixels.shape
        if count > max(4, len(rendering.bands), min(self.height, self.width)):
            raise UserError(f"An image must be (height, width, bands), and {pixels.shape} seems to have bands first.")
        self.bands = choose_bands(count, rendering.bands)
        chosen = [band - 1 for band in self.bands]
        pixels = pixels[..., : len(chosen)] if chosen == list(range(len(chosen))) else pixels[..., chosen]
        self.pixels, self.valid, self.value_range = pixels, valid_and_finite(valid, pixels), rendering.value_range

    @cached_property
    def stretch(self) -> Stretch | None:
        if self.pixels.dtype == np.uint8:
            return None
        if self.value_range:
            return Stretch.given(self.value_range)
        pixels, valid = sample_scene(self._read_raw, self.width, self.height)
        if self.valid is not None and not valid.any():  # the data lies between the samples
            pixels, valid = self.pixels, self.valid
        return Stretch.fit(pixels, valid)

    def read(self, window: Box, size: Size) -> np.ndarray:
        pixels, valid = self._read_raw(enclosing(window))
        return self._rendered(pixels, valid, window, size)

    def _read_raw(self, window: Window) -> tuple[np.ndarray, np.ndarray | None]:
        x0, y0, x1, y1 = window
        return self.pixels[y0:y1, x0:x1], None if self.valid is None else self.valid[y0:y1, x0:x1]


class TurnedImage(ImageSource):
    """A stored image as viewers show it, after the `flips` that its EXIF orientation asks for."""

    def __init__(self, stored: ImageSource, flips: Flips) -> None:
        self.stored, self.flips, self.sequential = stored, flips, stored.sequential
        self.bands, self.band_count = stored.bands, stored.band_count
        self.width, self.height = flips.of_size((stored.width, stored.height))
        self._to_stored = flips.of_points((stored.width, stored.height)).inverse()

    @property
    def stretch(self) -> Stretch | None:
        return self.stored.stretch

    def read(self, window: Box, size: Size) -> np.ndarray:
        pixels = self.stored.read(self._stored_window(window), self.flips.of_size(size))
        return self.flips.of_pixels(pixels)

    def close(self) -> None:
        self.stored.close()

    def _stored_window(self, window: Box) -> Box:
        ends = self._to_stored(np.reshape(window, (2, 2)))
        x0, y0, x1, y1 = np.sort(ends, axis=0).ravel().tolist()
        return x0, y0, x1, y1
