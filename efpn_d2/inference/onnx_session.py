"""Importing ONNX Runtime, and opening a graph in it."""

import os
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

from efpn_d2.core.errors import UserError
from efpn_d2.inference.graphs import WEIGHT_PREFIX, Graph

_ERRORS_ONLY = 3


def import_runtime() -> ModuleType:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or its builds on PyPI report their use to Microsoft
    try:
        return import_module("onnxruntime")
    except ImportError:
        raise UserError("ONNX Runtime is an optional extra. Install it with `pip install 'efpn_d2[onnx]'`.") from None


def can_use_gpu() -> bool:
    return "CUDAExecutionProvider" in import_runtime().get_available_providers()


def open_session(graph: Graph, device: str | None, threads: int = 1) -> Any:
    """On `device`, or else an error; with none named, on a GPU if this ONNX Runtime can use one."""
    runtime = import_runtime()
    kind, _, index = (device or "cuda").partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdecimal():
        raise UserError(f"Unknown device {device!r}. Use cpu, cuda or cuda:N.")
    providers: list[Any] = ["CPUExecutionProvider"]
    if kind == "cuda" and can_use_gpu():
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": int(index or 0)}))

    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, _ERRORS_ONLY
    options.add_session_config_entry("session.force_spinning_stop", "1")  # between tiles, the cores have other work
    values = [runtime.OrtValue.ortvalue_from_numpy(np.ascontiguousarray(w, np.float32)) for w in graph.weights.values()]
    if values:
        options.add_external_initializers([WEIGHT_PREFIX + name for name in graph.weights], values)
    try:
        session = runtime.InferenceSession(graph.onnx, options, providers)
    except Exception as error:  # its error classes have no common base
        raise UserError(f"Cannot read {graph.source}: {str(error).splitlines()[0]}") from None
    if device and kind == "cuda" and "CUDAExecutionProvider" not in session.get_providers():
        raise UserError(
            f"Device {device} was asked for, but this ONNX Runtime cannot use a GPU. "
            "Install onnxruntime-gpu in its place, or use cpu."
        )
    return session
