"""Detectron2's usual anchors, by arithmetic on their grid and not by search.

G: boxes.  K: kinds of anchor, one for each shape of each level. Anchors count through the shapes of a cell, along
the rows of cells, and then through the levels.
"""

import torch
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from torch import Tensor

_SLACK = 0.999  # so that rounding never loses a pair


def anchors_at(shapes: Tensor, stride: int, width: int, offset: float, numbers: Tensor) -> Tensor:
    """The boxes of one level's anchors, for `numbers` of any shape. `shapes` are (A, 4), about a cell's own point."""
    cell, shape = numbers // len(shapes), numbers % len(shapes)
    x, y = cell % width, cell // width
    return (torch.stack([x, y, x, y], dim=numbers.ndim) + offset) * stride + shapes[shape]


class AnchorGrid:
    """Finds the anchors that matter to each box, among those that `generator` gives for these `levels`."""

    def __init__(self, generator: DefaultAnchorGenerator, levels: list[Tensor]) -> None:
        kinds, first = [], 0
        for count, stride, level in zip(generator.num_anchors, generator.strides, levels):
            height, width = level.shape[-2:]
            kinds += [(first + shape, count, stride, width, height) for shape in range(count)]
            first += count * height * width
        table = torch.tensor(kinds, device=levels[0].device)
        self.first, self.per_cell, self.strides, self.cells = table[:, 0], table[:, 1], table[:, 2:3], table[:, 3:]
        shapes = torch.cat(list(generator.cell_anchors)) + generator.offset * self.strides
        self.starts, self.ends = shapes[:, :2], shapes[:, 2:]  # (K, 2), of the anchors at the first cell
        self.areas = (self.ends - self.starts).prod(dim=1)

    def pairs(self, boxes: Tensor, least_iou: float, is_region: Tensor, least_cover: float) -> tuple[Tensor, Tensor]:
        """Pairs of box and anchor. Among them are all that reach `least_iou`, and each box's best.

        For a box that `is_region`, they are instead all in which it holds `least_cover` of the anchor.
        """
        starts, ends = boxes[:, None, :2], boxes[:, None, 2:]  # (G, 1, 2)
        nearest_cell = ((starts + ends - self.starts - self.ends) / (2 * self.strides)).round()
        shift = nearest_cell.clamp(min=0).minimum(self.cells - 1) * self.strides  # (G, K, 2)
        shared = (ends.minimum(self.ends + shift) - starts.maximum(self.starts + shift)).clamp(min=0).prod(dim=2)
        both = (ends - starts).prod(dim=2) + self.areas  # (G, K)
        iou = (shared / (both - shared)).amax(dim=1, keepdim=True).clamp(max=least_iou)
        return self._sharing(boxes, torch.where(is_region[:, None], least_cover * self.areas, both * iou / (1 + iou)))

    def _sharing(self, boxes: Tensor, least_area: Tensor) -> tuple[Tensor, Tensor]:
        """For each box and kind, the block of cells whose anchors could share (G, K) `least_area` with it."""
        starts, ends = boxes[:, None, :2], boxes[:, None, 2:]
        most = (ends - starts).minimum(self.ends - self.starts).clamp(min=1e-6)  # (G, K, 2), across and down
        least = _SLACK * least_area[:, :, None] / most.flip(2)
        low = ((starts + least - self.ends) / self.strides).ceil().clamp(min=0)
        high = ((ends - least - self.starts) / self.strides).floor().minimum(self.cells - 1)
        sides = ((high - low + 1).clamp(min=0) * (least <= most)).long().flatten(0, 1)  # (G · K, 2)

        counts = sides.prod(dim=1)
        block = torch.repeat_interleave(counts)
        within = torch.arange(len(block), device=block.device) - (counts.cumsum(0) - counts)[block]
        corner, across = low.long().flatten(0, 1)[block], sides[block, 0]
        x, y = corner[:, 0] + within % across, corner[:, 1] + within // across
        box, kind = block // len(self.first), block % len(self.first)
        return box, self.first[kind] + (y * self.cells[kind, 0] + x) * self.per_cell[kind]
