"""How time and memory grow with the objects in a tile and with the area of a scene."""

from collections.abc import Iterator
from pathlib import Path

import torch
from detectron2.modeling import build_model
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage

from benchmarks.inputs import crowd, mosaic, write_geotiff
from benchmarks.measuring import Row, Setting, Work, measure
from efpn_d2 import Trainer, load_config, setup_process
from efpn_d2.cli import main
from efpn_d2.modeling.hardware import autocast, pick_dtype
from efpn_d2.modeling.inputs import image_tensor
from efpn_d2.weights.writing import write_model


def rows(setting: Setting) -> Iterator[Row]:
    for generator in ("AerialRPN", "GuidedAnchoringRPN"):
        crowded, sparse = (measure(_step, generator, count, setting.device) for count in (3000, 30))
        yield Row(f"A step with {generator}, 1024 px, 3,000 boxes", "30 boxes", crowded, sparse)

    model = _write_tiny_model(setting.scratch / "tiny.safetensors")
    large, small = (
        measure(
            _predict, model, write_geotiff(setting.scratch / f"{side}.tif", side), setting.device, repeats=1, warm_ups=0
        )
        for side in (30_000, 5000)
    )
    yield Row("efpn predict, tiny model, 30,000² GeoTIFF", "5,000², a 36th of the area", large, small)


def _step(generator: str, count: int, device: str) -> Work:
    setup_process()
    keys = ["MODEL.DEVICE", device, "MODEL.RESNETS.NORM", "BN", "MODEL.PROPOSAL_GENERATOR.NAME", generator]
    cfg = load_config("NWPU/efpn_R_18_plain.yaml", keys)
    model, labels = Trainer.build_model(cfg), crowd(count, 1024)
    truth = Instances((1024, 1024), gt_boxes=Boxes(torch.tensor(labels.boxes)), gt_classes=torch.tensor(labels.classes))
    batch = [{"image": image_tensor(mosaic(1024)[0], "BGR"), "instances": truth}]

    def step() -> None:
        with EventStorage(), autocast(torch.device(device), pick_dtype("auto", torch.device(device))):
            loss = torch.stack(list(model(batch).values())).sum()
        loss.backward()
        loss.item()

    return step


def _write_tiny_model(path: Path) -> Path:
    widths = {"DEPTH": 50, "STEM_OUT_CHANNELS": 8, "RES2_OUT_CHANNELS": 16, "WIDTH_PER_GROUP": 4}
    cfg = load_config("demo.yaml", [part for key, value in widths.items() for part in (f"MODEL.RESNETS.{key}", value)])
    cfg.merge_from_list(["MODEL.EFPN.OUT_CHANNELS", 16, "MODEL.ROI_HEADS.NUM_CLASSES", 1, "EFPN.CLASSES", ["object"]])
    cfg.merge_from_list(["EFPN.TILES.SIZE", 1024, "MODEL.RPN.PRE_NMS_TOPK_TEST", 10, "MODEL.DEVICE", "cpu"])
    cfg.MODEL.AERIAL_HEADS.CROWD_OBJECTNESS = 1.0
    torch.manual_seed(0)
    weights = build_model(cfg).state_dict()
    weights["roi_heads.box_predictor.cls_score.bias"][-1] = 1.5  # faint detections, or every tile would seem crowded
    write_model(path, cfg, weights)
    return path


def _predict(model: Path, image: Path, device: str) -> Work:
    def predict() -> None:
        if main(["predict", str(image), "--model", str(model), "--out", str(image.parent / "out"), "--device", device]):
            raise RuntimeError(f"efpn predict failed on {image}")

    return predict
