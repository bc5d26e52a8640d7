"""Bringing an image to the resolution on the ground that a model was trained at."""

import math
from collections.abc import Sequence

AS_IT_IS = (1.0, 1.0)
_NEAR_ENOUGH = 0.05


def resampling_into(
    metres: tuple[float, float], resolutions: Sequence[float], enlarging: float = 1
) -> tuple[float, float]:
    """The zoom, across and down, that makes pixels of these `metres` square, and within the range of `resolutions`.

    Within that range they are made finer by up to `enlarging`, for the sake of the smallest objects.
    A change of a few percent would only blur, and is not made. Nor is any if there are no `resolutions`, or they are 0.
    """
    if not any(resolutions):
        return AS_IT_IS
    target = min(max(math.sqrt(math.prod(metres)) / enlarging, min(resolutions)), max(resolutions))
    across, down = metres[0] / target, metres[1] / target
    return AS_IT_IS if max(abs(across - 1), abs(down - 1)) < _NEAR_ENOUGH else (across, down)
