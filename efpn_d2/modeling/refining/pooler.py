"""RoIAlign for turned rectangles, on any device and in an exported graph.

R: RoIs.  B: output bins along one side.  S: sampling points in a bin.  C: channels.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from efpn_d2.modeling.fast.cells import CellTable, two_nearest, weighted_rows
from efpn_d2.modeling.refining.coder import Frames

_POINTS_ALONG = 2  # in a bin. Across an object, bins are small enough for one.


class TurnedPooler(nn.Module):
    """Pools each rectangle as if it lay upright, with its first side at the top.

    Args:
        output_size: bins along each side.
        strides: of the pyramid's levels, each twice the last.
        canonical_size: RoIs this large pool from stride 16, those half as large from stride 8.
        context: how many times its own length and width are pooled, so that its edges can be seen.
    """

    grid: Tensor

    def __init__(
        self, output_size: int, strides: Sequence[int], canonical_size: int, context: Sequence[float] = (1.0, 1.0)
    ) -> None:
        super().__init__()
        self.output_size, self.strides, self.canonical_size = output_size, list(strides), canonical_size
        along, across = ((torch.arange(n) + 0.5) / n - 0.5 for n in (output_size * _POINTS_ALONG, output_size))
        grid = torch.stack(torch.meshgrid(along * context[0], across * context[1], indexing="xy"))
        self.register_buffer("grid", grid.flatten(1), persistent=False)  # (2, B · B · S)

    def forward(self, levels: list[Tensor], rois: Tensor, image: Tensor) -> Tensor:
        """(R, C, B, B), from the pyramid's levels, (R, 4, 2) rectangles, and the (R,) image of each."""
        table, frames = CellTable(levels), Frames.of_polygons(rois)
        level = self._levels_for(frames)
        stride = self.strides[0] * 2.0 ** level[:, None]
        centre, along, across = ((vector / stride)[:, :, None] for vector in frames)  # (R, 2, 1), in cells
        x, y = (centre - 0.5 + along * self.grid[0] + across * self.grid[1]).unbind(1)  # (R, B · B · S)

        first_row, height, width = (
            value.int()[:, None] for value in (table.first_row(image, level), table.heights[level], table.widths[level])
        )
        y, y_weights = two_nearest(y, height)  # (2, R, B · B · S)
        x, x_weights = two_nearest(x, width)
        rows = (first_row + y * width)[:, None] + x  # (2, 2, R, B · B · S)
        weights = (y_weights / _POINTS_ALONG)[:, None] * x_weights
        rows, weights = (
            torch.stack(value.reshape(4, -1).unbind(), dim=1).reshape(-1, 4 * _POINTS_ALONG)
            for value in (rows, weights)
        )
        bins = weighted_rows(table.rows, rows, weights)
        return bins.reshape(-1, self.output_size, self.output_size, table.rows.shape[1]).permute(0, 3, 1, 2)

    def _levels_for(self, frames: Frames) -> Tensor:
        size = (frames.along.square().sum(dim=1) * frames.across.square().sum(dim=1)) ** 0.25
        wanted_stride = 16 * size / self.canonical_size
        level = (wanted_stride / self.strides[0] + 1e-8).log() / math.log(2)
        return level.nan_to_num().floor().clamp(0, len(self.strides) - 1).long()
