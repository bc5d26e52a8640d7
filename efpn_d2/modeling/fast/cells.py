"""Reading a feature pyramid at chosen cells, so that heads need not run on all of it.

N: images.  L: levels.  K: cells in one image's pyramid.  C: channels.  M: chosen cells.  G: groups of channels.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class CellTable:
    """A pyramid as one table, with a row of channels for each cell of each level of each image.

    A cell's number counts along rows and then through the levels, within one image.
    """

    def __init__(self, levels: Sequence[Tensor]) -> None:
        flat = [level.permute(0, 2, 3, 1).flatten(1, 2) for level in levels]  # (N, height · width, C) each
        self.rows = torch.cat(flat, dim=1).flatten(0, 1)  # (N · K, C)
        # Built from tensors, so that sizes stay variable in an exported graph.
        sizes = [torch.stack([torch.as_tensor(side) for side in level.shape[-2:]]) for level in levels]
        self.heights, self.widths = torch.stack(sizes).to(self.rows.device).unbind(1)  # (L,) each
        counts = self.heights * self.widths
        self.starts = counts.cumsum(0) - counts
        self.cells_per_image = counts.sum()

    def locate(self, cells: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The level, y and x of each cell."""
        level = (cells[:, None] >= self.starts).sum(dim=1) - 1
        within, width = cells - self.starts[level], self.widths[level]
        return level, within // width, within % width

    def first_row(self, image: Tensor, level: Tensor) -> Tensor:
        return image * self.cells_per_image + self.starts[level]

    def neighbourhoods(self, image: Tensor, cells: Tensor, offsets: Tensor | None = None) -> Tensor:
        """What a 3×3 convolution sees at M cells, as (M, 9 × channels), with zeros beyond the edge.

        `offsets` (M, 9, groups, 2) moves each tap by (dy, dx) for each group of channels, as a deformable
        convolution does.
        """
        level, y, x = self.locate(cells)
        first, height, width = self.first_row(image, level), self.heights[level], self.widths[level]
        taps = torch.arange(9, device=cells.device)
        y, x = y[:, None] + (taps // 3 - 1), x[:, None] + (taps % 3 - 1)  # (M, 9) each
        channels = self.rows.shape[1]
        if offsets is None:
            height, width = height[:, None], width[:, None]
            inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
            rows = F.embedding((first[:, None] + y * width + x) * inside, self.rows)  # (M, 9, C)
            return (rows * inside[:, :, None]).flatten(1)

        # The four corners lead and the M × 9 × groups taps follow, so that the arithmetic is vectorised.
        groups = offsets.shape[2]
        first, height, width = (value.int()[:, None] for value in (first, height, width))
        y, y_weights = two_nearest((y[:, :, None] + offsets[..., 0]).reshape(-1, 9 * groups), height)
        x, x_weights = two_nearest((x[:, :, None] + offsets[..., 1]).reshape(-1, 9 * groups), width)
        # y, x and their weights are now (2, M, 9 · G): the nearer cell and the next.
        group = torch.arange(9 * groups, device=cells.device).int() % groups
        rows = ((first + y * width) * groups + group)[:, None] + x * groups  # (2, 2, M, 9 · G)
        weights = y_weights[:, None] * x_weights
        rows, weights = (torch.stack(value.reshape(4, -1).unbind(), dim=1) for value in (rows, weights))
        # Both are (M · 9 · G, 4), and index the table as if each group of channels were a row.
        return weighted_rows(self.rows.reshape(-1, channels // groups), rows, weights).reshape(-1, 9 * channels)


def two_nearest(position: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
    """The cells on either side of each position and their linear weights, which are zero beyond the edge."""
    below = position.detach().floor()
    cells = torch.stack([below, below + 1])
    nearest_inside = cells.clamp(min=0).minimum(size.float() - 1)
    fraction = position - below
    is_inside = (1 - (cells - nearest_inside).abs()).clamp(min=0)
    return nearest_inside.int(), torch.stack([1 - fraction, fraction]) * is_inside


def weighted_rows(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """For (M, T) `rows` and `weights`, the M weighted sums of T rows of `table`."""
    weights = weights.to(table.dtype)
    if torch.jit.is_tracing():  # embedding_bag exports as a slow loop
        return (weights[:, None] @ F.embedding(rows, table))[:, 0]
    if table.is_cuda and weights.requires_grad:  # and there it has no bf16 gradient for its weights
        taps = zip(rows.unbind(1), weights.unbind(1))  # one at a time, to hold one copy of the result and not T
        return reduce(torch.add, (F.embedding(row, table) * weight[:, None] for row, weight in taps))
    if table.is_cpu and table.requires_grad and not weights.requires_grad:
        return _WeightedRows.apply(table, rows, weights)
    return F.embedding_bag(rows, table, per_sample_weights=weights, mode="sum")


class _WeightedRows(torch.autograd.Function):
    """The table's gradient is the same lookup turned round, which is four times as fast as PyTorch's own."""

    @staticmethod
    def forward(context: Any, table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        context.save_for_backward(rows, weights)
        context.table_rows = len(table)
        return F.embedding_bag(rows, table, per_sample_weights=weights, mode="sum")

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        rows, weights = context.saved_tensors
        taps = rows.flatten().argsort(stable=True)  # by the row that they read
        counts = rows.flatten().bincount(minlength=context.table_rows)
        sums, tap_weights = taps.div(rows.shape[1], rounding_mode="trunc"), weights.flatten()[taps]
        starts = counts.cumsum(0) - counts
        return (
            F.embedding_bag(sums, gradient.contiguous(), starts, per_sample_weights=tap_weights, mode="sum"),
            None,
            None,
        )
