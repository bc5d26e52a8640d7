"""Faster R-CNN that also reports its proposals."""

from typing import Any

from detectron2.modeling import META_ARCH_REGISTRY, GeneralizedRCNN, detector_postprocess
from detectron2.structures import ImageList, Instances


@META_ARCH_REGISTRY.register()
class AerialRCNN(GeneralizedRCNN):
    """At test time each output has "proposals" beside "instances", so that recall costs no second pass."""

    def detect(self, images: ImageList) -> tuple[list[Instances], list[Instances]]:
        """Detections and proposals for a normalised batch."""
        features = self.backbone(images.tensor)
        proposals, _ = self.proposal_generator(images, features, None)
        detections, _ = self.roi_heads(images, features, proposals, None)
        return detections, proposals

    def forward(self, batched_inputs: list[dict[str, Any]]) -> Any:
        if self.training:
            return super().forward(batched_inputs)
        outputs = []
        for item, detections, proposals in zip(batched_inputs, *self.detect(self.preprocess_image(batched_inputs))):
            height, width = detections.image_size
            size = item.get("height", height), item.get("width", width)
            found = {"instances": detections, "proposals": proposals}
            outputs.append({name: detector_postprocess(value, *size) for name, value in found.items()})
        return outputs
