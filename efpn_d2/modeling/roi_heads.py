"""The second stage: RoI levels for small objects, ignored regions, and a GroupNorm box head."""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import (
    ROI_BOX_HEAD_REGISTRY,
    ROI_HEADS_REGISTRY,
    FastRCNNOutputLayers,
    StandardROIHeads,
)
from detectron2.modeling.poolers import convert_boxes_to_pooler_format
from detectron2.modeling.proposal_generator.proposal_utils import add_ground_truth_to_proposals
from detectron2.structures import Boxes, ImageList, Instances
from detectron2.utils.events import get_event_storage
from fvcore.nn.weight_init import c2_xavier_fill
from torch import Tensor, nn

from efpn_d2.core.errors import UserError
from efpn_d2.modeling.fast.pooler import AlignedPooler
from efpn_d2.modeling.inputs import as_detections
from efpn_d2.modeling.layers import group_norm
from efpn_d2.modeling.matching import image_of_each, match, split_ignored, without_classes
from efpn_d2.modeling.oriented.head import Candidates, OrientedHead
from efpn_d2.tiling.suppression import suppress

_UNLABELLED_OBJECT_SCORE = 0.5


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
        return self.layers(pooled.permute(0, 2, 3, 1).flatten(1))  # the pooler's own memory order


class FullPrecisionOutputs(FastRCNNOutputLayers):
    """Scores and box deltas in fp32: in bf16, scores tie and large boxes jitter."""

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.float())


@ROI_HEADS_REGISTRY.register()
class AerialROIHeads(StandardROIHeads):
    """StandardROIHeads with RoI levels for small objects. A true box of class -1 is a region to ignore.

    Args:
        oriented_head: turns the RoIs into rectangles at any angle. Detections then have `pred_polygons`, (N, 4, 2),
            and targets may have `gt_polygons` with `gt_oriented`, which is False where a label only bounds its object.
    """

    @configurable
    def __init__(self, *, oriented_head: OrientedHead | None = None, **standard_arguments: Any) -> None:
        super().__init__(**standard_arguments)
        self.oriented_head = oriented_head

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        parts = super().from_config(cfg, input_shape)
        if cfg.EFPN.ORIENTED is True:
            parts["oriented_head"] = OrientedHead(cfg, input_shape)
        return parts

    def forward(
        self,
        images: ImageList,
        features: dict[str, Tensor],
        proposals: list[Instances],
        targets: list[Instances] | None = None,
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        if self.oriented_head is None:
            return super().forward(images, features, proposals, targets)
        if self.training:
            assert targets is not None
            return proposals, self.losses(features, proposals, targets)
        return self._detect_oriented(features, proposals), {}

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
        parts["box_predictor"] = FullPrecisionOutputs(cfg, parts["box_head"].output_shape)
        return parts

    @torch.no_grad()
    def label_and_sample_proposals(self, proposals: list[Instances], targets: list[Instances]) -> list[Instances]:
        sampled = []
        for candidates, image_targets in zip(proposals, targets):
            objects, ignored = split_ignored(image_targets)
            if self.proposal_append_gt:
                (candidates,) = add_ground_truth_to_proposals([objects], [candidates])
            matches = match(candidates.proposal_boxes.tensor, objects.gt_boxes.tensor, ignored, self.proposal_matcher)
            # Dropped here, because Detectron2 forgets the label -1 on an image with no objects.
            usable = (matches.labels >= 0).nonzero()[:, 0]
            drawn, classes = self._sample_proposals(
                matches.box_index[usable], matches.labels[usable], objects.gt_classes
            )
            chosen = candidates[usable[drawn]]
            if len(objects):
                for name, value in objects[matches.box_index[usable[drawn]]].get_fields().items():
                    chosen.set(name, value)
            chosen.gt_classes = classes
            sampled.append(chosen)
        classes = torch.cat([chosen.gt_classes for chosen in sampled])
        background = int((classes == self.num_classes).sum())
        storage = get_event_storage()
        storage.put_scalar("roi_head/num_fg_samples", (len(classes) - background) / len(sampled))
        storage.put_scalar("roi_head/num_bg_samples", background / len(sampled))
        return sampled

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
        logits = without_classes(logits, labelled, image_of_each(sampled, logits.device))
        losses = self.box_predictor.losses((logits, deltas), sampled)
        if self.oriented_head is not None:
            losses |= self.oriented_head.losses(levels, sampled, roi_features, targets, labelled)
        return losses

    def oriented_candidates(
        self, features: dict[str, Tensor], boxes: list[Boxes], min_score: Tensor | float
    ) -> Candidates:
        """An oriented model's detections before suppression, from each image's upright RoIs."""
        assert self.oriented_head is not None
        levels = self._levels(features)
        roi_features = self.box_head(self.box_pooler(levels, boxes))
        logits, _ = self.box_predictor(roi_features)
        rois = convert_boxes_to_pooler_format(boxes)
        return self.oriented_head(levels, rois, roi_features, logits.softmax(dim=1), min_score)

    def _detect_oriented(self, features: dict[str, Tensor], proposals: list[Instances]) -> list[Instances]:
        assert self.oriented_head is not None
        boxes, predictor = [rois.proposal_boxes for rois in proposals], self.box_predictor
        candidates = self.oriented_candidates(features, boxes, predictor.test_score_thresh)
        image = image_of_each(proposals, candidates.roi.device)[candidates.roi]
        results = []
        for index, rois in enumerate(proposals):
            found = candidates.as_instances(rois.image_size)[image == index]
            keep = suppress(as_detections(found), self.oriented_head.nms_thresh, predictor.test_topk_per_image)
            results.append(found[torch.from_numpy(keep).to(image.device)])
        return results

    def _levels(self, features: dict[str, Tensor]) -> list[Tensor]:
        return [features[name] for name in self.box_in_features]

    def find_unlabelled_objects(
        self, features: dict[str, Tensor], proposals: list[Instances], labelled: Tensor
    ) -> list[Tensor]:
        """For each image, the boxes of the proposals that look like a class which its dataset does not label."""
        scores = self.box_predictor.predict_probs(self._predict(features, proposals), proposals)
        return [
            rois.proposal_boxes.tensor[(own_scores[:, :-1] * ~own).amax(dim=1) > _UNLABELLED_OBJECT_SCORE]
            for rois, own_scores, own in zip(proposals, scores, labelled)
        ]

    def _predict(self, features: dict[str, Tensor], proposals: list[Instances]) -> tuple[Tensor, Tensor]:
        pooled = self.box_pooler(self._levels(features), [rois.proposal_boxes for rois in proposals])
        return self.box_predictor(self.box_head(pooled))
