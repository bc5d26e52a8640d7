"""Choosing what runs a model: ONNX Runtime for a checked int8 graph on a CPU, or else PyTorch if it is there."""

import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

from efpn_d2.core.errors import UserError, has_detectron2
from efpn_d2.core.settings import AUTO, Settings
from efpn_d2.inference.graphs import Graph, ModelFile
from efpn_d2.inference.onnx_model import MIN_SCORE_KEY, PRECISION_KEY, OnnxTileModel, graph_follows
from efpn_d2.inference.onnx_session import can_use_gpu
from efpn_d2.inference.scenes import TileModel
from efpn_d2.inference.settings import ModelSettings
from efpn_d2.weights.built_in import local_path
from efpn_d2.weights.run_folder import model_file_of

_GPU_DEVICES = ("/dev/nvidiactl", "/dev/nvhost-gpu", "/dev/kfd", "/dev/dxg")  # NVIDIA, Jetson, ROCm and WSL


def open_model(model: str | Path | None, changes: Settings, min_score: float) -> tuple[TileModel, ModelSettings]:
    """It will report scores down to `min_score` at least."""
    path = local_path(model)
    if path.suffix.lower() == ".onnx":
        return _with_settings(OnnxTileModel(Graph(path, source=str(path)), changes, threads=cpu_threads()), min_score)

    file, changes = model_file_of(path), dict(changes)
    precision = _graph_to_run(file, changes, path)
    if file is None or precision is None:
        from efpn_d2.engine.models import open_tile_model

        return open_tile_model(model, changes, min_score)
    if changes.get("EFPN.PRECISION") == AUTO:
        del changes["EFPN.PRECISION"]
    if precision == "int8":
        changes.setdefault("MODEL.DEVICE", "cpu")
    metadata = file.metadata | {PRECISION_KEY: precision}
    return _with_settings(OnnxTileModel(file.graph(precision), changes, metadata, cpu_threads()), min_score)


def cpu_threads() -> int:
    """As many as PyTorch would take."""
    if torch := sys.modules.get("torch"):
        return torch.get_num_threads()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdecimal() and int(asked) else cores


def _with_settings(model: OnnxTileModel, min_score: float) -> tuple[TileModel, ModelSettings]:
    model.config[MIN_SCORE_KEY] = min(model.config[MIN_SCORE_KEY], min_score)
    return model, ModelSettings.from_config(model.config)


def _graph_to_run(file: ModelFile | None, changes: Settings, path: Path) -> str | None:
    """Its precision; or None, for PyTorch."""
    asked, device = changes.get("EFPN.PRECISION", AUTO), changes.get("MODEL.DEVICE")
    if asked == "int8":
        if not (file and "int8" in file.precisions):
            raise UserError(f"{path} has no int8 form. Make one with `efpn export --int8`.")
        return "int8"
    if has_detectron2():
        suits = file and file.default_precision == "int8" and asked == AUTO and graph_follows(file, changes)
        return "int8" if suits and find_spec("onnxruntime") and _pytorch_would_use_cpu(device) else None
    if not path.exists():
        raise UserError(f"There is no model {path}.")
    if not (file and file.precisions):
        raise UserError(
            f"{path} needs PyTorch and Detectron2. Where they are installed, `efpn export` makes a file that does not."
        )
    on_cpu = device == "cpu" or (device is None and not can_use_gpu())
    return file.default_precision if asked == AUTO and on_cpu else "fp32"


def _pytorch_would_use_cpu(device: str | None) -> bool:
    """PyTorch takes seconds to import, so it is asked only where there is some sign of a GPU."""
    if device is not None:
        return device == "cpu"
    if not ("torch" in sys.modules or shutil.which("nvidia-smi") or any(map(os.path.exists, _GPU_DEVICES))):
        return True
    from efpn_d2.modeling.hardware import pick_device

    return pick_device() == "cpu"
