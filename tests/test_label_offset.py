"""Labels that all lie the same way off their objects."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.data import transforms as T
from PIL import Image
from safetensors.torch import load_file
from support import BrightSpots, labels, one_scene, painted, scene_detector, tiny_config

from efpn_d2 import Detector, Trainer
from efpn_d2.data.contrast import keeps_its_contrast
from efpn_d2.data.samples import TrainingSamples
from efpn_d2.engine.models import load_network
from efpn_d2.images.bands import AS_STORED
from efpn_d2.images.opening import open_image
from efpn_d2.modeling.label_offset import LabelOffset, label_offset_of
from efpn_d2.tiling.grid import Tiling
from efpn_d2.weights.writing import write_model

SPOT, OFFSET = np.array([140, 150, 156, 160]), np.array([5, -3])


def scene_of(pixels, boxes, tmp_path):
    Image.fromarray(pixels).save(tmp_path / "scene.png")
    return one_scene(labels(boxes), size=pixels.shape[::-1], image=tmp_path / "scene.png", oriented=True)


@pytest.mark.parametrize("augmentations", [[], [T.RandomFlip(1.0), T.Resize((150, 120))]])
def test_taking_the_offset_off_puts_labels_on_their_objects_however_a_crop_lies(augmentations, tmp_path):
    dataset = scene_of(painted([SPOT], 300, 300), [SPOT + np.tile(OFFSET, 2)], tmp_path)
    plain = {"EFPN.AUGMENT.COLOR": 0, "EFPN.AUGMENT.GREY_INVERSION": 0, "EFPN.TILES.BACKGROUND_SHARE": 0}
    cfg = tiny_config(settings=plain | {"EFPN.CROPS.MOSAIC": 0, "EFPN.CROPS.SIZE": 128})
    samples, offset, checked = TrainingSamples(cfg, dataset, augmentations), LabelOffset(), 0
    offset.shift.data = torch.tensor(OFFSET / 10).float()
    for sample in map(samples.__getitem__, range(30)):
        (centre,) = offset(sample["instances"]).gt_boxes.get_centers().tolist()
        rows, columns = np.nonzero(sample["image"][0].numpy() > 137)
        if rows.min() > 0 and columns.min() > 0 and rows.max() < 115 and columns.max() < 115:
            assert centre == pytest.approx([columns.mean() + 0.5, rows.mean() + 0.5], abs=0.7)
            checked += 1
    assert checked > 10


@pytest.mark.slow
def test_training_learns_which_way_the_labels_lie(trained_run, synthetic, tmp_path):
    shutil.copytree(synthetic / "train", "data")
    for path in (tmp_path / "data/labelTxt").iterdir():
        rows = [line.split() for line in path.read_text().splitlines()]
        moved = [[*map(str, np.array(row[:8], float) + np.tile(OFFSET, 4)), *row[8:]] for row in rows]
        path.write_text("\n".join(map(" ".join, moved)))
    cfg, network = load_network(trained_run, {"MODEL.DEVICE": "cpu"})
    assert np.abs(label_offset_of(network)).max() < 1  # its own labels are true
    cfg.MODEL.WEIGHTS, cfg.OUTPUT_DIR, cfg.SOLVER.MAX_ITER = str(trained_run / "model.safetensors"), "run", 50
    cfg.DATASETS.TRAIN, cfg.DATASETS.TEST, cfg.SOLVER.WARMUP_ITERS = ("data",), (), 0
    before = label_offset_of(network)
    Trainer(cfg).train()
    moved_by = 10 * load_file("run/model.safetensors")["label_offset.shift"].numpy() - before
    assert moved_by[0] > 0.2 and moved_by[1] < -0.2  # Adam's 50 steps reach 0.5 at the most


@pytest.mark.parametrize("name", ["shifted.safetensors", "shifted.onnx"])
def test_prediction_adds_the_offset(name, trained_run, synthetic, efpn):
    cfg, network = load_network(trained_run, {"MODEL.DEVICE": "cpu"})
    for path, offset in (("true.safetensors", [0, 0]), ("shifted.safetensors", OFFSET)):
        network.label_offset.shift.data = torch.tensor(np.divide(offset, 10)).float()
        write_model(Path(path), cfg, network.state_dict())
    if name.endswith("onnx"):
        assert efpn("export", "--model", "shifted.safetensors", "--out", name)[0] == 0
    image, exact = synthetic / "val/images/synthetic_val_0.jpg", ["EFPN.PRECISION", "fp32"]
    true, shifted = (Detector(model, overrides=exact)(image).boxes for model in ("true.safetensors", name))
    assert len(true) > 2
    np.testing.assert_allclose(shifted, (true + np.tile(OFFSET, 2)).clip(0, [400, 300] * 2), atol=0.05)


def test_a_shifted_box_stays_in_its_image():
    model = BrightSpots()
    model.label_offset = (-2.0, 1.5)
    found = scene_detector(model, Tiling(64, 16))(open_image(painted([[1, 40, 11, 49]], 100, 50))).detections
    assert found.boxes.tolist() == [[0, 41.5, 9, 50]]


@pytest.mark.parametrize(("dark", "kept"), [(0, True), (2, False), (4, True)])
def test_objects_of_both_contrasts_are_told_from_those_of_one(dark, kept, tmp_path):
    boxes = np.array([[x, 20, x + 12, 30] for x in (20, 70, 120, 170)])
    pixels = np.full((60, 220), 120, np.uint8)
    for index, (x0, y0, x1, y1) in enumerate(boxes):
        pixels[y0:y1, x0:x1] = 30 if index < dark else 220
    assert keeps_its_contrast(scene_of(pixels, boxes, tmp_path), AS_STORED) is kept
