"""The paper's model against stock Detectron2, at 800 px.

The weights are random, tamed so that every model keeps 1,000 proposals and reports few detections: the
work is then the same as with trained ones.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import detectron2
import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.engine import DefaultPredictor, DefaultTrainer
from detectron2.modeling import build_model
from detectron2.utils.events import EventStorage
from PIL import Image
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.inputs import mosaic
from benchmarks.measuring import Row, Setting, Work, in_turns, measure
from efpn_d2 import Detector, Trainer, load_config, optimize_for_inference, setup_process
from efpn_d2.engine.exporting.files import export
from efpn_d2.modeling.compat import quiet_iopath
from efpn_d2.modeling.hardware import autocast, pick_dtype
from efpn_d2.weights.writing import write_model

_STOCK_HEADS = [
    *("MODEL.META_ARCHITECTURE", "GeneralizedRCNN", "MODEL.PROPOSAL_GENERATOR.NAME", "RPN"),
    *("MODEL.ROI_HEADS.NAME", "StandardROIHeads", "MODEL.ROI_BOX_HEAD.NAME", "FastRCNNConvFCHead"),
]


def rows(setting: Setting) -> Iterator[Row]:
    device, work = setting.device, "X-101 EFPN inference, 800 px"
    model, split = (_write_model(setting, name, width) for name, width in (("x101", 0), ("split", 64)))
    fastest, stock = "int8" if device == "cpu" else "auto", _stock_fpn(device)
    own = (_detector, model, device, fastest), (_detector, split, device, fastest), (_detector, model, device)
    theirs = (_predictor, stock, False), (_predictor, stock, True)
    ours, with_split, in_pytorch, as_shipped, mixed = in_turns(*own, *theirs, rounds=5, warm_ups=3)
    for own_work, cost in ((work, ours), ("With split MBDB branches", with_split), ("In PyTorch", in_pytorch)):
        yield Row(own_work, "stock X101-FPN as shipped", cost, as_shipped)
        yield Row("", "stock X101-FPN, mixed precision, channels-last", cost, mixed)

    oriented = _write_model(setting, "oriented", oriented=True)
    yield Row(
        f"{work}, oriented", "upright", *in_turns(*((_detector, path, device, fastest) for path in (oriented, model)))
    )
    optimized, in_fp32, plain = in_turns(
        (_optimized, device), (_detector, model, device, "fp32"), (_predictor, _efpn(device, *_STOCK_HEADS), False)
    )
    yield Row(f"{work}, held to fp32", "the same EFPN with stock heads", in_fp32, plain)
    yield Row("That EFPN with stock heads, after optimize_for_inference", "before", optimized, plain)
    operations, peak = (
        measure(_count_operations, repeats=1, warm_ups=0),
        measure(_large_convolution, device, repeats=30),
    )
    floor = peak._replace(seconds=operations.note / (peak.note / peak.seconds), peak_mb=0, note=None)
    rate = f"{operations.note / 1e9:.0f} GFLOP at the measured peak of {peak.note / peak.seconds / 1e9:.0f} GFLOP/s"
    yield Row(f"{work}, in PyTorch", rate, in_pytorch, floor)

    work, ours = "X-101 EFPN training step", measure(_step, Trainer, _efpn(device))
    yield Row(
        work,
        "the same EFPN, stock trainer and heads",
        ours,
        measure(_step, DefaultTrainer, _efpn(device, *_STOCK_HEADS)),
    )
    if device == "cuda":
        stock = _stock_fpn(device)
        stock.SOLVER.AMP.ENABLED = True
        yield Row(work, "stock X101-FPN with AMP", ours, measure(_step, DefaultTrainer, stock))


def _efpn(device: str, *overrides: Any) -> CfgNode:
    limits = ["MODEL.RPN.PRE_NMS_TOPK_TEST", 1000, "MODEL.RPN.POST_NMS_TOPK_TEST", 1000]
    limits += ["MODEL.AERIAL_HEADS.CROWD_OBJECTNESS", 1]
    cfg = load_config("NWPU/efpn_X_101_32x8d.yaml", [*limits, *overrides])
    cfg.EFPN.CLASSES = MetadataCatalog.get("nwpu_train").thing_classes
    return _common(cfg, device)


def _stock_fpn(device: str) -> CfgNode:
    cfg = get_cfg()
    zoo = Path(detectron2.__file__).parent / "model_zoo/configs"
    with quiet_iopath():
        cfg.merge_from_file(str(zoo / "COCO-Detection/faster_rcnn_X_101_32x8d_FPN_3x.yaml"))
    return _common(cfg, device)


def _common(cfg: CfgNode, device: str) -> CfgNode:
    cfg.MODEL.DEVICE, cfg.MODEL.WEIGHTS, cfg.MODEL.ROI_HEADS.NUM_CLASSES = device, "", 10
    cfg.INPUT.MIN_SIZE_TRAIN, cfg.SOLVER.IMS_PER_BATCH, cfg.SEED = (800,), 1, 0
    cfg.DATASETS.TRAIN, cfg.DATASETS.TEST = ("mosaic",), ()
    return cfg


def _tame(model: nn.Module) -> nn.Module:
    for name, value in model.state_dict().items():
        if name.endswith("conv3.norm.weight"):
            value.fill_(0.1)  # or the residual sums overflow
        elif name.endswith(("cls_score.bias", "class_logits.bias")):
            value[-1] = 5  # mostly background
    return model


def _detector(path: Path, device: str, precision: str = "auto") -> Work:
    setup_process()
    overrides = ["EFPN.PRECISION", precision, "MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.05]
    detector, image = Detector(path, device=device, overrides=overrides), mosaic(800)[0]
    return lambda: detector(image)


def _write_model(setting: Setting, name: str, branch_channels: int = 0, oriented: bool = False) -> Path:
    """With an int8 graph. Random weights cannot pass its check, so it must be asked for."""
    cfg = _efpn("cpu", "EFPN.ORIENTED", oriented, "MODEL.EFPN.BRANCH_CHANNELS", branch_channels)
    plain, path, images = (setting.scratch / own for own in ("x.safetensors", f"{name}.safetensors", "calibrating"))
    images.mkdir(exist_ok=True)
    Image.fromarray(mosaic(800)[0]).save(images / "mosaic.png")
    write_model(plain, cfg, _tame(build_model(cfg)).state_dict())
    with patch("efpn_d2.engine.exporting.agreement._MUST_AGREE", 0):  # their scores nearly tie
        export(plain, path, {"MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.0}, int8=True, images=str(images))
    return path


def _predictor(cfg: CfgNode, mixed: bool) -> Work:
    predictor, image, device = DefaultPredictor(cfg), mosaic(800)[0], torch.device(cfg.MODEL.DEVICE)
    _tame(predictor.model)
    if mixed:
        predictor.model.to(memory_format=torch.channels_last)

    def predict() -> Any:
        with autocast(device, pick_dtype("auto" if mixed else "fp32", device)):
            return predictor(image)["instances"].to("cpu")

    return predict


def _optimized(device: str) -> Work:
    setup_process()
    predictor, image = DefaultPredictor(_efpn(device, *_STOCK_HEADS)), mosaic(800)[0]
    predictor.model = optimize_for_inference(_tame(predictor.model))
    return lambda: predictor(image)["instances"].to("cpu")


def _count_operations() -> Work:
    predict = _predictor(_efpn("cpu", *_STOCK_HEADS), False)

    def count() -> int:
        with FlopCounterMode(display=False) as counter:
            predict()
        return counter.get_total_flops()

    return count


def _large_convolution(device: str) -> Work:
    kind = {"dtype": pick_dtype("auto", torch.device(device)), "device": device, "memory_format": torch.channels_last}
    x, kernel = (torch.randn(shape).to(**kind) for shape in ((1, 512, 100, 100), (512, 512, 3, 3)))  # type: ignore[call-overload]

    def convolve() -> int:
        torch.conv2d(x, kernel, padding=1)[0, 0, 0, 0].item()
        return 2 * kernel.numel() * 100 * 100

    return convolve


def _step(trainer_class: Any, cfg: CfgNode) -> Work:
    folder = tempfile.TemporaryDirectory()
    pixels, labels = mosaic(800)
    Image.fromarray(pixels).save(f"{folder.name}/mosaic.jpg")
    objects = [
        {"bbox": b, "bbox_mode": 0, "category_id": c} for b, c in zip(labels.boxes.tolist(), labels.classes.tolist())
    ]
    record = {"file_name": f"{folder.name}/mosaic.jpg", "width": 800, "height": 800, "annotations": objects}
    DatasetCatalog.register("mosaic", lambda: [record])
    MetadataCatalog.get("mosaic").thing_classes = MetadataCatalog.get("nwpu_train").thing_classes
    cfg.OUTPUT_DIR, cfg.DATALOADER.NUM_WORKERS = folder.name, 0
    if trainer_class is Trainer:
        setup_process()
    trainer = trainer_class(cfg)
    _tame(trainer.model)
    return one_step(trainer, folder)


def one_step(trainer: Any, folder: tempfile.TemporaryDirectory[str]) -> Work:
    """Reading a weight back waits for a GPU. The trainer's folder lives as long as the work does."""

    def step() -> Any:
        with EventStorage():
            trainer.run_step()
        return next(trainer.model.parameters()).cpu(), folder

    return step
