"""What our two proposal generators share: sampling, the losses and choosing proposals."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec, batched_nms
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.proposal_generator.rpn import RPN
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import get_event_storage
from fvcore.nn import giou_loss, smooth_l1_loss
from torch import Tensor

from efpn_d2.core.errors import UserError
from efpn_d2.inference.settings import MOST_PROPOSALS
from efpn_d2.modeling.anchor_grid import AnchorGrid
from efpn_d2.modeling.examples import draw_examples
from efpn_d2.modeling.matching import TrueBoxes, match

_FIRST_TRY = 4  # times the limit: the candidates among which enough usually outlast NMS


class Samples(NamedTuple):
    """The anchors of a batch that the loss is taken at. `boxes` has a row for each of the `positives`."""

    image: Tensor
    position: Tensor
    anchors: Tensor
    positives: Tensor
    boxes: Tensor


class Candidates(NamedTuple):
    """The K anchors of one level that are worth decoding, in each of N images."""

    anchors: Tensor  # (N, K, 4)
    logits: Tensor  # (N, K)
    deltas: Tensor  # (N, K, 4)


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
        self, anchors: Tensor, truth: TrueBoxes, favoured: Tensor | None = None, grid: AnchorGrid | None = None
    ) -> Samples:
        """Match (images, anchors, 4) boxes to the objects, and draw the positives and negatives.

        Up to half the negatives come from the anchors that the (images, anchors) mask `favoured` marks.
        """
        matches = match(anchors, truth, self.anchor_matcher, grid)
        drawn = draw_examples(matches.labels, self.batch_size_per_image, self.positive_fraction, favoured)
        positives = (matches.labels[drawn] == 1).nonzero()[:, 0]
        return Samples(*drawn, anchors[drawn], positives, truth.boxes[matches.box_index[drawn][positives]])

    def sampled_losses(self, samples: Samples, logits: Tensor, deltas: Tensor, images: int) -> dict[str, Tensor]:
        anchors, deltas = samples.anchors[samples.positives], deltas[samples.positives].float()
        if self.box_reg_loss_type == "giou":
            box_loss = giou_loss(self.box2box_transform.apply_deltas(deltas, anchors), samples.boxes, "sum")
        else:
            wanted = self.box2box_transform.get_deltas(anchors, samples.boxes)
            box_loss = smooth_l1_loss(deltas, wanted, self.smooth_l1_beta, "sum")
        is_object = torch.zeros_like(logits, dtype=torch.float32).index_fill_(0, samples.positives, 1)
        objectness_loss = F.binary_cross_entropy_with_logits(logits.float(), is_object, reduction="sum")
        losses = {"loss_rpn_cls": objectness_loss, "loss_rpn_loc": box_loss}
        storage = get_event_storage()
        storage.put_scalar("rpn/num_pos_anchors", len(anchors) / images)
        storage.put_scalar("rpn/num_neg_anchors", (len(logits) - len(anchors)) / images)
        count = self.batch_size_per_image * images
        return {name: loss * self.loss_weight[name] / count for name, loss in losses.items()}

    def top_indices(self, logits: Tensor) -> Tensor:
        """The anchors of one level that are worth decoding. In training, `logits` may have a row for each image."""
        if self.training:
            return top_k(logits, self.pre_nms_topk[True])
        likely = (logits.sigmoid() >= self.min_objectness).nonzero()[:, 0]
        limit = self.pre_nms_topk[False]
        limit = self._is_sure(logits[likely]).sum().clamp(limit, max(limit, MOST_PROPOSALS))
        return likely[top_k(logits[likely], limit)]

    def choose(self, levels: list[Candidates], sizes: list[tuple[int, int]]) -> list[Instances]:
        """The proposals of each image, which has one of `sizes`."""
        anchors, logits, deltas = (torch.cat([part.float() for part in parts], dim=1) for parts in zip(*levels))
        level = torch.cat([torch.full_like(own.logits[0], i, dtype=torch.long) for i, own in enumerate(levels)])
        boxes = self.box2box_transform.apply_deltas(deltas.reshape(-1, 4), anchors.reshape(-1, 4))
        boxes = boxes.reshape(anchors.shape)
        usable = (boxes.sum(dim=2) + logits).isfinite()
        if self.training and not usable.all():
            raise FloatingPointError("The proposals are not finite.")
        boxes = _clipped(boxes, sizes)
        usable = usable & ((boxes[..., 2:] - boxes[..., :2]).amin(dim=2) > self.min_box_size)

        proposals = []
        for image, size in enumerate(sizes):
            own_boxes, own_logits = boxes[image], logits[image]
            kept = self._suppress(own_boxes, own_logits, level, usable[image].nonzero()[:, 0])
            proposals.append(Instances(size, proposal_boxes=Boxes(own_boxes[kept]), objectness_logits=own_logits[kept]))
        return proposals

    def _suppress(self, boxes: Tensor, logits: Tensor, level: Tensor, usable: Tensor) -> Tensor:
        """Best first, those of the `usable` rows that outlast NMS within their level, and then the limit."""
        limit = self.post_nms_topk[self.training]

        def survivors(rows: Tensor) -> Tensor:
            return rows[batched_nms(boxes[rows], logits[rows], level[rows], self.nms_thresh)]

        kept = None
        if not torch.jit.is_tracing() and len(usable) > _FIRST_TRY * limit:
            # NMS costs the square of its input, and the fate of the best never depends on the rest.
            best = usable[logits[usable].topk(_FIRST_TRY * limit).indices]
            if self.training or not self._is_sure(logits[best[-1]]):
                kept = survivors(best)
        if kept is None or len(kept) < limit:
            kept = survivors(usable)
        if self.training:
            return kept[:limit]
        rank = torch.ones_like(kept).cumsum(0)  # not arange, whose length an export would fix
        return kept[(rank <= limit) | self._is_sure(logits[kept])]

    def _is_sure(self, logits: Tensor) -> Tensor:
        return logits.float().sigmoid() > self.crowd_objectness


def top_k(values: Tensor, limit: Tensor | int) -> Tensor:
    count: Any = values.shape[values.ndim - 1]  # a tensor while exporting
    count = count.minimum(torch.as_tensor(limit)) if torch.is_tensor(count) else min(count, int(limit))
    return values.topk(count).indices


def _clipped(boxes: Tensor, sizes: list[tuple[int, int]]) -> Tensor:
    """(images, K, 4) boxes, each within its own image."""
    # Built from tensors, so that sizes stay variable in an exported graph.
    limits = [torch.as_tensor(side) for height, width in sizes for side in (width, height, width, height)]
    return boxes.clamp(min=0).minimum(torch.stack(limits).reshape(-1, 1, 4).float().to(boxes.device, non_blocking=True))
