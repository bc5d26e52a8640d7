"""Writing our own weight files, each with the config that built the model."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from safetensors.torch import save
from torch import Tensor, nn

from efpn_d2.config.loading import thawed
from efpn_d2.core.outputs import Sources, saving
from efpn_d2.core.settings import CONFIG_KEY, VERSION_KEY, WEIGHTS_VERSION


def describe(cfg: CfgNode) -> dict[str, str]:
    return {VERSION_KEY: str(WEIGHTS_VERSION), CONFIG_KEY: cfg.dump()}


def describe_for_sharing(cfg: CfgNode) -> dict[str, str]:
    """As `describe`, without the paths of the machine that trained the model."""
    cfg = thawed(cfg)
    cfg.OUTPUT_DIR, cfg.MODEL.WEIGHTS = "output", ""
    cfg.DATASETS.TRAIN, cfg.DATASETS.TEST = (), ()
    return describe(cfg)


def kernels_of(network: nn.Module) -> dict[str, Tensor]:
    """The large tensors: those that a compact file holds in fp16, and that its graphs take from it."""
    return {name: value for name, value in network.named_parameters() if value.ndim > 1}


def checkpoint_bytes(content: Mapping[str, Any]) -> bytes:
    """A .pth file, made in memory: `torch.save` would report a full disk as an obscure RuntimeError."""
    buffer = io.BytesIO()
    torch.save(dict(content), buffer)
    return buffer.getvalue()


def write_model(
    path: Path,
    cfg: CfgNode,
    tensors: Mapping[str, Tensor],
    sources: Sources = (),
    more: Mapping[str, str] | None = None,
) -> None:
    """One self-describing file to predict with. `more` joins its metadata."""
    on_cpu = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    content = save(on_cpu, {**describe_for_sharing(cfg), **(more or {})})
    with saving(path, sources, durable=True) as partial:
        partial.write_bytes(content)
