"""The whole tile detector as an ONNX graph, for tiles of any size."""

import io
import warnings
from typing import Any

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.structures import Boxes, ImageList
from torch import Tensor, nn

from efpn_d2.core.errors import UserError
from efpn_d2.core.settings import flatten
from efpn_d2.engine.exporting.byte_layers import PatchStem, use_byte_layers
from efpn_d2.formats.synthetic import synthetic_scene
from efpn_d2.images.bands import channel_order
from efpn_d2.inference.onnx_model import INPUTS, output_names
from efpn_d2.modeling.fast.folding import fold_batch_norms
from efpn_d2.modeling.fast.fusion import copy_sharing_weights
from efpn_d2.modeling.refining.coder import polygon_bounds

_OPSET = 17
_TRACED_SIZE = (256, 224)
_EXPORTABLE = {
    "MODEL.META_ARCHITECTURE": ("AerialRCNN",),
    "MODEL.PROPOSAL_GENERATOR.NAME": ("AerialRPN", "GuidedAnchoringRPN"),
    "MODEL.ROI_HEADS.NAME": ("AerialROIHeads",),
}


class TileGraph(nn.Module):
    """From one (height, width, bands) tile of bytes to its boxes, scores and classes.

    An oriented model gives polygons for boxes, and before suppression, for which ONNX has no operator.
    """

    def __init__(self, cfg: CfgNode, network: Any) -> None:
        super().__init__()
        self.network = network
        self.order = channel_order(len(cfg.MODEL.PIXEL_MEAN), cfg.INPUT.FORMAT)
        self.takes_patches = any(isinstance(layer, PatchStem) for layer in network.modules())
        self.thresholds = proposal_thresholds(network)

    def forward(self, image: Tensor, min_score: Tensor) -> tuple[Tensor, ...]:
        network, heads = self.network, self.network.roi_heads
        # At a negative `min_score` nothing is filtered, so any image exercises the whole graph.
        for name, value in self.thresholds.items():
            setattr(network.proposal_generator, name, (min_score >= 0) * value)
        height, width = image.shape[:2]
        images = ImageList(self._prepared(image), [(height, width)])
        features = network.backbone(images.tensor)
        (proposals,), _ = network.proposal_generator(images, features)
        # Detectron2's own inference would fix the number of proposals in the graph.
        rois = proposals.proposal_boxes.tensor
        padded = Boxes(torch.cat([rois.new_ones(1, 4), rois]))  # ONNX's GroupNorm cannot take an empty batch
        if heads.refining_head is None:
            predictor = heads.box_predictor
            logits, deltas = (output[1:] for output in heads.classify(features, [padded]))
            boxes = predictor.box2box_transform.apply_deltas(deltas, rois)
            scores = predictor.with_objectness(logits.softmax(dim=1), proposals.objectness_logits)
        else:
            objectness = torch.cat([rois.new_zeros(1), proposals.objectness_logits])
            refined = heads.refine(features, [padded], objectness, min_score)
            refined = refined.at(refined.roi > 0)
            if heads.refining_head.oriented:
                return refined.candidates(min_score)
            boxes, scores = polygon_bounds(refined.polygons), refined.scores
        found = heads.suppress_upright(boxes, scores, (height, width), min_score)
        return found.pred_boxes.tensor, found.scores, found.pred_classes

    def _prepared(self, image: Tensor) -> Tensor:
        """Normalised and padded, as the trunk takes it."""
        network, (height, width, _) = self.network, image.shape
        multiple, bands = max(network.backbone.size_divisibility, 1), len(self.order)
        right, bottom = ((side + multiple - 1) // multiple * multiple - side for side in (width, height))
        if self.takes_patches:
            # Row by row, since arithmetic on three numbers at a time is slow.
            rows = image.reshape(height, -1).float() - network.pixel_mean.flatten()[self.order].repeat(width)
            return F.pad(rows, (0, right * bands, 0, bottom)).reshape(1, height + bottom, -1, bands)
        planes = (image.float().permute(2, 0, 1)[self.order] - network.pixel_mean) / network.pixel_std
        return F.pad(planes, (0, right, 0, bottom))[None]


def trace(cfg: CfgNode, network: nn.Module, for_int8: bool = False) -> onnx.ModelProto:
    """Its initializers are the network's own tensors, under their own names. It folds the norms into them itself."""
    refuse_what_cannot_export(cfg)
    network = copy_sharing_weights(network).eval()
    fold_batch_norms(network)
    if for_int8:
        use_byte_layers(network, channel_order(len(cfg.MODEL.PIXEL_MEAN), cfg.INPUT.FORMAT))
    inputs = torch.as_tensor(sample_tile(cfg, _TRACED_SIZE)), torch.tensor(-1.0)
    outputs = output_names(cfg.EFPN.ORIENTED is True)
    axes = {INPUTS[0]: {0: "height", 1: "width"}} | {name: {0: "detections"} for name in outputs}
    file: Any = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # a comparison with PyTorch tells more than the tracer's doubts
        torch.onnx.export(
            TileGraph(cfg, network).eval(),
            inputs,
            file,
            input_names=INPUTS,
            output_names=outputs,
            dynamic_axes=axes,
            opset_version=_OPSET,
            do_constant_folding=False,
            dynamo=False,
        )
    traced = onnx.load_from_string(file.getvalue())
    _allow_empty_tensors(traced.graph)
    return traced


def _allow_empty_tensors(graph: onnx.GraphProto) -> None:
    """In a shape computed at run time, 0 means none: a level with no proposals. Reshape would read "as before"."""
    constants = {name for node in graph.node if node.op_type == "Constant" for name in node.output}
    for node in graph.node:
        if node.op_type == "Reshape" and node.input[1] not in constants:
            del node.attribute[:]
            node.attribute.append(onnx.helper.make_attribute("allowzero", 1))


def refuse_what_cannot_export(cfg: CfgNode) -> None:
    for key, names in _EXPORTABLE.items():
        if flatten(cfg)[key] not in names:
            raise UserError(f"{key} {flatten(cfg)[key]} cannot be exported; only {' or '.join(names)} can.")
    if any(cfg.MODEL.RESNETS.DEFORM_ON_PER_STAGE):
        raise UserError("The trunk's deformable convolutions (MODEL.RESNETS.DEFORM_ON_PER_STAGE) cannot be exported.")


def proposal_thresholds(network: Any) -> dict[str, float]:
    generator = network.proposal_generator
    return {
        name: getattr(generator, name) for name in ("min_objectness", "location_threshold") if hasattr(generator, name)
    }


def sample_tile(cfg: CfgNode, size: tuple[int, int]) -> np.ndarray:
    rgb = np.array(synthetic_scene(*size, np.random.default_rng(0))[0])
    return rgb.take(np.arange(len(cfg.MODEL.PIXEL_MEAN)) % 3, axis=2)
