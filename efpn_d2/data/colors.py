"""Varying the colours of a training sample."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageEnhance

_GREY_SPREAD = 2  # between a pixel's bands, which JPEG may not keep equal
_SAMPLING_STEP = 8


@dataclass(frozen=True)
class ColorChanges:
    """The settings of EFPN.AUGMENT.

    Attributes:
        jitter: brightness, contrast and saturation vary by up to this share.
        band_shuffle: the share of samples whose three bands change places.
        grey_inversion: the share of grey samples that are made negatives.
    """

    jitter: float
    band_shuffle: float
    grey_inversion: float

    def apply(self, rgb: np.ndarray, random: np.random.Generator) -> np.ndarray:
        grey = _is_grey(rgb)
        if self.jitter:
            image = Image.fromarray(rgb)
            for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
                image = enhancer(image).enhance(1 + random.uniform(-self.jitter, self.jitter))
            rgb = np.asarray(image)
        if random.random() < self.band_shuffle:
            rgb = rgb[..., random.permutation(3)]
        # In a thermal image the same object is brighter than the ground at one hour, and darker at another.
        if random.random() < self.grey_inversion and grey:
            rgb = 255 - rgb
        return rgb


def _is_grey(rgb: np.ndarray) -> bool:
    """By most of its pixels, since the padding of a crop is not."""
    return bool(np.median(np.ptp(rgb[::_SAMPLING_STEP, ::_SAMPLING_STEP], axis=2)) <= _GREY_SPREAD)
