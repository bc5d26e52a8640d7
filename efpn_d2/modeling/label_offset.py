"""How far a dataset's labels lie from their objects.

Counting pixels from 1, or from their centres, moves every label the same way. Once crops are flipped and turned, the
network sees that as noise, and a pixel of noise is much on an object that is six wide. N: objects.
"""

import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn

_PIXELS_PER_UNIT = 10.0  # so that, at the learning rate of the weights, it settles in a few hundred steps


class LabelOffset(nn.Module):
    """One shift in the scene's pixels, which the box losses teach. Training takes it off, and prediction adds it."""

    def __init__(self) -> None:
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(2))

    @property
    def pixels(self) -> Tensor:
        """Rightwards and downwards, from an object to its label."""
        return self.shift * _PIXELS_PER_UNIT

    def forward(self, targets: Instances) -> Instances:
        """`targets`, moved onto their objects. Without `gt_from_scene`, their (N, 2, 2) zoom and turn, they stay."""
        fields, boxes = dict(targets.get_fields()), targets.gt_boxes.tensor
        from_scene = fields.pop("gt_from_scene", boxes.new_zeros(len(boxes), 2, 2))
        in_image = (from_scene * self.pixels).sum(dim=2)  # (N, 2). Not matmul, which autocast would run in 16 bits
        fields["gt_boxes"] = Boxes(boxes - in_image.repeat(1, 2))
        if targets.has("gt_polygons"):
            fields["gt_polygons"] = targets.gt_polygons - in_image[:, None]
        return Instances(targets.image_size, **fields)


def label_offset_of(model: nn.Module) -> tuple[float, float]:
    """That of any detector: none, unless it has learnt one."""
    learnt = (part.pixels.tolist() for part in model.modules() if isinstance(part, LabelOffset))
    right, down = next(learnt, (0.0, 0.0))
    return right, down
