"""Fitting the working scales to the sizes of the training objects."""

import json
import shutil
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from support import iou, labels, one_scene, put, tiny_config, tiny_options

from efpn_d2 import Detector, Trainer, UserError, load_config
from efpn_d2.core.geometry import sides
from efpn_d2.data.sampling import build_view_sampler
from efpn_d2.data.scales import settle_scales

LITE = load_config("Base-EFPN-lite.yaml")
FITTED = {"EFPN.TEST.SCALES": [], "EFPN.CROPS.ZOOM": []}


def squares(*classes):
    """One scene with a class for each list of sides, its objects far apart."""
    lengths = np.concatenate(classes)
    starts = 10_000 * np.arange(1, len(lengths) + 1)
    boxes = np.column_stack([starts, starts, starts + lengths, starts + lengths])
    truth = labels(boxes, np.repeat(np.arange(len(classes)), [len(own) for own in classes]))
    return one_scene(truth, tuple("abcdef"[: len(classes)]), (int(starts[-1]) + 10_000,) * 2)


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        ([[8], [100]], [1.0]),  # never enlarged
        ([[100]], [1.0]),  # nor shrunk without need
        ([[960]], [0.2]),  # 192 / 960
        ([[80], [1000]], [0.25]),  # 20 / 80
        ([[600] * 500, [40]], [0.5]),  # a rare class counts
        ([[384] * 50 + [1, 9000]], [0.5]),  # a stray label does not
        ([[20], [640]], [1.0, 0.3]),  # 192 / 640
        ([[20], [1920]], [1.0, 0.32, 0.1]),
    ],
)
def test_scales_by_hand(classes, expected):
    assert settle_scales(LITE, squares(*classes)).test == expected


@given(st.lists(st.integers(20, 5000), min_size=1, max_size=6))
def test_every_class_has_a_scale_at_which_it_is_neither_tiny_nor_too_large(lengths):
    scales = settle_scales(LITE, squares(*([length] for length in lengths))).test
    assert all(any(19 <= length * scale <= 336 for scale in scales) for length in lengths)
    assert all(1 < fine / coarse < 4.4 for fine, coarse in pairwise(scales))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ([], ([0.3], [0.21, 0.42])),
        (["EFPN.TEST.SCALES", [0.25, 0.5]], ([0.25, 0.5], [0.35, 0.7])),
        (["EFPN.CROPS.ZOOM", [0.2, 0.8]], ([0.4], [0.2, 0.8])),
        (["EFPN.CROPS.SIZE", 0], ([1.0], [0.7, 1.4])),
    ],
)
def test_the_users_own_values_win(settings, expected):
    assert settle_scales(load_config("Base-EFPN-lite.yaml", settings), squares([640])) == expected


def test_each_object_trains_around_the_scale_that_will_find_it():
    cfg = load_config("Base-EFPN-lite.yaml", ["EFPN.AUGMENT.ROTATION", 0, "EFPN.TILES.BACKGROUND_SHARE", 0])
    views = build_view_sampler(cfg, squares([20], [640]))
    boxes, _, classes, _ = map(np.concatenate, zip(*(views[index].targets(0.7) for index in range(300))))
    for label, at_test in enumerate((20, 192)):
        lengths = sides(boxes[classes == label])
        assert 0.69 < lengths.min() / at_test < 0.75 and 1.25 < lengths.max() / at_test < 1.41


def test_objects_far_larger_than_a_crop_are_found_with_no_settings(efpn):
    random = np.random.default_rng(0)
    for index in range(10):
        image, (x, y) = Image.new("RGB", (900, 900), "gray"), random.integers(50, 450, 2).tolist()
        ImageDraw.Draw(image).ellipse((x, y, x + 399, y + 399), "white")
        split = "val" if index < 3 else "train"
        image.save(put(f"d/{split}/images/{index}.jpg"))
        put(f"d/{split}/labelTxt/{index}.txt", f"{x} {y} {x + 400} {y} {x + 400} {y + 400} {x} {y + 400} dome")
    assert Trainer(tiny_config("d", settings=FITTED | {"SOLVER.MAX_ITER": 120})).train()["bbox"]["mAP"] > 90
    assert iou(Detector("run")("d/train/images/9.jpg").boxes[:1], np.array([[x, y, x + 400, y + 400]])) > 0.6

    # Evaluation takes the scales from the weights, whatever training data the config now names.
    options = tiny_options("d", "out", FITTED | {"MODEL.WEIGHTS": "run", "DATASETS.TRAIN": []})
    assert efpn("train", "--config-file", "demo.yaml", "--eval-only", *options)[0] == 0
    assert json.loads(Path("out/eval/d/scores.json").read_text())["mAP"] > 90
    with pytest.raises(UserError, match="SCALES is empty"):
        Detector("run", scales=[])


def test_testing_with_the_config_as_written_uses_the_classes_and_scales_of_training(trained_run, synthetic):
    shutil.copytree(synthetic, "d")
    for path in Path("d/val/labelTxt").iterdir():
        path.write_text("\n".join(line for line in path.read_text().splitlines() if "plane" not in line))
    cfg = tiny_config("d", settings={"EFPN.TEST.SCALES": [], "MODEL.WEIGHTS": trained_run / "model.safetensors"})
    cfg.MODEL.ANCHOR_GENERATOR = load_config(trained_run / "config.yaml").MODEL.ANCHOR_GENERATOR
    trainer = Trainer(cfg)
    trainer.resume_or_load(resume=False)
    as_written, completed = (Trainer.test(config, trainer.model)["bbox"]["mAP"] for config in (cfg, trainer.cfg))
    assert as_written == completed > 85
