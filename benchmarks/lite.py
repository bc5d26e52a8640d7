"""The default lite model against SAHI and Ultralytics, and Guided Anchoring against the plain RPN."""

import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from detectron2.engine import DefaultPredictor
from PIL import Image

from benchmarks.inputs import mosaic
from benchmarks.measuring import Row, Setting, Work, in_turns, measure
from efpn_d2 import Detector, setup_process
from efpn_d2.engine.models import load_network
from efpn_d2.formats.catalog import open_dataset
from efpn_d2.modeling.hardware import autocast, pick_dtype, precision_name

# Five of these span 4,000 px exactly, so both tools cut the same 25 tiles.
_TILE, _OVERLAP = 960, 200


def rows(setting: Setting) -> Iterator[Row]:
    model, device, scene = setting.model, setting.device, setting.scratch / "scene.jpg"
    Image.fromarray(mosaic(4000)[0]).save(scene, quality=95)
    sahi = [(_sahi_scene, model, device, scene, mixed) for mixed in (False, True)]
    ours, as_shipped, fastest = in_turns((_our_scene, model, device, scene), *sahi)
    yield Row("4,000² scene, lite model, file to results", "SAHI with DefaultPredictor", ours, as_shipped)
    yield Row("", "SAHI in mixed precision, channels-last", ours, fastest)

    yield from _against_yolo("Lite model, 800 px", setting)
    if device == "cpu":
        with patch.dict(os.environ, OMP_NUM_THREADS="1"):
            yield from _against_yolo("The same, on one core", setting)
        if "cpuid_fault" in Path("/proc/cpuinfo").read_text():
            library, source = setting.scratch / "avx2_only.so", Path(__file__).with_name("avx2_only.c")
            subprocess.run(["cc", "-shared", "-fPIC", "-O2", source, "-o", library], check=True)
            with patch.dict(os.environ, LD_PRELOAD=str(library)):
                yield from _against_yolo("The same, held to AVX2", setting)
    if setting.guided_model:
        models = ((predict_each_image, path, device, "nwpu_val") for path in (setting.guided_model, model))
        yield Row("Guided Anchoring, 130 val images", "the plain RPN", *in_turns(*models, rounds=2))


def _against_yolo(work: str, setting: Setting) -> Iterator[Row]:
    model, device = setting.model, setting.device
    others: dict[str, tuple[Any, ...]] = {"YOLO26s predict": (_yolo_image, device)}
    if device == "cpu":
        network = setting.scratch / "yolo26s.onnx"
        if not network.exists():
            measure(_export_yolo, network, repeats=1, warm_ups=0)
        others["YOLO26s through OpenVINO, network only"] = _yolo_in_openvino, network, False
        others["That in int8"] = _yolo_in_openvino, network, True
        others["Ours in PyTorch"] = _one_image, model, device, True
    ours, *theirs = in_turns((_one_image, model, device, False), *others.values(), rounds=10, repeats=4)
    for against, cost in zip(others, theirs):
        yield Row(work, against, ours, cost)


def _our_scene(model: Path, device: str, scene: Path) -> Work:
    setup_process()
    tiling = ["EFPN.TILES.SIZE", _TILE, "EFPN.TILES.OVERLAP", _OVERLAP]
    detector = Detector(model, score=0.5, device=device, scales=[1], overrides=tiling)
    return lambda: f"{len(detector(scene))} boxes"


def _sahi_scene(model: Path, device: str, scene: Path, mixed: bool) -> Work:
    from sahi.models.detectron2 import Detectron2DetectionModel
    from sahi.predict import get_sliced_prediction

    cfg, network = load_network(model, {"MODEL.DEVICE": device})
    cfg.INPUT.MIN_SIZE_TEST = cfg.INPUT.MAX_SIZE_TEST = _TILE
    cfg.MODEL.WEIGHTS = ""
    predictor, dtype = DefaultPredictor(cfg), pick_dtype("auto" if mixed else "fp32", torch.device(device))
    predictor.model.load_state_dict(network.state_dict())
    if mixed:
        predictor.model.to(memory_format=torch.channels_last)
    names = {str(index): name for index, name in enumerate(cfg.EFPN.CLASSES)}
    wrapped = Detectron2DetectionModel(confidence_threshold=0.5, category_mapping=names, load_at_init=False)
    wrapped.model = predictor
    slicing = (_TILE, _TILE, (_OVERLAP + 0.5) / _TILE, (_OVERLAP + 0.5) / _TILE)

    def predict() -> str:
        with autocast(torch.device(device), dtype):
            result = get_sliced_prediction(str(scene), wrapped, *slicing, perform_standard_pred=False, verbose=0)
        return f"{len(result.object_prediction_list)} boxes"

    return predict


def _one_image(model: Path, device: str, in_pytorch: bool) -> Work:
    setup_process()
    detector = Detector(model, device=device, scales=[1], overrides=_in_pytorch(device) if in_pytorch else [])
    image = mosaic(800)[0]

    def predict() -> str:
        detector(image)
        return detector.runs_on

    return predict


def _in_pytorch(device: str) -> list[str]:
    return ["EFPN.PRECISION", precision_name(pick_dtype("auto", torch.device(device)))]


def _yolo() -> Any:
    """Untrained: with no NMS, its time does not depend on its weights."""
    os.environ["YOLO_OFFLINE"] = "1"
    from ultralytics import YOLO

    return YOLO("yolo26s.yaml")


def _yolo_image(device: str) -> Work:
    threads, model, image = torch.get_num_threads(), _yolo(), mosaic(800)[0]

    def predict() -> None:
        torch.set_num_threads(threads)  # it would choose a number of its own
        model.predict(image, imgsz=800, device=device, verbose=False)

    return predict


def _export_yolo(path: Path) -> Work:
    network = _yolo().model.fuse().eval()
    network.model[-1].export, network.model[-1].format = True, "openvino"
    return lambda: torch.onnx.export(network, (torch.rand(1, 3, 800, 800),), path, opset_version=17, dynamo=False)


def _yolo_in_openvino(network: Path, int8: bool) -> Work:
    os.environ["CI"] = "true"  # which turns its telemetry off
    import nncf
    import openvino

    pixels, core = mosaic(800)[0].transpose(2, 0, 1)[None].astype(np.float32, order="C") / 255, openvino.Core()
    graph = core.read_model(network)
    if int8:
        graph = nncf.quantize(graph, nncf.Dataset([pixels]), preset=nncf.QuantizationPreset.MIXED, subset_size=1)
    compiled = core.compile_model(graph, "CPU", {"INFERENCE_NUM_THREADS": torch.get_num_threads()})
    request, floats = compiled.create_infer_request(), compiled.get_property("INFERENCE_PRECISION_HINT")

    def predict() -> str:
        request.infer([pixels], share_inputs=True)
        return "int8" if int8 else floats.get_type_name()

    return predict


def predict_each_image(model: Path, device: str, dataset: str) -> Work:
    """In PyTorch, since not every model passes its check in int8."""
    setup_process()
    detector: Any = Detector(model, device=device, overrides=_in_pytorch(device))
    images = [np.array(Image.open(str(scene.image))) for scene in open_dataset(dataset, "val").scenes]
    return lambda: [detector(image) for image in images]
