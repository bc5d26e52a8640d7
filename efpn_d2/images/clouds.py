"""Telling clouds from bright ground, well enough to keep them out of a scene's stretch.

Roofs, ships and cars come with small, sharp highlights about as bright as themselves. A cloud is broad, has no
such highlights, and is far brighter than those of the ground. Every array here is (height, width).
"""

from functools import reduce

import numpy as np

_DETAIL_REACH = 2  # pixels, from a highlight to its darker surroundings
_BROAD_SIDE = 8  # pixels
_HIGHLIGHT_SHARE = 0.25  # of its own brightness, by which a highlight stands above its surroundings
_WHITE_PERCENTILE = 95  # of the highlights
_CLOUD_CONTRAST, _WISP_CONTRAST = 2.2, 1.2  # times that white
_LEAST_CLOUD_SHARE, _LEAST_CLEAR_SHARE = 0.004, 0.5


def find_clouds(brightness: np.ndarray, ground: np.ndarray, step: int) -> np.ndarray:
    """Mark the clouds, with their fringes, among every `step`th pixel. `ground` marks the candidates among those."""
    no_clouds = np.zeros_like(ground)
    sampled = brightness[::step, ::step]
    level = np.where(ground, sampled - np.percentile(sampled[ground], 0.5), 0).clip(0)  # above the ground's black
    side = max(3, round(_BROAD_SIDE / step))
    broad = _opened(level, side)  # the picture without its small bright details

    # A cloud's own edge can be sharp, so highlights count only away from the brightest broad patches.
    brightest = broad > np.percentile(level[ground], 99.7) / 2
    elsewhere = ground & ~_greatest_nearby(brightest, 2 * side + 1)
    if not elsewhere.any():
        return no_clouds
    detail = _fine_detail(brightness, step)
    sharp = elsewhere & (detail > _HIGHLIGHT_SHARE * level)
    highlights = sharp & (detail >= np.median(detail[sharp])) if sharp.any() else elsewhere
    white = max(np.percentile(level[highlights], _WHITE_PERCENTILE), np.percentile(level[elsewhere], 75))

    if (broad > _CLOUD_CONTRAST * white).sum() < _LEAST_CLOUD_SHARE * ground.sum():
        return no_clouds
    clouds = _greatest_nearby(broad > _WISP_CONTRAST * white, side + 2)
    return clouds if (ground & ~clouds).sum() > _LEAST_CLEAR_SHARE * ground.sum() else no_clouds


def _opened(values: np.ndarray, side: int) -> np.ndarray:
    """Without the bright details that a square of this side does not fit into."""
    least_nearby = -_greatest_nearby(-values, side)
    return np.flip(_greatest_nearby(np.flip(least_nearby), side))  # flipped, since an even square is off centre


def _greatest_nearby(values: np.ndarray, side: int) -> np.ndarray:
    """In the square around each pixel."""
    height, width = values.shape
    padded = np.pad(values, (side // 2, (side - 1) // 2), "edge")
    across = reduce(np.maximum, (padded[:, start : start + width] for start in range(side)))
    return reduce(np.maximum, (across[start : start + height] for start in range(side)))


def _fine_detail(brightness: np.ndarray, step: int) -> np.ndarray:
    """At every `step`th pixel, how much brighter it is than both its neighbours, across or down."""
    height, width = brightness.shape
    padded = np.pad(brightness, _DETAIL_REACH, "edge")

    def moved(down: int, right: int) -> np.ndarray:
        return padded[_DETAIL_REACH + down :, _DETAIL_REACH + right :][:height:step, :width:step]

    across = np.maximum(moved(0, -_DETAIL_REACH), moved(0, _DETAIL_REACH))
    down = np.maximum(moved(-_DETAIL_REACH, 0), moved(_DETAIL_REACH, 0))
    return np.nan_to_num(moved(0, 0) - np.minimum(across, down))
