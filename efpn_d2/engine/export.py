"""Exporting a model: the whole tile detector to ONNX, for tiles of any size; or a compact model file."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.structures import Boxes, ImageList
from torch import Tensor, nn

from efpn_d2.core.detections import Detections
from efpn_d2.core.errors import UserError
from efpn_d2.core.outputs import refuse_if_protected, saving
from efpn_d2.core.settings import Settings, flatten
from efpn_d2.engine.models import load_network
from efpn_d2.formats.synthetic import synthetic_scene
from efpn_d2.images.bands import channel_order
from efpn_d2.images.finding import full_path
from efpn_d2.inference.onnx_model import INPUTS, LABEL_OFFSET_KEY, OnnxTileModel, import_extra, output_names
from efpn_d2.modeling.inputs import as_detections, image_tensor
from efpn_d2.modeling.label_offset import label_offset_of
from efpn_d2.modeling.refining.coder import polygon_bounds
from efpn_d2.weights.run_folder import RunFolder
from efpn_d2.weights.writing import describe_for_sharing, write_model

_OPSET = 17
_TRACED_SIZE, _CHECKED_SIZES = (256, 224), ((301, 187), (160, 352))
_COMPARED, _MUST_AGREE = 100, 0.95  # rounding may tip a near tie in NMS either way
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
        self.thresholds = _proposal_thresholds(network)

    def forward(self, image: Tensor, min_score: Tensor) -> tuple[Tensor, ...]:
        network, heads = self.network, self.network.roi_heads
        # At a negative `min_score` nothing is filtered, so any image exercises the whole graph.
        for name, value in self.thresholds.items():
            setattr(network.proposal_generator, name, (min_score >= 0) * value)
        height, width = image.shape[:2]
        planes = image.float().permute(2, 0, 1)
        planes = (planes[self.order] - network.pixel_mean) / network.pixel_std
        multiple = network.backbone.size_divisibility
        right, bottom = ((side + multiple - 1) // multiple * multiple - side for side in (width, height))
        images = ImageList(F.pad(planes, (0, right, 0, bottom))[None], [(height, width)])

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


def export_compact(model: str | Path | None, path: Path, changes: Settings) -> None:
    """A model file of half the size: kernels in fp16, the norms' statistics and the biases as they are."""
    cfg, network = load_network(model, {**changes, "MODEL.DEVICE": "cpu"})
    kernels = {name for name, value in network.named_parameters() if value.ndim > 1}
    tensors = {name: value.half() if name in kernels else value for name, value in network.state_dict().items()}
    write_model(path, cfg, tensors, _sources(model))


def export_onnx(model: str | Path | None, path: Path, changes: Settings) -> float:
    """Write `path` only if it agrees with PyTorch. Returns the share of compared detections that do."""
    onnx = import_extra("onnx")
    import_extra("onnxruntime")
    if path.suffix.lower() != ".onnx":
        raise UserError(f"The exported file's name must end in .onnx or .safetensors, not {path.name}.")
    refuse_if_protected(path, _sources(model))
    cfg, network = load_network(model, {**changes, "MODEL.DEVICE": "cpu"})
    _refuse_what_cannot_export(cfg)
    inputs = torch.as_tensor(_sample(cfg, _TRACED_SIZE)), torch.tensor(-1.0)
    outputs = output_names(cfg.EFPN.ORIENTED is True)
    axes = {INPUTS[0]: {0: "height", 1: "width"}} | {name: {0: "detections"} for name in outputs}
    with saving(path, _sources(model)) as partial:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")  # the comparison below tells more than the tracer's doubts
            graph = TileGraph(cfg, network).eval()
            torch.onnx.export(
                graph,
                inputs,
                partial,
                input_names=INPUTS,
                output_names=outputs,
                dynamic_axes=axes,
                opset_version=_OPSET,
                dynamo=False,
            )
        exported = onnx.load(partial)
        _allow_empty_tensors(onnx, exported.graph)
        offset = " ".join(map(str, label_offset_of(network)))
        onnx.helper.set_model_props(exported, describe_for_sharing(cfg) | {LABEL_OFFSET_KEY: offset})
        onnx.save(exported, partial)
        agreement = _compare(cfg, network, OnnxTileModel(partial, {"MODEL.DEVICE": "cpu"}))
        if agreement < _MUST_AGREE:
            raise UserError(
                f"The exported graph gives only {agreement:.0%} of PyTorch's detections, so it was not kept."
            )
    return agreement


def _sources(model: str | Path | None) -> list[str]:
    """An export may be replaced by a later one of the same run, and by no other."""
    if model is None:
        return ["built in"]
    path = Path(model).expanduser()
    return [full_path(path.parent if RunFolder(path.parent).latest_checkpoint() and path.is_file() else path)]


def _allow_empty_tensors(onnx: Any, graph: Any) -> None:
    """In a shape computed at run time, 0 means none: a level with no proposals. Reshape would read "as before"."""
    constants = {name for node in graph.node if node.op_type == "Constant" for name in node.output}
    for node in graph.node:
        if node.op_type == "Reshape" and node.input[1] not in constants:
            del node.attribute[:]
            node.attribute.append(onnx.helper.make_attribute("allowzero", 1))


def _refuse_what_cannot_export(cfg: CfgNode) -> None:
    for key, names in _EXPORTABLE.items():
        if flatten(cfg)[key] not in names:
            raise UserError(f"{key} {flatten(cfg)[key]} cannot be exported; only {' or '.join(names)} can.")
    if any(cfg.MODEL.RESNETS.DEFORM_ON_PER_STAGE):
        raise UserError("The trunk's deformable convolutions (MODEL.RESNETS.DEFORM_ON_PER_STAGE) cannot be exported.")


def _proposal_thresholds(network: Any) -> dict[str, float]:
    generator = network.proposal_generator
    return {
        name: getattr(generator, name) for name in ("min_objectness", "location_threshold") if hasattr(generator, name)
    }


def _sample(cfg: CfgNode, size: tuple[int, int]) -> np.ndarray:
    rgb = np.array(synthetic_scene(*size, np.random.default_rng(0))[0])
    return rgb.take(np.arange(len(cfg.MODEL.PIXEL_MEAN)) % 3, axis=2)


def _compare(cfg: CfgNode, network: Any, exported: OnnxTileModel) -> float:
    """Against the model's ordinary inference, at sizes that the tracer never saw."""
    for name in _proposal_thresholds(network):
        setattr(network.proposal_generator, name, 0.0)
    network.roi_heads.box_predictor.test_score_thresh = 0.0
    agreed = []
    for tile in (_sample(cfg, size) for size in _CHECKED_SIZES):
        with torch.no_grad():
            expected = as_detections(network([{"image": image_tensor(tile, cfg.INPUT.FORMAT)}])[0]["instances"])
        agreed += _found_again(expected[:_COMPARED], exported.detect(tile, -1.0))
    return float(np.mean(agreed)) if agreed else 0.0


def _found_again(expected: Detections, found: Detections) -> list[bool]:
    # From any corner: rounding decides which side of a square is the longer.
    turns = (np.roll(found.polygons, corner, axis=1) for corner in range(4))
    same = np.any([np.abs(expected.polygons[:, None] - turn).max(axis=(2, 3)) < 0.1 for turn in turns], axis=0)
    same &= (expected.classes[:, None] == found.classes) & (np.abs(expected.scores[:, None] - found.scores) < 1e-3)
    return list(same.any(axis=1))
