"""A convolution that takes the faster way for each input."""

from typing import cast

import torch.nn.functional as F
from detectron2.layers import Conv2d
from torch import Tensor, nn

from efpn_d2.modeling.fast import winograd


class FastConv2d(Conv2d):
    """Trains and saves like the `layer` that it replaces."""

    def __init__(self, layer: Conv2d) -> None:
        geometry = {name: getattr(layer, name) for name in ("kernel_size", "stride", "padding", "dilation", "groups")}
        super().__init__(
            layer.in_channels,
            layer.out_channels,
            norm=layer.norm,
            activation=layer.activation,
            device="meta",
            **geometry,
        )
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, x: Tensor) -> Tensor:
        x = self.convolve(x, self.weight, self.bias)
        x = x if self.norm is None else self.norm(x)
        return x if self.activation is None else self.activation(x)

    def convolve(self, x: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
        if winograd.suits_layer(self) and winograd.suits_input(x):
            return winograd.convolve(x, kernel, bias, self.dilation[0])
        return F.conv2d(x, kernel, bias, self.stride, self.padding, self.dilation, self.groups)


def use_fast_convolutions(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is Conv2d and winograd.suits_layer(cast(Conv2d, child)):
                setattr(parent, name, FastConv2d(child))
