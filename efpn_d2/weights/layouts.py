"""Renaming other libraries' ResNet weights to Detectron2's names."""

import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from detectron2.checkpoint.c2_model_loading import convert_c2_detectron_names
from detectron2.config import CfgNode
from torch import Tensor

from efpn_d2.core.errors import UserError
from efpn_d2.images.bands import channel_order
from efpn_d2.weights.reading import Weights

STEM = "stem.conv1.weight"
_IMAGENET_MEAN, _IMAGENET_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)  # RGB
_TORCHVISION_NAMES = (
    (r"^conv1\.", "stem.conv1."),
    (r"^bn1\.", "stem.conv1.norm."),
    (r"^layer(\d)", lambda found: f"res{int(found[1]) + 1}"),
    (r"\.bn(\d)\.", r".conv\1.norm."),
    (r"\.downsample\.0\.", ".shortcut."),
    (r"\.downsample\.1\.", ".shortcut.norm."),
)


class StoredResNet(NamedTuple):
    """A file's ResNet under Detectron2's names.

    `stride_in_1x1` is None where the file does not tell, or the blocks have no such choice.
    """

    tensors: dict[str, Tensor]
    origin: Literal["detectron2", "caffe2", "torchvision"]
    stride_in_1x1: bool | None


def find_resnet(weights: Weights) -> StoredResNet | None:
    tensors, origin = weights.tensors, "detectron2"
    if "conv1_w" in tensors:  # as in Detectron2's ImageNetPretrained files
        # MSRA's stem has a bias, which Detectron2 leaves out too.
        blobs = {name: value for name, value in tensors.items() if not name.endswith("_momentum") and name != "conv1_b"}
        tensors, origin = convert_c2_detectron_names(blobs)[0], "caffe2"
    trunk = tensors_beside(tensors, STEM)
    if not trunk:
        layers = tensors_beside(tensors, "layer1.0.conv1.weight")
        trunk, origin = {_from_torchvision(name): value for name, value in layers.items()}, "torchvision"
    if STEM not in trunk:
        return None

    stride_in_1x1 = None
    if "res2.0.conv3.weight" in trunk and (middle := trunk.get("res2.0.conv2.weight")) is not None:
        if origin == "caffe2":  # MSRA's models do; FAIR's, which have groups or GroupNorm, do not
            stride_in_1x1 = middle.shape[0] == middle.shape[1] and "conv1_gn_s" not in weights.tensors
        elif origin == "torchvision" or weights.extras.get("__author__") == "torchvision":
            stride_in_1x1 = False
        elif weights.config:
            stride_in_1x1 = weights.config.MODEL.RESNETS.STRIDE_IN_1X1
    return StoredResNet(trunk, origin, stride_in_1x1)  # type: ignore[arg-type]


def fit_stem(resnet: StoredResNet, weights: Weights, cfg: CfgNode) -> Tensor:
    """The first convolution, reordered and rescaled so that the pixels of `cfg` give the features it was trained to."""
    weight, wanted, channels = resnet.tensors[STEM].float(), cfg.INPUT.FORMAT, len(cfg.MODEL.PIXEL_MEAN)
    if weight.shape[1] < 3:
        return weight  # which will be refused
    if source := weights.config:
        order = source.INPUT.FORMAT
        mean, std = _as_rgb(source.MODEL.PIXEL_MEAN, order), _as_rgb(source.MODEL.PIXEL_STD, order)
    elif resnet.origin == "torchvision":
        order, mean, std = "RGB", torch.tensor(_IMAGENET_MEAN), torch.tensor(_IMAGENET_STD)
    else:
        return _with_channels(weight, channels)  # the file does not record them
    if not torch.allclose(_as_rgb(cfg.MODEL.PIXEL_MEAN, wanted), mean, atol=0.01):
        needed = [round(value, 3) for value in _as_rgb(mean.tolist(), wanted).tolist()]
        raise UserError(f"{weights.source} needs MODEL.PIXEL_MEAN {needed} for {wanted} input.")
    from_rgb = weight[:, channel_order(weight.shape[1], order)]
    from_rgb[:, :3] *= (_as_rgb(cfg.MODEL.PIXEL_STD, wanted) / std)[:, None, None]
    return _with_channels(from_rgb, channels)[:, channel_order(channels, wanted)]


def _with_channels(weight: Tensor, channels: int) -> Tensor:
    """A first convolution for another number of bands, with the same answer to a picture that is alike in all.

    The first three keep what tells colours apart. What answers to brightness is shared out among all.
    """
    if weight.shape[1] == channels:
        return weight
    colours = weight[:, :3] - weight[:, :3].mean(dim=1, keepdim=True)
    brightness = weight.sum(dim=1, keepdim=True) / channels
    return F.pad(colours, (0, 0, 0, 0, 0, channels - 3)) + brightness


def tensors_beside(tensors: Mapping[str, Tensor], landmark: str) -> dict[str, Tensor]:
    """The tensors that share a prefix with `landmark`, less that prefix."""
    prefixes = (name.removesuffix(landmark) for name in tensors if f".{name}".endswith(f".{landmark}"))
    prefix = next(prefixes, None)
    if prefix is None:
        return {}
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}


def _from_torchvision(name: str) -> str:
    for pattern, replacement in _TORCHVISION_NAMES:
        name = re.sub(pattern, replacement, name)
    return name


def _as_rgb(values: list[float], order: str) -> Tensor:
    return torch.tensor(values[:3], dtype=torch.float32)[channel_order(3, order)]
