"""Layers in the forms that ONNX Runtime's int8 kernels run fastest. They keep their tensors' names."""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.modeling import FPN, ResNet
from torch import Tensor, nn

from efpn_d2.modeling.backbone import EFPN
from efpn_d2.modeling.fast.folding import FoldedConv2d, folded_parameters
from efpn_d2.modeling.fast.group_norm import FastGroupNorm
from efpn_d2.modeling.fast.pooler import AlignedPooler
from efpn_d2.modeling.fast.stem import FastStem

_PATCH = 4  # pixels
_BLOCK = 32  # channels
_ENOUGH_SAMPLES, _LONGEST_STEP = 512, 7  # cells


def use_byte_layers(network: Any, order: list[int]) -> None:
    """In a network whose batch norms are folded. `order` takes a tile's bands to the network's."""
    trunk: Any = network.backbone.bottom_up if type(network.backbone) in (EFPN, FPN) else None
    if type(trunk) is ResNet and type(trunk.stem) is FastStem and isinstance(trunk.stem.conv1, FoldedConv2d):
        trunk.stem = PatchStem(trunk.stem, order, network.pixel_std)
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if isinstance(parent, nn.Conv2d) and type(child) in (nn.GroupNorm, FastGroupNorm) and child.affine:
                setattr(parent, name, SampledGroupNorm(child))
            elif type(child) is FoldedConv2d and BlockConv2d.suits(child):
                setattr(parent, name, BlockConv2d(child))
            elif isinstance(child, AlignedPooler):
                child.traces_as_lookup = True


class PatchStem(nn.Module):
    """Takes (1, height, width, bands) pixels in the tile's own order of bands, less their mean.

    49 taps of 3 channels are slow. Four pixels side by side are 12 channels, with no byte moved, and a 7×3 kernel over
    those patches gives the same sums, two output cells at a time.
    """

    def __init__(self, stem: FastStem, order: list[int], pixel_std: Tensor) -> None:
        super().__init__()
        self.conv1, self.order, self.pixel_std = stem.conv1, order, pixel_std

    def forward(self, pixels: Tensor) -> Tensor:
        height, inputs, outputs = pixels.shape[1], _PATCH * self.conv1.in_channels, self.conv1.out_channels
        kernel, bias = folded_parameters(self.conv1)
        kernel = (kernel / self.pixel_std)[:, self.order].permute(0, 2, 3, 1)  # (outputs, 7, 7, bands)
        # Among the 12 pixels of three patches, the left cell reads from the second and the right one from the fourth.
        both = torch.cat([F.pad(kernel, (0, 0, 1, 4)), F.pad(kernel, (0, 0, 3, 2))])
        both = both.reshape(2 * outputs, 7, 3, inputs).permute(0, 3, 1, 2)

        patches = pixels.reshape(1, height, -1, inputs).permute(0, 3, 1, 2)
        pairs = F.conv2d(patches, both, bias.repeat(2), stride=(2, 1), padding=(3, 1)).relu()
        cells = pairs.permute(0, 2, 3, 1).reshape(1, height // 2, -1, outputs).permute(0, 3, 1, 2)
        return F.max_pool2d(cells, kernel_size=3, stride=2, padding=1)


class BlockConv2d(FoldedConv2d):
    """A convolution in narrow groups, as a few dense ones whose kernels are zero between the groups."""

    @staticmethod
    def suits(layer: nn.Conv2d) -> bool:
        width = layer.in_channels // layer.groups
        is_even = layer.in_channels == layer.out_channels and layer.in_channels % _BLOCK == _BLOCK % width == 0
        return layer.groups > 1 and 1 < width < _BLOCK and is_even and layer.activation is None

    def forward(self, x: Tensor) -> Tensor:
        kernel, bias = folded_parameters(self)
        width, sizes = self.in_channels // self.groups, [_BLOCK for _ in range(self.in_channels // _BLOCK)]
        group = torch.arange(_BLOCK) // width
        same_group = (group[:, None] == group)[:, :, None, None]
        outputs = []
        for part, own_kernel, own_bias in zip(x.split(sizes, dim=1), kernel.split(sizes), bias.split(sizes)):
            dense = (own_kernel.repeat(1, _BLOCK // width, 1, 1) * same_group).reshape(
                _BLOCK, _BLOCK, *self.kernel_size
            )
            outputs.append(F.conv2d(part, dense, own_bias, self.stride, self.padding, self.dilation))
        return torch.cat(outputs, dim=1)


class SampledGroupNorm(nn.Module):
    """GroupNorm of one tile, with statistics from an even sample of its cells. Only those need leave their bytes."""

    def __init__(self, norm: nn.GroupNorm) -> None:
        super().__init__()
        self.weight, self.bias = norm.weight, norm.bias
        self.groups, self.channels, self.eps = norm.num_groups, norm.num_channels, norm.eps

    def forward(self, x: Tensor) -> Tensor:
        cells = x.permute(0, 2, 3, 1).reshape(-1, self.channels)
        count: Any = cells.shape[0]  # a tensor while tracing
        step: Any = (torch.as_tensor(count) / _ENOUGH_SAMPLES).clamp(1, _LONGEST_STEP).long()
        sample = cells.index_select(0, torch.arange(0, count, step)).float()
        group = torch.arange(self.channels) // (self.channels // self.groups)
        over_group = (group[:, None] == group) * (self.groups / self.channels)
        mean, mean_square = (values.mean(dim=0, keepdim=True) @ over_group for values in (sample, sample * sample))
        gain = self.weight / ((mean_square - mean * mean).relu() + self.eps).sqrt()
        gain, shift = (values.reshape(1, self.channels, 1, 1) for values in (gain, self.bias - mean * gain))
        return x * gain + shift
