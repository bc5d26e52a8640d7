"""Detecting on tiles with ONNX Runtime."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np

from efpn_d2.core.detections import Detections
from efpn_d2.core.errors import UserError
from efpn_d2.core.locked_keys import refuse_changes_to_model
from efpn_d2.core.migrations import NEWER_KEYS
from efpn_d2.core.settings import Settings, same, stored_settings, typed
from efpn_d2.inference.graphs import Graph, ModelFile
from efpn_d2.inference.onnx_session import open_session
from efpn_d2.inference.scenes import TileResult
from efpn_d2.tiling.suppression import suppress

INPUTS = ("image", "min_score")
LABEL_OFFSET_KEY = "efpn_label_offset"  # in the metadata, as two numbers
PRECISION_KEY = "efpn_precision"  # in an ONNX file's metadata: fp32 or int8
MIN_SCORE_KEY = "MODEL.ROI_HEADS.SCORE_THRESH_TEST"
_ORIENTED_NMS_KEY = "MODEL.AERIAL_HEADS.ORIENTED_NMS_THRESH_TEST"
_FIXED_IN_THE_GRAPH = ("MODEL.", "TEST.DETECTIONS_PER_IMAGE", "EFPN.PRECISION")
_FREE_OF_THE_GRAPH = ("MODEL.DEVICE", MIN_SCORE_KEY, _ORIENTED_NMS_KEY)
_MOST_TILES_AT_ONCE = 32
_TILES_WORTH_A_SESSION = 24  # opening a second one takes as long as several tiles do


def graph_inputs(tile: np.ndarray, min_score: float) -> dict[str, np.ndarray]:
    return dict(zip(INPUTS, (np.ascontiguousarray(tile), np.array(min_score, np.float32))))


def output_names(oriented: bool) -> tuple[str, ...]:
    return "polygons" if oriented else "boxes", "scores", "classes"


def graph_follows(file: ModelFile, changes: Settings) -> bool:
    """Whether the graphs in a model file can do as the `changes` ask, their precision aside."""
    stored = NEWER_KEYS | (stored_settings(file.metadata, str(file.path)) or {})
    changes = {key: value for key, value in changes.items() if key != "EFPN.PRECISION"}
    return changes.keys() <= stored.keys() and not _fixed_in_graph(stored, typed(changes, stored, "Command line"))


def _fixed_in_graph(stored: Settings, changes: Settings) -> list[str]:
    fixed = [key for key in changes if key.startswith(_FIXED_IN_THE_GRAPH) and key not in _FREE_OF_THE_GRAPH]
    return [key for key in fixed if not same(changes[key], stored[key])]


class OnnxTileModel:
    """A `TileModel` that runs a graph of ours. `config` is its stored config by dotted key, with the `changes`.

    Args:
        metadata: that of the model file which held the graph. An ONNX file has its own.
        threads: on a CPU, a lone tile uses them all, and tiles that come together take one each.
    """

    def __init__(
        self, graph: Graph, changes: Settings, metadata: Mapping[str, str] | None = None, threads: int = 1
    ) -> None:
        self.graph, self.threads, changes = graph, threads, dict(changes)
        self.session = open_session(graph, changes.pop("MODEL.DEVICE", None), threads)
        metadata = metadata or self.session.get_modelmeta().custom_metadata_map
        precision = metadata.get(PRECISION_KEY, "fp32")
        on_gpu = "CUDAExecutionProvider" in self.session.get_providers()
        self.runs_on = f"{'cuda' if on_gpu else 'cpu'} in {precision}, with ONNX Runtime"
        right, down = map(float, metadata.get(LABEL_OFFSET_KEY, "0 0").split())
        self.label_offset = right, down

        stored = stored_settings(metadata, graph.source)
        if stored is None:
            raise UserError(f"{graph.source} was not written by `efpn export`.")
        stored = NEWER_KEYS | stored | {"EFPN.PRECISION": precision}
        changes = typed(changes, stored, "Command line")
        refuse_changes_to_model(stored, changes, graph.source)
        if fixed := _fixed_in_graph(stored, changes):
            raise UserError(f"{fixed[0]} is fixed at {stored[fixed[0]]} in {graph.source}, for ONNX Runtime.")
        self.config = stored | changes
        self.batch_size = 1 if on_gpu else min(threads, self.config["EFPN.TEST.BATCH"] or _MOST_TILES_AT_ONCE)
        self._tiles_seen = 0

    def __call__(self, tiles: Sequence[np.ndarray]) -> list[TileResult]:
        min_score = self.config[MIN_SCORE_KEY]
        self._tiles_seen += len(tiles)
        fills_the_threads = len(tiles) > max(1, min(self.threads, _MOST_TILES_AT_ONCE) / 2)
        if not (fills_the_threads and self._tiles_seen > _TILES_WORTH_A_SESSION):
            return [TileResult(self.detect(tile, min_score)) for tile in tiles]
        session = self._one_thread_session
        with ThreadPoolExecutor(self.batch_size) as pool:
            return list(pool.map(lambda tile: TileResult(self.detect(tile, min_score, session)), tiles))

    def detect(self, tile: np.ndarray, min_score: float, session: Any = None) -> Detections:
        oriented = self.config["EFPN.ORIENTED"] is True
        shapes, scores, classes = (session or self.session).run(output_names(oriented), graph_inputs(tile, min_score))
        if not oriented:
            return Detections.from_boxes(shapes.astype(float), scores.astype(float), classes)
        found = Detections(shapes.astype(float), scores.astype(float), classes, oriented=True)
        return found[suppress(found, self.config[_ORIENTED_NMS_KEY], self.config["TEST.DETECTIONS_PER_IMAGE"])]

    @cached_property
    def _one_thread_session(self) -> Any:
        return open_session(self.graph, "cpu", 1)
