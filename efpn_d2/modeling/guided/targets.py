"""What the location and shape branches learn, for one image."""

import torch
from torch import Tensor


def assign_levels(boxes: Tensor, base_sizes: Tensor) -> Tensor:
    """For each box, the level whose typical anchor is nearest in size."""
    log_sizes = (boxes[:, 2:] - boxes[:, :2]).log().mean(dim=1)
    return (log_sizes[:, None] - base_sizes.log()).abs().argmin(dim=1)


def location_targets(
    boxes: Tensor,
    ignored: Tensor,
    *,
    grids: list[tuple[int, int]],
    strides: list[int],
    base_sizes: Tensor,
    center_ratio: float,
    ignore_ratio: float,
) -> Tensor:
    """For each cell of the pyramid: 1 at an object's centre, -1 where it is left alone, 0 for background.

    The cell at (y, x) stands for the point ((x + ½)·stride, (y + ½)·stride).
    """
    levels = assign_levels(boxes, base_sizes)
    targets = []
    for level, (grid, stride) in enumerate(zip(grids, strides)):
        centres = _shrink(boxes[levels == level], center_ratio)
        margins = torch.cat([_shrink(boxes[(levels - level).abs() <= 1], ignore_ratio), ignored])
        target = torch.where(_paint(centres / stride, grid), 1, -_paint(margins / stride, grid).long())
        targets.append(target.flatten())
    return torch.cat(targets)


def _shrink(boxes: Tensor, ratio: float) -> Tensor:
    inset = (boxes[:, 2:] - boxes[:, :2]) * (1 - ratio) / 2
    return torch.cat([boxes[:, :2] + inset, boxes[:, 2:] - inset], dim=1)


def _paint(regions: Tensor, grid: tuple[int, int]) -> Tensor:
    """Mark the cells whose centres the regions hold, and always the cell under a region's own centre."""
    height, width = grid
    last = regions.new_tensor([width - 1, height - 1])
    middle = ((regions[:, :2] + regions[:, 2:]) / 2).floor()
    x0, y0 = (regions[:, :2] - 0.5).ceil().minimum(middle).clamp(min=0).minimum(last).long().T
    x1, y1 = (regions[:, 2:] - 0.5).floor().maximum(middle).clamp(min=0).minimum(last).long().T + 1
    # Signed corners, summed along both axes, fill every rectangle at once.
    corners = torch.zeros(height + 1, width + 1, dtype=torch.long, device=regions.device)
    for y, x, sign in ((y0, x0, 1), (y0, x1, -1), (y1, x0, -1), (y1, x1, 1)):
        corners.index_put_((y, x), torch.full_like(x, sign), accumulate=True)
    return corners.cumsum(0).cumsum(1)[:height, :width] > 0


def bounded_iou_loss(log_sizes: Tensor, wanted_log_sizes: Tensor, beta: float = 0.2) -> Tensor:
    """Summed over sides: smooth L1 of 1 - min(w / w*, w* / w), the least IoU that the side's error loses."""
    shortfall = 1 - (-(log_sizes - wanted_log_sizes).abs()).exp()
    return torch.nn.functional.smooth_l1_loss(shortfall, torch.zeros_like(shortfall), beta=beta, reduction="sum")
