"""The Extended Feature Pyramid Network (Guo et al., Remote Sensing 2020).

C: the trunk's features.  P: after the top-down pathway.  M: after the augmented bottom-up pathway.
Lists of them run from the finest level to the coarsest.
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from torch import Tensor, nn

from efpn_d2.core.errors import UserError
from efpn_d2.modeling.attention import Attention
from efpn_d2.modeling.layers import conv
from efpn_d2.modeling.mbdb import MBDB
from efpn_d2.modeling.trunks import build_trunk


class EFPN(Backbone):
    """A feature pyramid over a trunk. With its three additions off, it is a plain FPN.

    Args:
        bottom_up: the trunk, under FPN's name for it, so that Detectron2's checkpoints load.
        in_features: the trunk's outputs to build on, each of twice the stride of the one before. One of
            stride 2ⁿ comes out as "pn".
        out_channels: the width of every level.
        norm: "GN", another of Detectron2's norms, or "" for none.
        mbdb: laterals are multi-branched dilated bottlenecks, not 1×1 convolutions.
        attention: add the attention pathway to the coarsest level.
        augmented_bottom_up: follow the top-down pathway with one from the finest level upwards.
        dilations: one MBDB branch for each.
        branch_channels: above 0, each branch gets this many channels of its own, which is cheaper.
        attention_reduction: how much narrower the channel attention's hidden layer is.
        extra_levels: coarser levels to add on top, each by a 3×3 convolution of stride 2.

    Example:
        >>> stages = ResNet.make_default_stages(50)[:3]
        >>> trunk = ResNet(BasicStem(), stages, out_features=["res2", "res3", "res4"])
        >>> pyramid = EFPN(bottom_up=trunk, in_features=["res2", "res3", "res4"], extra_levels=1)
        >>> [tuple(level.shape[2:]) for level in pyramid(torch.rand(1, 3, 64, 64)).values()]
        [(16, 16), (8, 8), (4, 4), (2, 2)]
    """

    @configurable
    def __init__(
        self,
        *,
        bottom_up: Backbone,
        in_features: Sequence[str],
        out_channels: int = 256,
        norm: str = "GN",
        mbdb: bool = True,
        attention: bool = True,
        augmented_bottom_up: bool = True,
        dilations: Sequence[int] = (3, 2, 1),
        branch_channels: int = 0,
        attention_reduction: int = 16,
        extra_levels: int = 0,
    ) -> None:
        super().__init__()
        shapes = [bottom_up.output_shape()[name] for name in in_features]
        strides = [shape.stride for shape in shapes]
        if any(coarse != 2 * fine for fine, coarse in pairwise(strides)):
            raise UserError(f"Each EFPN level must have twice the stride of the one before, not {strides}.")

        self.bottom_up = bottom_up
        self.in_features = tuple(in_features)
        self._size_divisibility = strides[-1]
        strides += [strides[-1] << level for level in range(1, extra_levels + 1)]
        self._out_feature_strides = {f"p{stride.bit_length() - 1}": stride for stride in strides}
        self._out_features = list(self._out_feature_strides)
        self._out_feature_channels = dict.fromkeys(self._out_features, out_channels)

        widths = [shape.channels for shape in shapes]
        c = out_channels
        project = partial(conv, out_channels=c, kernel_size=1, norm=norm)
        dilated = partial(MBDB, out_channels=c, dilations=dilations, norm=norm, branch_channels=branch_channels)
        self.laterals = nn.ModuleList(dilated(width) if mbdb else project(width) for width in widths)
        self.attention = (
            nn.Sequential(project(widths[-1]), Attention(c, reduction=attention_reduction)) if attention else None
        )
        self.augmented = augmented_bottom_up
        if augmented_bottom_up:
            self.trunk_skips = nn.ModuleList(project(width) for width in widths)
            self.downsamples = nn.ModuleList(conv(c, c, 3, norm, stride=2, relu=True) for _ in widths[1:])
            self.refinements = nn.ModuleList(dilated(c) for _ in widths[1:])
        self.outputs = nn.ModuleList(conv(c, c, 3, norm) for _ in widths)
        self.top_block = nn.ModuleList(conv(c, c, 3, norm, stride=2) for _ in range(extra_levels))

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        node = cfg.MODEL.EFPN
        return {
            "bottom_up": build_trunk(cfg, input_shape),
            "in_features": node.IN_FEATURES,
            "out_channels": node.OUT_CHANNELS,
            "norm": node.NORM,
            "mbdb": node.MBDB,
            "attention": node.ATTENTION,
            "augmented_bottom_up": node.BOTTOM_UP,
            "dilations": node.DILATIONS,
            "branch_channels": node.BRANCH_CHANNELS,
            "attention_reduction": node.ATTENTION_REDUCTION,
            "extra_levels": node.EXTRA_LEVELS,
        }

    @property
    def size_divisibility(self) -> int:
        return self._size_divisibility

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        features = self.bottom_up(images)
        trunk = [features[name] for name in self.in_features]
        levels = self._top_down(trunk)
        if self.augmented:
            levels = self._augmented_bottom_up(trunk, levels)
        levels = [output(x) for output, x in zip(self.outputs, levels)]
        for coarser in self.top_block:
            levels.append(coarser(F.relu(levels[-1])))
        return dict(zip(self._out_features, levels))

    def _top_down(self, trunk: list[Tensor]) -> list[Tensor]:
        levels = [lateral(x) for lateral, x in zip(self.laterals, trunk)]
        if self.attention is not None:
            levels[-1] += self.attention(trunk[-1])
        for i in reversed(range(len(levels) - 1)):
            levels[i] += _doubled(levels[i + 1], *levels[i].shape[-2:])
        return levels

    def _augmented_bottom_up(self, trunk: list[Tensor], pyramid: list[Tensor]) -> list[Tensor]:
        levels = [skip(x) for skip, x in zip(self.trunk_skips, trunk)]
        levels[0] += pyramid[0]
        for i, (downsample, refine) in enumerate(zip(self.downsamples, self.refinements), start=1):
            levels[i] += downsample(levels[i - 1]) + refine(pyramid[i])
        return levels


def _doubled(level: Tensor, height: int, width: int) -> Tensor:
    """Each cell four times. Cropping, not stretching, keeps the levels aligned when a side is odd."""
    if not torch.jit.is_tracing():
        return F.interpolate(level, scale_factor=2.0)[:, :, :height, :width]
    # ONNX Runtime copies whole cells several times as fast as it resizes.
    rows, columns = (torch.arange(side, device=level.device) // 2 for side in (height, width))
    return level.permute(0, 2, 3, 1).index_select(2, columns).index_select(1, rows).permute(0, 3, 1, 2)


@BACKBONE_REGISTRY.register()
def build_efpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> EFPN:
    if "EFPN" not in cfg.MODEL:
        raise UserError("build_efpn_backbone needs its config keys: call add_efpn_config(cfg) first.")
    return EFPN(cfg, input_shape)
