"""Which of an image's bands, and which of their values, become the bands of 8 bits that a model sees."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from efpn_d2.core.errors import UserError
from efpn_d2.core.settings import Settings


class Rendering(NamedTuple):
    """How to read an image. An empty field follows from the image.

    Attributes:
        bands: those to read, from 1. The first three stand for red, green and blue.
        value_range: the values that become black and white, in an image of more than 8 bits.
    """

    bands: tuple[int, ...] = ()
    value_range: tuple[float, ...] = ()

    @staticmethod
    def from_config(keys: Settings) -> "Rendering":
        return Rendering(tuple(keys["EFPN.BANDS"]), tuple(keys["EFPN.VALUE_RANGE"]))

    @property
    def channels(self) -> int:
        """How many the model gets. Fewer than three bands are repeated."""
        return max(3, len(self.bands))

    def in_order(self) -> "Rendering":
        """For pixels that this has already been applied to."""
        return Rendering(tuple(range(1, self.channels + 1)))


AS_STORED = Rendering()
MAX_BANDS = 256


def choose_bands(count: int, wanted: Sequence[int], colours: Sequence[str] = ()) -> list[int]:
    """The band for each of the model's channels, numbered from 1. `colours` is what the file calls each band."""
    if wanted:
        if max(wanted) > count:
            raise UserError(f"Band {max(wanted)} was asked for, but the image has {count}.")
        return list(wanted) if len(wanted) >= 3 else [*wanted, wanted[0], wanted[0]][:3]
    if {"red", "green", "blue"} <= set(colours):
        return [colours.index(colour) + 1 for colour in ("red", "green", "blue")]
    return [1, 2, 3] if count >= 3 else [1, 1, 1]


def channel_order(count: int, order: str) -> list[int]:
    """Indices that take channels from RGB to `order`, which is RGB or BGR, and back. Further ones stay in place."""
    return [2, 1, 0, *range(3, count)] if order == "BGR" else list(range(count))


def as_picture(pixels: np.ndarray) -> Image.Image:
    """Pillow's own way of copying a window out of a larger array is over a hundred times as slow."""
    return Image.fromarray(np.ascontiguousarray(pixels))


def through_pillow(pixels: np.ndarray, change: Callable[[Image.Image], Image.Image]) -> np.ndarray:
    """Apply `change` to (height, width, bands) bytes. Pillow would take a fourth band for alpha, so it gets three."""
    if pixels.shape[2] == 3:
        return np.asarray(change(as_picture(pixels)))
    further = (np.asarray(change(as_picture(pixels[..., band]))) for band in range(3, pixels.shape[2]))
    return np.dstack([through_pillow(pixels[..., :3], change), *further])
