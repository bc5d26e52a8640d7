"""Working out from a weights file which trunk it fits."""

import re
from collections.abc import Mapping
from typing import Any

from detectron2.config import CfgNode
from torch import Tensor

from efpn_d2.config.loading import PACKAGED_CONFIGS, config_chain
from efpn_d2.core.errors import UserError
from efpn_d2.core.settings import flatten
from efpn_d2.modeling.trunks import RESNET, TIMM_PREFIX, import_timm
from efpn_d2.weights.layouts import STEM, find_resnet
from efpn_d2.weights.reading import Weights, read_weights

_RESNET_KEYS = ("DEPTH", "NUM_GROUPS", "WIDTH_PER_GROUP", "STEM_OUT_CHANNELS", "RES2_OUT_CHANNELS", "STRIDE_IN_1X1")
_TRUNK_KEYS = ("MODEL.EFPN.TRUNK", *(f"MODEL.RESNETS.{name}" for name in _RESNET_KEYS))
# These change which tensors a pyramid has. With other values, a fine-tuned model would lose all of its pyramid.
_PYRAMID_KEYS = ("MODEL.EFPN.NORM", "MODEL.EFPN.BRANCH_CHANNELS")
KEYS_FROM_WEIGHTS = (*_TRUNK_KEYS, *_PYRAMID_KEYS)
# By whether its blocks are bottlenecks, and how many of them res4 has.
_DEPTHS = {(False, 2): 18, (False, 6): 34, (True, 6): 50, (True, 23): 101, (True, 36): 152}
_PLAIN_TIMM_RESNET = re.compile(r"timm/(resnet(18|34|50|101|152)|resnext\d+_\d+x\d+d|wide_resnet\d+_2)(\..*)?")


def match_trunk_and_weights(cfg: CfgNode) -> dict[str, Any]:
    """The changes that make the trunk and MODEL.WEIGHTS suit each other. Whichever the user chose leads."""
    trunk, source = cfg.MODEL.EFPN.TRUNK, cfg.MODEL.WEIGHTS
    if not source:
        return {}
    if source in _weights_of_base_configs():
        changes = {"MODEL.WEIGHTS": _hub_name(trunk)} if trunk.startswith(TIMM_PREFIX) else {}
    elif source.startswith(TIMM_PREFIX) and not (trunk == RESNET and _PLAIN_TIMM_RESNET.fullmatch(source)):
        changes = {"MODEL.EFPN.TRUNK": source}
    else:
        weights = read_weights(source)
        changes = (trunk_settings(weights) if trunk == RESNET else {}) | _pyramid_settings(weights, cfg)
    current = flatten(cfg)
    return {key: value for key, value in changes.items() if value != current[key]}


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


def _pyramid_settings(weights: Weights, cfg: CfgNode) -> dict[str, Any]:
    """Those of one of our models, if its pyramid is as wide as the config's."""
    if not weights.config or weights.config.MODEL.EFPN.OUT_CHANNELS != cfg.MODEL.EFPN.OUT_CHANNELS:
        return {}
    stored = flatten(weights.config)
    return {key: stored[key] for key in _PYRAMID_KEYS}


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


def _weights_of_base_configs() -> set[str]:
    chains = map(config_chain, PACKAGED_CONFIGS.glob("Base-*.yaml"))
    return {settings["MODEL.WEIGHTS"] for chain in chains for _, settings in chain}


def _hub_name(trunk: str) -> str:
    try:
        published = import_timm().get_pretrained_cfg(trunk.removeprefix(TIMM_PREFIX))
    except RuntimeError as error:
        raise UserError(f"MODEL.EFPN.TRUNK: {error}") from None
    if not (published and published.hf_hub_id):
        raise UserError(f'timm has no weights for {trunk}. Check its name, or give MODEL.WEIGHTS a file or "".')
    return str(published.hf_hub_id)
