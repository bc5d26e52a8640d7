"""The oriented head: its deltas, pooling and losses, and a small model from labels to files."""

import json
from itertools import product
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data import transforms as T
from detectron2.layers import ROIAlignRotated
from detectron2.modeling import build_model
from detectron2.utils.events import EventStorage
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from support import (
    GUIDED,
    LEARNING,
    ORIENTED,
    bare_ground,
    labels,
    one_scene,
    polygon_iou,
    put,
    random_rectangles,
    rectangles,
    sample,
    tiny_config,
    turned_labels,
)

from efpn_d2 import Detector, Trainer, UserError, load_config
from efpn_d2.core.affine import Affine, Flips
from efpn_d2.core.geometry import bounds, corners
from efpn_d2.data.registry import read_registered
from efpn_d2.data.samples import TrainingSamples
from efpn_d2.formats.synthetic import synthetic_scene, write_synthetic_dataset
from efpn_d2.modeling.refining.coder import decode, encode
from efpn_d2.modeling.refining.pooler import TurnedPooler
from efpn_d2.modeling.refining.targets import Truth, match_turned, rectangle_loss

AUTO = {"EFPN.ORIENTED": "auto"}
seeds = st.integers(0, 9999)


def tensor(array):
    return torch.tensor(np.ascontiguousarray(array), dtype=torch.float32)


def truth(polygons, oriented=True, classes=0):
    count = len(polygons)
    return Truth(tensor(polygons), torch.zeros(count).long() + torch.tensor(classes), torch.full((count,), oriented))


def loss(rois, deltas, polygons, oriented=True):
    return float(rectangle_loss(tensor(rois), deltas, truth(polygons, oriented), torch.ones(7)))


@given(seeds, st.booleans())
def test_deltas_lead_back_to_the_rectangle(seed, squares):
    rois = random_rectangles(50, 30, 10, 60, seed)
    objects = random_rectangles(50, 30, *((20, 20) if squares else (4, 120)), seed + 1)
    deltas, _ = encode(tensor(rois), tensor(objects))
    assert polygon_iou(decode(tensor(rois), deltas), objects).min() > 0.995


@given(seeds, st.floats(-4, 4), st.booleans())
def test_turning_or_flipping_a_roi_with_its_object_turns_the_detection_alike(seed, angle, mirrored):
    rois, objects = (random_rectangles(20, 30, 10, 60, seed + offset) for offset in (0, 1))
    move = Flips(x=mirrored).of_points((50, 50)).then(Affine.rotation(angle, (7, 9)))
    deltas, _ = encode(tensor(rois), tensor(objects))
    torch.testing.assert_close(encode(tensor(move(rois)), tensor(move(objects)))[0], deltas, atol=1e-3, rtol=1e-3)
    assert polygon_iou(decode(tensor(move(rois)), deltas), move(objects)).min() > 0.995


@given(seeds, st.sampled_from([20, 20.01, 25, 100]))
def test_the_loss_never_jumps_as_an_object_turns(seed, length):
    rois = rectangles([0, 0, 40, 30, 0]).repeat(721, axis=0)
    objects = rectangles([[2, 1, length, 20, degrees] for degrees in np.linspace(-180, 180, 721)])
    deltas = torch.randn(7, generator=torch.Generator().manual_seed(seed)) * 0.3
    wanted, weights = encode(tensor(rois), tensor(objects))
    losses = ((deltas - wanted).abs() * weights).sum(dim=1)
    assert losses.diff().abs().max() < 0.06  # half a degree's worth
    assert losses.max() - losses.min() > 0.1  # and the angle matters, even for a square
    for start, step in product(range(4), (1, -1)):
        relisted = np.roll(objects[50:51, ::step], start, axis=1)
        assert loss(rois[:1], deltas[None], relisted) == pytest.approx(float(losses[50]), abs=1e-4)


def test_the_loss_does_not_jump_where_a_squares_long_side_changes():
    roi, deltas = rectangles([0, 0, 40, 30, 0]), torch.full((1, 7), 0.1)
    below, above = (loss(roi, deltas, rectangles([0, 0, length, 20, 30])) for length in (19.99, 20.01))
    assert below == pytest.approx(above, abs=0.01)


def test_an_upright_label_teaches_its_place_and_no_angle():
    label = corners(bounds(rectangles([0, 0, 80, 10, 30])))

    def loss_of(row, oriented):
        return loss(label, encode(tensor(label), tensor(rectangles(row)))[0], label, oriented)

    assert loss_of([0, 0, 80, 10, 30], False) < 1e-3 and loss_of([0, 0, 80, 10, -30], False) < 1e-3
    assert loss_of([9, 0, 80, 10, 30], False) > 0.1 and loss_of([0, 0, 60, 10, 30], False) > 0.1
    assert loss_of([0, 0, 80, 10, 30], True) > 1


def test_rois_are_matched_by_oriented_iou_within_their_image():
    ship, crossing, elsewhere = rectangles([[50, 50, 80, 10, 45], [50, 50, 80, 10, -45], [200, 50, 20, 20, 10]])
    objects = Truth.join(
        [truth(np.stack([ship, elsewhere]), classes=[0, -1]), truth(corners(bounds(ship[None])), oriented=False)]
    )
    rois, images = tensor([ship, crossing, elsewhere, crossing, elsewhere]), torch.tensor([0, 0, 0, 1, 1])
    matches = match_turned(rois, images, objects, torch.tensor([0, 0, 1]))
    assert matches.object.tolist() == [0, 0, -1, 2, -1]
    assert matches.iou.tolist() == pytest.approx([1, 100 / 1500, 0, 1, 0], abs=1e-5)
    assert matches.in_ignored.tolist() == [False, False, True, False, False]


@given(seeds)
def test_pooling_equals_detectron2s_rotated_roi_align(seed):
    """On a ramp, where the number of sampling points makes no difference."""
    random = np.random.default_rng(seed)
    rows = random.uniform([100, 100, 10, 10, -180], [150, 150, 120, 60, 180], (20, 5))
    image = torch.tensor(random.integers(2, size=20))
    levels = []
    for stride in (4, 8, 16):
        y, x = torch.meshgrid(*[(torch.arange(256 // stride) + 0.5) * stride] * 2, indexing="ij")
        levels.append(torch.stack([torch.stack([x, y + 1000 * n, torch.full_like(x, stride)]) for n in (0, 1)]))
    pooled = TurnedPooler(7, [4, 8, 16], canonical_size=64)(levels, tensor(rectangles(rows)), image)
    theirs = ROIAlignRotated((7, 7), 1 / 4, 2)(
        levels[0], torch.cat([image[:, None], tensor(rows * [1, 1, 1, 1, -1])], 1)
    )
    torch.testing.assert_close(pooled[:, :2], theirs[:, :2], atol=0.01, rtol=0)
    sizes = np.sqrt(rows[:, 2] * rows[:, 3])
    np.testing.assert_allclose(pooled[:, 2, 3, 3], np.select([sizes < 32, sizes < 64], [4, 8], 16), rtol=1e-4)


@pytest.mark.parametrize("generator", [{}, GUIDED, {"MODEL.PROPOSAL_GENERATOR.NAME": "RPN"}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("boxes", [[], [[10, 10, 50, 40]]], ids=["empty", "upright"])
def test_every_weight_gets_a_finite_gradient(generator, dtype, boxes):
    model = build_model(tiny_config(settings=ORIENTED | generator))
    with EventStorage(), torch.autocast("cpu", torch.bfloat16, enabled=dtype != torch.float32):
        losses = model([sample((96, 96), boxes), sample((96, 96), [])])
    sum(losses.values()).backward()
    assert all(weight.grad is not None and weight.grad.isfinite().all() for weight in model.parameters())


def test_users_augmentations_move_the_polygons():
    ship, image = rectangles([30, 40, 40, 10, 30]), put("a.png", size=(96, 96))
    dataset = one_scene(turned_labels(ship), size=(96, 96), image=image, oriented=True)
    plain = {"EFPN.CROPS.SIZE": 0, "EFPN.AUGMENT.QUARTER_TURNS": False, "INPUT.RANDOM_FLIP": "none"}
    instances = TrainingSamples(tiny_config(settings=ORIENTED | plain), dataset, [T.RandomFlip(1.0)])[0]["instances"]
    assert polygon_iou(instances.gt_polygons, rectangles([66, 40, 40, 10, -30])) > 0.999
    np.testing.assert_allclose(instances.gt_boxes.tensor, bounds(instances.gt_polygons.numpy()), atol=1e-4)
    upright = one_scene(labels([10, 10, 40, 40]), size=(96, 96), image=image)
    assert not TrainingSamples(tiny_config(settings=ORIENTED), upright)[0]["instances"].gt_oriented.any()


class WithMapper(Trainer):
    @classmethod
    def build_mapper(cls, cfg):
        return lambda item: item


@pytest.mark.parametrize(
    ("trainer", "settings", "oriented"),
    [
        (Trainer, AUTO, True),
        (Trainer, AUTO | {"DATASETS.TRAIN": "upright"}, False),
        (Trainer, AUTO | {"MODEL.ROI_HEADS.NAME": "StandardROIHeads"}, False),
        (WithMapper, AUTO, False),
        (WithMapper, ORIENTED, True),
    ],
)
def test_auto_follows_the_labels_where_the_model_can(synthetic, trainer, settings, oriented):
    put("upright/images/a.png"), put("upright/labelTxt/a.txt", "10 10 50 10 50 30 10 30 plane")
    assert trainer(tiny_config(synthetic, settings=settings | {"DATASETS.TEST": []})).cfg.EFPN.ORIENTED is oriented


def test_which_configs_are_oriented():
    names = ("Base-EFPN-lite.yaml", "DOTA/efpn_X_101_32x8d.yaml", "DOTA/efpn_X_101_32x8d_oriented.yaml")
    assert [load_config(name).EFPN.ORIENTED for name in names] == ["auto", False, True]
    with pytest.raises(UserError, match="True, False or auto"):
        tiny_config(settings={"EFPN.ORIENTED": "yes please"})
    with pytest.raises(UserError, match="AerialRCNN and AerialROIHeads"):
        tiny_config(settings=ORIENTED | {"MODEL.ROI_HEADS.NAME": "StandardROIHeads"})


@pytest.fixture(scope="module")
def car_parks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("car_parks")
    write_synthetic_dataset(folder, {"train": 40, "val": 6}, (400, 300), crowded=0.7)
    return folder


@pytest.fixture(scope="module")
def oriented_run(car_parks, trained_run, tmp_path_factory):
    """A small model that has learnt the tilted, crowded objects, with clustered anchors. It began as an upright one."""
    folder = tmp_path_factory.mktemp("oriented")
    settings = AUTO | {"EFPN.CLUSTER_ANCHORS": True, "MODEL.WEIGHTS": trained_run, "SOLVER.MAX_ITER": 300}
    Trainer(tiny_config(car_parks, folder, LEARNING | settings)).train()
    return folder


def report(run):
    (path,) = run.glob("eval/*/scores.json")
    return path.parent, json.loads(path.read_text())


def test_the_model_learns_angles(oriented_run):
    folder, scores = report(oriented_run)
    assert scores["oriented"]["mAP"] > 88 and scores["oriented"]["AP"]["vehicle"] > 80
    assert scores["oriented"]["mAP75"] > 55
    assert "Task1_storage-tank.txt" in ZipFile(folder / "Task1.zip").namelist()


@pytest.mark.slow
def test_angles_are_learnt_from_scratch_too(car_parks):
    settings = AUTO | {"EFPN.CLUSTER_ANCHORS": True, "SOLVER.MAX_ITER": 600}
    scores = Trainer(tiny_config(car_parks, settings=LEARNING | settings)).train()["oriented"]
    assert scores["mAP"] > 88 and scores["mAP75"] > 55


@pytest.mark.parametrize("format", ["dota", "coco"])
def test_predicting_and_scoring_gives_the_runs_own_scores(oriented_run, car_parks, efpn, format):
    assert efpn("predict", f"{car_parks}:val", "--model", oriented_run, "--out", "o", "--format", format)[0] == 0
    assert efpn("score", "o", car_parks, "--json", "s.json")[0] == 0
    ours, (_, runs) = json.loads(Path("s.json").read_text()), report(oriented_run)
    assert ours["AP"] == pytest.approx(runs["AP"], abs=0.5)
    assert ours["oriented"]["AP"] == pytest.approx(runs["oriented"]["AP"], abs=0.5)
    if format == "coco":
        truth = COCO()
        truth.dataset = {"info": {}, "images": [{"id": f"synthetic_val_{i}"} for i in range(6)], "categories": []}
        truth.createIndex()
        assert all(len(item["segmentation"][0]) == 8 for item in truth.loadRes("o/detections.json").anns.values())


def test_eval_only_keeps_the_model_oriented(oriented_run, efpn):
    weights = "MODEL.WEIGHTS", oriented_run, "EFPN.ORIENTED", "auto"
    status, output = efpn("train", "--config-file", "demo.yaml", "--eval-only", "OUTPUT_DIR", "again", *weights)
    assert status == 0 and report(Path("again"))[1]["oriented"] == report(oriented_run)[1]["oriented"], output
    status, output = efpn(
        "predict", put("a.png"), "--model", oriented_run, "--out", "o", "--set", "EFPN.ORIENTED", False
    )
    assert status == 1 and "its weights depend on that" in output


def test_tiles_and_mirroring_find_the_same_objects(oriented_run):
    image, objects = synthetic_scene(900, 700, np.random.default_rng(5), crowded=0.7)
    for options in ({}, {"flip": True}, {"overrides": ["EFPN.TILES.SIZE", 1024]}):
        found = Detector(oriented_run, **options)(image)
        overlap = np.array([polygon_iou(found.polygons, polygon[None]) for polygon in objects.polygons])
        hits = (overlap.max(axis=1) > 0.5).sum()
        assert found.oriented and hits > 0.75 * len(objects) and hits > 0.85 * len(found)
        along, across = found.polygons[:, 1] - found.polygons[:, 0], found.polygons[:, 3] - found.polygons[:, 0]
        assert (along[:, 0] >= 0).all() and np.abs((along * across).sum(axis=1)).max() < 0.1


def test_the_export_gives_pytorchs_rectangles(oriented_run, efpn):
    status, output = efpn("export", "--model", oriented_run, "--out", "m.onnx")
    assert status == 0, output
    image = synthetic_scene(733, 391, np.random.default_rng(3), crowded=0.7)[0]
    expected, found = Detector(oriented_run, overrides=["EFPN.PRECISION", "fp32"])(image), Detector("m.onnx")(image)
    assert len(expected) > 10 and found.names == expected.names and found.oriented
    assert polygon_iou(found.polygons, expected.polygons).min() > 0.995
    nothing = Detector("m.onnx", score=1)(bare_ground(50, 70))
    assert len(nothing) == 0 and nothing.oriented


@pytest.mark.slow
def test_guided_anchoring_trains_and_exports_oriented(car_parks, efpn):
    nothing = {"MODEL.GUIDED_ANCHORING.LOCATION_THRESHOLD": 0.99, "DATASETS.TEST": [], "SOLVER.MAX_ITER": 30}
    Trainer(tiny_config(car_parks, settings=GUIDED | ORIENTED | nothing)).train()
    status, output = efpn("export", "--model", "run", "--out", "m.onnx")
    assert status == 0, output
    for model in ("run", "m.onnx"):
        assert len(Detector(model, score=0)(bare_ground(50, 70))) == 0


def test_a_registered_datasets_outlines_are_oriented():
    ship = rectangles([50, 50, 60, 10, 30])
    item = {"bbox": bounds(ship)[0].tolist(), "bbox_mode": 0, "category_id": 0, "segmentation": [ship.ravel().tolist()]}
    DatasetCatalog.register("outlined", lambda: [{"file_name": str(put("a.png")), "annotations": [item]}])
    MetadataCatalog.get("outlined").thing_classes = ["ship"]
    try:
        (scene,) = read_registered("outlined").scenes
    finally:
        DatasetCatalog.remove("outlined"), MetadataCatalog.remove("outlined")
    assert scene.oriented and polygon_iou(scene.labels.polygons, ship) > 0.999
