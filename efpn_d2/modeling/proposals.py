"""What our two proposal generators share: sampling, the losses and choosing proposals."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.proposal_generator.proposal_utils import find_top_rpn_proposals
from detectron2.modeling.proposal_generator.rpn import RPN
from detectron2.structures import Instances
from detectron2.utils.events import get_event_storage
from fvcore.nn import giou_loss, smooth_l1_loss
from torch import Tensor

from efpn_d2.core.errors import UserError
from efpn_d2.inference.settings import MOST_PROPOSALS
from efpn_d2.modeling.anchor_grid import AnchorGrid
from efpn_d2.modeling.matching import match, split_ignored

_NO_LIMIT = 1 << 30


class Samples(NamedTuple):
    """The anchors of a batch that the loss is taken at. `boxes` has a row for each positive one."""

    image: Tensor
    position: Tensor
    anchors: Tensor
    positive: Tensor
    boxes: Tensor


class SampledRPN(RPN):
    """An RPN whose loss needs predictions only at the anchors sampled for it, and that honours ignored regions.

    Args:
        min_objectness: at test time, proposals under this probability are dropped.
        crowd_objectness: at test time, those of at least this probability are kept even beyond the RPN's limits,
            which would otherwise lose the objects of a crowded tile. 1 makes the limits final.
    """

    @configurable
    def __init__(self, *, min_objectness: float = 0.0, crowd_objectness: float = 1.0, **rpn_arguments: Any) -> None:
        super().__init__(**rpn_arguments)
        if self.box_reg_loss_type not in ("smooth_l1", "giou"):
            raise UserError(f"MODEL.RPN.BBOX_REG_LOSS_TYPE must be smooth_l1 or giou, not {self.box_reg_loss_type}.")
        self.min_objectness, self.crowd_objectness = min_objectness, crowd_objectness

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        node = cfg.MODEL.AERIAL_HEADS
        ours = {"min_objectness": node.MIN_OBJECTNESS, "crowd_objectness": node.CROWD_OBJECTNESS}
        return super().from_config(cfg, input_shape) | ours

    def grid_of(self, levels: list[Tensor]) -> AnchorGrid | None:
        """None if the anchor generator is not Detectron2's usual one."""
        generator = self.anchor_generator
        return AnchorGrid(generator, levels) if type(generator) is DefaultAnchorGenerator else None

    def sample(
        self,
        anchors: list[Tensor],
        targets: list[Instances],
        favoured: Tensor | None = None,
        grid: AnchorGrid | None = None,
    ) -> Samples:
        """Match each image's anchors to its objects and draw the positives and negatives.

        Up to half the negatives come from the anchors that the (images, anchors) mask `favoured` marks.
        """
        parts = []
        for image, (image_anchors, image_targets) in enumerate(zip(anchors, targets)):
            objects, ignored = split_ignored(image_targets)
            boxes = objects.gt_boxes.tensor
            matches = match(image_anchors, boxes, ignored, self.anchor_matcher, grid)
            positives = draw(matches.labels == 1, int(self.batch_size_per_image * self.positive_fraction))
            wanted = self.batch_size_per_image - len(positives)
            background = matches.labels == 0
            hard = positives[:0] if favoured is None else draw(background & favoured[image], wanted // 2)
            background[hard] = False
            index = torch.cat([positives, hard, draw(background, wanted - len(hard))])
            positive = matches.labels[index] == 1
            matched = boxes[matches.box_index[positives]]
            parts.append((torch.full_like(index, image), index, image_anchors[index], positive, matched))
        return Samples(*map(torch.cat, zip(*parts)))

    def sampled_losses(self, samples: Samples, logits: Tensor, deltas: Tensor, images: int) -> dict[str, Tensor]:
        anchors, deltas = samples.anchors[samples.positive], deltas[samples.positive].float()
        if self.box_reg_loss_type == "giou":
            box_loss = giou_loss(self.box2box_transform.apply_deltas(deltas, anchors), samples.boxes, "sum")
        else:
            wanted = self.box2box_transform.get_deltas(anchors, samples.boxes)
            box_loss = smooth_l1_loss(deltas, wanted, self.smooth_l1_beta, "sum")
        objectness_loss = F.binary_cross_entropy_with_logits(logits.float(), samples.positive.float(), reduction="sum")
        losses = {"loss_rpn_cls": objectness_loss, "loss_rpn_loc": box_loss}
        storage = get_event_storage()
        storage.put_scalar("rpn/num_pos_anchors", len(anchors) / images)
        storage.put_scalar("rpn/num_neg_anchors", (len(logits) - len(anchors)) / images)
        count = self.batch_size_per_image * images
        return {name: loss * self.loss_weight[name] / count for name, loss in losses.items()}

    def top_indices(self, logits: Tensor) -> Tensor:
        """The anchors of one level that are worth decoding."""
        if self.training:
            return top_k(logits, self.pre_nms_topk[True])
        likely = (logits.sigmoid() >= self.min_objectness).nonzero()[:, 0]
        limit = self.pre_nms_topk[False]
        limit = self._is_sure(logits[likely]).sum().clamp(limit, max(limit, MOST_PROPOSALS))
        return likely[top_k(logits[likely], limit)]

    def choose(self, levels: list[tuple[Tensor, Tensor, Tensor]], image_size: tuple[int, int]) -> Instances:
        """One image's proposals, from the (anchors, logits, deltas) that `top_indices` picked on each level."""
        boxes = [self.box2box_transform.apply_deltas(deltas, anchors)[None] for anchors, _, deltas in levels]
        logits = [logits.float()[None] for _, logits, _ in levels]
        limit = self.post_nms_topk[self.training]
        limits = (_NO_LIMIT, limit if self.training else _NO_LIMIT)
        (proposals,) = find_top_rpn_proposals(
            boxes, logits, [image_size], self.nms_thresh, *limits, self.min_box_size, self.training
        )
        if self.training:
            return proposals
        rank = torch.ones_like(proposals.objectness_logits).cumsum(0)  # not arange, whose length an export would fix
        return proposals[(rank <= limit) | self._is_sure(proposals.objectness_logits)]

    def _is_sure(self, logits: Tensor) -> Tensor:
        return logits.float().sigmoid() > self.crowd_objectness


def top_k(values: Tensor, limit: Tensor | int) -> Tensor:
    count: Any = values.shape[0]  # a tensor while exporting
    count = count.minimum(torch.as_tensor(limit)) if torch.is_tensor(count) else min(count, int(limit))
    return values.topk(count).indices


def draw(mask: Tensor, count: int) -> Tensor:
    """Up to `count` of the positions where `mask` holds, at random."""
    positions = mask.nonzero()[:, 0]
    return positions[torch.randperm(len(positions), device=mask.device)[:count]]
