"""The layers that the pyramid and heads are built from."""

import torch
from detectron2.layers import Conv2d, get_norm
from fvcore.nn.weight_init import c2_xavier_fill
from torch import Tensor, nn

from efpn_d2.modeling.fast.group_norm import group_norm


class FullPrecisionLinear(nn.Linear):
    """An output layer that stays in fp32 under autocast: in bf16, scores tie and large boxes jitter."""

    def __init__(self, in_features: int, out_features: int, std: float) -> None:
        super().__init__(in_features, out_features)
        nn.init.normal_(self.weight, std=std)
        nn.init.zeros_(self.bias)

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return super().forward(features.flatten(1).float())


def conv(
    in_channels: int,
    out_channels: int,
    kernel_size: int,
    norm: str,
    *,
    stride: int = 1,
    dilation: int = 1,
    relu: bool = False,
) -> Conv2d:
    layer = Conv2d(
        in_channels,
        out_channels,
        kernel_size,
        stride=stride,
        padding=dilation * (kernel_size // 2),
        dilation=dilation,
        bias=not norm,
        norm=group_norm(out_channels) if norm == "GN" else get_norm(norm, out_channels),
        activation=nn.ReLU(inplace=True) if relu else None,
    )
    c2_xavier_fill(layer)
    return layer
