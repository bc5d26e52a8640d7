"""Running a Detectron2 model on tiles."""

from collections.abc import Sequence

import numpy as np
from detectron2.config import CfgNode
from detectron2.structures import Instances
from torch import nn

from efpn_d2.inference.scenes import TileResult
from efpn_d2.modeling.fast.inference import optimize_for_inference
from efpn_d2.modeling.hardware import describe_hardware
from efpn_d2.modeling.inputs import as_detections, image_tensor
from efpn_d2.modeling.label_offset import label_offset_of

_GPU_BATCH = 4  # on a CPU, one tile at a time stays in cache best


class TorchTileModel:
    """A `TileModel` that runs an optimized copy of `model`."""

    def __init__(self, cfg: CfgNode, model: nn.Module) -> None:
        self.model = optimize_for_inference(model, cfg.EFPN.PRECISION)
        self.runs_on = describe_hardware(self.model.device, self.model.dtype)
        self.label_offset = label_offset_of(model)
        self.channel_order = cfg.INPUT.FORMAT
        self.batch_size = cfg.EFPN.TEST.BATCH or (_GPU_BATCH if self.model.device.type == "cuda" else 1)

    def __call__(self, tiles: Sequence[np.ndarray]) -> list[TileResult]:
        outputs = self.model([{"image": image_tensor(tile, self.channel_order)} for tile in tiles])
        return [TileResult(as_detections(output["instances"]), _boxes(output.get("proposals"))) for output in outputs]


def _boxes(proposals: Instances | None) -> np.ndarray | None:
    return None if proposals is None else proposals.proposal_boxes.tensor.cpu().double().numpy()
