"""Whether a traced graph detects what PyTorch does."""

from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode

from efpn_d2.core.detections import Detections
from efpn_d2.core.errors import UserError
from efpn_d2.engine.exporting.tracing import proposal_thresholds, sample_tile
from efpn_d2.inference.onnx_model import OnnxTileModel
from efpn_d2.modeling.fast.fusion import copy_sharing_weights
from efpn_d2.modeling.inputs import as_detections, image_tensor

_CHECKED_SIZES = (301, 187), (160, 352)
_COMPARED, _MUST_AGREE = 100, 0.95  # rounding may tip a near tie in NMS either way


def require_agreement(cfg: CfgNode, network: Any, exported: OnnxTileModel) -> float:
    """The share of the model's best detections that the graph gives too, at sizes that the tracer never saw."""
    network = copy_sharing_weights(network)
    for name in proposal_thresholds(network):
        setattr(network.proposal_generator, name, 0.0)
    network.roi_heads.box_predictor.test_score_thresh = 0.0
    agreed = []
    for tile in (sample_tile(cfg, size) for size in _CHECKED_SIZES):
        with torch.no_grad():
            expected = as_detections(network([{"image": image_tensor(tile, cfg.INPUT.FORMAT)}])[0]["instances"])
        agreed += _found_again(expected[:_COMPARED], exported.detect(tile, -1.0))
    agreement = float(np.mean(agreed)) if agreed else 0.0
    if agreement < _MUST_AGREE:
        raise UserError(f"The exported graph gives only {agreement:.0%} of PyTorch's detections, so it was not kept.")
    return agreement


def _found_again(expected: Detections, found: Detections) -> list[bool]:
    # From any corner: rounding decides which side of a square is the longer.
    turns = (np.roll(found.polygons, corner, axis=1) for corner in range(4))
    same = np.any([np.abs(expected.polygons[:, None] - turn).max(axis=(2, 3)) < 0.1 for turn in turns], axis=0)
    same &= (expected.classes[:, None] == found.classes) & (np.abs(expected.scores[:, None] - found.scores) < 1e-3)
    return list(same.any(axis=1))
