"""Laying clustered scales on the levels of a pyramid, the same number on each."""

from collections.abc import Sequence

import numpy as np

_ALIKE = 1.1  # scales closer than this are one scale
# The least scale on any level but the finest. Clusters crowd among the small objects, and dealing them out
# evenly would have those proposed from cells too coarse to place them.
_MIN_STRIDES = 6
_WIDEST_REACH = 2
_WORTHWHILE_FIT = 0.05


def lay_on_levels(scales: np.ndarray, box_scales: np.ndarray, strides: Sequence[int]) -> list[list[float]]:
    """Put each distinct scale on the level for its size, and fill the places left over to serve `box_scales`."""
    chosen: list[float] = []
    for scale in np.sort(scales).tolist():
        if not chosen or scale > chosen[-1] * _ALIKE:
            chosen.append(scale)
    # Clusters follow the many small objects, and would leave a rare large class with no anchor near its size.
    while chosen[-1] * _WIDEST_REACH < np.quantile(box_scales, 0.999):
        chosen.append(chosen[-1] * _WIDEST_REACH)
    per_level = int(np.bincount(_level_of(chosen, strides)).max())

    quantiles = np.quantile(box_scales, np.linspace(0.005, 0.995, 199))
    filled = _fill(chosen, per_level, strides, quantiles)
    # Boxes spread evenly over many sizes have an early elbow, and wide gaps between its scales.
    denser = _fill(chosen, per_level + 1, strides, quantiles)
    if _fit(denser, quantiles) > _fit(filled, quantiles) + _WORTHWHILE_FIT:
        filled = denser
    return np.reshape(sorted(filled), (len(strides), -1)).round(1).tolist()


def _level_of(scales: Sequence[float] | np.ndarray, strides: Sequence[int]) -> np.ndarray:
    return np.searchsorted(_MIN_STRIDES * np.array(strides[1:]), scales, side="right")


def _fill(scales: list[float], per_level: int, strides: Sequence[int], box_scales: np.ndarray) -> list[float]:
    """Where no box gains by any option, the one furthest from the other scales is taken."""
    scales = list(scales)
    for level, stride in enumerate(strides):
        spread = _MIN_STRIDES * stride * np.geomspace(1, 2, per_level + 2)[1:-1]
        options = [*spread, *box_scales[_level_of(box_scales, strides) == level]]
        while (_level_of(scales, strides) == level).sum() < per_level:
            merits = [(_fit([*scales, option], box_scales), -_fit(scales, np.array([option]))) for option in options]
            scales.append(float(options[merits.index(max(merits))]))
    return scales


def _fit(scales: list[float], box_scales: np.ndarray) -> float:
    """The mean best IoU, were every box and anchor square."""
    return float(np.exp(-2 * np.abs(np.log(box_scales[:, None] / scales)).min(axis=1)).mean())
