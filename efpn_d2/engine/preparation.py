"""Completing a config from the data, or from the run that it continues, before anything is built."""

import logging
import secrets
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist
from detectron2.config import CfgNode
from detectron2.utils import comm

from efpn_d2.config.checks import check_config
from efpn_d2.config.datasets import evaluation_data, training_data
from efpn_d2.config.loading import get_value, set_value
from efpn_d2.errors import UserError
from efpn_d2.hardware import pick_device

logger = logging.getLogger(__name__)
T = TypeVar("T")

# Settings that the weights depend on. These come from the trained model, never from the config file.
TRAINED_KEYS = (
    "EFPN.CLASSES",
    "MODEL.ROI_HEADS.NUM_CLASSES",
    "MODEL.RETINANET.NUM_CLASSES",
    "MODEL.ANCHOR_GENERATOR.SIZES",
    "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS",
    "MODEL.ANCHOR_GENERATOR.OFFSET",
    "MODEL.GUIDED_ANCHORING.SIGMA",
    "MODEL.GUIDED_ANCHORING.SHAPES_FROM_ANCHORS",
    "MODEL.AERIAL_HEADS.ROI_CANONICAL_SIZE",
    "MODEL.EFPN.DILATIONS",
    "MODEL.RESNETS.STRIDE_IN_1X1",
    "MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS",
    "MODEL.RPN.BBOX_REG_WEIGHTS",
    "MODEL.PIXEL_MEAN",
    "MODEL.PIXEL_STD",
    "INPUT.FORMAT",
)


def on_main_rank(work: Callable[[], T]) -> T:
    """Do `work` once, and give every rank its result or its UserError."""
    outcome: T | UserError | None = None
    if comm.is_main_process():
        try:
            outcome = work()
        except UserError as error:
            outcome = error
    box: list[Any] = [outcome]
    if comm.get_world_size() > 1:
        dist.broadcast_object_list(box)
    (shared,) = box
    if isinstance(shared, UserError):
        raise shared
    return shared


def adopt_trained_settings(cfg: CfgNode, trained: CfgNode, source: str, insisted: Iterable[str] = ()) -> None:
    """Take the classes and anchors of a trained model. Refuse if a key in `insisted` asks for others."""
    for key in TRAINED_KEYS:
        value = get_value(trained, key)
        if key in insisted and get_value(cfg, key) != value:
            raise UserError(f"{source} was trained with {key} {value}. Leave that key out, or fine-tune in a new run.")
        set_value(cfg, key, value)
    cfg.EFPN.BANDS = cfg.EFPN.BANDS or trained.EFPN.BANDS
    cfg.EFPN.CLUSTER_ANCHORS = False


def set_classes(cfg: CfgNode, classes: Sequence[str]) -> None:
    cfg.EFPN.CLASSES = list(classes)
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = cfg.MODEL.RETINANET.NUM_CLASSES = len(classes)


def complete_config(cfg: CfgNode) -> CfgNode:
    """A copy with the device, seed, classes and anchors settled. Mistakes in the datasets surface here."""
    cfg = cfg.clone()
    cfg.defrost()
    if cfg.MODEL.DEVICE == "cuda":
        cfg.MODEL.DEVICE = pick_device()
    check_config(cfg)
    if cfg.SEED < 0:
        cfg.SEED = on_main_rank(lambda: secrets.randbits(31))

    train = training_data(cfg).with_images()
    set_classes(cfg, train.classes)
    logger.info("Training on %s", train.summary())
    seen = {Path(scene.image or "").resolve() for scene in train.scenes}
    for dataset in evaluation_data(cfg):
        logger.info("Testing on %s", dataset.summary())
        if shared := sum(Path(scene.image or "").resolve() in seen for scene in dataset.scenes):
            logger.warning("%d test scenes are also training scenes, so their score flatters the model.", shared)

    if cfg.EFPN.CLUSTER_ANCHORS:
        from efpn_d2.anchors.fit import fit_anchors

        anchors = on_main_rank(lambda: fit_anchors(cfg, train))
        anchors.apply_to(cfg)
        logger.info("%s", anchors.report())
    return cfg
