"""Detectron2's RPN, for crowded tiles with ignored regions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import PROPOSAL_GENERATOR_REGISTRY
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor

from efpn_d2.core.errors import UserError
from efpn_d2.modeling.anchor_grid import anchors_at
from efpn_d2.modeling.fast.cells import CellTable
from efpn_d2.modeling.matching import TrueBoxes
from efpn_d2.modeling.proposals import Candidates, SampledRPN

_HARD_POOL = 4  # times the anchors in an image's loss. Many of the highest are objects, or too near one to count.
Lookup = Callable[[Tensor], Tensor]


@PROPOSAL_GENERATOR_REGISTRY.register()
class AerialRPN(SampledRPN):
    """Has the weights and the losses of the stock RPN, and does less work for them.

    The head runs over the whole pyramid without gradients, and again with them at the sampled anchors.

    Args:
        hard_negatives: up to half of the background anchors in the loss are among those that it rates highest.
    """

    @configurable
    def __init__(self, *, hard_negatives: bool = False, **rpn_arguments: Any) -> None:
        super().__init__(**rpn_arguments)
        self.hard_negatives = hard_negatives

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        if cfg.MODEL.RPN.HEAD_NAME != "StandardRPNHead" or len(cfg.MODEL.RPN.CONV_DIMS) != 1:
            raise UserError("AerialRPN needs StandardRPNHead with one convolution. For other heads use RPN.")
        return super().from_config(cfg, input_shape) | {"hard_negatives": cfg.MODEL.AERIAL_HEADS.HARD_NEGATIVES}

    def forward(
        self, images: ImageList, features: dict[str, Tensor], gt_instances: list[Instances] | None = None
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        levels = [features[name] for name in self.in_features]
        with torch.no_grad():
            logits, deltas = self.rpn_head(levels)
        torch.clear_autocast_cache()  # it now holds copies of the weights that carry no gradient
        losses = {}
        if self.training and gt_instances:
            hardest = self._rated_highest(logits) if self.hard_negatives else None
            anchors = Boxes.cat(self.anchor_generator(levels)).tensor
            losses = self._losses(levels, anchors, gt_instances, hardest)
        return self._propose(levels, logits, deltas, images.image_sizes), losses

    def _rated_highest(self, logit_maps: list[Tensor]) -> Tensor:
        """An (images, anchors) mask. Anchors drawn at random are nearly all plain ground, which teaches little."""
        logits = torch.cat([level.permute(0, 2, 3, 1).flatten(1) for level in logit_maps], dim=1).float()
        top = logits.topk(min(_HARD_POOL * self.batch_size_per_image, logits.shape[1]), sorted=False).indices
        return torch.zeros_like(logits, dtype=torch.bool).scatter_(1, top, True)

    @torch.no_grad()
    def _propose(
        self, levels: list[Tensor], all_logits: list[Tensor], all_deltas: list[Tensor], sizes: list[tuple[int, int]]
    ) -> list[Instances]:
        lookups = self._anchor_lookups(levels)
        flat_logits = [maps.permute(0, 2, 3, 1).reshape(len(sizes), -1) for maps in all_logits]  # (images, anchors)
        flat_deltas = [maps.permute(0, 2, 3, 1).reshape(-1, 4) for maps in all_deltas]  # (images · anchors, 4)

        def best_of_every_image(anchor_at: Lookup, logits: Tensor, deltas: Tensor) -> Candidates:
            top = self.top_indices(logits)
            first_rows = torch.arange(0, len(deltas), logits.shape[1], device=top.device)
            return Candidates(anchor_at(top), logits.gather(1, top), deltas[top + first_rows[:, None]])

        def best_of(image: int, anchor_at: Lookup, logits: Tensor, deltas: Tensor) -> Candidates:
            own_logits = logits[image]
            top = self.top_indices(own_logits)[None]
            return Candidates(anchor_at(top), own_logits[top], deltas[top + image * own_logits.shape[0]])

        by_level = list(zip(lookups, flat_logits, flat_deltas))
        if self.training:
            return self.choose([best_of_every_image(*level) for level in by_level], sizes)
        # Each image now has a number of likely anchors of its own.
        return [
            self.choose([best_of(image, *level) for level in by_level], [size])[0] for image, size in enumerate(sizes)
        ]

    def _anchor_lookups(self, levels: list[Tensor]) -> list[Lookup]:
        """For each level, from the numbers of its anchors to their boxes. The usual grid need not be laid out."""
        generator = self.anchor_generator
        if type(generator) is not DefaultAnchorGenerator:
            return [boxes.tensor.__getitem__ for boxes in generator(levels)]
        grids = zip(generator.cell_anchors, generator.strides, (level.shape[-1] for level in levels))
        return [partial(anchors_at, *grid, generator.offset) for grid in grids]

    def _losses(
        self, levels: list[Tensor], anchors: Tensor, targets: list[Instances], hardest: Tensor | None
    ) -> dict[str, Tensor]:
        samples = self.sample(anchors.expand(len(targets), -1, 4), TrueBoxes.of(targets), hardest, self.grid_of(levels))
        head = self.rpn_head
        per_cell = head.objectness_logits.out_channels
        patches = CellTable(levels).neighbourhoods(samples.image, samples.position // per_cell)
        hidden = F.linear(patches, head.conv.weight.permute(0, 2, 3, 1).flatten(1), head.conv.bias).relu()
        logits, deltas = (
            F.linear(hidden, layer.weight.flatten(1), layer.bias)
            for layer in (head.objectness_logits, head.anchor_deltas)
        )
        own = torch.arange(len(hidden), device=hidden.device), samples.position % per_cell
        return self.sampled_losses(samples, logits[own], deltas.unflatten(1, (per_cell, 4))[own], len(targets))
