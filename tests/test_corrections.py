"""Predicting part of a job, reading results back as labels, converting labels, and fine-tuning on them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio
import shapely
import torch
from PIL import Image
from pycocotools.coco import COCO
from pyogrio import list_layers, raw
from support import HALF_METRE, UTM, contents, on_ground, put, put_geotiff, put_vectors, rectangles, tiny_config

from efpn_d2 import Detector, Trainer, UserError, load_config
from efpn_d2.data.datasets import training_parts
from efpn_d2.formats.catalog import open_dataset
from efpn_d2.weights.reading import read_weights

EAST = HALF_METRE @ rasterio.Affine.translation(1000, 0)


@pytest.fixture
def scenes(synthetic):
    for name, index, transform in (("a", 0, HALF_METRE), ("b", 1, EAST)):
        pixels = np.asarray(Image.open(synthetic / f"val/images/synthetic_val_{index}.jpg"))
        put_geotiff(f"d/{name}.tif", pixels, transform)
    put_geotiff("d/blank.tif", np.full((64, 64, 3), 100, np.uint8), HALF_METRE @ rasterio.Affine.translation(0, 900))


@pytest.fixture
def predict(efpn, trained_run, scenes):
    return lambda *arguments: efpn("predict", "d", "--model", trained_run, "--out", "o", "--no-preview", *arguments)


def assert_same_objects(ours, expected, atol=0.02):
    assert ours.keys() == expected.keys()
    for name in ours:
        first, second = (sorted(own[name], key=lambda item: (item[0], round(item[1][0]))) for own in (ours, expected))
        assert [label for label, _ in first] == [label for label, _ in second]
        np.testing.assert_allclose([box for _, box in first], [box for _, box in second], atol=atol)


@pytest.mark.parametrize("format", ["geojson", "gpkg", "csv", "dota", "coco", "yolo", "labelme"])
def test_every_format_reads_back_as_labels_on_its_images(format, predict, trained_run):
    assert predict("--format", format)[0] == 0
    found = {own.path.stem: list(zip(own.names, own.boxes.tolist())) for own in Detector(trained_run).predict("d")}
    assert len(found["a"]) > 3 and not found["blank"]
    Path("moved").mkdir(), shutil.move("d", "moved"), shutil.move("o", "moved")
    assert_same_objects(contents("moved/o"), found)


def test_a_geopackage_has_one_layer_in_the_rasters_own_system_and_a_table_of_counts(predict, trained_run):
    predict("--format", "gpkg")
    found = Detector(trained_run)("d/b.tif")
    assert list_layers("o/detections.gpkg").tolist() == [["detections", "Polygon"], ["counts", None]]
    about, _, shapes, _ = raw.read("o/detections.gpkg", layer="detections", where="image = 'b'")
    expected = on_ground(found.boxes, transform=EAST)
    assert about["crs"] == UTM and shapely.equals_exact(shapely.from_wkb(shapes), expected, 1e-6).all()
    _, names, counts = raw.read("o/detections.gpkg", layer="counts", where="image = 'b' AND count > 0")[3]
    assert dict(zip(names, counts)) == found.counts()


@pytest.mark.parametrize("format", ["gpkg", "csv"])
def test_classes_and_an_area_of_interest_choose_among_the_detections(format, predict, trained_run):
    everything = Detector(trained_run)("d/a.tif")
    name = everything.names[0]
    put_vectors("aoi.shp", on_ground([[0, 0, 300, 200]], "EPSG:3857"), "EPSG:3857")
    status, output = predict("--format", format, "--aoi", "aoi.shp", "--classes", name.upper())
    inside = (everything.polygons.mean(axis=1) < [300, 200]).all(axis=1) & (np.array(everything.names) == name)
    assert status == 0 and "2 images lie outside" in output and 0 < inside.sum() < len(everything)
    assert_same_objects(contents("o"), {"a": [(name, box) for box in everything.boxes[inside].tolist()]}, atol=2)
    assert open_dataset("o").scenes[0].area.bounds == pytest.approx((0, 0, 300, 200), abs=0.1)
    assert "no class ship" in predict("--classes", "ship")[1]
    assert "x 0 to 1, y 0 to 1" in predict("--aoi", put_vectors("far.gpkg", [shapely.box(0, 0, 1, 1)]))[1]


@pytest.mark.parametrize("format", ["geojson", "gpkg"])
def test_a_stopped_job_goes_on_unless_its_options_or_images_have_changed(format, predict, monkeypatch):
    searched, detect = [], Detector.detect

    def stop_at_the_second(self, source, place, *others):
        searched.append(place.stem)
        if len(searched) == 2:
            raise KeyboardInterrupt
        return detect(self, source, place, *others)

    monkeypatch.setattr(Detector, "detect", stop_at_the_second)
    assert predict("--format", format)[0] == 130 and list(contents("o")) == ["a"]
    assert predict("--format", format, "--skip-done")[0] == 0 and searched == ["a", "b", "b", "blank"]
    resumed = contents("o")
    predict("--format", format, "--skip-done", "--set", "EFPN.TEST.BATCH", 2)
    assert searched[4:] == ["a", "b", "blank"] and contents("o") == resumed


def test_a_csv_that_a_spreadsheet_saved_again_is_read(predict):
    predict("--format", "csv")
    clean = contents("o")
    put("o/a.csv", "\ufeff" + Path("o/a.csv").read_text().replace(",", ";").replace(".", ",").replace("\n", "\r\n\r\n"))
    assert contents("o") == clean
    put("o/a.csv", "class,xmin,ymin,xmax,ymax\nship,1,2,three,4")
    with pytest.raises(UserError, match=r"a.csv, line 2: expected a number"):
        contents("o")


def test_corrections_are_never_passed_over_for_a_later_jobs_results(predict):
    predict()
    put("o/a.geojson", '{"type": "FeatureCollection", "features": []}')
    assert predict("--skip-done")[0] == 0 and contents("o")["a"] == []
    predict()
    with pytest.raises(UserError, match=r"a.geojson and .* both hold results"):
        contents("o")


def test_the_images_of_a_deleted_file_are_not_taken_for_empty_ground(predict, efpn, trained_run):
    predict("--format", "gpkg")
    Path("o/detections.gpkg").unlink()
    efpn("predict", "d/b.tif", "--model", trained_run, "--out", "o", "--format", "gpkg")
    assert list(contents("o")) == ["b"]


def test_a_class_whose_detections_were_all_deleted_is_taught_as_absent(predict, synthetic):
    predict("--classes", "plane", "vehicle")
    for name in "ab":
        put(f"o/{name}.geojson", '{"type": "FeatureCollection", "features": []}')
    _, corrected = training_parts(tiny_config(settings={"DATASETS.TRAIN": [str(synthetic), "o"], "DATASETS.TEST": []}))
    assert corrected.scenes[0].labelled_classes == {"plane", "vehicle"}


@pytest.mark.parametrize("angle", [0, 30])
@pytest.mark.parametrize("format", ["coco", "dota", "geojson", "gpkg", "labelme", "voc", "yolo"])
def test_converting_keeps_the_objects_and_the_splits(format, angle, efpn):
    polygons = rectangles([[50, 40, 40, 20, angle], [150, 60, 30, 10, 2 * angle]]).round(1)
    for split, names in (("train", ["tank<&>", "ship"]), ("val", ["ship", "ship"])):
        put_geotiff(f"d/{split}/images/{split}.tif"), put_geotiff(f"d/{split}/images/empty_{split}.tif", transform=EAST)
        lines = [" ".join(map(str, [*own.ravel(), name])) for own, name in zip(polygons, names)]
        put(f"d/{split}/labelTxt/{split}.txt", "\n".join(lines)), put(f"d/{split}/labelTxt/empty_{split}.txt", "")
    assert efpn("convert", "d", "--format", format, "--out", "e")[0] == 0
    for split in ("train", "val"):
        assert_same_objects(contents("e", split), contents("d", split))
    converted = open_dataset("e:val")
    assert converted.oriented == bool(angle)
    assert (
        shapely.hausdorff_distance(*map(shapely.polygons, (converted.all_labels()[1].polygons, polygons))).max() < 0.02
    )
    assert "is not empty" in efpn("convert", "d", "--format", format, "--out", "e")[1]
    if format == "coco":
        assert len(COCO("e/val/annotations.json").getAnnIds(catIds=[1])) == 2


def test_scoring_can_rename_and_join_classes(efpn):
    put("labels/a.txt", "0 0 9 0 9 9 0 9 small-vehicle\n20 0 29 0 29 9 20 9 large-vehicle")
    put("found/Task2_car.txt", "a 0.9 0 0 9 9\na 0.8 20 0 29 9")
    renamed = [part for name in ("car", "small-vehicle", "Large Vehicle") for part in ("--map", name, "vehicle")]
    assert efpn("score", "found", "labels", "--json", "s.json", *renamed)[0] == 0
    assert json.loads(Path("s.json").read_text())["AP"] == {"vehicle": pytest.approx(100)}
    assert "neither class" in efpn("score", "found", "labels", "--map", "car", "auto")[1]


def test_fine_tuning_takes_the_models_network_and_the_classes_that_it_shares(caplog):
    put("d/a.png"), put("d/a.txt", "10 10 60 10 60 50 10 50 Storage_Tank\n100 10 160 10 160 50 100 50 yacht")
    options = ["DATASETS.TRAIN", "d", "MODEL.DEVICE", "cpu", "OUTPUT_DIR", "run"]
    trainer, stored = Trainer(load_config("finetune.yaml", options)), read_weights("builtin")
    trainer.resume_or_load(resume=False)
    ours, tank = trainer.network.state_dict(), stored.config.EFPN.CLASSES.index("storage-tank")
    for name, value in stored.tensors.items():
        rows, stored_rows = ([0, 2], [tank, -1]) if "cls_score" in name or "class_logits" in name else (..., ...)
        assert torch.equal(ours[name][rows], value[stored_rows].to(ours[name])), name
    assert "box_predictor for Storage_Tank" in caplog.text
    narrower = Trainer(load_config("finetune.yaml", [*options, "MODEL.ROI_BOX_HEAD.FC_DIM", 96]))
    assert narrower.cfg.MODEL.ROI_BOX_HEAD.FC_DIM == 96 and narrower.cfg.MODEL.RESNETS.DEPTH == 34
