"""GroupNorm, by other means where PyTorch's own kernel is slow.

N: images.  C: channels.  G: groups.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def group_norm(channels: int) -> nn.GroupNorm:
    """Groups of 16 channels, where the width allows. PyTorch's CPU kernel is many times slower on smaller ones."""
    return FastGroupNorm(channels // 16 if channels % 16 == 0 else 1, channels)


class FastGroupNorm(nn.GroupNorm):
    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 2:
            return self.of_rows(x)
        # CUDA's kernel would turn the map into fp32 and channels-first, and the next convolution would turn it back.
        if x.is_cuda and x.itemsize == 2 and x.is_contiguous(memory_format=torch.channels_last):
            return self.of_channels_last(x)
        return super().forward(x)

    def of_rows(self, x: Tensor) -> Tensor:
        width = self.num_channels // self.num_groups
        groups = F.layer_norm(x.reshape(-1, width).float(), (width,), eps=self.eps)
        return torch.addcmul(self.bias, groups.reshape(-1, self.num_channels), self.weight).to(x.dtype)

    def of_channels_last(self, x: Tensor) -> Tensor:
        """The statistics are in fp32, and the map keeps its type and layout."""
        cells = x.permute(0, 2, 3, 1).flatten(1, 2).unflatten(2, (self.num_groups, -1))  # (N, cells, G, C / G)
        count = cells.shape[1] * cells.shape[3]
        mean = cells.sum((1, 3), keepdim=True, dtype=torch.float32) / count  # (N, 1, G, 1)
        length = torch.linalg.vector_norm(cells, dim=(1, 3), keepdim=True, dtype=torch.float32)
        variance = (length.square() / count - mean.square()).clamp(min=0)
        gain = self.weight.view(self.num_groups, -1) * (variance + self.eps).rsqrt()
        shift = self.bias.view(self.num_groups, -1) - mean * gain
        gain, shift = (values.reshape(len(x), -1, 1, 1).to(x.dtype) for values in (gain, shift))
        return torch.addcmul(shift, x, gain)
