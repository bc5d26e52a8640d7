"""Settings that would crash later, silently do the wrong thing, or do nothing."""

from fnmatch import fnmatchcase

from detectron2.config import CfgNode, get_cfg
from detectron2.modeling import (
    BACKBONE_REGISTRY,
    META_ARCH_REGISTRY,
    PROPOSAL_GENERATOR_REGISTRY,
    ROI_HEADS_REGISTRY,
)

from efpn_d2.core.errors import UserError
from efpn_d2.core.settings import AUTO, Rule, all_numbers, at_least, between, check, flatten, one_of, same
from efpn_d2.evaluation.protocols import PROTOCOLS
from efpn_d2.inference.settings import check_prediction_keys
from efpn_d2.modeling.abilities import can_be_oriented
from efpn_d2.modeling.hardware import PRECISIONS

_ROTATED = "Detectron2's rotated boxes. For an oriented model, keep our heads and set EFPN.ORIENTED True"
_UNSUPPORTED = {
    "RRPN": f"needs {_ROTATED}",
    "RROIHeads": f"needs {_ROTATED}",
    "RotatedAnchorGenerator": f"makes {_ROTATED}",
    "PanopticFPN": "needs masks, and labels are read as boxes",
    "SemanticSegmentor": "needs masks, and labels are read as boxes",
    "ProposalNetwork": "gives no detections to score",
}
_PART_KEYS = (
    "MODEL.META_ARCHITECTURE",
    "MODEL.PROPOSAL_GENERATOR.NAME",
    "MODEL.ROI_HEADS.NAME",
    "MODEL.ANCHOR_GENERATOR.NAME",
)
# Detectron2's keys that have no effect under our Trainer, and those that only its own loader would read.
_IGNORED = (
    "SOLVER.AMP.*",
    "SOLVER.CLIP_GRADIENTS.*",
    "TEST.AUG.*",
    "TEST.PRECISE_BN.*",
    "DATASETS.PROPOSAL_FILES_*",
    "DATASETS.PRECOMPUTED_*",
    "CUDNN_BENCHMARK",
    "FLOAT32_PRECISION",
)
_IGNORED_BY_OUR_LOADER = ("DATALOADER.*", "INPUT.CROP.*", "INPUT.MASK_FORMAT")


def _off(reason: str) -> Rule:
    return Rule(f"False: {reason}", lambda value: not value)


def _rules() -> dict[str, Rule]:
    texts = Rule("a list of names", lambda values: all(isinstance(value, str) for value in values))
    per_level = Rule(
        "one list of positive numbers, or one for each level, all the same length",
        lambda lists: len(lists) > 0 and all(all_numbers(v) and len(v) == len(lists[0]) > 0 for v in lists),
    )
    return {
        "MODEL.META_ARCHITECTURE": one_of(name for name, _ in META_ARCH_REGISTRY),
        "MODEL.BACKBONE.NAME": one_of(name for name, _ in BACKBONE_REGISTRY),
        "MODEL.PROPOSAL_GENERATOR.NAME": one_of(name for name, _ in PROPOSAL_GENERATOR_REGISTRY),
        "MODEL.ROI_HEADS.NAME": one_of(name for name, _ in ROI_HEADS_REGISTRY),
        "MODEL.RESNETS.DEPTH": one_of([18, 34, 50, 101, 152]),
        "MODEL.MASK_ON": _off("labels are read as boxes"),
        "MODEL.KEYPOINT_ON": _off("labels are read as boxes"),
        "MODEL.LOAD_PROPOSALS": _off("the model makes its own proposals for each tile"),
        "MODEL.ANCHOR_GENERATOR.SIZES": per_level,
        "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS": per_level,
        "MODEL.AERIAL_HEADS.MIN_OBJECTNESS": between(0, 1),
        "MODEL.AERIAL_HEADS.CROWD_OBJECTNESS": between(0, 1),
        "MODEL.AERIAL_HEADS.ORIENTED_NMS_THRESH_TEST": between(0, 1),
        "MODEL.AERIAL_HEADS.OBJECTNESS_SHARE_TEST": between(0, 1),
        "MODEL.EFPN.EXTRA_LEVELS": between(0, 4),
        "DATASETS.TRAIN": texts,
        "DATASETS.TEST": texts,
        "DATALOADER.NUM_WORKERS": at_least(0),
        "INPUT.FORMAT": one_of(["RGB", "BGR"]),
        "INPUT.RANDOM_FLIP": one_of(["horizontal", "vertical", "none"]),
        "INPUT.CROP.ENABLED": _off("set EFPN.CROPS.SIZE to train on crops"),
        "SOLVER.MAX_ITER": at_least(0),
        "SOLVER.IMS_PER_BATCH": at_least(1),
        "SOLVER.BASE_LR": at_least(0),
        "SOLVER.CLIP_GRADIENTS.ENABLED": _off("set EFPN.SOLVER.MAX_GRADIENT_NORM"),
        "EFPN.CLASSES": texts,
        "EFPN.ORIENTED": Rule(f"True, False or {AUTO}", lambda value: value in (None, AUTO) or type(value) is bool),
        "EFPN.PRECISION": one_of(["auto", *PRECISIONS]),
        "EFPN.TILES.MIN_VISIBLE": between(0.01, 1),
        "EFPN.TILES.BACKGROUND_SHARE": between(0, 0.99),
        "EFPN.CROPS.SIZE": Rule("0, or from 32 to 8192", lambda value: value == 0 or 32 <= value <= 8192),
        "EFPN.CROPS.ZOOM": Rule(
            "[least, most], both above 0, or empty",
            lambda ends: len(ends) in (0, 2) and all_numbers(ends) and list(ends) == sorted(ends),
        ),
        "EFPN.AUGMENT.ROTATION": between(0, 1),
        "EFPN.CROPS.MOSAIC": between(0, 1),
        "EFPN.AUGMENT.UPRIGHT_ANGLE": between(0, 45),
        "EFPN.AUGMENT.GREY_INVERSION": between(0, 1),
        "EFPN.AUGMENT.BAND_SHUFFLE": between(0, 1),
        "EFPN.AUGMENT.COLOR": between(0, 1),
        "EFPN.AUGMENT.TINT": between(0, 1),
        "EFPN.AUGMENT.GREYING": between(0, 1),
        "EFPN.AUGMENT.BLUR": between(0, 1),
        "EFPN.SOLVER.OPTIMIZER": one_of(["SGD", "AdamW"]),
        "EFPN.SOLVER.BASE_STEPS": at_least(1),
        "EFPN.SOLVER.AVERAGE_DECAY": between(0, 0.99999),
        "EFPN.SOLVER.KEEP_CHECKPOINTS": at_least(1),
        "EFPN.TEST.PROTOCOL": one_of(["", *PROTOCOLS]),
    }


def check_config(cfg: CfgNode) -> None:
    keys = flatten(cfg)
    for key in _PART_KEYS:
        if keys[key] in _UNSUPPORTED:
            raise UserError(f"{key} {keys[key]} cannot be used: it {_UNSUPPORTED[keys[key]]}.")
    check(keys, _rules())
    check_prediction_keys(keys)
    if cfg.EFPN.ORIENTED is True and not can_be_oriented(cfg):
        raise UserError("EFPN.ORIENTED True needs MODEL.META_ARCHITECTURE AerialRCNN and AerialROIHeads.")


def ignored_keys(cfg: CfgNode, our_loader: bool) -> list[str]:
    """The keys that `cfg` changes from Detectron2's defaults to no effect."""
    patterns = (*_IGNORED, *_IGNORED_BY_OUR_LOADER) if our_loader else _IGNORED
    keys = flatten(cfg)
    changed = [key for key, default in flatten(get_cfg()).items() if not same(keys.get(key, default), default)]
    ignored = [key for key in changed if any(fnmatchcase(key, pattern) for pattern in patterns)]
    return [key for key in ignored if key != "DATALOADER.NUM_WORKERS"]
