"""Laying clustered scales on the levels of a pyramid, the same number on each."""

from collections.abc import Sequence
from itertools import count

import numpy as np

_ALIKE = 1.1  # scales closer than this are one scale
_MIN_STRIDES = 2  # a smaller anchor falls between the cells of its level
_WIDEST_REACH = 2
_WORTHWHILE_FIT = 0.05


def lay_on_levels(scales: np.ndarray, box_scales: np.ndarray, strides: Sequence[int]) -> list[list[float]]:
    """Keep every distinct scale, and fill the places left over with those that serve `box_scales` best."""
    chosen: list[float] = []
    for scale in np.sort(scales).tolist():
        if not chosen or scale > chosen[-1] * _ALIKE:
            chosen.append(scale)
    # Clusters follow the many small objects, and would leave a rare large class with no anchor near its size.
    while chosen[-1] * _WIDEST_REACH < np.quantile(box_scales, 0.999):
        chosen.append(chosen[-1] * _WIDEST_REACH)
    per_level = next(n for n in count(1) if len(chosen) <= n * len(strides) and _suits(chosen, n, strides))

    quantiles = np.quantile(box_scales, np.linspace(0.005, 0.995, 199))
    filled = _fill(chosen, per_level, strides, quantiles)
    # Boxes spread evenly over many sizes have an early elbow, and wide gaps between its scales.
    if per_level == 1:
        denser = _fill(chosen, 2, strides, quantiles)
        filled = denser if _fit(denser, quantiles) > _fit(filled, quantiles) + _WORTHWHILE_FIT else filled
    return np.reshape(filled, (len(strides), -1)).round(1).tolist()


def _fill(scales: list[float], per_level: int, strides: Sequence[int], box_scales: np.ndarray) -> list[float]:
    while len(scales) < per_level * len(strides):
        beyond = max(2 * scales[-1], 2 * _MIN_STRIDES * strides[len(scales) // per_level])
        distinct = [scale for scale in box_scales if np.abs(np.log(scale / np.array(scales))).min() > np.log(_ALIKE)]
        options = [sorted([*scales, scale]) for scale in (beyond, *distinct)]
        scales = max((o for o in options if _suits(o, per_level, strides)), key=lambda o: _fit(o, box_scales))
    return scales


def _suits(scales: list[float], per_level: int, strides: Sequence[int]) -> bool:
    """Whether filling the levels from the finest leaves no scale too small for a coarser one."""
    return all(scale >= _MIN_STRIDES * strides[i // per_level] for i, scale in enumerate(scales) if i >= per_level)


def _fit(scales: list[float], box_scales: np.ndarray) -> float:
    """The mean best IoU, were every box and anchor square."""
    return float(np.exp(-2 * np.abs(np.log(box_scales[:, None] / scales)).min(axis=1)).mean())
