"""A ResNet's stem whose pooling is fast on a CPU, where no gradient passes through it."""

import torch
import torch.nn.functional as F
from detectron2.modeling.backbone.resnet import BasicStem
from torch import Tensor, nn

_SAME_ORDER = {torch.bfloat16: torch.int16, torch.float32: torch.int32}  # for numbers that are not negative


class FastStem(BasicStem):
    """Trains and saves like the `stem` that it replaces."""

    def __init__(self, stem: BasicStem) -> None:
        with torch.device("meta"):  # so that it draws no random numbers
            super().__init__(stem.in_channels, stem.out_channels, norm="")
        self.conv1 = stem.conv1

    def forward(self, x: Tensor) -> Tensor:
        return pool_after_relu(self.conv1(x).relu_())


def pool_after_relu(x: Tensor) -> Tensor:
    """The maximum of each 3×3 window, at stride 2. PyTorch's own also finds where each one was."""
    if x.requires_grad or not x.is_cpu or x.dtype not in _SAME_ORDER or torch.jit.is_tracing():
        return F.max_pool2d(x, kernel_size=3, stride=2, padding=1)
    rows = _pool_rows(x.view(_SAME_ORDER[x.dtype]))
    return _pool_rows(rows.transpose(2, 3)).transpose(2, 3).view(x.dtype)


def _pool_rows(x: Tensor) -> Tensor:
    """Each even row, with the one after it and the one before."""
    pooled, odd = x[:, :, ::2].clone(), x[:, :, 1::2]
    pooled[:, :, : odd.shape[2]].clamp_(min=odd)
    pooled[:, :, 1:].clamp_(min=odd[:, :, : pooled.shape[2] - 1])
    return pooled


def use_fast_stems(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is BasicStem:
                setattr(parent, name, FastStem(child))
