"""Channel attention followed by spatial attention: equations 1 to 8 of the EFPN paper."""

import torch
from torch import Tensor, nn


class Attention(nn.Module):
    def __init__(self, channels: int, *, reduction: int) -> None:
        super().__init__()
        hidden = max(channels // reduction, 1)
        self.channel_mlp = nn.Sequential(
            nn.Linear(channels, hidden, bias=False), nn.ReLU(), nn.Linear(hidden, channels, bias=False)
        )
        self.spatial_conv = nn.Conv2d(2, 1, 3, padding=1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        channel_logits = self.channel_mlp(x.mean((2, 3))) + self.channel_mlp(x.amax((2, 3)))  # 2-4
        refined = (channel_logits.sigmoid()[:, :, None, None] * x).relu() + x  # 1
        summary = torch.stack([refined.mean(1), refined.amax(1)], dim=1)  # 6, 7
        return (refined * self.spatial_conv(summary).sigmoid()).relu() + x  # 8, 5
