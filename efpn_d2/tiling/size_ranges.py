"""Sharing objects out among scales by their length, so that each scale answers only for the sizes that suit it."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

_HANDOVER = 0.31  # crop sides: an object this long, midway between two scales, suits both alike
_OVERLAP = 1.25  # both scales answer within this factor of it, since they may not agree on a length


class SizeRange(NamedTuple):
    """For the longer side of an object's upright box, in the scene's pixels."""

    shortest: float = 0.0
    longest: float = math.inf

    def holds(self, lengths: np.ndarray) -> np.ndarray:
        return (lengths >= self.shortest) & (lengths <= self.longest)


def size_ranges(scales: Sequence[float], crop: int) -> dict[float, SizeRange]:
    """The range of each scale, for a model that trains on crops of this side. Together they hold every length."""
    finest_first = sorted(set(scales), reverse=True)
    handovers = [_HANDOVER * crop / math.sqrt(fine * coarse) for fine, coarse in pairwise(finest_first)]
    ends = pairwise([0.0, *handovers, math.inf])
    return {scale: SizeRange(low / _OVERLAP, high * _OVERLAP) for scale, (low, high) in zip(finest_first, ends)}
