"""A loss for training only, which teaches the pyramid to tell neighbours in a crowd apart.

The upright boxes of a tilted row overlap so much that the proposal stage calls every cell in it an object. So
points inside each object must also say which way its centre lies, and what shape it has. P: points.
"""

import torch
from torch import Tensor, nn

from efpn_d2.modeling.layers import FullPrecisionLinear
from efpn_d2.modeling.refining.coder import Frames, box_corners, encode
from efpn_d2.modeling.refining.pooler import TurnedPooler

_POINTS_PER_OBJECT = 8
_TARGETS = 6


class CellLesson(nn.Module):
    """`pooler` gives the pyramid level that each object is read from, and `channels` is that level's width."""

    def __init__(self, pooler: TurnedPooler, channels: int) -> None:
        super().__init__()
        self.at_centre = TurnedPooler(1, pooler.strides, pooler.canonical_size, context=(0.0, 0.0))
        self.answers = FullPrecisionLinear(channels, _TARGETS, std=0.01)

    def forward(self, levels: list[Tensor], polygons: Tensor, image: Tensor) -> Tensor:
        """The mean loss, for objects as (G, 4, 2) polygons and the (G,) image of each."""
        polygons, image = polygons.repeat(_POINTS_PER_OBJECT, 1, 1), image.repeat(_POINTS_PER_OBJECT)
        frames = Frames.of_polygons(polygons)
        place = torch.rand_like(frames.centre) - 0.5  # (P, 2), as shares of the two sides
        offset = place[:, :1] * frames.along + place[:, 1:] * frames.across
        features = self.at_centre(levels, polygons + offset[:, None], image)
        errors = (self.answers(features) - _targets(frames, place)).abs()
        return errors.sum() / max(len(errors), 1)


def _targets(frames: Frames, place: Tensor) -> Tensor:
    """(P, 6), each of about unit size: the way to the centre, how near that is, and the object's shape."""
    sides = torch.stack([frames.along, frames.across], dim=1)  # (P, 2 sides, 2)
    lengths = sides.norm(dim=2, keepdim=True).clamp(min=1e-6)
    way = -4 * (place[:, :, None] * sides / lengths).sum(dim=1)
    nearness = 1.5 - 4 * place.abs().amax(dim=1, keepdim=True)
    half_size = lengths.prod(dim=1).sqrt() / 2
    square = box_corners(torch.cat([frames.centre - half_size, frames.centre + half_size], dim=1))
    shape = encode(square, frames.polygons)[0][:, 2:5]
    return torch.cat([way, nearness, shape], dim=1)
