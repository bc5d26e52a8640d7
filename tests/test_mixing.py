"""A mix file makes one dataset of several."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import shapely
import yaml
from PIL import Image
from support import (
    contents,
    detections,
    painted,
    put,
    rectangles,
    tiny_config,
    turned_detections,
)

from efpn_d2 import Trainer, UserError
from efpn_d2.core.areas import area_of
from efpn_d2.core.files import fingerprint
from efpn_d2.data.datasets import training_data
from efpn_d2.data.identity import scene_digests
from efpn_d2.data.sampling import build_view_sampler
from efpn_d2.evaluation.scoring import score
from efpn_d2.evaluation.thresholds import JudgedDetections
from efpn_d2.formats.catalog import open_dataset
from efpn_d2.images.cache import SceneImages

CAR, BOAT, POOL = [10, 10, 30, 20], [50, 40, 90, 60], [100, 10, 140, 50]


def put_scene(folder, name, **objects):
    put(f"{folder}/images/{name}.png")
    lines = [f"{x0} {y0} {x1} {y0} {x1} {y1} {x0} {y1} {label}" for label, (x0, y0, x1, y1) in objects.items()]
    put(f"{folder}/labelTxt/{name}.txt", "\n".join(lines))


def mix(path="mix.yaml", **content):
    usual = {"efpn_mix": 1, "classes": ["vehicle", "ship"], "rename": {"Car": "vehicle", "boat": "Ship"}}
    return str(put(path, yaml.safe_dump(usual | content)))


def labelled(spec):
    return {scene.name.partition("/")[2]: scene.labelled_classes for scene in open_dataset(spec).scenes}


@pytest.fixture(autouse=True)
def datasets(isolated):
    put_scene("roads/train", "r1", car=CAR), put_scene("roads/train", "r2"), put_scene("roads/val", "r3", car=CAR)
    put_scene("port", "p1", boat=BOAT, pool=POOL), put_scene("port", "p2", boat=BOAT, car=CAR)
    put("fields/f1.png"), put("fields/f2.png")


def test_classes_are_mapped_to_one_list_and_each_split_takes_its_own():
    spec = mix(train=["roads", {"dataset": "port", "labels": ["ship", "vehicle"]}], val="roads")
    assert contents(spec, "train") == {
        "train1-roads/r1": [("vehicle", CAR)],
        "train1-roads/r2": [],
        "train2-port/p1": [("ship", BOAT)],
        "train2-port/p2": [("ship", BOAT), ("vehicle", CAR)],
    }
    assert contents(f"{spec}:val") == {"val1-roads/r3": [("vehicle", CAR)]}
    assert "objects of other classes left out: 1" in open_dataset(spec).summary()


def test_each_scene_knows_which_classes_were_labelled_in_it():
    port = {"dataset": "port", "labels": "ship", "labels_where_present": "vehicle"}
    spec = mix(train=["roads", port, {"dataset": "fields", "labels": "all", "except": "F2"}])
    assert labelled(spec) == {"r1": {"vehicle"}, "r2": {"vehicle"}, "p1": {"ship"}, "p2": None, "f1": None}


def test_a_mix_beside_another_dataset_says_nothing_of_that_ones_classes():
    spec = mix(train=["roads", {"dataset": "fields", "labels": "all", "scenes": "f1"}])
    scenes = training_data(tiny_config(settings={"DATASETS.TRAIN": [spec, "port"], "DATASETS.TEST": []})).scenes
    assert [scene.labelled_classes for scene in scenes[1:4]] == [
        {"vehicle"},
        {"vehicle", "ship"},
        {"boat", "car", "pool"},
    ]


def test_paths_are_beside_the_file_or_else_with_the_published_datasets(monkeypatch, tmp_path):
    put_scene("elsewhere/roads", "near", car=CAR)
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    spec = mix("elsewhere/mix.yaml", train=["roads", {"dataset": "port", "scenes": "p2"}])
    assert list(labelled(spec)) == ["near", "p2"]


def test_a_shift_moves_labels_onto_their_objects():
    spec = mix(train=[{"dataset": "roads", "scenes": "r1", "shift": [1, -0.5]}])
    assert contents(spec) == {"train1-roads/r1": [("vehicle", [11, 9.5, 31, 19.5])]}


def test_the_two_sides_of_a_holdout_share_no_ground():
    put("lot/images/lot.png", size=(600, 600))
    cars = rectangles([[x, y, 16, 8, 0] for x in range(15, 600, 30) for y in range(15, 600, 30)])
    put("lot/labelTxt/lot.txt", "\n".join(" ".join(map(str, [*car.ravel(), "car"])) for car in cars))
    spec = mix(train={"dataset": "lot", "hold_out": "train"}, test={"dataset": "lot", "hold_out": "val"})
    (train,), (test,) = (open_dataset(spec, split).scenes for split in ("train", "test"))
    assert shapely.intersection(train.area, test.area).area == 0
    assert len(train.labels) + len(test.labels) == 400 and 80 <= len(test.labels) <= 120


def sampler(**settings):
    cfg = tiny_config("mix.yaml", settings={"DATASETS.TEST": [], "EFPN.CROPS.ZOOM": [1, 1]} | settings)
    return build_view_sampler(cfg, training_data(cfg))


def test_entries_come_up_by_their_weights_and_a_mosaic_keeps_to_one():
    mix(train=[{"dataset": "roads", "weight": 3}, {"dataset": "fields", "labels": "all"}])
    views = sampler(**{"EFPN.CROPS.MOSAIC": 1})
    sources = Counter(frozenset(cell.scene.source.name for cell in views[index].cells) for index in range(400))
    assert set(sources) == {frozenset(["train1-roads"]), frozenset(["train2-fields"])}
    assert sources[frozenset(["train1-roads"])] == pytest.approx(300, abs=25)


def test_an_entrys_zoom_resizes_its_objects_and_their_labels_alike():
    Image.fromarray(painted([CAR], 200, 100)).save("roads/train/images/r1.png")
    mix(train={"dataset": "roads", "zoom": [0.5, 3]})
    plain = {"EFPN.CROPS.MOSAIC": 0, "EFPN.TILES.BACKGROUND_SHARE": 0, "EFPN.AUGMENT.ROTATION": 0}
    views, lengths = sampler(**plain), []
    for index in range(60):
        (box,), bright = views[index].targets(0.7).boxes, views[index].pixels(SceneImages())[..., 0] > 137
        assert bright.sum() == pytest.approx(np.prod(box[2:] - box[:2]), rel=0.25)
        lengths.append(max(box[2:] - box[:2]))
    assert 9.5 < min(lengths) < 12 and 50 < max(lengths) < 61


def test_an_object_goes_to_the_scale_that_suits_its_zoomed_size():
    """For crops of 96 px, scales 1 and 0.25 hand over at 60 px. The car is 20 px long."""
    scales = {"EFPN.TEST.SCALES": [1, 0.25], "EFPN.TEST.FITTED_SCALES": [1, 0.25]}
    plain = {"EFPN.CROPS.MOSAIC": 0, "EFPN.TILES.BACKGROUND_SHARE": 0, "EFPN.AUGMENT.ROTATION": 0}
    for zoom, shown in ((2, 40), (6, 30)):
        mix(train={"dataset": "roads", "zoom": zoom})
        targets = sampler(**scales, **plain)[0].targets(0.7)
        assert np.ptp(targets.polygons[0], axis=0).max() == pytest.approx(shown, abs=1) and not targets.ignored[0]


def test_a_run_does_not_resume_with_other_weights():
    digests = [scene_digests(open_dataset(mix(train={"dataset": "roads", "weight": weight}))) for weight in (1, 1.0, 2)]
    assert digests[0] == digests[1] != digests[2]


def test_a_class_that_a_scene_does_not_label_is_not_judged_there():
    dataset = open_dataset(mix(val=["roads", {"dataset": "port", "scenes": "p1", "labels": "ship"}]))
    found = {
        "val1-roads/r3": detections([CAR, POOL], [0.6, 0.9], [0, 1]),
        "val2-port/p1": detections([BOAT, CAR, POOL], [0.6, 0.9, 0.9], [1, 0, 1]),
    }
    assert score(dataset, found).ap == pytest.approx({"vehicle": 100, "ship": 50})


def test_upright_labels_do_not_judge_an_angle_beside_oriented_ones():
    tilted = rectangles([100, 50, 80, 10, 45])
    (x0, y0), (x1, y1) = tilted[0].min(axis=0), tilted[0].max(axis=0)
    put_scene("level", "a", car=[x0, y0, x1, y1])
    put("turned/images/b.png"), put("turned/labelTxt/b.txt", " ".join(map(str, [*tilted.ravel(), "boat"])))
    crossed = rectangles([100, 50, 80, 10, -45])
    found = {"val1-level/a": turned_detections(crossed), "val2-turned/b": turned_detections(crossed, classes=1)}
    tally = JudgedDetections(open_dataset(mix(val=["level", "turned"])), found, "voc").tally(np.array([0.5, 0.5]))
    assert tally.hits.sum(axis=0).tolist() == [1, 0]


def test_a_mix_trains_predicts_and_scores(efpn):
    port = {"dataset": "port", "labels": "ship"}
    spec = mix(train=["roads", port, {"dataset": "fields", "labels": "all"}], val=["roads", port])
    trainer = Trainer(tiny_config(spec))
    trainer.train()
    assert trainer.cfg.EFPN.CLASSES == ["vehicle", "ship"] and len(trainer.cfg.EFPN.TEST.THRESHOLDS) == 2
    assert efpn("predict", f"{spec}:val", "--model", "run", "--format", "dota", "--out", "found")[0] == 0
    assert efpn("score", "found", spec, "--json", "scores.json")[0] == 0
    assert json.loads(Path("scores.json").read_text())["objects"] == {"vehicle": 1, "ship": 2}
    status, output = efpn("predict", spec, "--model", "run", "--out", "all")
    assert status == 1 and "one split at a time" in output


@pytest.mark.parametrize("command", [("convert", "--format", "coco"), ("tile",)])
def test_no_format_can_record_that_a_class_was_not_labelled(command, efpn):
    status, output = efpn(command[0], mix(train="roads"), *command[1:], "--out", "copy")
    assert status == 1 and "do not label every class" in output


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"efpn_mix": 2, "train": "roads"}, "upgrade"),
        ({}, "a list of datasets"),
        ({"trian": "roads"}, "no key trian. Did you mean train"),
        ({"train": "roads", "rename": {"car": "vehicel"}}, "rename: vehicel is not one of `classes`. Did you mean"),
        ({"train": "roads", "rename": ["car"]}, "give pairs"),
        ({"train": ["roads", "port"]}, "train entry 2: port has objects of pool"),
        ({"train": "fields"}, "has no labels.*labels: all"),
        ({"train": "nowhere"}, "nowhere is neither in"),
        ({"train": "mix.yaml"}, "itself a mix"),
        ({"train": {"weight": 2}}, "needs `dataset`"),
        ({"train": {"dataset": "roads", "wieght": 2}}, "Did you mean weight"),
        ({"train": {"dataset": "roads", "weight": 0}}, "weight must be"),
        ({"train": {"dataset": "roads", "weight": float("nan")}}, "weight must be"),
        ({"train": {"dataset": "roads", "zoom": [2, 1]}}, "zoom must be"),
        ({"train": {"dataset": "roads", "shift": 1}}, "shift must be"),
        ({"train": {"dataset": "roads", "hold_out": True}}, "hold_out must be"),
        ({"train": {"dataset": "roads", "labels": "car"}}, "labels: car is not one of `classes`"),
        ({"train": {"dataset": "roads", "scenes": [17]}}, "in quotes"),
        ({"train": {"dataset": "roads", "except": "r9"}}, "no scene like r9"),
        ({"train": {"dataset": "roads", "except": "r*"}}, "leaves no scene"),
    ],
)
def test_a_mistake_is_named(content, message):
    with pytest.raises(UserError, match=f"mix.yaml.*{message}"):
        open_dataset(mix(**content))


def test_the_built_in_model_is_judged_on_no_ground_that_it_trains_on(real_data):
    ground = {}
    for split in ("train", "val", "test"):
        for scene in open_dataset("builtin", split).scenes:
            ground.setdefault(fingerprint(scene.image), {})[split] = area_of(scene)
    shared = [list(areas.values()) for areas in ground.values() if len(areas) > 1]
    assert len(shared) == 3  # the two marinas and the car park, which are divided into blocks
    assert all(first.intersection(second).area < 1 for first, second in shared)


def test_a_misspelt_upright_class_is_refused():
    with pytest.raises(UserError, match=r"no class shp\. Did you mean ship"):
        Trainer(tiny_config(mix(train="roads"), settings={"DATASETS.TEST": [], "EFPN.UPRIGHT_CLASSES": ["shp"]}))
