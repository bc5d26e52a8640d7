"""A turned rectangle as seven numbers relative to a RoI, with no jump at any angle.

A rectangle equals itself turned by 180°, and by 90° with its sides swapped, so a loss on its angle must jump
somewhere. The covariance of its area does not. The deltas are

    0, 1   the centre's offset, in the RoI's lengths and widths
    2, 3   how much the RoI must stretch along and across itself
    4      and shear: with 2 and 3, half the logarithm of the covariance as the pooled picture shows it
    5, 6   the cosine, less 1, and sine of four times the angle, since a square's covariance has no direction

All are 0 where the RoI is the rectangle. R: RoIs.
"""

from typing import NamedTuple

import torch
from torch import Tensor

DELTAS = 7
UPRIGHT_DELTAS = 4  # with the rest at 0, an upright RoI stays upright
_SQUARE_WEIGHT = 0.5  # against the covariance's say in the angle, which is equal at sides of 1 : 1.4
_MAX_STRETCH = 4.0  # as a logarithm; it bounds an untrained head
_LEAST_SIDE = 1e-2  # pixels


class Frames(NamedTuple):
    """Rectangles as a centre and two sides, each (R, 2). For another quadrilateral, the sides are its midlines."""

    centre: Tensor
    along: Tensor
    across: Tensor

    @staticmethod
    def of_polygons(polygons: Tensor) -> "Frames":
        a, b, c, d = polygons.unbind(1)
        return Frames((a + b + c + d) / 4, (b - a + c - d) / 2, (d - a + c - b) / 2)

    @property
    def polygons(self) -> Tensor:
        """(R, 4, 2)"""
        diagonal, other_diagonal = (self.along + self.across) / 2, (self.along - self.across) / 2
        return self.centre[:, None] + torch.stack([-diagonal, other_diagonal, diagonal, -other_diagonal], dim=1)

    @property
    def extent(self) -> Tensor:
        """(R, 2): the width and height of the upright box around each."""
        return self.along.abs() + self.across.abs()


def box_corners(boxes: Tensor) -> Tensor:
    """(R, 4) upright boxes as (R, 4, 2) polygons."""
    return boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2)


def polygon_bounds(polygons: Tensor) -> Tensor:
    return torch.cat([polygons.amin(dim=1), polygons.amax(dim=1)], dim=1)


def encode(rois: Tensor, polygons: Tensor) -> tuple[Tensor, Tensor]:
    """The (R, 7) deltas from rectangular RoIs to their objects, and how much each of them matters, from 0 to 1."""
    roi, target = Frames.of_polygons(rois), Frames.of_polygons(polygons)
    sides, axes = _sides_and_axes(roi)
    offset, along, across = (_measured_on(axes, v) for v in (target.centre - roi.centre, target.along, target.across))

    xx, xy, yy, root_determinant = _covariance(along / sides, across / sides)
    half_difference = (xx - yy) / 2
    spread = _length(half_difference, xy)
    factor = torch.asinh(spread / root_determinant) / (2 * spread)
    size = root_determinant.log() / 2
    shape = torch.stack([size + factor * half_difference, size - factor * half_difference, factor * xy], dim=1)

    direction = sum(
        _squared(_squared(side / side.norm(dim=1, keepdim=True).clamp(min=1e-6))) for side in (along, across)
    )
    deltas = torch.cat([offset / sides, shape, direction / 2 - _no_turn(offset)], dim=1)
    weights = torch.ones_like(deltas)
    certainty = _elongation(*_covariance(along, across)).square().sum(dim=1, keepdim=True)
    weights[:, 5:] = _SQUARE_WEIGHT / (_SQUARE_WEIGHT + certainty)
    return deltas, weights


def decode(rois: Tensor, deltas: Tensor) -> Tensor:
    """(R, 4, 2) rectangles, clockwise if the RoIs are, each beginning with a long side."""
    roi = Frames.of_polygons(rois)
    sides, axes = _sides_and_axes(roi)
    length, width = sides.unbind(1)
    stretch_along, stretch_across, shear = deltas[:, 2:5].clamp(-_MAX_STRETCH, _MAX_STRETCH).unbind(1)

    # The exponential of a symmetric 2×2 matrix, brought from the pooled picture's units to pixels.
    difference = stretch_along - stretch_across
    spread = _length(difference, 2 * shear).clamp(min=1e-3)  # which keeps sinh(x) / x accurate
    cosh, sinh_ratio = (spread.exp() + (-spread).exp()) / 2, (spread.exp() - (-spread).exp()) / (2 * spread)
    growth = (stretch_along + stretch_across).exp()
    xx = growth * (cosh + sinh_ratio * difference) * length * length
    yy = growth * (cosh - sinh_ratio * difference) * width * width
    xy = growth * sinh_ratio * 2 * shear * length * width

    # Both votes for the angle are vectors at four times it. The longer the object, the more its covariance counts.
    elongation = _elongation(xx, xy, yy, growth * length * width)
    vote = _squared(elongation) + _SQUARE_WEIGHT * (deltas[:, 5:] + _no_turn(deltas[:, 5:]))
    angle = torch.atan2(vote[:, 1], vote[:, 0]) / 4
    cos, sin = angle.cos(), angle.sin()
    first_side = (xx * cos * cos + 2 * xy * cos * sin + yy * sin * sin).clamp(min=_LEAST_SIDE**2).sqrt()
    second_side = (xx * sin * sin - 2 * xy * cos * sin + yy * cos * cos).clamp(min=_LEAST_SIDE**2).sqrt()

    first = _combined(axes, torch.stack([cos, sin], dim=1) * first_side[:, None])
    second = _combined(axes, torch.stack([-sin, cos], dim=1) * second_side[:, None])
    swap = (second_side > first_side)[:, None]
    centre = roi.centre + _combined(axes, deltas[:, :2] * sides)
    return Frames(centre, torch.where(swap, second, first), torch.where(swap, -first, second)).polygons


def as_rectangles(polygons: Tensor) -> Tensor:
    """The rectangle with each quadrilateral's centre and covariance, in the order of corners that `decode` gives."""
    upright = box_corners(polygon_bounds(polygons))
    return decode(upright, encode(upright, polygons)[0])


def _sides_and_axes(roi: Frames) -> tuple[Tensor, Tensor]:
    """(R, 2) lengths, and (R, 2 axes, 2) unit vectors."""
    vectors = torch.stack([roi.along, roi.across], dim=1)
    sides = _length(vectors[..., 0], vectors[..., 1]).clamp(min=_LEAST_SIDE)
    return sides, vectors / sides[:, :, None]


# These two avoid matmul, which autocast would run in 16 bits.
def _measured_on(axes: Tensor, vectors: Tensor) -> Tensor:
    return (axes * vectors[:, None]).sum(dim=2)


def _combined(axes: Tensor, amounts: Tensor) -> Tensor:
    return (axes * amounts[:, :, None]).sum(dim=1)


def _covariance(along: Tensor, across: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Twelve times xx, xy and yy for the parallelogram with these sides, and the root of that matrix's determinant."""
    (x1, y1), (x2, y2) = along.unbind(1), across.unbind(1)
    return x1 * x1 + x2 * x2, x1 * y1 + x2 * y2, y1 * y1 + y2 * y2, (x1 * y2 - y1 * x2).abs().clamp(min=1e-6)


def _elongation(xx: Tensor, xy: Tensor, yy: Tensor, root_determinant: Tensor) -> Tensor:
    """A vector at twice the angle of the long side, whose own length is length / width − width / length."""
    return torch.stack([xx - yy, 2 * xy], dim=1) / root_determinant[:, None]


def _squared(vectors: Tensor) -> Tensor:
    """As complex numbers, which doubles their angles."""
    x, y = vectors.unbind(1)
    return torch.stack([x * x - y * y, 2 * x * y], dim=1)


def _no_turn(like: Tensor) -> Tensor:
    return like.new_tensor([1.0, 0.0])


def _length(x: Tensor, y: Tensor) -> Tensor:
    return (x * x + y * y + 1e-12).sqrt()  # never 0, so that it has a gradient
