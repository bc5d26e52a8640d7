"""How far to enlarge or shrink an image before a model sees it."""

import logging
import math

from efpn_d2.core.errors import UserError
from efpn_d2.images.geography import metres_per_pixel
from efpn_d2.images.resolution import AS_IT_IS, resampling_into
from efpn_d2.images.source import ImageSource
from efpn_d2.inference.prediction import require_georeference
from efpn_d2.inference.settings import ModelSettings

logger = logging.getLogger(__name__)

_FAR_TOO_COARSE = 4  # times the model's coarsest pixels


def own_resampling(image: ImageSource, settings: ModelSettings) -> tuple[float, float]:
    """To the model's resolution, where both are known."""
    if not (any(settings.resolutions) and image.georeference and image.georeference.has_metres):
        return AS_IT_IS
    metres = metres_per_pixel(image.georeference, image.width, image.height)
    return resampling_into(metres, settings.resolutions, settings.enlarging)


def default_resampling(image: ImageSource, settings: ModelSettings, name: object) -> tuple[float, float]:
    """`own_resampling`, which is logged. An image far too coarse to hold the model's objects is refused."""
    zoom = own_resampling(image, settings)
    if zoom == AS_IT_IS:
        return zoom
    assert image.georeference is not None
    own = math.sqrt(math.prod(metres_per_pixel(image.georeference, image.width, image.height)))
    if own > _FAR_TOO_COARSE * max(settings.resolutions):
        known = " to ".join(f"{end:g}" for end in settings.resolutions)
        raise UserError(
            f"{name} has pixels of {own:.3g} m, far too coarse for a model of {known} m. To insist, give --resolution."
        )
    logger.info("%s: resampling from %.3g m to the model's %.3g m.", name, own, own / math.sqrt(math.prod(zoom)))
    return zoom


def asked_resampling(image: ImageSource, resolution: float, name: object) -> tuple[float, float]:
    """To the user's `resolution`; none if that is 0."""
    if not resolution:
        return AS_IT_IS
    georeference = require_georeference(image.georeference, name, "resampling to a resolution")
    across, down = metres_per_pixel(georeference, image.width, image.height)
    return across / resolution, down / resolution
