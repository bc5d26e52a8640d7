"""The ONNX graphs in a model file's metadata, which let it run without PyTorch. They use the file's own weights."""

import base64
import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from efpn_d2.core.errors import UserError

WEIGHT_PREFIX = "network."  # before a tensor's name, in a graph
GRAPHS_KEY = "efpn_graphs"
_VERSION = 1
_LARGEST_GRAPH = 1 << 28  # bytes, unpacked


@dataclass(frozen=True)
class Graph:
    """`onnx` is its content, or the path of an ONNX file. `weights` are the tensors that it lacks."""

    onnx: bytes | Path
    weights: Mapping[str, np.ndarray] = field(default_factory=dict)
    source: str = "the graph"


def graphs_as_metadata(graphs: Mapping[str, Graph], default: str) -> dict[str, str]:
    """`graphs` are by precision, and `default` is the one that prediction may take unasked."""
    packed = {}
    for precision, graph in graphs.items():
        assert isinstance(graph.onnx, bytes)
        packed[precision] = {"onnx": base64.b64encode(zlib.compress(graph.onnx)).decode(), "weights": [*graph.weights]}
    return {GRAPHS_KEY: json.dumps({"format_version": _VERSION, "default": default, "graphs": packed})}


class ModelFile:
    """A .safetensors file, as far as it can be read without PyTorch.

    Attributes:
        precisions: those that it has a graph for.
        default_precision: "int8" only if that passed its check; None if there is no graph.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with safe_open(path, "np") as file:
                self.metadata: dict[str, str] = file.metadata() or {}
            stored = json.loads(self.metadata.get(GRAPHS_KEY, "null"))
            if stored and stored["format_version"] != _VERSION:
                raise UserError(f"{path} was written by a newer efpn_d2. Upgrade to open it.")
            self._packed = dict(stored["graphs"]) if stored else {}
            self.default_precision: str | None = stored["default"] if stored else None
        except (OSError, SafetensorError, ValueError, KeyError, TypeError):
            raise self._damaged() from None
        self.precisions = tuple(self._packed)

    def graph(self, precision: str) -> Graph:
        try:
            packed = self._packed[precision]
            onnx = zlib.decompressobj().decompress(base64.b64decode(packed["onnx"]), _LARGEST_GRAPH)
            with safe_open(self.path, "np") as file:
                return Graph(onnx, {name: file.get_tensor(name) for name in packed["weights"]}, str(self.path))
        except (OSError, SafetensorError, ValueError, KeyError, TypeError, zlib.error):
            raise self._damaged() from None

    def _damaged(self) -> UserError:
        return UserError(f"Cannot read {self.path}: it is damaged.")
