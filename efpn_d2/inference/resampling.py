"""How far to enlarge or shrink an image before a model sees it."""

import logging
import math
from collections.abc import Sequence

from efpn_d2.core.errors import UserError
from efpn_d2.images.geography import metres_per_pixel
from efpn_d2.images.resolution import AS_IT_IS, resampling_into
from efpn_d2.images.source import ImageSource
from efpn_d2.inference.prediction import require_georeference

logger = logging.getLogger(__name__)

_MOST_ENLARGING = 4


def own_resampling(
    image: ImageSource, resolutions: Sequence[float], name: object, log_level: int = logging.DEBUG
) -> tuple[float, float]:
    """To the model's `resolutions`, where both are known. An image far too coarse to hold its objects is refused."""
    if not (any(resolutions) and image.georeference and image.georeference.has_metres):
        return AS_IT_IS
    metres = metres_per_pixel(image.georeference, image.width, image.height)
    zoom, own = resampling_into(metres, resolutions), math.sqrt(math.prod(metres))
    if own > _MOST_ENLARGING * max(resolutions):
        known = " to ".join(f"{end:g}" for end in resolutions)
        raise UserError(
            f"{name} has pixels of {own:.3g} m, far too coarse for a model of {known} m. "
            "If its georeference is wrong, --resolution 0 reads it as it is."
        )
    if zoom != AS_IT_IS:
        logger.log(log_level, "%s: resampling from %.3g m to the model's %.3g m.", name, own, metres[0] / zoom[0])
    return zoom


def asked_resampling(image: ImageSource, resolution: float, name: object) -> tuple[float, float]:
    """To the user's `resolution`; none if that is 0."""
    if not resolution:
        return AS_IT_IS
    georeference = require_georeference(image.georeference, name, "resampling to a resolution")
    across, down = metres_per_pixel(georeference, image.width, image.height)
    return across / resolution, down / resolution
