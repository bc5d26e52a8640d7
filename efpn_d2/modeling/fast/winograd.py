"""3×3 convolutions in a quarter of the multiplications, for CPUs that have nothing newer than AVX2.

This is F(4×4, 3×3) of Lavin and Gray (2016). A 6×6 patch and a kernel are each turned into values at 36 points.
There the convolution is one product a point, and the 36 products turn back into 4×4 outputs.
oneDNN has no such kernel for these CPUs. Here, each turn is a sparse weighted sum, which `embedding_bag` does in
one pass, with the cutting into patches and the padding.
"""

import math
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

_POINTS = 6  # along a side: 0, 1, -1, 2, -2 and infinity
# For each part: its (points, cells) matrix along a side, the step between its patches, and its padding.
_PARTS: dict[str, tuple[list[list[float]], int, int]] = {
    "input": (
        [
            [4, 0, -5, 0, 1, 0],
            [0, -4, -4, 1, 1, 0],
            [0, 4, -4, -1, 1, 0],
            [0, -2, -1, 2, 1, 0],
            [0, 2, -1, -2, 1, 0],
            [0, 4, 0, -5, 0, 1],
        ],
        4,
        1,
    ),
    "kernel": (
        [
            [1 / 4, 0, 0],
            [-1 / 6, -1 / 6, -1 / 6],
            [-1 / 6, 1 / 6, -1 / 6],
            [1 / 24, 1 / 12, 1 / 6],
            [1 / 24, -1 / 12, 1 / 6],
            [0, 0, 1],
        ],
        3,
        0,
    ),
    "output": ([[1, 0, 0, 0], [1, 1, 1, 1], [1, -1, 1, -1], [1, 2, 4, 8], [1, -2, 4, -8], [0, 0, 0, 1]], 4, 0),
}
_LEAST_CHANNELS, _LEAST_CELLS = 64, 512  # below these, the turns cost about what the products save
# With wider vectors the products are cheaper, and on ARM the sums are other code. Neither has been timed.
_SUITS_CPU = torch.backends.cpu.get_cpu_capability() == "AVX2"


def suits_layer(layer: nn.Conv2d) -> bool:
    """Whether it is a wide, ungrouped 3×3 convolution that keeps the size of its map."""
    keeps_size = layer.stride == (1, 1) and layer.padding == layer.dilation and layer.padding_mode == "zeros"
    is_square = layer.kernel_size == (3, 3) and len(set(layer.dilation)) == 1
    is_wide = layer.groups == 1 and min(layer.in_channels, layer.out_channels) >= _LEAST_CHANNELS
    return keeps_size and is_square and is_wide


def suits_input(x: Tensor) -> bool:
    if torch.jit.is_tracing() or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return False
    return _SUITS_CPU and x.is_cpu and x.dtype == torch.float32 and x.dim() == 4 and x[:, 0].numel() >= _LEAST_CELLS


def convolve(x: Tensor, kernel: Tensor, bias: Tensor | None, dilation: int) -> Tensor:
    """`F.conv2d` with as much padding as dilation, to about 1e-5 of the largest output. The result is channels-last."""
    y = _Convolution.apply(x, kernel, dilation)
    return y if bias is None else y.add_(bias[:, None, None])


class _Convolution(torch.autograd.Function):
    """Every step is linear, so the gradients take the same steps in reverse."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Tensor, dilation: int) -> Tensor:
        kernel_points = _to_points(kernel, "kernel")  # (36, out, in)
        ctx.save_for_backward(x, kernel_points)  # not the points of x, which take 2.25 times its memory
        ctx.dilation = dilation
        products = torch.bmm(_to_points(x, "input", dilation), kernel_points.mT)  # (36, patches, out)
        count, _, height, width = x.shape
        return _to_cells(products, "output", count, height, width, dilation)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, kernel_points = ctx.saved_tensors
        points = _to_points(gradient, "output", ctx.dilation)  # (36, patches, out)
        of_x = of_kernel = None
        if ctx.needs_input_grad[0]:
            count, _, height, width = x.shape
            of_x = _to_cells(torch.bmm(points, kernel_points), "input", count, height, width, ctx.dilation)
        if ctx.needs_input_grad[1]:
            products = torch.bmm(points.mT, _to_points(x, "input", ctx.dilation))  # (36, out, in)
            of_kernel = _to_cells(products, "kernel", products.shape[1], 3, 3)
        return of_x, of_kernel, None


def _to_points(maps: Tensor, part: str, dilation: int = 1) -> Tensor:
    """(maps, channels, height, width) -> (36, patches, channels)"""
    count, channels, height, width = maps.shape
    rows, weights = _taps_of_points(part, count, height, width, dilation)
    cells = maps.detach().permute(0, 2, 3, 1).contiguous().view(-1, channels)
    points = F.embedding_bag(rows, cells, per_sample_weights=weights, mode="sum")
    return points.view(-1, _POINTS**2, channels).transpose(0, 1)


def _to_cells(points: Tensor, part: str, count: int, height: int, width: int, dilation: int = 1) -> Tensor:
    """The transpose of `_to_points`."""
    rows, weights = _taps_of_cells(part, count, height, width, dilation)
    cells = F.embedding_bag(rows, points.flatten(0, 1), per_sample_weights=weights, mode="sum")
    return cells.view(count, height, width, -1).permute(0, 3, 1, 2).detach()  # autograd would not let a view change


@lru_cache(maxsize=16)
def _taps_of_points(part: str, count: int, height: int, width: int, dilation: int) -> tuple[Tensor, Tensor]:
    """The cells that each point sums, and their weights: both (patches * 36, taps)."""
    y, y_weights = _nonzero(_side_matrix(part, height, dilation))  # (patches down, 6, taps)
    x, x_weights = _nonzero(_side_matrix(part, width, dilation))
    rows = y[:, None, :, None, :, None] * width + x[None, :, None, :, None, :]
    weights = y_weights[:, None, :, None, :, None] * x_weights[None, :, None, :, None, :]
    return _for_each_map(rows, weights, count, height * width)


@lru_cache(maxsize=16)
def _taps_of_cells(part: str, count: int, height: int, width: int, dilation: int) -> tuple[Tensor, Tensor]:
    """The points that each cell sums, and their weights: both (cells, taps)."""
    down, across = _side_matrix(part, height, dilation), _side_matrix(part, width, dilation)
    y, y_weights = _nonzero(down.flatten(0, 1).T)  # (height, taps)
    x, x_weights = _nonzero(across.flatten(0, 1).T)
    patches_a_map = len(down) * len(across)
    rows_a_point = count * patches_a_map  # the rows are (36, maps, patches down, patches across)
    y = y % _POINTS * _POINTS * rows_a_point + y // _POINTS * len(across)
    x = x % _POINTS * rows_a_point + x // _POINTS
    rows = y[:, None, :, None] + x[None, :, None, :]
    weights = y_weights[:, None, :, None] * x_weights[None, :, None, :]
    return _for_each_map(rows, weights, count, patches_a_map)


def _side_matrix(part: str, length: int, dilation: int) -> Tensor:
    """The weight of each cell along a side at each point of each patch: (patches, 6, length)."""
    matrix, step, padding = _PARTS[part]
    patches = torch.arange(math.ceil(length / (step * dilation)) * dilation)
    firsts = patches // dilation * step * dilation + patches % dilation  # dilated patches interleave
    cells = firsts[:, None] + (torch.arange(len(matrix[0])) - padding) * dilation  # (patches, cells of one)
    return torch.tensor(matrix, dtype=torch.float32) @ (cells[:, :, None] == torch.arange(length)).float()


def _nonzero(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The places and values of each row's entries. Rows with fewer than the most are filled up with zeros."""
    places = matrix.abs().topk(int(matrix.count_nonzero(-1).max())).indices
    return places.int(), matrix.gather(-1, places)


def _for_each_map(rows: Tensor, weights: Tensor, count: int, rows_a_map: int) -> tuple[Tensor, Tensor]:
    """From one map's taps, (..., taps down, taps across), those of `count` maps: (sums, taps)."""
    taps = rows.shape[-2] * rows.shape[-1]
    firsts = torch.arange(count, dtype=torch.int32) * rows_a_map
    return (firsts[:, None] + rows.flatten()).view(-1, taps), weights.flatten().repeat(count).view(-1, taps)
