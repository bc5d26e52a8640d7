"""Fetching and reading weight files. None of these readers can run code."""

import pickle
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.utils.file_io import PathManager
from safetensors import SafetensorError, safe_open
from torch import Tensor

from efpn_d2.config.loading import stored_config
from efpn_d2.core.errors import UserError, require_for_training
from efpn_d2.core.settings import stored_settings
from efpn_d2.modeling.compat import quiet_iopath
from efpn_d2.weights.built_in import local_path

_SUFFIXES = (".pth", ".pt", ".pkl", ".safetensors", ".bin", ".onnx")


@dataclass
class Weights:
    """`config` is present in files that this package wrote. `extras` is whatever else the file held."""

    source: str
    tensors: dict[str, Tensor]
    config: CfgNode | None = None
    extras: dict[str, Any] = field(default_factory=dict)


class _ArrayUnpickler(pickle.Unpickler):
    """Builds dictionaries of NumPy arrays, as Detectron2 publishes them, and nothing else."""

    _ALLOWED = frozenset(
        {
            ("collections", "OrderedDict"),
            ("_codecs", "encode"),
            ("numpy", "dtype"),
            ("numpy", "ndarray"),
            ("numpy.core.multiarray", "_reconstruct"),
            ("numpy.core.multiarray", "scalar"),
            ("numpy.core.numeric", "_frombuffer"),
        }
    )

    def find_class(self, module: str, name: str) -> Any:
        if (module.replace("numpy._core", "numpy.core"), name) not in self._ALLOWED:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return super().find_class(module, name)


def fetch(source: str) -> Path:
    """The local file for a path, a URL, a detectron2:// address, a Hugging Face name or "builtin"."""
    path = local_path(source)
    if path.is_file():
        return path
    try:
        if "://" in source:
            with quiet_iopath():
                return Path(PathManager.get_local_path(source))
        if re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and path.suffix not in _SUFFIXES and not path.parent.exists():
            return _from_hub(source)
    except Exception as error:  # each client has its own kinds
        reason = (str(error).splitlines() or [type(error).__name__])[0]
        raise UserError(f"Cannot download {source} ({reason}). Give MODEL.WEIGHTS a local file.") from None
    raise UserError(f"There is no weights file {source}.")


def _from_hub(name: str) -> Path:
    require_for_training("huggingface_hub")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(name, "model.safetensors")
    return Path(cached if isinstance(cached, str) else hf_hub_download(name, "model.safetensors"))


def read_weights(source: str | Path) -> Weights:
    path = fetch(str(source))
    try:
        content = _read(path)
    except (
        pickle.UnpicklingError,
        SafetensorError,
        RuntimeError,
        EOFError,
        OSError,
        ValueError,
        IndexError,
        KeyError,
    ):
        raise UserError(f"Cannot read {source}: it is damaged, or holds more than tensors and plain data.") from None
    key = next((key for key in ("model", "state_dict", "blobs") if isinstance(content.get(key), Mapping)), None)
    state = content.pop(key) if key else content
    tensors = {
        name.removeprefix("module."): torch.as_tensor(value)
        for name, value in state.items()
        if isinstance(value, Tensor | np.ndarray)
    }
    settings = stored_settings(content, str(source))
    config = None if settings is None else stored_config(settings, str(source))
    return Weights(str(source), tensors, config, content if key else {})


def _numpy_types() -> list[Any]:
    """What a NumPy number or array in a checkpoint needs. Hooks and Detectron2's own trainer put them there."""
    constructors = np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]
    dtypes = {type(np.dtype(code)) for code in "?bhilqBHILQefd"}
    return [np.ndarray, np.dtype, *constructors, *dtypes]


def _read(path: Path) -> dict[str, Any]:
    if path.suffix.lower() == ".safetensors":
        with safe_open(path, "pt") as file:
            return {**(file.metadata() or {}), "model": {name: file.get_tensor(name) for name in file.keys()}}  # noqa: SIM118
    if path.suffix.lower() == ".pkl":
        with path.open("rb") as stream:
            content = _ArrayUnpickler(stream, encoding="latin1").load()
    else:
        with torch.serialization.safe_globals(_numpy_types()):
            content = torch.load(path, map_location="cpu", weights_only=True)
    if not isinstance(content, Mapping):
        raise ValueError("not a dictionary")
    return dict(content)
