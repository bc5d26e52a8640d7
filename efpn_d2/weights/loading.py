"""Putting weights into a model, and saying what did and did not load."""

import logging
from collections.abc import Iterable, Mapping

import torch
from detectron2.config import CfgNode
from detectron2.modeling import ResNet
from torch import Tensor, nn

from efpn_d2.core.errors import UserError
from efpn_d2.core.settings import flatten, same
from efpn_d2.modeling.trunks import TimmTrunk, find_trunk
from efpn_d2.weights.architecture import same_proposals, trunk_settings
from efpn_d2.weights.classes import rows_of_shared_classes
from efpn_d2.weights.layouts import STEM, find_resnet, fit_stem, tensors_beside
from efpn_d2.weights.reading import Weights, read_weights

logger = logging.getLogger(__name__)

State = dict[str, Tensor]
_STATISTICS = ("running_mean", "running_var")


def load_pretrained(model: nn.Module, cfg: CfgNode) -> None:
    """Start `model` from cfg.MODEL.WEIGHTS: the whole trunk, and any other part that fits whole.

    Takes our own files, Detectron2's, and timm's or torchvision's by path or Hugging Face name.

    Example:
        >>> cfg.MODEL.WEIGHTS = "timm/resnet50.a1_in1k"
        >>> model = build_model(cfg)
        >>> load_pretrained(model, cfg)
    """
    model.load_state_dict(model.state_dict() | pretrained_state(model, read_weights(cfg.MODEL.WEIGHTS), cfg))


def pretrained_state(model: nn.Module, weights: Weights, cfg: CfgNode) -> State:
    """What `weights` have for `model`, under its names. One log line says which parts that is."""
    found = find_trunk(model)
    if found is None:
        raise UserError("Pretrained weights load only into a model with a ResNet, or a pyramid over a trunk.")
    trunk_name, trunk = found
    prefix = f"{trunk_name}." if trunk_name else ""
    trunk_state, norms_fresh = (
        _resnet_state(trunk, weights, cfg) if isinstance(trunk, ResNet) else (_other_trunk_state(trunk, weights), False)
    )
    state = {prefix + name: value for name, value in trunk_state.items()}
    loaded, fresh = (["trunk convolutions"], ["trunk GroupNorm"]) if norms_fresh else (["trunk"], [])

    parts: dict[str, State] = {}
    for name, value in model.state_dict().items():
        if not name.startswith(prefix):
            parts.setdefault(_part_of(name.removeprefix("module.")), {})[name] = value
    for part, wanted in parts.items():
        given = {name: weights.tensors.get(name.removeprefix("module.")) for name in wanted}
        fitting = {
            name: value for name, value in given.items() if value is not None and value.shape == wanted[name].shape
        }
        if len(fitting) == len(wanted) and _means_the_same(part, weights.config, cfg, "pyramid" in loaded):
            state |= fitting
            loaded.append(part)
        elif "pyramid" in loaded and (shared := rows_of_shared_classes(wanted, given, weights.config, cfg)):
            state |= shared.tensors
            loaded.append(f"{part} for {shared.names}")
        else:
            fresh.append(part)
    logger.info(
        "Loaded from %s: %s (%d tensors). Starting fresh: %s.",
        weights.source,
        ", ".join(loaded),
        len(state),
        ", ".join(fresh) or "nothing",
    )
    return state


def load_trained(model: nn.Module, weights: Weights) -> None:
    """Load every tensor of `model`, or refuse."""
    wanted = model.state_dict()
    given = {name: value for name, value in weights.tensors.items() if not _is_constant(name)}
    if wrong := _mismatched(wanted, given):
        raise UserError(
            f"{weights.source} is not a trained model of this config: it differs in {_parts(wrong)}. "
            "Use the config, classes and anchors that it was trained with."
        )
    model.load_state_dict(wanted | given)


def _mismatched(wanted: Mapping[str, Tensor], given: Mapping[str, Tensor]) -> list[str]:
    """The tensors that are missing, of another shape, or extra."""
    wrong = [name for name in wanted if name not in given or given[name].shape != wanted[name].shape]
    return wrong + [name for name in given if name not in wanted]


def _is_constant(name: str) -> bool:
    """Buffers that older Detectron2 checkpoints hold, and that the config now determines."""
    return name in ("pixel_mean", "pixel_std") or "cell_anchors" in name


def _resnet_state(trunk: ResNet, weights: Weights, cfg: CfgNode) -> tuple[State, bool]:
    """Every tensor of the trunk; or only its convolutions, and True, if BatchNorm gives way to GroupNorm."""
    stored = find_resnet(weights)
    if stored is None:
        raise _not_this_trunk(weights, cfg, "it has no plain ResNet")
    wanted = {name: value for name, value in trunk.state_dict().items() if "num_batches" not in name}
    stages = ("stem", *trunk.stage_names)
    given = {
        name: value for name, value in stored.tensors.items() if name.startswith(stages) and "num_batches" not in name
    }

    has_statistics = any(name.endswith(_STATISTICS) for name in given)
    caffe2_batch_norm = stored.origin == "caffe2" and "conv1_gn_s" not in weights.tensors
    norms_fresh = isinstance(trunk.stem.conv1.norm, nn.GroupNorm) and (has_statistics or caffe2_batch_norm)
    if norms_fresh:
        if cfg.MODEL.BACKBONE.FREEZE_AT:
            raise UserError("A GroupNorm trunk must relearn its norms. Set MODEL.BACKBONE.FREEZE_AT 0.")
        wanted, given = _without_norms(wanted), _without_norms(given)
    elif caffe2_batch_norm or (stored.origin == "detectron2" and not has_statistics and not weights.config):
        # These files have the statistics folded into scale and shift. Detectron2 fills in the same values.
        given |= {name: torch.zeros_like(value) for name, value in wanted.items() if name.endswith("running_mean")}
        given |= {name: torch.ones_like(value) for name, value in wanted.items() if name.endswith("running_var")}

    given[STEM] = fit_stem(stored, weights, cfg)
    if wrong := _mismatched(wanted, given):
        raise _not_this_trunk(
            weights, cfg, f"{len(wrong)} tensors are missing, extra or another shape, such as {wrong[0]}"
        )
    if stored.stride_in_1x1 not in (None, cfg.MODEL.RESNETS.STRIDE_IN_1X1):
        raise _not_this_trunk(weights, cfg, "it strides in other convolutions")
    return given, norms_fresh


def _other_trunk_state(trunk: nn.Module, weights: Weights) -> State:
    wanted = {name: value for name, value in trunk.state_dict().items() if "num_batches" not in name}
    given = tensors_beside(weights.tensors, next(iter(wanted)))
    if isinstance(trunk, TimmTrunk) and "own_mean" not in given:
        try:
            given = trunk.tensors_from_timm(weights.tensors)
        except (RuntimeError, KeyError):
            raise UserError(f"{weights.source} does not hold the weights of timm's {trunk.name}.") from None
    if wrong := [name for name in _mismatched(wanted, given) if name in wanted]:  # a classifier may be left over
        raise UserError(
            f"{weights.source} does not hold this trunk: {len(wrong)} tensors are missing or another shape, "
            f"such as {wrong[0]}. Check MODEL.EFPN.TRUNK."
        )
    return {name: given[name] for name in wanted}


def _without_norms(state: State) -> State:
    return {name: value for name, value in state.items() if ".norm." not in name}


def _not_this_trunk(weights: Weights, cfg: CfgNode, reason: str) -> UserError:
    current = flatten(cfg)
    needed = [f"{key} {value}" for key, value in trunk_settings(weights).items() if not same(current.get(key), value)]
    remedy = f"It needs {' '.join(needed)}." if needed else "Check MODEL.RESNETS.NORM and MODEL.EFPN.TRUNK."
    return UserError(f"{weights.source} does not hold this trunk: {reason}. {remedy}")


def _means_the_same(part: str, source: CfgNode | None, cfg: CfgNode, has_pyramid: bool) -> bool:
    """A head of the right shape is still wrong if it learnt other classes, anchors or features."""
    if source is None:  # the file does not say, so its heads are taken only with the features that they learnt on
        return part == "pyramid" or has_pyramid
    if part == "proposal_generator":
        return same_proposals(source, cfg)
    classes = cfg.EFPN.CLASSES if "EFPN" in cfg else []
    return part not in ("box_predictor", "head", "class_logits") or list(source.EFPN.CLASSES) == list(classes)


def _part_of(name: str) -> str:
    first, second, *_ = *name.split("."), ""
    if first == "backbone":
        return {"bottom_up": "trunk", "top_block": "top_block"}.get(second, "pyramid")
    if name.startswith("roi_heads.refining_head.class_logits"):  # the rest of that head suits any classes
        return "class_logits"
    return second if first == "roi_heads" else first


def _parts(names: Iterable[str]) -> str:
    return ", ".join(list(dict.fromkeys(map(_part_of, names)))[:6])
