"""Folding frozen BatchNorm into the convolution before it."""

import torch.nn.functional as F
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from torch import Tensor, nn


def folded_parameters(layer: Conv2d) -> tuple[Tensor, Tensor]:
    """The weight and bias of one convolution that does the work of `layer` and its frozen norm."""
    norm = layer.norm
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    shift = -norm.running_mean if layer.bias is None else layer.bias - norm.running_mean
    return layer.weight * scale[:, None, None, None], norm.bias + shift * scale


class FoldedConv2d(Conv2d):
    """Scales the weights, which are small, and not the feature map. Trains and saves like the original."""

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
        x = F.conv2d(x, *folded_parameters(self), self.stride, self.padding, self.dilation, self.groups)
        return x if self.activation is None else self.activation(x)


def fold_batch_norms(model: nn.Module) -> None:
    """Those whose statistics stay as they are: the frozen ones, and all of a model that is not training."""
    fixed = FrozenBatchNorm2d if model.training else FrozenBatchNorm2d | nn.BatchNorm2d
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is Conv2d and isinstance(child.norm, fixed):
                setattr(parent, name, FoldedConv2d(child))
