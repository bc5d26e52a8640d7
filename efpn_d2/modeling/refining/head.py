"""From upright RoIs to scored rectangles, in two steps, after RoI Transformer (Ding et al., CVPR 2019).

R: RoIs.  K: classes.  F: features of a RoI.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import build_box_head
from detectron2.structures import Instances
from torch import Tensor, nn

from efpn_d2.modeling.layers import FullPrecisionLinear
from efpn_d2.modeling.matching import image_of_each, without_classes
from efpn_d2.modeling.refining.cell_lesson import CellLesson
from efpn_d2.modeling.refining.coder import DELTAS, UPRIGHT_DELTAS, as_rectangles, box_corners, decode
from efpn_d2.modeling.refining.pooler import TurnedPooler
from efpn_d2.modeling.refining.targets import Truth, match_turned, rectangle_loss

_CONTEXT = (1.2, 1.4)  # times a rectangle's length and width
# For each delta: what it is multiplied by, in each step; and its spread in RoIs that are made from the labels.
_GUESS_WEIGHTS = (10.0, 10.0, 5.0, 5.0, 7.0, 1.0, 1.0)
_REFINING_WEIGHTS = (10.0, 10.0, 7.0, 7.0, 10.0, 1.5, 1.5)
_JITTER = (0.08, 0.12, 0.12, 0.15, 0.12, 0.0, 0.3)
_LEAST_IOU_TO_REFINE = 0.25
_SCORE_RAMP = (0.25, 0.75)  # the IoUs that are taught as scores of 0 and 1
_UPRIGHT_SAY = 0.3  # the upright RoI's share in a score, which is a weighted geometric mean


class Refined(NamedTuple):
    """For the N upright RoIs that were not plainly background: their indices, rectangles and scores."""

    roi: Tensor  # (N,)
    polygons: Tensor  # (N, 4, 2)
    scores: Tensor  # (N, K + 1)

    def at(self, index: Tensor) -> "Refined":
        return Refined(*(values[index] for values in self))

    def candidates(self, min_score: Tensor | float) -> tuple[Tensor, Tensor, Tensor]:
        """A polygon, score and class for each class of each rectangle that scores over `min_score`."""
        row, classes = (self.scores[:, :-1] > min_score).nonzero().unbind(1)
        return self.polygons[row], self.scores[row, classes], classes


class RefiningHead(nn.Module):
    """Guesses a rectangle from each upright RoI's features. Then pools that rectangle, to refine and classify it.

    Args:
        pooler: for the guessed rectangles.
        box_head: from pooled rectangles to features, as many as the upright RoIs have.
        channels: of the pyramid.
        num_classes: not counting the background.
        oriented: whether rectangles may turn. If not, they stay upright boxes.
    """

    guess_weights: Tensor
    refining_weights: Tensor
    freedom: Tensor

    @configurable
    def __init__(
        self,
        *,
        pooler: TurnedPooler,
        box_head: Any,
        channels: int,
        num_classes: int,
        oriented: bool,
    ) -> None:
        super().__init__()
        self.pooler, self.box_head, self.num_classes, self.oriented = pooler, box_head, num_classes, oriented
        shape = box_head.output_shape
        features = shape.channels * (shape.height or 1) * (shape.width or 1)
        self.guess_deltas = FullPrecisionLinear(features, DELTAS, std=0.001)
        self.refining_deltas = FullPrecisionLinear(features, DELTAS, std=0.001)
        self.class_logits = FullPrecisionLinear(features, num_classes + 1, std=0.01)
        self.cell_lesson = CellLesson(pooler, channels)
        self.register_buffer("guess_weights", torch.tensor(_GUESS_WEIGHTS), persistent=False)
        self.register_buffer("refining_weights", torch.tensor(_REFINING_WEIGHTS), persistent=False)
        free_deltas = DELTAS if oriented else UPRIGHT_DELTAS
        self.register_buffer("freedom", (torch.arange(DELTAS) < free_deltas).float(), persistent=False)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        levels = [input_shape[name] for name in cfg.MODEL.ROI_HEADS.IN_FEATURES]
        side, channels, ours = cfg.MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION, levels[0].channels, cfg.MODEL.AERIAL_HEADS
        return {
            "pooler": TurnedPooler(side, [level.stride for level in levels], ours.ROI_CANONICAL_SIZE, _CONTEXT),
            "box_head": build_box_head(cfg, ShapeSpec(channels=channels, height=side, width=side)),
            "channels": channels,
            "num_classes": cfg.MODEL.ROI_HEADS.NUM_CLASSES,
            "oriented": cfg.EFPN.ORIENTED is True,
        }

    def forward(
        self, levels: list[Tensor], rois: Tensor, features: Tensor, upright_scores: Tensor, min_score: Tensor | float
    ) -> Refined:
        """`rois` are (R, 5): an image and an upright box. They have (R, F) features and (R, K + 1) scores."""
        # Most RoIs are plainly background, and are spared the second step.
        likely = 1 - upright_scores[:, -1] > min_score / 2
        if torch.jit.is_tracing():  # ONNX's GroupNorm cannot take an empty batch
            likely = torch.cat([likely.new_ones(1), likely[1:]])
        chosen = likely.nonzero()[:, 0]
        guesses = decode(box_corners(rois[chosen, 1:]), self._guess(features[chosen]))
        logits, deltas = self._refine(levels, guesses, rois[chosen, 0].long())
        scores = upright_scores[chosen] ** _UPRIGHT_SAY * logits.softmax(dim=1) ** (1 - _UPRIGHT_SAY)
        return Refined(chosen, decode(guesses, deltas), scores)

    def losses(
        self,
        levels: list[Tensor],
        sampled: list[Instances],
        features: Tensor,
        targets: list[Instances],
        labelled: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """`sampled` are the upright RoIs with their objects, and `features` theirs. `labelled` is (images, K)."""
        upright = box_corners(torch.cat([rois.proposal_boxes.tensor for rois in sampled]))
        image = image_of_each(sampled, upright.device)
        matched = self._truth(sampled)
        positive = (matched.classes < self.num_classes).nonzero()[:, 0]
        objects, object_image = matched.at(positive), image[positive]

        deltas = self._guess(features)
        guess_loss = rectangle_loss(upright[positive], deltas[positive], objects, self.guess_weights)
        guesses = decode(upright, deltas.detach())
        if not guesses.isfinite().all():
            raise FloatingPointError("The guessed rectangles are not finite.")

        # Early guesses are poor, so RoIs made from the labels give the second step something to learn from.
        known = torch.where(objects.oriented[:, None, None], as_rectangles(objects.polygons), guesses[positive])
        shaken = decode(known, torch.randn_like(deltas[positive]) * deltas.new_tensor(_JITTER) * self.freedom)
        rois, roi_image = torch.cat([guesses, shaken]), torch.cat([image, object_image])
        return self._refining_losses(levels, rois, roi_image, targets, labelled) | {
            "loss_refining_guess": guess_loss / max(len(upright), 1),
            "loss_refining_cells": self.cell_lesson(
                levels, objects.polygons[objects.oriented], object_image[objects.oriented]
            ),
        }

    def _refining_losses(
        self, levels: list[Tensor], rois: Tensor, image: Tensor, targets: list[Instances], labelled: Tensor | None
    ) -> dict[str, Tensor]:
        truth, truth_image = self._truth(targets), image_of_each(targets, rois.device)
        logits, deltas = self._refine(levels, rois, image)
        before = match_turned(rois, image, truth, truth_image)
        near = (before.iou >= _LEAST_IOU_TO_REFINE).nonzero()[:, 0]
        box_loss = rectangle_loss(rois[near], deltas[near], truth.at(before.object[near]), self.refining_weights)

        # A score is taught to say how well the finished rectangle fits, so that the best of several is kept.
        after = match_turned(decode(rois, deltas.detach()).nan_to_num(), image, truth, truth_image)
        low, high = _SCORE_RAMP
        score = ((after.iou - low) / (high - low)).clamp(0, 1)
        classes = F.pad(truth.classes, (0, 1))[after.object]  # any class will do where the score is 0
        log_object = logits.log_softmax(dim=1).gather(1, classes[:, None])[:, 0]
        log_background = without_classes(logits, labelled, image).log_softmax(dim=1)[:, -1]
        class_loss = -(score * log_object + (1 - score) * log_background)
        judged = (score >= 0.5) | ~after.in_ignored
        count = max(len(rois), 1)
        return {
            "loss_refining_cls": (class_loss * judged).sum() / count,
            "loss_refining_box": box_loss / count,
        }

    def _truth(self, per_image: list[Instances]) -> Truth:
        truth = Truth.join([Truth.of(own) for own in per_image])
        # To an upright model a box is the very shape to find, and not just a bound on it.
        return truth if self.oriented else truth._replace(oriented=torch.ones_like(truth.oriented))

    def _guess(self, features: Tensor) -> Tensor:
        return self.guess_deltas(features) * self.freedom / self.guess_weights

    def _refine(self, levels: list[Tensor], rois: Tensor, image: Tensor) -> tuple[Tensor, Tensor]:
        features = self.box_head(self.pooler(levels, rois, image))
        return self.class_logits(features), self.refining_deltas(features) * self.freedom / self.refining_weights
