"""Train Ultralytics' YOLOv5nu on one core for a given time, and score it on val as we score ours."""

import argparse
import os
import shutil
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import yaml
from safetensors.torch import load_file

from benchmarks.training import SETS, splits_of
from efpn_d2.core.dataset import Dataset
from efpn_d2.core.detections import Detections
from efpn_d2.core.files import json_text, make_folder, read_yaml, write_text
from efpn_d2.core.geometry import corners
from efpn_d2.core.scene import Scene
from efpn_d2.evaluation.scoring import score
from efpn_d2.formats.catalog import open_dataset
from efpn_d2.formats.yolo import label_text

_LARGEST_SIDE = 800
_HEAD_PREFIX = "model.24."  # COCO's head has other classes and another design
# Its defaults suit batches of 64 and hundreds of epochs. These learn far more in minutes.
_RECIPE = {"batch": 4, "nbs": 4, "optimizer": "AdamW", "lr0": 0.001, "momentum": 0.9, "flipud": 0.5}
_RECIPE |= {"warmup_epochs": 1, "warmup_bias_lr": 0.0, "close_mosaic": 2}
_ONLY_TRAINING = {"device": "cpu", "workers": 0, "cache": "ram", "val": False, "plots": False}


def write_dataset(folder: Path, dataset: Dataset) -> Path:
    """In YOLO's layout, with links for the images."""
    make_folder(folder / "images")
    for scene in dataset.scenes:
        assert scene.image is not None
        (folder / "images" / scene.image.name).symlink_to(scene.image.resolve())
        labels = scene.labels.whole
        shapes = labels.polygons if dataset.oriented else corners(labels.boxes)
        text = label_text(shapes, labels.classes, (scene.width, scene.height), dataset.oriented)
        write_text(folder / "labels" / f"{scene.image.stem}.txt", text)
    # It insists on validating at the end, which one image makes brief.
    write_text(folder / "val.txt", str(min((folder / "images").iterdir())))
    layout = {"path": str(folder), "train": "images", "val": "val.txt", "names": list(dataset.classes)}
    write_text(folder / "data.yaml", yaml.safe_dump(layout))
    return folder / "data.yaml"


def build_peer(folder: Path, oriented: bool, weights: Path) -> Any:
    import ultralytics

    design = read_yaml(Path(ultralytics.__file__).parent / "cfg/models/v5/yolov5.yaml")
    if oriented:
        inputs, repeats, *_ = design["head"].pop()
        design["head"].append([inputs, repeats, "OBB", ["nc", 1]])
    write_text(folder / "yolov5n.yaml", yaml.safe_dump(design))  # the name picks the size
    body = {name: value for name, value in load_file(weights).items() if not name.startswith(_HEAD_PREFIX)}

    def load_body(trainer: Any) -> None:
        torch.set_num_threads(1)
        for network in (trainer.model, trainer.ema.ema):
            network.load_state_dict(network.state_dict() | body)

    peer = ultralytics.YOLO(folder / "yolov5n.yaml", task="obb" if oriented else "detect")
    peer.add_callback("on_train_start", load_body)
    return peer


def detect(peer: Any, scene: Scene, side: int) -> Detections:
    (result,) = peer.predict(scene.image, imgsz=side, conf=0.001, max_det=1000, device="cpu", verbose=False)
    found = result.boxes if result.obb is None else result.obb
    scores, classes = found.conf.double().numpy(), found.cls.long().numpy()
    if result.obb is None:
        return Detections.from_boxes(found.xyxy.double().numpy(), scores, classes)
    return Detections(found.xyxyxyxy.double().numpy(), scores, classes, oriented=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.yolo_peer", description=__doc__)
    parser.add_argument("dataset", choices=SETS)
    parser.add_argument("minutes", type=float)
    parser.add_argument("weights", type=Path, help="COCO YOLOv5n as safetensors")
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    os.environ["YOLO_OFFLINE"] = "1"

    splits, work = splits_of(args.dataset), args.out.absolute() / "work"
    shutil.rmtree(work, ignore_errors=True)  # a run that is held to a time cannot resume
    train = open_dataset(splits.train)
    val = open_dataset(splits.val).with_classes(train.classes)
    typical_side = np.median([max(scene.width, scene.height) for scene in train.scenes])
    side = min(32 * round(typical_side / 32), _LARGEST_SIDE)
    data, peer = write_dataset(work, train), build_peer(work, train.oriented, args.weights)
    # Its time is the processor's, as ours is, so that other work on the machine takes none from it.
    with patch("ultralytics.engine.trainer.time", SimpleNamespace(time=time.process_time)):
        peer.train(data=data, time=args.minutes / 60, imgsz=side, project=work, **_RECIPE, **_ONLY_TRAINING)
    scores = score(val, {scene.name: detect(peer, scene, side) for scene in val.scenes})
    write_text(args.out / "eval/val/scores.json", json_text(scores.as_json(), indent=1))


if __name__ == "__main__":
    main()
