"""Varying the colours of a training sample."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from PIL import Image, ImageEnhance

from efpn_d2.images.bands import through_pillow

_GREY_SPREAD = 2  # between a pixel's bands, which JPEG may not keep equal
_SAMPLING_STEP = 8


@dataclass(frozen=True)
class ColorChanges:
    """The settings of EFPN.AUGMENT.

    Attributes:
        jitter: brightness, contrast and saturation vary by up to this share.
        band_shuffle: the share of samples whose first three bands change places.
        grey_inversion: the share of grey samples that are made negatives.
    """

    jitter: float
    band_shuffle: float
    grey_inversion: float

    def apply(self, pixels: np.ndarray, random: np.random.Generator) -> np.ndarray:
        grey = _is_grey(pixels)
        if self.jitter:
            factors = 1 + random.uniform(-self.jitter, self.jitter, 3)
            pixels = through_pillow(pixels, partial(_enhanced, factors))
        if random.random() < self.band_shuffle:
            pixels = pixels[..., [*random.permutation(3), *range(3, pixels.shape[2])]]
        # In a thermal image the same object is brighter than the ground at one hour, and darker at another.
        if random.random() < self.grey_inversion and grey:
            pixels = 255 - pixels
        return pixels


def _enhanced(factors: np.ndarray, image: Image.Image) -> Image.Image:
    for enhancer, factor in zip((ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color), factors.tolist()):
        image = enhancer(image).enhance(factor)
    return image


def _is_grey(pixels: np.ndarray) -> bool:
    """By most of its pixels, since the padding of a crop is not."""
    return bool(np.median(np.ptp(pixels[::_SAMPLING_STEP, ::_SAMPLING_STEP], axis=2)) <= _GREY_SPREAD)
