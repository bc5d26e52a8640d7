"""Fitting a run to its training images: their bands, and their resolution on the ground."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import numpy as np
from detectron2.config import CfgNode

from efpn_d2.core.dataset import Dataset
from efpn_d2.core.errors import UserError
from efpn_d2.core.settings import flatten
from efpn_d2.data.datasets import evaluation_data, training_parts
from efpn_d2.data.view import FURTHER_BANDS_MEAN
from efpn_d2.images.bands import Rendering
from efpn_d2.images.opening import open_image
from efpn_d2.images.survey import bands_in_all, facts_of

logger = logging.getLogger(__name__)


def settle_imagery(cfg: CfgNode, is_new_run: bool, users_samples: bool) -> None:
    """A run that resumes keeps what it had. Users' own loaders and mappers were written for three bands."""
    if is_new_run:
        settle_resolution(cfg)
        cfg.EFPN.BANDS = cfg.EFPN.BANDS or ([] if users_samples else bands_in_all(_paths(training_parts(cfg))))
    _refuse_images_without_the_bands(cfg)

    model = cfg.MODEL
    channels = Rendering.from_config(flatten(cfg)).channels
    if len(model.PIXEL_MEAN) != channels:
        model.PIXEL_MEAN = [*model.PIXEL_MEAN[:3], *[float(FURTHER_BANDS_MEAN)] * (channels - 3)]
        model.PIXEL_STD = [*model.PIXEL_STD[:3], *[round(fmean(model.PIXEL_STD[:3]), 3)] * (channels - 3)]
        model.BACKBONE.FREEZE_AT = 0  # the first layers must learn what the further bands mean


def settle_resolution(cfg: CfgNode) -> None:
    """An empty EFPN.RESOLUTION becomes that of the median object in a georeferenced scene."""
    if cfg.EFPN.RESOLUTION:
        return
    scenes = [scene for part in training_parts(cfg) for scene in part.scenes if scene.image and len(scene.labels)]
    placed = [
        (metres, len(scene.labels)) for scene in scenes if scene.image and (metres := facts_of(scene.image).metres)
    ]
    if placed:
        of_objects = np.repeat([math.sqrt(math.prod(metres)) for metres, _ in placed], [count for _, count in placed])
        cfg.EFPN.RESOLUTION = [float(f"{np.quantile(of_objects, 0.5, method='lower'):.3g}")]


def describe_imagery(cfg: CfgNode, train: Dataset) -> None:
    rendering, paths = Rendering.from_config(flatten(cfg)), _paths([train])
    if any(cfg.EFPN.RESOLUTION):
        metres = " to ".join(f"{end:g}" for end in cfg.EFPN.RESOLUTION)
        logger.info("Georeferenced scenes are read at %s m a pixel, in training and in prediction.", metres)
    if rendering.bands:
        logger.info("The model reads bands %s.", ", ".join(map(str, rendering.bands)))
    if deep := next((path for path in paths if facts_of(path).is_deep), None):
        with open_image(deep, rendering) as image:
            whose = (
                "Every image is" if rendering.value_range else f"Each image is stretched by its own values. {deep} is"
            )
            logger.info("%s read with %s as black to white.", whose, image.stretch)


def _refuse_images_without_the_bands(cfg: CfgNode) -> None:
    """Now, and not in mid-run. A PNG may have a fourth band, which only opening it would tell."""
    highest = max(cfg.EFPN.BANDS, default=0)
    for path in _paths([*training_parts(cfg), *evaluation_data(cfg)]) if highest else []:
        if max(facts_of(path).bands) + (path.suffix.lower() == ".png") < highest:
            raise UserError(f"The model is to read bands {list(cfg.EFPN.BANDS)}, but {path} has no band {highest}.")


def _paths(datasets: Sequence[Dataset]) -> list[Path]:
    return [scene.image for dataset in datasets for scene in dataset.scenes if scene.image]
