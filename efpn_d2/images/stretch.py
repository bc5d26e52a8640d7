"""From values of any depth to 8 bits, by the range of the ground alone: clouds and fill must not decide it.

Shapes: `pixels` is (height, width, bands), and a mask is (height, width).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from efpn_d2.core.affine import Window
from efpn_d2.images.clouds import find_clouds

# The pixels of a window in the file's own type, and which of them hold data (None: all).
ReadRaw = Callable[[Window], tuple[np.ndarray, np.ndarray | None]]

_PERCENTILES = (0.5, 99.5)
_SAMPLE_GRID, _SAMPLE_SIDE = 8, 128
_MOST_SAMPLES = 300 * 300
_FILL_SHARE = 0.002  # a fill that covers less cannot move the percentiles
_FILL_GAP = 0.1  # of the range of the other values
_FILL_PEAK = 4  # times as common as the next value
_VALUES_IN_CACHE = 1 << 15


@dataclass(frozen=True)
class Stretch:
    """Maps each band's values from `low` to `high` onto 0 to 255."""

    low: np.ndarray
    high: np.ndarray

    @classmethod
    def given(cls, value_range: Sequence[float]) -> "Stretch":
        return cls(np.full(1, value_range[0], float), np.full(1, value_range[1], float))

    @classmethod
    def fit(cls, pixels: np.ndarray, valid: np.ndarray) -> "Stretch":
        """Saturate half a percent of the ground at each end."""
        if not valid.any():
            return cls.given((0, 1))
        step = math.ceil(math.sqrt(valid.sum() / _MOST_SAMPLES))
        step = step if valid[::step, ::step].any() else 1
        with np.errstate(over="ignore", invalid="ignore"):  # nodata is often the largest float
            brightness = np.where(valid, pixels[..., :3].astype(np.float32) @ np.full(3, 1 / 3, np.float32), np.nan)
            pixels, valid = pixels[::step, ::step].astype(np.float64), valid[::step, ::step]
            ground = _without_fill(pixels, valid)
            ground = ground & ~find_clouds(brightness, ground, step)
        low, high = np.percentile(pixels[ground], _PERCENTILES, axis=0)
        flat = high <= low  # a few ships on a calm sea are under half a percent of it
        if flat.any():
            low = np.where(flat, pixels[valid].min(axis=0), low)
            high = np.where(flat, pixels[valid].max(axis=0), high)
        return cls(low, np.where(high > low, high, low + 1))

    def __str__(self) -> str:
        """The range of each band."""
        return ", ".join(dict.fromkeys(f"{low:.6g} to {high:.6g}" for low, high in zip(self.low, self.high)))

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        height, width, bands = pixels.shape
        # Along whole rows, since NumPy is slow over three bands at a time.
        by_band = self.low, 255 / (self.high - self.low)
        low, gain = (np.tile(np.broadcast_to(values, bands), width).astype(np.float32) for values in by_band)
        result = np.empty((height, width * bands), np.uint8)
        step = math.ceil(_VALUES_IN_CACHE / len(low))
        with np.errstate(over="ignore", invalid="ignore"):
            for top in range(0, height, step):
                scaled = (pixels[top : top + step].reshape(-1, len(low)) - low) * gain
                result[top : top + step] = np.where(scaled > 0, scaled, 0).clip(0, 255).round()  # NaN is black
        return result.reshape(pixels.shape)


def sample_scene(read: ReadRaw, width: int, height: int) -> tuple[np.ndarray, np.ndarray]:
    """A grid of small windows set side by side, and its mask, so that a huge scene is not read twice."""
    rows = [[read((x0, y0, x1, y1)) for x0, x1 in _sample_spans(width)] for y0, y1 in _sample_spans(height)]
    pixels = np.vstack([np.hstack([part for part, _ in row]) for row in rows])
    masks = [[np.ones(part.shape[:2], bool) if valid is None else valid for part, valid in row] for row in rows]
    return pixels, np.block(masks)


def _sample_spans(length: int) -> list[tuple[int, int]]:
    if length <= _SAMPLE_GRID * _SAMPLE_SIDE:
        return [(0, length)]
    centres = (np.arange(_SAMPLE_GRID) + 0.5) * length / _SAMPLE_GRID
    return [(start, start + _SAMPLE_SIDE) for start in (centres - _SAMPLE_SIDE / 2).astype(int).tolist()]


def _without_fill(pixels: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Undeclared nodata is one value in every band, the lowest or highest, and far from the next or far commoner."""
    grey = (pixels[..., 0] == pixels[..., 1]) & (pixels[..., 1] == pixels[..., 2])
    values, ground, least = pixels[..., 0], valid, _FILL_SHARE * valid.sum()
    for extreme in (np.min, np.min, np.max):  # a mosaic may have both -9999 and 0
        fill = ground & grey & (values == extreme(values[ground]))
        rest = values[ground & ~fill]
        if len(rest) > least and np.ptp(rest) > 0:
            is_far = abs(extreme(values[ground]) - extreme(rest)) > _FILL_GAP * np.ptp(rest)
            is_common = fill.sum() > _FILL_PEAK * (rest == extreme(rest)).sum()
            if fill.sum() > least and (is_far or is_common):
                ground = ground & ~fill
    return ground
