"""Working out from a weights file which trunk it fits, and for one of ours, which whole network."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from detectron2.config import CfgNode
from torch import Tensor

from efpn_d2.config.loading import PACKAGED_CONFIGS, load_config
from efpn_d2.core.errors import UserError
from efpn_d2.core.settings import Settings, flatten, same
from efpn_d2.modeling.trunks import RESNET, TIMM_PREFIX, import_timm
from efpn_d2.weights.layouts import STEM, find_resnet
from efpn_d2.weights.reading import Weights, read_weights

_RESNET_KEYS = ("DEPTH", "NUM_GROUPS", "WIDTH_PER_GROUP", "STEM_OUT_CHANNELS", "RES2_OUT_CHANNELS", "STRIDE_IN_1X1")
_TRUNK_KEYS = ("MODEL.EFPN.TRUNK", *(f"MODEL.RESNETS.{name}" for name in _RESNET_KEYS))
# With other values of these, a pyramid of the right width would still be lost.
_PYRAMID_KEYS = ("MODEL.EFPN.NORM", "MODEL.EFPN.BRANCH_CHANNELS")
# What one of our models brings to a run that starts from it, as patterns.
_NETWORK_KEYS = (
    "MODEL.EFPN.*",
    "MODEL.RESNETS.NORM",
    "MODEL.PROPOSAL_GENERATOR.NAME",
    "MODEL.ANCHOR_GENERATOR.*",
    "MODEL.GUIDED_ANCHORING.*",
    "MODEL.*.IN_FEATURES",
    "MODEL.ROI_BOX_HEAD.*",
    "MODEL.AERIAL_HEADS.ROI_CANONICAL_SIZE",
    "MODEL.AERIAL_HEADS.REFINE",
    "EFPN.BANDS",
    "EFPN.VALUE_RANGE",
)
_OUR_PARTS = ("MODEL.META_ARCHITECTURE", "MODEL.BACKBONE.NAME", "MODEL.ROI_HEADS.NAME")
# By whether its blocks are bottlenecks, and how many of them res4 has.
_DEPTHS = {(False, 2): 18, (False, 6): 34, (True, 6): 50, (True, 23): 101, (True, 36): 152}
_PLAIN_TIMM_RESNET = re.compile(r"timm/(resnet(18|34|50|101|152)|resnext\d+_\d+x\d+d|wide_resnet\d+_2)(\..*)?")


def match_trunk_and_weights(cfg: CfgNode) -> dict[str, Any]:
    """The changes that make the trunk and MODEL.WEIGHTS suit each other. Whichever the user chose leads."""
    trunk, source = cfg.MODEL.EFPN.TRUNK, cfg.MODEL.WEIGHTS
    if not source:
        return {}
    if source in _values_in_base_configs()["MODEL.WEIGHTS"]:
        changes = {"MODEL.WEIGHTS": _hub_name(trunk)} if trunk.startswith(TIMM_PREFIX) else {}
    elif source.startswith(TIMM_PREFIX) and not (trunk == RESNET and _PLAIN_TIMM_RESNET.fullmatch(source)):
        changes = {"MODEL.EFPN.TRUNK": source}
    else:
        weights = read_weights(source)
        changes = (trunk_settings(weights) if trunk == RESNET else {}) | _network_settings(weights, cfg)
    current = flatten(cfg)
    return {key: value for key, value in changes.items() if not same(value, current[key])}


def trunk_settings(weights: Weights) -> dict[str, Any]:
    """The config values of the trunk in `weights`, as far as the file tells."""
    if weights.config:
        stored = flatten(weights.config)
        return {key: stored[key] for key in _TRUNK_KEYS}
    resnet = find_resnet(weights)
    if resnet is None:
        return {}
    values = _resnet_shape(resnet.tensors)
    if resnet.stride_in_1x1 is not None:
        values["STRIDE_IN_1X1"] = resnet.stride_in_1x1
    return {f"MODEL.RESNETS.{name}": value for name, value in values.items()}


def is_from_weights(key: str, settings: Settings) -> bool:
    """Whether `match_trunk_and_weights` may change this key."""
    is_left = _may_be_ours(settings["MODEL.WEIGHTS"]) and _is_left_to_weights(key, settings)
    return is_left or key in (*_TRUNK_KEYS, *_PYRAMID_KEYS)


def has_trained_proposals(cfg: CfgNode) -> bool:
    """Whether MODEL.WEIGHTS is one of our models, whose proposal stage this config can take over."""
    stored = read_weights(cfg.MODEL.WEIGHTS).config if _may_be_ours(cfg.MODEL.WEIGHTS) else None
    return stored is not None and same_proposals(stored, cfg)


def same_proposals(first: CfgNode, second: CfgNode) -> bool:
    if first.MODEL.PROPOSAL_GENERATOR.NAME != second.MODEL.PROPOSAL_GENERATOR.NAME:
        return False
    if ignores_anchors(first) and ignores_anchors(second):
        return bool(first.MODEL.GUIDED_ANCHORING.SIGMA == second.MODEL.GUIDED_ANCHORING.SIGMA)
    same_anchors = first.MODEL.ANCHOR_GENERATOR == second.MODEL.ANCHOR_GENERATOR
    return bool(same_anchors and ignores_anchors(first) == ignores_anchors(second))


def ignores_anchors(cfg: CfgNode) -> bool:
    """Guided Anchoring sizes its anchors by σ alone, unless it is told to take the fixed ones' shapes."""
    return (
        cfg.MODEL.PROPOSAL_GENERATOR.NAME == "GuidedAnchoringRPN" and not cfg.MODEL.GUIDED_ANCHORING.SHAPES_FROM_ANCHORS
    )


def _may_be_ours(source: str) -> bool:
    return bool(source) and not source.startswith((TIMM_PREFIX, "detectron2://"))


def _network_settings(weights: Weights, cfg: CfgNode) -> dict[str, Any]:
    """Those of one of our models, unless the config is for another kind of detector."""
    stored, given = flatten(weights.config or {}), flatten(cfg)
    if not stored:
        return {}
    is_same_kind = all(stored[key] == given[key] for key in _OUR_PARTS)
    taken = {key: stored[key] for key in stored if is_same_kind and _is_left_to_weights(key, given)}
    if (given | taken)["MODEL.EFPN.OUT_CHANNELS"] == stored["MODEL.EFPN.OUT_CHANNELS"]:
        return taken | {key: stored[key] for key in _PYRAMID_KEYS}
    return taken


def _is_left_to_weights(key: str, settings: Settings) -> bool:
    """A value that no packaged base config has is the user's, and stands."""
    is_of_network = key not in _TRUNK_KEYS and any(fnmatchcase(key, pattern) for pattern in _NETWORK_KEYS)
    return is_of_network and any(same(settings.get(key), value) for value in _values_in_base_configs().get(key, []))


def _resnet_shape(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    bottleneck = "res2.0.conv3.weight" in tensors
    blocks = sum(re.fullmatch(r"res4\.\d+\.conv1\.weight", name) is not None for name in tensors)
    if (bottleneck, blocks) not in _DEPTHS or "res2.0.conv2.weight" not in tensors:
        return {}
    width, width_per_group = tensors["res2.0.conv2.weight"].shape[:2]
    return {
        "DEPTH": _DEPTHS[bottleneck, blocks],
        "NUM_GROUPS": width // width_per_group,
        "WIDTH_PER_GROUP": width_per_group,
        "STEM_OUT_CHANNELS": len(tensors[STEM]),
        "RES2_OUT_CHANNELS": len(tensors["res2.0.conv3.weight"]) if bottleneck else width,
    }


@cache
def _values_in_base_configs() -> dict[str, list[Any]]:
    configs = [flatten(load_config(path, ["MODEL.DEVICE", "cpu"])) for path in PACKAGED_CONFIGS.glob("Base-*.yaml")]
    return {key: [config[key] for config in configs] for key in configs[0]}


def _hub_name(trunk: str) -> str:
    try:
        published = import_timm().get_pretrained_cfg(trunk.removeprefix(TIMM_PREFIX))
    except RuntimeError as error:
        raise UserError(f"MODEL.EFPN.TRUNK: {error}") from None
    if not (published and published.hf_hub_id):
        raise UserError(f'timm has no weights for {trunk}. Check its name, or give MODEL.WEIGHTS a file or "".')
    return str(published.hf_hub_id)
