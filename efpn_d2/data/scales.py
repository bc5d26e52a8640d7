"""The scales at which a model that trains on small crops should see a dataset's scenes."""

import math
from typing import NamedTuple

import numpy as np
from detectron2.config import CfgNode

from efpn_d2.core.dataset import Dataset
from efpn_d2.core.geometry import sides

_SMALL_OBJECT = 20  # pixels of √area, which are enough to learn from
_TINY_OBJECT, _ENLARGED_OBJECT = 13, 16  # those under the first are enlarged to at least the second
_LEAST_ENLARGING, _MOST_ENLARGING = 1.4, 4  # time grows with the square of it
_LONGEST_OBJECT = 1.25  # crop sides: a model finds objects a little larger than any it has seen
_LARGE_OBJECT = 0.75  # crop sides, which leaves some context
_WIDEST_STEP = 4
_ZOOM_SPREAD = (0.7, 1.4)


class Scales(NamedTuple):
    """Values for EFPN.TEST.SCALES and EFPN.CROPS.ZOOM."""

    test: list[float]
    zoom: list[float]


def settle_scales(cfg: CfgNode, dataset: Dataset) -> Scales:
    """The config's own values. An empty one follows from the other, or else from the training objects."""
    test, zoom, crop = list(cfg.EFPN.TEST.SCALES), list(cfg.EFPN.CROPS.ZOOM), cfg.EFPN.CROPS.SIZE
    if not test and crop:
        small, large = _size_range(dataset)
        coarsest = _LARGE_OBJECT * crop / large
        finest = math.sqrt(math.prod(zoom)) if zoom else _finest_scale(small, coarsest)
        steps = 0 if _fits(large * finest, crop) else math.ceil(math.log(finest / coarsest, _WIDEST_STEP))
        test = [_rounded(scale) for scale in np.geomspace(finest, coarsest, 1 + steps)]
    test = test or [1.0]
    return Scales(test, zoom or [_rounded(max(test) * factor) for factor in _ZOOM_SPREAD])


def finest_that_fits(scales: list[float], length: float, crop: int) -> float:
    """The scale at which an object of this length is to be found."""
    return max((scale for scale in scales if _fits(length * scale, crop)), default=min(scales))


def _finest_scale(small: float, coarsest: float) -> float:
    """Enlarge tiny objects. Otherwise shrink as far as the large objects need and the small ones bear."""
    if small < _TINY_OBJECT:
        return float(np.clip(_ENLARGED_OBJECT / small, _LEAST_ENLARGING, _MOST_ENLARGING))
    return min(1, max(coarsest, _SMALL_OBJECT / small))


def _size_range(dataset: Dataset) -> tuple[float, float]:
    """The √area of small objects and the length of large ones: by class, so that a rare class counts."""
    whole = dataset.all_labels()[1].whole
    sizes, classes = sides(whole.boxes), whole.classes
    by_class = [sizes[classes == label] for label in np.unique(classes)]
    small = min((np.percentile(np.sqrt(own.prod(axis=1)), 10) for own in by_class), default=_SMALL_OBJECT)
    large = max((np.percentile(own.max(axis=1), 90) for own in by_class), default=_SMALL_OBJECT)
    return float(small), float(large)


def _fits(length: float, crop: int) -> bool:
    return length <= _LONGEST_OBJECT * crop


def _rounded(scale: float) -> float:
    return float(f"{scale:.2g}")
