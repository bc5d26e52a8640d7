"""A proposal generator that predicts where anchors go and what shape they have.

N: images.  K: cells in one image's pyramid.  A shape is (dw, dh): the anchor is base·e^dw by base·e^dh.
"""

from statistics import geometric_mean
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import PROPOSAL_GENERATOR_REGISTRY
from detectron2.structures import ImageList, Instances
from torch import Tensor
from torchvision.ops import sigmoid_focal_loss

from efpn_d2.core.errors import UserError
from efpn_d2.modeling.anchor_grid import AnchorGrid
from efpn_d2.modeling.fast.cells import CellTable
from efpn_d2.modeling.guided.head import GuidedAnchoringHead
from efpn_d2.modeling.guided.targets import bounded_iou_loss, location_targets
from efpn_d2.modeling.matching import TrueBoxes, match, split_ignored
from efpn_d2.modeling.proposals import Candidates, SampledRPN, top_k

_MAX_SHAPE = 4.0  # e⁴ times the base size, either way, bounds an untrained branch


@PROPOSAL_GENERATOR_REGISTRY.register()
class GuidedAnchoringRPN(SampledRPN):
    """One anchor at each cell that is likely to be an object's centre.

    `anchor_generator` makes the sample shapes, which serve only to match cells to boxes in training.

    Args:
        base_sizes: for each level, the side of an anchor whose shape is (0, 0).
        center_ratio: the central part of a box whose cells are positive locations.
        ignore_ratio: the central part whose other cells are not background.
        location_threshold: cells under this probability get no anchor.
    """

    base_sizes: Tensor

    @configurable
    def __init__(
        self,
        *,
        base_sizes: list[float],
        center_ratio: float = 0.2,
        ignore_ratio: float = 0.5,
        location_threshold: float = 0.01,
        location_loss_weight: float = 1.0,
        shape_loss_weight: float = 1.0,
        **rpn_arguments: Any,
    ) -> None:
        super().__init__(**rpn_arguments)
        self.register_buffer("base_sizes", torch.tensor(base_sizes), persistent=False)
        self.center_ratio = center_ratio
        self.ignore_ratio = ignore_ratio
        self.location_threshold = location_threshold
        self.location_loss_weight = location_loss_weight
        self.shape_loss_weight = shape_loss_weight

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        node = cfg.MODEL.GUIDED_ANCHORING
        shapes = [input_shape[name] for name in cfg.MODEL.RPN.IN_FEATURES]
        strides = [shape.stride for shape in shapes]
        if node.DEFORM_GROUPS < 1 or shapes[0].channels % node.DEFORM_GROUPS:
            raise UserError(f"MODEL.GUIDED_ANCHORING.DEFORM_GROUPS must divide {shapes[0].channels} channels.")
        cfg = cfg.clone()
        cfg.defrost()
        samples = cfg.MODEL.ANCHOR_GENERATOR
        samples.OFFSET = 0.5
        if not node.SHAPES_FROM_ANCHORS:
            samples.SIZES = [[node.SIGMA * stride * 2 ** (third / 3) for third in (-1, 0, 1)] for stride in strides]
            samples.ASPECT_RATIOS = [[0.5, 1.0, 2.0]]
        elif len(samples.SIZES) != len(strides):
            raise UserError("SHAPES_FROM_ANCHORS needs a list of MODEL.ANCHOR_GENERATOR.SIZES for each level.")
        return super().from_config(cfg, input_shape) | {
            "head": GuidedAnchoringHead(shapes[0].channels, deform_groups=node.DEFORM_GROUPS),
            "base_sizes": [geometric_mean(level) for level in samples.SIZES],
            "center_ratio": node.CENTER_RATIO,
            "ignore_ratio": node.IGNORE_RATIO,
            "location_threshold": node.LOCATION_THRESHOLD,
            "location_loss_weight": node.LOCATION_LOSS_WEIGHT,
            "shape_loss_weight": node.SHAPE_LOSS_WEIGHT,
        }

    def forward(
        self, images: ImageList, features: dict[str, Tensor], gt_instances: list[Instances] | None = None
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        levels = [features[name] for name in self.in_features]
        table, locations, shapes = self.rpn_head(levels)
        losses = self._losses(levels, table, locations, shapes, gt_instances) if self.training and gt_instances else {}
        proposals = [
            self._propose(table, image, locations[image], shapes[image], size)
            for image, size in enumerate(images.image_sizes)
        ]
        return proposals, losses

    def likely_centres(self, locations: Tensor) -> Tensor:
        return locations.sigmoid() >= self.location_threshold

    def guided_anchors(self, table: CellTable, cells: Tensor, shapes: Tensor) -> Tensor:
        level, y, x = table.locate(cells)
        strides = shapes.new_tensor(self.anchor_generator.strides)
        centres = (torch.stack([x, y], dim=-1) + 0.5) * strides[level, None]
        halves = self.base_sizes[level, None] * shapes.detach().clamp(-_MAX_SHAPE, _MAX_SHAPE).exp() / 2
        return torch.cat([centres - halves, centres + halves], dim=-1)

    @torch.no_grad()
    def _propose(
        self, table: CellTable, image: int, locations: Tensor, shapes: Tensor, size: tuple[int, int]
    ) -> Instances:
        cells = self.likely_centres(locations).nonzero()[:, 0]
        if self.training:
            # Early on most cells pass, and adapting them all would dominate the step.
            cells = cells[top_k(locations[cells], self.pre_nms_topk[True] * len(self.in_features))]
        logits, deltas = self.rpn_head.predict(table, torch.full_like(cells, image), cells, shapes[cells])
        anchors = self.guided_anchors(table, cells, shapes[cells])
        cell_levels = table.locate(cells)[0]
        best = []
        for level in range(len(self.in_features)):
            own = (cell_levels == level).nonzero()[:, 0]
            top = own[self.top_indices(logits[own])][None]
            best.append(Candidates(anchors[top], logits[top], deltas[top]))
        return self.choose(best, [size])[0]

    def _losses(
        self,
        levels: list[Tensor],
        table: CellTable,
        locations: Tensor,
        shapes: Tensor,
        targets: list[Instances],
    ) -> dict[str, Tensor]:
        cells = torch.arange(locations.shape[1], device=locations.device)
        anchors, truth = self.guided_anchors(table, cells, shapes), TrueBoxes.of(targets)
        # Only cells that pass are scored at test time, so those are the negatives that matter most.
        samples = self.sample(anchors, truth, favoured=self.likely_centres(locations))
        logits, deltas = self.rpn_head.predict(
            table, samples.image, samples.position, shapes[samples.image, samples.position]
        )

        regions = [(objects.gt_boxes.tensor, ignored) for objects, ignored in map(split_ignored, targets)]
        shape_loss = self._shape_loss(levels, table, shapes, truth)
        return self.sampled_losses(samples, logits, deltas, len(targets)) | {
            "loss_location": self._location_loss(levels, locations, regions) * self.location_loss_weight,
            "loss_shape": shape_loss * self.shape_loss_weight,
        }

    def _location_loss(self, levels: list[Tensor], locations: Tensor, regions: list[tuple[Tensor, Tensor]]) -> Tensor:
        layout = {
            "grids": [level.shape[-2:] for level in levels],
            "strides": self.anchor_generator.strides,
            "base_sizes": self.base_sizes,
            "center_ratio": self.center_ratio,
            "ignore_ratio": self.ignore_ratio,
        }
        wanted = torch.stack([location_targets(boxes, ignored, **layout) for boxes, ignored in regions])
        # As in MMDetection: background counts a tenth, and 200 cells make one sample.
        weights = locations.new_tensor([0.0, 0.1, 1.0])[wanted + 1]
        loss = sigmoid_focal_loss(locations, (wanted == 1).float(), alpha=0.25, gamma=2)
        return (loss * weights).sum() / (locations.numel() / 200)

    def shape_matches(
        self, sample_shapes: Tensor, truth: TrueBoxes, grid: AnchorGrid | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The image and number of each cell whose best sample shape matches a box, and that box."""
        matches = match(sample_shapes.expand(len(truth.counts), -1, 4), truth, self.anchor_matcher, grid)
        per_cell = self.anchor_generator.num_anchors[0]
        quality, best = torch.where(matches.labels == 1, matches.iou, -1).unflatten(1, (-1, per_cell)).max(dim=2)
        image, cells = (quality >= 0).nonzero().unbind(1)
        return image, cells, truth.boxes[matches.box_index[image, cells * per_cell + best[image, cells]]]

    def _shape_loss(self, levels: list[Tensor], table: CellTable, shapes: Tensor, truth: TrueBoxes) -> Tensor:
        sample_shapes = torch.cat([level.tensor for level in self.anchor_generator(levels)])
        image, cells, matched = self.shape_matches(sample_shapes, truth, self.grid_of(levels))
        base = self.base_sizes[table.locate(cells)[0], None]
        wanted = ((matched[:, 2:] - matched[:, :2]) / base).log()
        return bounded_iou_loss(shapes[image, cells], wanted) / max(len(wanted), 1)
