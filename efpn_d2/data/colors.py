"""Varying the colours of a training sample."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

from efpn_d2.images.bands import through_pillow

_GREY_SPREAD = 2  # between a pixel's bands, which JPEG may not keep equal
_SAMPLING_STEP = 8
_BLUR_RADII = (0.4, 1.3)  # pixels


@dataclass(frozen=True)
class ColorChanges:
    """The settings of EFPN.AUGMENT.

    Attributes:
        jitter: brightness, contrast and saturation vary by up to this share.
        band_shuffle: the share of samples whose first three bands change places.
        grey_inversion: the share of grey samples that are made negatives.
        tint: all bands' gamma varies by up to this share, and each band's own by a third of it.
        greying: the share of samples that lose their colour.
        blur: the share of samples that are blurred, as by a poorer lens or an enlargement.
    """

    jitter: float
    band_shuffle: float
    grey_inversion: float
    tint: float = 0.0
    greying: float = 0.0
    blur: float = 0.0

    def apply(self, pixels: np.ndarray, random: np.random.Generator) -> np.ndarray:
        grey = is_grey(pixels)
        if self.jitter:
            factors = 1 + random.uniform(-self.jitter, self.jitter, 3)
            pixels = through_pillow(pixels, partial(_enhanced, factors))
        if random.random() < self.band_shuffle:
            pixels = pixels[..., [*random.permutation(3), *range(3, pixels.shape[2])]]
        # In a thermal image the same object is brighter than the ground at one hour, and darker at another.
        if random.random() < self.grey_inversion and grey:
            pixels = 255 - pixels
        if self.tint:
            pixels = _tinted(pixels, self.tint, random)
        if random.random() < self.greying:
            pixels = through_pillow(pixels, lambda image: image.convert("L").convert(image.mode))
        if random.random() < self.blur:
            blurring = ImageFilter.GaussianBlur(random.uniform(*_BLUR_RADII))
            pixels = through_pillow(pixels, lambda image: image.filter(blurring))
        return pixels


def _enhanced(factors: np.ndarray, image: Image.Image) -> Image.Image:
    for enhancer, factor in zip((ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color), factors.tolist()):
        image = enhancer(image).enhance(factor)
    return image


def _tinted(pixels: np.ndarray, strength: float, random: np.random.Generator) -> np.ndarray:
    bands = pixels.shape[2]
    gammas = (1 + strength) ** (random.uniform(-1, 1) + random.uniform(-1, 1, bands) / 3)
    curves = (255 * np.linspace(0, 1, 256) ** gammas[:, None]).round().astype(np.uint8)  # (bands, 256)
    return np.dstack([curves[band].take(pixels[..., band]) for band in range(bands)])


def is_grey(pixels: np.ndarray) -> bool:
    """By most of its pixels, since the padding of a crop is not."""
    return bool(np.median(np.ptp(pixels[::_SAMPLING_STEP, ::_SAMPLING_STEP], axis=2)) <= _GREY_SPREAD)
