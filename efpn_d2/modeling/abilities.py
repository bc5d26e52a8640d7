"""What the model that a config names can learn. Users' subclasses of our parts count as ours."""

from typing import Any

from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY, PROPOSAL_GENERATOR_REGISTRY, ROI_HEADS_REGISTRY, GeneralizedRCNN

from efpn_d2.modeling.proposals import SampledRPN
from efpn_d2.modeling.rcnn import AerialRCNN
from efpn_d2.modeling.roi_heads import AerialROIHeads


def understands_ignored_boxes(cfg: CfgNode) -> bool:
    """RetinaNet does. Detectron2's RPN never looks at a box's class, and would learn them as objects."""
    if not _is_a(META_ARCH_REGISTRY, cfg.MODEL.META_ARCHITECTURE, GeneralizedRCNN):
        return cfg.MODEL.META_ARCHITECTURE == "RetinaNet"
    return _has_our_proposals(cfg)


def understands_unlabelled_classes(cfg: CfgNode) -> bool:
    return _has_our_heads(cfg) and _has_our_proposals(cfg)


def can_be_oriented(cfg: CfgNode) -> bool:
    return _has_our_heads(cfg)


def _has_our_heads(cfg: CfgNode) -> bool:
    is_ours = _is_a(META_ARCH_REGISTRY, cfg.MODEL.META_ARCHITECTURE, AerialRCNN)
    return is_ours and _is_a(ROI_HEADS_REGISTRY, cfg.MODEL.ROI_HEADS.NAME, AerialROIHeads)


def _has_our_proposals(cfg: CfgNode) -> bool:
    return _is_a(PROPOSAL_GENERATOR_REGISTRY, cfg.MODEL.PROPOSAL_GENERATOR.NAME, SampledRPN)


def _is_a(registry: Any, name: str, kind: type) -> bool:
    registered = registry.get(name)
    return isinstance(registered, type) and issubclass(registered, kind)
