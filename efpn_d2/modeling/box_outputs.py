"""The box head's last layers.

R: RoIs.  K: classes.
"""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import FastRCNNOutputLayers
from detectron2.structures import Instances
from torch import Tensor


class BoxOutputs(FastRCNNOutputLayers):
    """Scores and box deltas in fp32: in bf16, scores tie and large boxes jitter.

    Args:
        objectness_share: the proposal stage's share in a score, which is a weighted geometric mean.
    """

    @configurable
    def __init__(self, input_shape: ShapeSpec, *, objectness_share: float = 0.0, **standard_arguments: Any) -> None:
        super().__init__(input_shape, **standard_arguments)
        self.objectness_share = objectness_share

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        share = cfg.MODEL.AERIAL_HEADS.OBJECTNESS_SHARE_TEST
        return super().from_config(cfg, input_shape) | {"objectness_share": share}

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.float())

    def with_objectness(self, scores: Tensor, objectness_logits: Tensor) -> Tensor:
        """(R, K + 1) scores. The proposal stage has seen far more background than the box head has."""
        share = self.objectness_share
        return scores ** (1 - share) * objectness_logits.sigmoid()[:, None] ** share if share else scores

    def predict_probs(self, predictions: tuple[Tensor, Tensor], proposals: list[Instances]) -> list[Tensor]:
        by_image = super().predict_probs(predictions, proposals)
        if not self.objectness_share:  # a user's own proposals may be boxes alone
            return by_image
        return [self.with_objectness(scores, rois.objectness_logits) for scores, rois in zip(by_image, proposals)]
