"""The trained lite model against SAHI and Ultralytics, and Guided Anchoring against the plain RPN."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.engine import DefaultPredictor
from PIL import Image

from benchmarks.inputs import mosaic
from benchmarks.measuring import Row, Setting, Work, measure
from efpn_d2 import Detector, setup_process
from efpn_d2.engine.models import load_network
from efpn_d2.formats.catalog import open_dataset

# Five of these span 4,000 px exactly, so both tools cut the same 25 tiles.
_TILE, _OVERLAP = 960, 200


def rows(setting: Setting) -> Iterator[Row]:
    model, device, scene = setting.model, setting.device, setting.scratch / "scene.jpg"
    Image.fromarray(mosaic(4000)[0]).save(scene, quality=95)
    ours, theirs = (measure(tool, model, device, scene, repeats=2) for tool in (_our_scene, _sahi_scene))
    yield Row("4,000² scene, lite model, file to results", "SAHI with DefaultPredictor", ours, theirs)
    ours, theirs = measure(predict_one_image, model, device, repeats=20), measure(_yolo_image, device, repeats=20)
    yield Row("Lite model, 800 px", "YOLO26s predict", ours, theirs)
    if setting.guided_model:
        guided, plain = (
            measure(predict_each_image, path, device, "nwpu_val", repeats=2) for path in (setting.guided_model, model)
        )
        yield Row("Guided Anchoring, 130 val images", "the plain RPN", guided, plain)


def _our_scene(model: Path, device: str, scene: Path) -> Work:
    setup_process()
    tiling = ["EFPN.TILES.SIZE", _TILE, "EFPN.TILES.OVERLAP", _OVERLAP]
    detector = Detector(model, device=device, scales=[1], overrides=tiling)
    return lambda: f"{len(detector(scene))} boxes"


def _sahi_scene(model: Path, device: str, scene: Path) -> Work:
    from sahi.models.detectron2 import Detectron2DetectionModel
    from sahi.predict import get_sliced_prediction

    cfg, network = load_network(model, {"MODEL.DEVICE": device})
    cfg.INPUT.MIN_SIZE_TEST = cfg.INPUT.MAX_SIZE_TEST = _TILE
    cfg.MODEL.WEIGHTS = ""
    predictor = DefaultPredictor(cfg)
    predictor.model.load_state_dict(network.state_dict())
    names = {str(index): name for index, name in enumerate(cfg.EFPN.CLASSES)}
    wrapped = Detectron2DetectionModel(confidence_threshold=0.5, category_mapping=names, load_at_init=False)
    wrapped.model = predictor
    slicing = (_TILE, _TILE, (_OVERLAP + 0.5) / _TILE, (_OVERLAP + 0.5) / _TILE)

    def predict() -> str:
        result = get_sliced_prediction(str(scene), wrapped, *slicing, perform_standard_pred=False, verbose=0)
        return f"{len(result.object_prediction_list)} boxes"

    return predict


def predict_one_image(model: Path, device: str) -> Work:
    setup_process()
    detector, image = Detector(model, device=device, scales=[1]), mosaic(800)[0]
    return lambda: detector(image)


def _yolo_image(device: str) -> Work:
    from ultralytics import YOLO

    model, image = YOLO("yolo26s.yaml"), mosaic(800)[0]  # untrained: with no NMS, its time does not depend on weights
    return lambda: model.predict(image, imgsz=800, device=device, verbose=False)


def predict_each_image(model: Path, device: str, dataset: str) -> Work:
    setup_process()
    detector: Any = Detector(model, device=device)
    images = [np.array(Image.open(str(scene.image))) for scene in open_dataset(dataset, "val").scenes]
    return lambda: [detector(image) for image in images]
