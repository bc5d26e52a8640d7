"""Choosing the device and the precision."""

import os
import re
import shutil
import subprocess
from contextlib import AbstractContextManager
from typing import Any

import torch

from efpn_d2.core.errors import UserError
from efpn_d2.modeling.compat import cpu_has_bf16

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Turing without tensor cores, where fp16 is slow or gives NaN. The Tesla T4 has them.
_WITHOUT_TENSOR_CORES = re.compile(r"GTX 16|\bMX ?\d|\bT\d{3,4}\b")


def pick_device(name: str | None = None) -> str:
    """Check the device called `name`, or pick the best one. A GPU that is there is never passed over in silence."""
    try:
        device = torch.device(name or "cuda")
    except RuntimeError:
        raise UserError(f"Unknown device {name!r}. Use cpu, cuda or cuda:N.") from None
    if device.type != "cuda":
        return str(name)
    if not torch.cuda.is_available():
        if _machine_has_gpu():
            raise _unusable_gpu(
                "this PyTorch is a CPU build" if torch.version.cuda is None else "its driver is too old"
            )
        if name is None:
            return "cpu"
    if (device.index or 0) >= torch.cuda.device_count():
        raise UserError(f"Device {name} was asked for, but PyTorch sees {torch.cuda.device_count()} GPUs. Use cpu.")
    if _is_too_old(device):
        raise _unusable_gpu("this PyTorch was built only for newer ones")
    return name or "cuda"


def _is_too_old(device: torch.device) -> bool:
    architectures = torch.cuda.get_arch_list() if torch.version.cuda else []
    oldest = min((int(found[1]) for name in architectures if (found := re.match(r"sm_(\d+)\d", name))), default=0)
    return torch.cuda.get_device_capability(device)[0] < oldest


def _machine_has_gpu() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return False
    return b"GPU" in subprocess.run(["nvidia-smi", "-L"], capture_output=True, check=False).stdout[:3]


def _unusable_gpu(reason: str) -> UserError:
    return UserError(
        f"This machine has an NVIDIA GPU, but {reason}. Rebuild the environment with `make env BUILD=cuda`, or "
        "install a PyTorch that suits the GPU. To run on the CPU, give --device cpu or MODEL.DEVICE cpu."
    )


def pick_dtype(precision: str, device: torch.device) -> torch.dtype:
    """The type that convolutions run in. "auto" goes below fp32 only where the hardware does so natively."""
    if precision != "auto":
        return PRECISIONS[precision]
    if device.type != "cuda":
        return torch.bfloat16 if device.type == "cpu" and cpu_has_bf16() else torch.float32
    capability = torch.cuda.get_device_capability(device)
    if capability >= (8, 0):
        return torch.bfloat16
    if capability >= (7, 0) and not _WITHOUT_TENSOR_CORES.search(torch.cuda.get_device_name(device)):
        return torch.float16
    return torch.float32


def describe_hardware(device: torch.device, dtype: torch.dtype) -> str:
    """Such as "cpu in bf16"."""
    model = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
    return f"{device}{model} in {precision_name(dtype)}"


def precision_name(dtype: torch.dtype) -> str:
    return next(name for name, value in PRECISIONS.items() if value == dtype)


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    mixed = dtype != torch.float32
    return torch.autocast(device.type, dtype if mixed else None, enabled=mixed)
