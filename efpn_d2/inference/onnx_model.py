"""Running an exported tile detector with ONNX Runtime."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from efpn_d2.core.detections import Detections
from efpn_d2.core.errors import UserError
from efpn_d2.core.locked_keys import refuse_changes_to_model
from efpn_d2.core.settings import Settings, same, stored_settings, typed
from efpn_d2.inference.scenes import TileResult
from efpn_d2.tiling.suppression import suppress

INPUTS = ("image", "min_score")
LABEL_OFFSET_KEY = "efpn_label_offset"  # in the metadata, as two numbers
MIN_SCORE_KEY = "MODEL.ROI_HEADS.SCORE_THRESH_TEST"
_ORIENTED_NMS_KEY = "MODEL.AERIAL_HEADS.ORIENTED_NMS_THRESH_TEST"
_FIXED_IN_THE_GRAPH = ("MODEL.", "TEST.DETECTIONS_PER_IMAGE", "EFPN.PRECISION")
# Older exports lack these.
_NEWER_KEYS: dict[str, Any] = {
    "EFPN.VALUE_RANGE": [],
    "EFPN.ORIENTED": False,
    "EFPN.RESOLUTION": [],
    "EFPN.TEST.DISCOUNT_PARTS": False,
    "EFPN.TEST.FITTED_SCALES": [],
    "EFPN.TEST.THRESHOLDS": [],
}


def output_names(oriented: bool) -> tuple[str, ...]:
    return "polygons" if oriented else "boxes", "scores", "classes"


def import_extra(name: str) -> ModuleType:
    try:
        return import_module(name)
    except ImportError:
        raise UserError("ONNX is an optional extra. Install it with `pip install onnx onnxruntime`.") from None


class OnnxTileModel:
    """A file that `efpn export` wrote. `config` is its stored config by dotted key, with the `overrides` applied."""

    batch_size = 1

    def __init__(self, path: Path, overrides: Settings) -> None:
        overrides = dict(overrides)
        self.session = _open_session(path, overrides.pop("MODEL.DEVICE", None))
        on_gpu = "CUDAExecutionProvider" in self.session.get_providers()
        self.runs_on = f"{'cuda' if on_gpu else 'cpu'} in fp32, with ONNX Runtime"

        metadata = self.session.get_modelmeta().custom_metadata_map
        right, down = map(float, metadata.get(LABEL_OFFSET_KEY, "0 0").split())
        self.label_offset = right, down
        stored = stored_settings(metadata, str(path))
        if stored is None:
            raise UserError(f"{path} was not written by `efpn export`.")
        stored = _NEWER_KEYS | stored | {"EFPN.PRECISION": "fp32"}
        overrides = typed(overrides, stored, "Command line")
        refuse_changes_to_model(stored, overrides, str(path))
        for key, value in overrides.items():
            fixed = key.startswith(_FIXED_IN_THE_GRAPH) and key not in (MIN_SCORE_KEY, _ORIENTED_NMS_KEY)
            if fixed and not same(value, stored[key]):
                raise UserError(f"{key} is fixed at {stored[key]} in {path}.")
        self.config = stored | overrides

    def __call__(self, tiles: Sequence[np.ndarray]) -> list[TileResult]:
        return [TileResult(self.detect(tile, self.config[MIN_SCORE_KEY])) for tile in tiles]

    def detect(self, tile: np.ndarray, min_score: float) -> Detections:
        values = np.ascontiguousarray(tile), np.array(min_score, np.float32)
        oriented = self.config["EFPN.ORIENTED"] is True
        shapes, scores, classes = self.session.run(output_names(oriented), dict(zip(INPUTS, values)))
        if not oriented:
            return Detections.from_boxes(shapes.astype(float), scores.astype(float), classes)
        found = Detections(shapes.astype(float), scores.astype(float), classes, oriented=True)
        return found[suppress(found, self.config[_ORIENTED_NMS_KEY], self.config["TEST.DETECTIONS_PER_IMAGE"])]


def _open_session(path: Path, device: str | None) -> Any:
    """On `device`, or else an error; with none named, on a GPU if this ONNX Runtime can use one."""
    runtime = import_extra("onnxruntime")
    kind, _, index = (device or "cuda").partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdecimal():
        raise UserError(f"Unknown device {device!r}. Use cpu, cuda or cuda:N.")
    providers: list[Any] = ["CPUExecutionProvider"]
    if kind == "cuda" and "CUDAExecutionProvider" in runtime.get_available_providers():
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": int(index or 0)}))
    try:
        session = runtime.InferenceSession(str(path), providers=providers)
    except Exception as error:  # its error classes have no common base
        raise UserError(f"Cannot read {path}: {str(error).splitlines()[0]}") from None
    if device and kind == "cuda" and "CUDAExecutionProvider" not in session.get_providers():
        raise UserError(
            f"Device {device} was asked for, but this ONNX Runtime cannot use a GPU. "
            "Install onnxruntime-gpu in its place, or use cpu."
        )
    return session
