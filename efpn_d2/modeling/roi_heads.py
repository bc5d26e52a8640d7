"""The second stage: RoI levels for small objects, ignored regions, and a GroupNorm box head."""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import (
    ROI_BOX_HEAD_REGISTRY,
    ROI_HEADS_REGISTRY,
    StandardROIHeads,
)
from detectron2.modeling.poolers import convert_boxes_to_pooler_format
from detectron2.modeling.roi_heads.fast_rcnn import fast_rcnn_inference_single_image
from detectron2.structures import Boxes, ImageList, Instances
from fvcore.nn.weight_init import c2_xavier_fill
from torch import Tensor, nn

from efpn_d2.core.errors import UserError
from efpn_d2.modeling.box_outputs import BoxOutputs
from efpn_d2.modeling.fast.group_norm import group_norm
from efpn_d2.modeling.fast.pooler import AlignedPooler
from efpn_d2.modeling.inputs import as_detections
from efpn_d2.modeling.matching import image_of_each, without_classes
from efpn_d2.modeling.refining.coder import polygon_bounds
from efpn_d2.modeling.refining.head import Refined, RefiningHead
from efpn_d2.modeling.roi_sampling import sample_rois
from efpn_d2.tiling.suppression import suppress

_UNLABELLED_OBJECT_SCORE = 0.5
_ROW_MULTIPLE = 32


@ROI_BOX_HEAD_REGISTRY.register()
class GroupNormBoxHead(nn.Module):
    """Fully connected layers, each followed by GroupNorm and ReLU."""

    @configurable
    def __init__(self, input_shape: ShapeSpec, *, widths: list[int]) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        previous = input_shape.channels * input_shape.height * input_shape.width
        for width in widths:
            linear = nn.Linear(previous, width)
            c2_xavier_fill(linear)
            self.layers.extend([linear, group_norm(width), nn.ReLU(inplace=True)])
            previous = width
        self.output_shape = ShapeSpec(channels=previous)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        node = cfg.MODEL.ROI_BOX_HEAD
        return {"input_shape": input_shape, "widths": [node.FC_DIM] * node.NUM_FC}

    def forward(self, pooled: Tensor) -> Tensor:
        rows = pooled.permute(0, 2, 3, 1).flatten(1)  # the pooler's own memory order
        if not rows.is_cpu or torch.jit.is_tracing():
            return self.layers(rows)
        # oneDNN compiles and keeps kernels for each number of rows that it meets.
        return self.layers(F.pad(rows, (0, 0, 0, -len(rows) % _ROW_MULTIPLE)))[: len(rows)]


@ROI_HEADS_REGISTRY.register()
class AerialROIHeads(StandardROIHeads):
    """StandardROIHeads with RoI levels for small objects. A true box of class -1 is a region to ignore.

    Args:
        refining_head: pools and scores each RoI once more, after a first guess at its object. If it is oriented,
            detections have `pred_polygons`, (N, 4, 2), and targets may have `gt_polygons` with `gt_oriented`, which
            is False where a label only bounds its object.
        oriented_nms_thresh: the oriented IoU above which two detections of a class are one object.
    """

    @configurable
    def __init__(
        self, *, refining_head: RefiningHead | None = None, oriented_nms_thresh: float = 0.2, **standard_arguments: Any
    ) -> None:
        super().__init__(**standard_arguments)
        self.refining_head, self.oriented_nms_thresh = refining_head, oriented_nms_thresh

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        parts, ours = super().from_config(cfg, input_shape), cfg.MODEL.AERIAL_HEADS
        if ours.REFINE or cfg.EFPN.ORIENTED is True:
            parts["refining_head"] = RefiningHead(cfg, input_shape)
        return parts | {"oriented_nms_thresh": ours.ORIENTED_NMS_THRESH_TEST}

    def forward(
        self,
        images: ImageList,
        features: dict[str, Tensor],
        proposals: list[Instances],
        targets: list[Instances] | None = None,
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        if self.refining_head is None:
            return super().forward(images, features, proposals, targets)
        if self.training:
            assert targets is not None
            return proposals, self.losses(features, proposals, targets)
        return self._detect_refined(features, proposals), {}

    @classmethod
    def _init_box_head(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        node = cfg.MODEL.ROI_BOX_HEAD
        if node.POOLER_TYPE != "ROIAlignV2":
            raise UserError(f"AerialROIHeads pools with ROIAlignV2, not {node.POOLER_TYPE}.")
        parts = super()._init_box_head(cfg, input_shape)
        parts["box_pooler"] = AlignedPooler(
            output_size=node.POOLER_RESOLUTION,
            strides=[input_shape[name].stride for name in parts["box_in_features"]],
            sampling_ratio=node.POOLER_SAMPLING_RATIO,
            canonical_size=cfg.MODEL.AERIAL_HEADS.ROI_CANONICAL_SIZE,
        )
        parts["box_predictor"] = BoxOutputs(cfg, parts["box_head"].output_shape)
        return parts

    @torch.no_grad()
    def label_and_sample_proposals(self, proposals: list[Instances], targets: list[Instances]) -> list[Instances]:
        return sample_rois(proposals, targets, self)

    def losses(
        self,
        features: dict[str, Tensor],
        proposals: list[Instances],
        targets: list[Instances],
        labelled: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """`labelled` is (images, classes): whether the image's dataset labels the class."""
        sampled = self.label_and_sample_proposals(proposals, targets)
        levels = self._levels(features)
        roi_features = self.box_head(self.box_pooler(levels, [rois.proposal_boxes for rois in sampled]))
        logits, deltas = self.box_predictor(roi_features)
        if labelled is not None:
            is_object = torch.cat([rois.gt_classes for rois in sampled]) < self.num_classes
            as_background = without_classes(logits, labelled, image_of_each(sampled, logits.device))
            logits = torch.where(is_object[:, None], logits, as_background)
        losses = self.box_predictor.losses((logits, deltas), sampled)
        if self.refining_head is not None:
            losses |= self.refining_head.losses(levels, sampled, roi_features, targets, labelled)
        return losses

    def refine(
        self, features: dict[str, Tensor], boxes: list[Boxes], objectness_logits: Tensor, min_score: Tensor | float
    ) -> Refined:
        """Both heads on each image's upright RoIs, before any suppression."""
        assert self.refining_head is not None
        levels = self._levels(features)
        roi_features = self.box_head(self.box_pooler(levels, boxes))
        logits, _ = self.box_predictor(roi_features)
        rois = convert_boxes_to_pooler_format(boxes)
        refined = self.refining_head(levels, rois, roi_features, logits.softmax(dim=1), min_score)
        scores = self.box_predictor.with_objectness(refined.scores, objectness_logits[refined.roi])
        return refined._replace(scores=scores)

    def suppress_upright(
        self, boxes: Tensor, scores: Tensor, size: tuple[int, int], min_score: Tensor | float
    ) -> Instances:
        """One image's detections, from its (R, 4) boxes and (R, classes + 1) scores."""
        limits = self.box_predictor.test_nms_thresh, self.box_predictor.test_topk_per_image
        return fast_rcnn_inference_single_image(boxes, scores, size, min_score, *limits)[0]

    def _detect_refined(self, features: dict[str, Tensor], proposals: list[Instances]) -> list[Instances]:
        assert self.refining_head is not None
        boxes, min_score = [rois.proposal_boxes for rois in proposals], self.box_predictor.test_score_thresh
        refined = self.refine(features, boxes, torch.cat([rois.objectness_logits for rois in proposals]), min_score)
        image = image_of_each(proposals, refined.roi.device)[refined.roi]
        by_image = [(refined.at(image == index), rois.image_size) for index, rois in enumerate(proposals)]
        if self.refining_head.oriented:
            return [self._suppress_oriented(own, size) for own, size in by_image]
        return [
            self.suppress_upright(polygon_bounds(own.polygons), own.scores, size, min_score) for own, size in by_image
        ]

    def _suppress_oriented(self, refined: Refined, size: tuple[int, int]) -> Instances:
        polygons, scores, classes = refined.candidates(self.box_predictor.test_score_thresh)
        shapes = {"pred_boxes": Boxes(polygon_bounds(polygons)), "pred_polygons": polygons}
        found = Instances(size, scores=scores, pred_classes=classes, **shapes)
        keep = suppress(as_detections(found), self.oriented_nms_thresh, self.box_predictor.test_topk_per_image)
        return found[torch.from_numpy(keep).to(scores.device)]

    def _levels(self, features: dict[str, Tensor]) -> list[Tensor]:
        return [features[name] for name in self.box_in_features]

    def find_unlabelled_objects(
        self, features: dict[str, Tensor], proposals: list[Instances], labelled: Tensor
    ) -> list[Tensor]:
        """For each image, the boxes of the proposals that look like a class which its dataset does not label."""
        logits, _ = self.classify(features, [rois.proposal_boxes for rois in proposals])
        scores = logits.softmax(dim=1).split([len(rois) for rois in proposals])
        return [
            rois.proposal_boxes.tensor[(own_scores[:, :-1] * ~own).amax(dim=1) > _UNLABELLED_OBJECT_SCORE]
            for rois, own_scores, own in zip(proposals, scores, labelled)
        ]

    def classify(self, features: dict[str, Tensor], boxes: list[Boxes]) -> tuple[Tensor, Tensor]:
        """The first head's logits and deltas for each image's RoIs."""
        return self.box_predictor(self.box_head(self.box_pooler(self._levels(features), boxes)))
