"""Faster R-CNN that reports its proposals, and that can learn from datasets which label different classes."""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, GeneralizedRCNN, detector_postprocess
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor

from efpn_d2.modeling.label_offset import LabelOffset
from efpn_d2.modeling.matching import IGNORED
from efpn_d2.modeling.proposals import SampledRPN


@META_ARCH_REGISTRY.register()
class AerialRCNN(GeneralizedRCNN):
    """Takes and gives what GeneralizedRCNN does, with two additions.

    A training input may have "labelled_classes", a (classes,) mask of those that its dataset labels. Objects of
    the others are then not taught as background. That needs one of our proposal generators, and AerialROIHeads.

    At test time each output has "proposals" beside "instances", so that recall costs no second pass.

    Args:
        label_offset: learns how far the labels lie from their objects. Its detections are on the objects.
    """

    @configurable
    def __init__(self, *, label_offset: LabelOffset | None = None, **standard_arguments: Any) -> None:
        super().__init__(**standard_arguments)
        self.label_offset = label_offset

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        parts = super().from_config(cfg)
        # Detectron2's own proposal stage would give it no gradient.
        learns_offset = isinstance(parts["proposal_generator"], SampledRPN) and cfg.MODEL.AERIAL_HEADS.LABEL_OFFSET
        return parts | {"label_offset": LabelOffset() if learns_offset else None}

    def forward(self, batched_inputs: list[dict[str, Any]]) -> Any:
        if not self.training:
            return self._detect(batched_inputs)
        if self.label_offset is not None:
            batched_inputs = [
                item | {"instances": self.label_offset(item["instances"].to(self.device))} for item in batched_inputs
            ]
        if any("labelled_classes" in item for item in batched_inputs):
            return self._losses_with_unlabelled_classes(batched_inputs)
        return super().forward(batched_inputs)

    def visualize_training(self, batched_inputs: list[dict[str, Any]], proposals: list[Instances]) -> None:
        on_cpu = [item | {"instances": item["instances"].to("cpu")} for item in batched_inputs]
        super().visualize_training(on_cpu, proposals)

    def _detect(self, batched_inputs: list[dict[str, Any]]) -> list[dict[str, Instances]]:
        images = self.preprocess_image(batched_inputs)
        features = self.backbone(images.tensor)
        all_proposals, _ = self.proposal_generator(images, features, None)
        all_detections, _ = self.roi_heads(images, features, all_proposals, None)
        outputs = []
        for item, detections, proposals in zip(batched_inputs, all_detections, all_proposals):
            height, width = detections.image_size
            size = item.get("height", height), item.get("width", width)
            if detections.has("pred_polygons"):
                zoom = detections.scores.new_tensor([size[1] / width, size[0] / height])
                detections.pred_polygons = detections.pred_polygons * zoom
            found = {"instances": detections, "proposals": proposals}
            outputs.append({name: detector_postprocess(value, *size) for name, value in found.items()})
        return outputs

    def _losses_with_unlabelled_classes(self, batched_inputs: list[dict[str, Any]]) -> dict[str, Tensor]:
        images = self.preprocess_image(batched_inputs)
        features = self.backbone(images.tensor)
        targets = [item["instances"].to(self.device) for item in batched_inputs]
        every_class = torch.ones(self.roi_heads.num_classes, dtype=torch.bool)
        labelled = torch.stack([item.get("labelled_classes", every_class) for item in batched_inputs]).to(self.device)

        # The first stage knows no classes, so it is told to ignore what the second takes for an unlabelled one.
        unlabelled = self._find_unlabelled_objects(images, features, labelled)
        with_ignored = [_add_ignored(image_targets, boxes) for image_targets, boxes in zip(targets, unlabelled)]
        proposals, losses = self.proposal_generator(images, features, with_ignored)
        return losses | self.roi_heads.losses(features, proposals, targets, labelled)

    @torch.no_grad()
    def _find_unlabelled_objects(
        self, images: ImageList, features: dict[str, Tensor], labelled: Tensor
    ) -> list[Tensor]:
        proposals, _ = self.proposal_generator(images, features, None)
        boxes = self.roi_heads.find_unlabelled_objects(features, proposals, labelled)
        torch.clear_autocast_cache()  # it now holds copies of the weights that carry no gradient
        return boxes


def _add_ignored(targets: Instances, boxes: Tensor) -> Instances:
    classes = targets.gt_classes.new_full((len(boxes),), IGNORED)
    return Instances(
        targets.image_size,
        gt_boxes=Boxes(torch.cat([targets.gt_boxes.tensor, boxes])),
        gt_classes=torch.cat([targets.gt_classes, classes]),
    )
