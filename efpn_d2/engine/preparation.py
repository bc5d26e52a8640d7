"""Completing a config from the data, the weights, or the run that it continues, before anything is built."""

import logging
import secrets
from collections.abc import Sequence
from pathlib import Path

from detectron2.config import CfgNode

from efpn_d2.anchors.fit import fit_anchors
from efpn_d2.config.checks import check_config
from efpn_d2.config.loading import set_values, settle_device, thawed
from efpn_d2.core.dataset import Dataset, class_key
from efpn_d2.core.errors import UserError, suggestion
from efpn_d2.core.settings import AUTO, flatten
from efpn_d2.data.contrast import keeps_its_contrast
from efpn_d2.data.datasets import classes_in_data, evaluation_data, training_data, training_parts
from efpn_d2.data.identity import count_shared_images
from efpn_d2.data.imagery import describe_imagery, settle_imagery
from efpn_d2.data.radar import is_radar
from efpn_d2.data.scales import settle_scales
from efpn_d2.data.schedule import steps_for
from efpn_d2.engine.ranks import on_main_rank
from efpn_d2.images.bands import Rendering
from efpn_d2.modeling.abilities import can_be_oriented
from efpn_d2.weights.architecture import (
    has_trained_proposals,
    ignores_anchors,
    is_from_weights,
    match_trunk_and_weights,
)
from efpn_d2.weights.run_folder import RunFolder

logger = logging.getLogger(__name__)

# An empty value asks for these to be worked out, so a trained model's own stands.
FILLED_IN_KEYS = (
    "EFPN.BANDS",
    "EFPN.VALUE_RANGE",
    "EFPN.RESOLUTION",
    "EFPN.CROPS.ZOOM",
    "EFPN.TEST.SCALES",
    "EFPN.TEST.FITTED_SCALES",
    "EFPN.TEST.THRESHOLDS",
)
_OBJECTS_THAT_NEED_NO_TURNS = 1000  # fewer may need the variety more than they need to look right


def complete_config(cfg: CfgNode, run: CfgNode | None = None, users_samples: bool = False) -> CfgNode:
    """A copy with the device, seed, network, bands, resolution, classes, shape, scales, schedule and anchors settled.

    What `cfg` leaves to be worked out is taken from `run`, the config of the run in its folder, if there is one.
    `users_samples` says that the user's own loader or mapper makes the training samples.
    Faults in the data surface here.
    """
    cfg = thawed(cfg)
    settle_device(cfg, insisted=False)
    check_config(cfg)
    if cfg.MODEL.WEIGHTS and (folder := Path(cfg.MODEL.WEIGHTS).expanduser()).is_dir():
        cfg.MODEL.WEIGHTS = str(RunFolder(folder).trained_model() or folder)
    if run:
        _take_what_was_worked_out(cfg, run)
    elif changes := on_main_rank(lambda: match_trunk_and_weights(cfg)):
        set_values(cfg, changes)
        logger.info(
            "To suit the model to its weights: %s.", ", ".join(f"{key} {value}" for key, value in changes.items())
        )
    if cfg.SEED < 0:
        cfg.SEED = on_main_rank(lambda: secrets.randbits(31))

    settle_imagery(cfg, is_new_run=not run, users_samples=users_samples)
    train, fitting_scales = training_data(cfg), not cfg.EFPN.TEST.SCALES
    _fit_to(cfg, train)
    _describe_data(cfg, train)
    describe_imagery(cfg, train)
    _settle_orientation(cfg, train, users_samples)
    if not run:
        _settle_inversion(cfg, train)
        _settle_turning(cfg, train)
    if fitting_scales:
        logger.info("For objects of these sizes, scenes are read at scales %s.", cfg.EFPN.TEST.SCALES)
    if cfg.SOLVER.MAX_ITER == 0:
        cfg.SOLVER.MAX_ITER = steps_for(train, cfg.EFPN.SOLVER.BASE_STEPS)
        logger.info(
            "For this many objects, the schedule is %d steps. SOLVER.MAX_ITER sets another.", cfg.SOLVER.MAX_ITER
        )
    if cfg.EFPN.CLUSTER_ANCHORS:
        _settle_anchors(cfg, train)
    return cfg


def complete_for_testing(cfg: CfgNode) -> CfgNode:
    """A copy with the classes and scales that training gave, or would give, to this config."""
    cfg = thawed(cfg)
    if cfg.DATASETS.TRAIN and not (cfg.EFPN.CLASSES and cfg.EFPN.TEST.SCALES):
        _fit_to(cfg, training_data(cfg))
    cfg.EFPN.TEST.SCALES = cfg.EFPN.TEST.SCALES or [1.0]
    return cfg


def set_classes(cfg: CfgNode, classes: Sequence[str]) -> None:
    cfg.EFPN.CLASSES = list(classes)
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = cfg.MODEL.RETINANET.NUM_CLASSES = len(classes)


def _fit_to(cfg: CfgNode, train: Dataset) -> None:
    set_classes(cfg, train.classes)
    scales = settle_scales(cfg, train)
    if not cfg.EFPN.TEST.SCALES:
        cfg.EFPN.TEST.FITTED_SCALES = scales.test
    cfg.EFPN.TEST.SCALES, cfg.EFPN.CROPS.ZOOM = scales


def _settle_orientation(cfg: CfgNode, train: Dataset, users_samples: bool) -> None:
    known = set(map(class_key, train.classes))
    for name in map(str, cfg.EFPN.UPRIGHT_CLASSES):
        if class_key(name) not in known:
            raise UserError(f"EFPN.UPRIGHT_CLASSES: there is no class {name}.{suggestion(name, train.classes)}")
    if cfg.EFPN.ORIENTED != AUTO:
        cfg.EFPN.ORIENTED = bool(cfg.EFPN.ORIENTED)
        if cfg.EFPN.ORIENTED and not train.oriented:
            logger.warning("EFPN.ORIENTED is True, but the training labels are upright, so no angle will be learnt.")
        return
    # Code that was written for boxes may move them and leave the polygons behind.
    cfg.EFPN.ORIENTED = train.oriented and can_be_oriented(cfg) and not users_samples
    if cfg.EFPN.ORIENTED:
        logger.info("The labels are oriented, so the model is too. EFPN.ORIENTED False gives upright boxes.")
    elif train.oriented and not can_be_oriented(cfg):
        logger.info("The labels are oriented, but these heads give only upright boxes.")
    elif train.oriented:
        logger.info("The model is upright. If your loader or mapper keeps gt_polygons right, set EFPN.ORIENTED True.")


def _settle_anchors(cfg: CfgNode, train: Dataset) -> None:
    """A trained proposal stage is worth more than new anchors, unless its own are far from these objects."""
    anchors = on_main_rank(lambda: fit_anchors(cfg, train))
    if on_main_rank(lambda: has_trained_proposals(cfg)) and (ignores_anchors(cfg) or anchors.previous_ones_fit):
        cfg.EFPN.CLUSTER_ANCHORS = False
        logger.info("The anchors of %s suit these objects, and are kept.", cfg.MODEL.WEIGHTS)
    else:
        anchors.apply_to(cfg)
        logger.info("%s", anchors.report())


def _settle_inversion(cfg: CfgNode, train: Dataset) -> None:
    augment, rendering = cfg.EFPN.AUGMENT, Rendering.from_config(flatten(cfg))
    if augment.CHECK_CONTRAST and augment.GREY_INVERSION and on_main_rank(lambda: keeps_its_contrast(train, rendering)):
        augment.GREY_INVERSION = 0.0
        logger.info("The objects keep their contrast with the ground, so no sample is made a negative.")


def _settle_turning(cfg: CfgNode, train: Dataset) -> None:
    augment, rendering = cfg.EFPN.AUGMENT, Rendering.from_config(flatten(cfg))
    has_variety = sum(len(scene.labels) for scene in train.scenes) >= _OBJECTS_THAT_NEED_NO_TURNS
    if augment.CHECK_RADAR and has_variety and on_main_rank(lambda: is_radar(train, rendering)):
        augment.ROTATION, augment.QUARTER_TURNS = 0.0, False
        logger.info("The images look like radar's, so no sample is turned. EFPN.AUGMENT.CHECK_RADAR False turns them.")


def _take_what_was_worked_out(cfg: CfgNode, run: CfgNode) -> None:
    given, stored = flatten(cfg), flatten(run)
    keys = ["EFPN.HOLD_OUT", *(key for key in FILLED_IN_KEYS if not given[key])]
    if cfg.SEED < 0:
        keys.append("SEED")
    if cfg.EFPN.ORIENTED == AUTO:
        keys.append("EFPN.ORIENTED")
    if cfg.EFPN.AUGMENT.CHECK_CONTRAST and not run.EFPN.AUGMENT.GREY_INVERSION:
        keys.append("EFPN.AUGMENT.GREY_INVERSION")
    if cfg.EFPN.AUGMENT.CHECK_RADAR and not (run.EFPN.AUGMENT.ROTATION or run.EFPN.AUGMENT.QUARTER_TURNS):
        keys += ["EFPN.AUGMENT.ROTATION", "EFPN.AUGMENT.QUARTER_TURNS"]
    if cfg.EFPN.CLUSTER_ANCHORS:
        keys += ["MODEL.ANCHOR_GENERATOR.SIZES", "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS", "EFPN.CLUSTER_ANCHORS"]
    if cfg.MODEL.WEIGHTS and cfg.MODEL.WEIGHTS == run.MODEL.WEIGHTS:
        keys += [key for key in stored if is_from_weights(key, given)]
    if not cfg.EFPN.CLASSES and set(map(class_key, classes_in_data(cfg))) <= set(map(class_key, run.EFPN.CLASSES)):
        keys.append("EFPN.CLASSES")
    set_values(cfg, {key: stored[key] for key in keys})


def _describe_data(cfg: CfgNode, train: Dataset) -> None:
    for part in training_parts(cfg):
        logger.info("Training on %s", part.summary())
        if unlabelled := _never_labelled(part):
            logger.info(
                "%s does not label %s, so any there are not taught as background.", part.name, ", ".join(unlabelled)
            )
    if not cfg.EFPN.CROPS.SIZE and {(scene.source.weight, *scene.source.zoom) for scene in train.scenes} != {(1, 1, 1)}:
        logger.warning("A mix's weight and zoom have no effect on tiles. Set EFPN.CROPS.SIZE to train on crops.")
    for dataset in evaluation_data(cfg):
        logger.info("Testing on %s", dataset.summary())
        if shared := count_shared_images(dataset, train):
            logger.warning("%d test scenes are also training scenes, so their score flatters the model.", shared)


def _never_labelled(dataset: Dataset) -> list[str]:
    by_scene = {scene.labelled_classes for scene in dataset.scenes}
    return [name for name in dataset.classes if all(own is not None and class_key(name) not in own for own in by_scene)]
