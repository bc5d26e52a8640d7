"""A network's graphs, each checked against PyTorch as it is made."""

import logging
from functools import cached_property

import onnx
import torch
from detectron2.config import CfgNode
from torch import nn

from efpn_d2.core.errors import UserError
from efpn_d2.core.settings import flatten
from efpn_d2.engine.exporting.agreement import require_agreement
from efpn_d2.engine.exporting.int8_check import Int8Data, Verdict, calibration_tiles, judge
from efpn_d2.engine.exporting.quantizing import quantized
from efpn_d2.engine.exporting.tracing import trace
from efpn_d2.engine.exporting.weightless import with_constants_folded, without_kernels
from efpn_d2.engine.torch_model import TorchTileModel
from efpn_d2.inference.graphs import Graph, graphs_as_metadata
from efpn_d2.inference.onnx_model import LABEL_OFFSET_KEY, PRECISION_KEY, OnnxTileModel
from efpn_d2.inference.settings import ModelSettings
from efpn_d2.modeling.label_offset import label_offset_of
from efpn_d2.weights.writing import describe_for_sharing, kernels_of

logger = logging.getLogger(__name__)


class TracedModel:
    """Raises UserError if the network, which is on the CPU, cannot be traced or its graph detects otherwise."""

    def __init__(self, cfg: CfgNode, network: nn.Module) -> None:
        self.cfg, self.network = cfg, network
        self.offset = {LABEL_OFFSET_KEY: " ".join(map(str, label_offset_of(network)))}
        self.kernels = {name: value.detach().numpy() for name, value in kernels_of(network).items()}
        self.traced = trace(cfg, network)
        self.fp32 = without_kernels(with_constants_folded(self.traced), self.traced, self.kernels)
        agreement = require_agreement(cfg, network, self._opened(self.fp32, "fp32"))
        logger.info("ONNX Runtime reproduces %.1f%% of PyTorch's detections on test tiles.", 100 * agreement)

    def as_metadata(self, int8: Int8Data | None) -> dict[str, str]:
        """For a model file that holds the network's tensors."""
        if int8 is None:
            return self.offset | graphs_as_metadata({"fp32": self.fp32}, "fp32")
        graph = without_kernels(self._quantized(int8, keep_floats=True), self._traced_for_int8, self.kernels)
        verdict = self._judge(graph, int8)
        outcome = "is the default on a CPU" if verdict.passed else "is not used unless EFPN.PRECISION asks for it"
        logger.info("int8 %s: %s.", outcome, verdict.reason)
        return self.offset | graphs_as_metadata(
            {"fp32": self.fp32, "int8": graph}, "int8" if verdict.passed else "fp32"
        )

    def as_onnx(self, int8: Int8Data | None) -> bytes:
        """A file that stands alone. An int8 one must pass its check."""
        model = self._quantized(int8, keep_floats=False) if int8 else with_constants_folded(self.traced)
        onnx.helper.set_model_props(model, self._metadata("int8" if int8 else "fp32"))
        content = model.SerializeToString()
        if int8:
            verdict = self._judge(Graph(content), int8)
            if not verdict.passed:
                raise UserError(f"The int8 graph was not kept: {verdict.reason}. Export without --int8.")
            logger.info("int8 passed its check: %s.", verdict.reason)
        return content

    def _quantized(self, data: Int8Data, keep_floats: bool) -> onnx.ModelProto:
        all_tiles = calibration_tiles(data.calibrating, ModelSettings.from_config(flatten(self.cfg)))
        # Bare ground would narrow the ranges, and objects would then overflow them.
        tiles = [tile for tile in all_tiles if len(self._in_pytorch([tile])[0].detections)]
        if not tiles:
            raise UserError(f"The model finds nothing in {data.calibrating.name}, so int8 cannot be calibrated there.")
        min_score = self.cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST
        return quantized(with_constants_folded(self._traced_for_int8), tiles, min_score, keep_floats)

    def _judge(self, graph: Graph, data: Int8Data) -> Verdict:
        return judge(self.cfg, self._in_pytorch, self._opened(graph, "int8"), data.judging)

    @cached_property
    def _in_pytorch(self) -> TorchTileModel:
        return TorchTileModel(self.cfg, self.network)

    @cached_property
    def _traced_for_int8(self) -> onnx.ModelProto:
        return trace(self.cfg, self.network, for_int8=True)

    def _opened(self, graph: Graph, precision: str) -> OnnxTileModel:
        return OnnxTileModel(graph, {"MODEL.DEVICE": "cpu"}, self._metadata(precision), torch.get_num_threads())

    def _metadata(self, precision: str) -> dict[str, str]:
        return describe_for_sharing(self.cfg) | self.offset | {PRECISION_KEY: precision}
