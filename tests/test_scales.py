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
from support import BrightSpots, iou, labels, one_scene, painted, put, scene_detector, tiny_config, tiny_options

from efpn_d2 import Detector, Trainer, UserError, load_config
from efpn_d2.core.geometry import sides
from efpn_d2.core.scene import CUT
from efpn_d2.core.settings import flatten
from efpn_d2.data.sampling import build_view_sampler
from efpn_d2.data.scales import settle_scales
from efpn_d2.data.schedule import steps_for
from efpn_d2.data.view import View
from efpn_d2.images.opening import open_image
from efpn_d2.inference.settings import ModelSettings
from efpn_d2.tiling.grid import Tiling
from efpn_d2.tiling.size_ranges import SizeRange, size_ranges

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
        ([[8], [100]], [2.0]),  # 16 / 8
        ([[2]], [4.0]),  # and no more
        ([[12.5], [100]], [1.4]),  # and no less
        ([[13], [100]], [1.0]),  # not enlarged for little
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
    cfg.EFPN.CROPS.MOSAIC = 0.0
    views = build_view_sampler(cfg, squares([20], [640]))
    boxes, _, classes, *_ = map(np.concatenate, zip(*(views[index].targets(0.7) for index in range(300))))
    for label, at_test in enumerate((20, 192)):
        lengths = sides(boxes[classes == label])
        assert 0.69 < lengths.min() / at_test < 0.75 and 1.25 < lengths.max() / at_test < 1.41


def test_size_ranges_by_hand():
    handover = 0.31 * 256 / (2 * 0.5) ** 0.5
    assert size_ranges([0.5, 2], 256) == {2: (0, handover * 1.25), 0.5: (handover / 1.25, np.inf)}
    assert size_ranges([0.7], 256) == {0.7: (0, np.inf)}


@given(st.lists(st.floats(0.01, 16), min_size=1, max_size=5), st.floats(0, 1e5))
def test_some_scale_answers_for_every_length(scales, length):
    assert any(sizes.holds(np.array(length)) for sizes in size_ranges(scales, 256).values())


@pytest.mark.parametrize(("kept", "expected"), [(2.0, [10]), (0.5, [200])])
def test_each_scale_reports_only_its_own_sizes(kept, expected):
    image = open_image(painted([[20, 20, 30, 30], [100, 100, 300, 300]], 400, 400))
    detector = scene_detector(BrightSpots(), Tiling(), scales=(kept,), size_ranges=size_ranges([2.0, 0.5], 256))
    assert sides(detector(image).detections.boxes)[:, 0].tolist() == expected


def test_only_fitted_scales_share_out_the_sizes():
    def ranges(scales):
        changes = {"EFPN.TEST.FITTED_SCALES": [2.0, 0.5], "EFPN.TEST.SCALES": scales}
        return ModelSettings.from_config(flatten(LITE) | changes).size_ranges

    assert set(ranges([0.5, 2])) == {2, 0.5} and ranges([2]) == ranges([2, 1, 0.5]) == {}


def test_a_scale_ignores_smaller_objects_and_takes_parts_of_far_larger_ones_for_background():
    truth = labels([[0, 0, 10, 10], [20, 0, 60, 40], [90, 0, 150, 40], [50, 50, 400, 400], [0, 50, 40, 400]])
    truth.difficulty[4] = CUT
    found = View(one_scene(truth).scenes[0], (0, 0, 100, 100), (100, 100), sizes=SizeRange(20, 80)).targets(0.7)
    assert found.boxes[:, :2].tolist() == [[0, 0], [20, 0], [90, 0], [0, 50]]
    assert found.ignored.tolist() == [True, False, True, True]


def test_the_schedule_grows_with_the_root_of_the_objects():
    assert [steps_for(squares([10] * count), 1000) for count in (1, 5000, 20_000, 45_000)] == [1000, 1000, 2000, 3000]


@pytest.mark.slow
def test_objects_far_larger_than_a_crop_are_found_with_no_settings(efpn):
    random = np.random.default_rng(0)
    for index in range(10):
        image, (x, y) = Image.new("RGB", (900, 900), "gray"), random.integers(50, 450, 2).tolist()
        ImageDraw.Draw(image).ellipse((x, y, x + 399, y + 399), "white")
        split = "val" if index < 3 else "train"
        image.save(put(f"d/{split}/images/{index}.jpg"))
        put(f"d/{split}/labelTxt/{index}.txt", f"{x} {y} {x + 400} {y} {x + 400} {y + 400} {x} {y + 400} dome")
    assert Trainer(tiny_config("d", settings=FITTED | {"SOLVER.MAX_ITER": 160})).train()["bbox"]["mAP"] > 90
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
