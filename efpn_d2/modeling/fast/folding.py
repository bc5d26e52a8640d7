"""Folding frozen BatchNorm into the convolution before it."""

from detectron2.layers import Conv2d, FrozenBatchNorm2d
from torch import Tensor, nn

from efpn_d2.modeling.fast.convolution import FastConv2d


def folded_parameters(layer: Conv2d) -> tuple[Tensor, Tensor]:
    """The weight and bias of one convolution that does the work of `layer` and its frozen norm."""
    norm = layer.norm
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    shift = -norm.running_mean if layer.bias is None else layer.bias - norm.running_mean
    return layer.weight * scale[:, None, None, None], norm.bias + shift * scale


class FoldedConv2d(FastConv2d):
    """Scales the weights, which are small, and not the feature map. Trains and saves like the original."""

    def forward(self, x: Tensor) -> Tensor:
        x = self.convolve(x, *folded_parameters(self))
        return x if self.activation is None else self.activation(x)


def fold_batch_norms(model: nn.Module) -> None:
    """Those whose statistics stay as they are: the frozen ones, and all of a model that is not training."""
    fixed = FrozenBatchNorm2d if model.training else FrozenBatchNorm2d | nn.BatchNorm2d
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) in (Conv2d, FastConv2d) and isinstance(child.norm, fixed):
                setattr(parent, name, FoldedConv2d(child))
