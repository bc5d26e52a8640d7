"""The multi-branched dilated bottleneck."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from efpn_d2.modeling.layers import conv


class MBDB(nn.Module):
    """Reduces the channels, looks at them at several dilations, fuses the results and adds a shortcut.

    With `branch_channels`, the reduced channels are divided among the branches instead of shared by them.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        dilations: Sequence[int],
        norm: str,
        branch_channels: int = 0,
    ) -> None:
        super().__init__()
        self.split = branch_channels > 0
        width = branch_channels or out_channels
        self.widths = [width for _ in dilations]
        joined = sum(self.widths)
        self.reduce = conv(in_channels, joined if self.split else width, 1, norm, relu=True)
        self.branches = nn.ModuleList(conv(width, width, 3, norm, dilation=d, relu=True) for d in dilations)
        self.fuse = conv(joined, out_channels, 1, norm)
        self.shortcut = conv(in_channels, out_channels, 1, norm)

    def forward(self, x: Tensor) -> Tensor:
        reduced = self.reduce(x)
        inputs = reduced.split(self.widths, dim=1) if self.split else [reduced for _ in self.branches]
        joined = torch.cat([branch(part) for branch, part in zip(self.branches, inputs)], dim=1)
        return self.fuse(joined).add_(self.shortcut(x))
