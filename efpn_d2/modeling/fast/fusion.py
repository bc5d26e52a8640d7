"""A copy of a model that only infers, and does so faster.

Weights are folded, cast and laid out once, not on every call. On a CPU, oneDNN also applies the bias, the
shortcut and the ReLU while each output is still in cache.
"""

import copy
from typing import TypeGuard

import torch
import torch.nn.functional as F
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from detectron2.modeling.backbone.resnet import BasicBlock, BasicStem, BottleneckBlock
from detectron2.modeling.roi_heads import FastRCNNConvFCHead
from torch import Tensor, nn

from efpn_d2.modeling import compat
from efpn_d2.modeling.fast import winograd
from efpn_d2.modeling.fast.convolution import FastConv2d
from efpn_d2.modeling.fast.folding import FoldedConv2d, folded_parameters
from efpn_d2.modeling.fast.stem import FastStem, pool_after_relu
from efpn_d2.modeling.roi_heads import GroupNormBoxHead
from efpn_d2.modeling.trunks import TimmTrunk

_CONVOLUTIONS = (nn.Conv2d, Conv2d, FastConv2d, FoldedConv2d)


class FusedConv(nn.Module):
    """Convolution, norm, an optional shortcut, and activation."""

    def __init__(self, layer: nn.Conv2d, dtype: torch.dtype, relu: bool = False) -> None:
        super().__init__()
        self.norm, activation = getattr(layer, "norm", None), getattr(layer, "activation", None)
        weight, bias = layer.weight, layer.bias
        if isinstance(self.norm, FrozenBatchNorm2d | nn.BatchNorm2d):
            (weight, bias), self.norm = folded_parameters(layer), None
        self.relu = relu or isinstance(activation, nn.ReLU)
        self.activation = None if isinstance(activation, nn.ReLU) else activation
        self.dtype = dtype
        self.geometry = (layer.padding, layer.stride, layer.dilation, layer.groups)
        self.kernel = weight.detach().to(dtype, memory_format=torch.channels_last)
        self.shift = None if bias is None else bias.detach().to(dtype)
        self.onednn = weight.is_cpu and compat.onednn_runs(dtype)
        self.may_take_winograd = dtype == torch.float32 and winograd.suits_layer(layer)
        self.plain_kernel = self.kernel if self.may_take_winograd else torch.empty(0)  # as it is before packing
        if self.onednn:
            typical_input = [1, layer.in_channels, 64, 64]
            self.kernel = compat.onednn_pack(self.kernel, self.geometry, typical_input)

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        x = x.to(self.dtype, memory_format=torch.channels_last)
        padding, stride, dilation, groups = self.geometry
        in_kernel = False
        if self._takes_winograd(x):
            x = winograd.convolve(x, self.plain_kernel, self.shift, dilation[0])
        elif self.onednn:
            in_kernel = self.norm is None and shortcut is None
            x = compat.onednn_conv(x, self.kernel, self.shift, self.geometry, relu=self.relu and in_kernel)
        else:
            x = F.conv2d(x, self.kernel, self.shift, stride, padding, dilation, groups)
        if self.norm is not None:
            x = self.norm(x)
        if shortcut is not None:
            x += shortcut
        if self.relu and not in_kernel:
            x.relu_()
        return x if self.activation is None else self.activation(x)

    def add_to(self, shortcut: Tensor, x: Tensor) -> Tensor:
        """`forward(x, shortcut)`, free to overwrite `shortcut`."""
        fits = self.onednn and self.relu and self.norm is None and shortcut.dtype == x.dtype == self.dtype
        if not fits or self._takes_winograd(x):
            return self(x, shortcut)
        return compat.onednn_add_conv_(shortcut, x, self.kernel, self.shift, self.geometry)

    def _takes_winograd(self, x: Tensor) -> bool:
        return self.may_take_winograd and winograd.suits_input(x)


class FusedBlock(nn.Module):
    """A residual block. It overwrites its input, unless `first` says that this is another stage's output."""

    def __init__(self, block: BasicBlock | BottleneckBlock, dtype: torch.dtype, first: bool) -> None:
        super().__init__()
        names = ("conv1", "conv2", "conv3")
        *inner, self.last = (FusedConv(getattr(block, n), dtype, relu=True) for n in names if hasattr(block, n))
        self.inner = nn.Sequential(*inner)
        self.shortcut = None if block.shortcut is None else FusedConv(block.shortcut, dtype)
        self.first = first

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.inner(x)
        if self.shortcut is not None:
            return self.last.add_to(self.shortcut(x), hidden)
        return self.last(hidden, x) if self.first else self.last.add_to(x, hidden)


class FusedStem(nn.Module):
    def __init__(self, stem: BasicStem, dtype: torch.dtype) -> None:
        super().__init__()
        self.conv1 = FusedConv(stem.conv1, dtype, relu=True)

    def forward(self, x: Tensor) -> Tensor:
        return pool_after_relu(self.conv1(x))


def copy_sharing_weights(model: nn.Module) -> nn.Module:
    """A frozen copy that takes no memory for weights. They may be replaced, but not written to."""
    views = {id(weight): nn.Parameter(weight.detach(), requires_grad=False) for weight in model.parameters()}
    return copy.deepcopy(model, views)


def fuse_for_inference(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    """The copy gives the same outputs when run under autocast to `dtype`. It cannot be trained, moved or saved."""
    model = copy_sharing_weights(model).eval()
    _fuse_children(model, dtype)
    return model


def _fuse_children(parent: nn.Module, dtype: torch.dtype) -> None:
    for position, (name, child) in enumerate(parent.named_children()):
        if type(child) in (BasicBlock, BottleneckBlock):
            setattr(parent, name, FusedBlock(child, dtype, first=position == 0))
        elif type(child) in (BasicStem, FastStem) and isinstance(child.conv1, nn.Conv2d):
            setattr(parent, name, FusedStem(child, dtype))
        elif _is_plain_convolution(child):
            setattr(parent, name, FusedConv(child, dtype))
        elif not isinstance(child, TimmTrunk):  # some of timm's modules reach into their layers
            _fuse_children(child, dtype)
    if isinstance(parent, GroupNormBoxHead | FastRCNNConvFCHead):
        for layer in parent.modules():
            if isinstance(layer, nn.Linear):
                layer.to(dtype)


def _is_plain_convolution(layer: nn.Module) -> TypeGuard[nn.Conv2d]:
    if type(layer) not in _CONVOLUTIONS:
        return False
    return layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
