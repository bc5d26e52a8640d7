import csv
import json
import shutil
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.warp
import shapely
from PIL import Image
from rasterio.transform import Affine, from_origin
from support import BrightSpots, bare_ground, painted, precision_and_recall, put, put_raster, scene_detector

from benchmarks.inputs import mosaic
from efpn_d2 import Detector, UserError
from efpn_d2.core import affine
from efpn_d2.core.geometry import corners
from efpn_d2.evaluation.scoring import score
from efpn_d2.formats import nwpu
from efpn_d2.formats.catalog import open_dataset
from efpn_d2.formats.csv import csv_text
from efpn_d2.formats.dota_results import task_texts
from efpn_d2.formats.results import read_detections
from efpn_d2.formats.synthetic import synthetic_scene
from efpn_d2.images.geography import Georeference, footprints, metres_per_pixel
from efpn_d2.images.opening import open_image
from efpn_d2.inference.naming import unique_names
from efpn_d2.inference.prediction import Prediction
from efpn_d2.tiling.grid import Tiling

# On the equator and the zone's meridian, 3° E, a UTM metre is a known share of a degree.
UTM = {"crs": "EPSG:32631", "transform": from_origin(500_000, 0, 0.5, 0.5)}
METRES_PER_DEGREE = np.array([111_319.49, 110_574.28]) * 0.9996


def georeference(transform, crs):
    return Georeference(affine.Affine(*transform[:6]), rasterio.CRS.from_string(crs))


@pytest.mark.parametrize("options", [{}, {"scales": (1, 0.5)}, {"scales": (2,), "flip": True}])
@pytest.mark.parametrize("tiling", [Tiling(256, 64), Tiling(256, 64, 128, 200)])
def test_objects_on_seams_come_out_once_and_neighbours_twice(options, tiling):
    truth = [[0, 0, 40, 24], [160, 160, 280, 264], [200, 40, 216, 80], [224, 40, 240, 80], [24, 320, 664, 360]]
    found = scene_detector(BrightSpots(), tiling, **options)(open_image(painted(truth, 704, 448))).detections
    np.testing.assert_allclose(sorted(found.boxes.tolist()), sorted(truth), atol=2.1)


def test_four_times_the_area_is_about_four_times_the_tiles():
    counts = []
    for side in (2000, 4000):
        model = BrightSpots()
        scene_detector(model, Tiling(256, 64))(open_image(bare_ground(side, side)))
        counts.append(model.tiles)
    assert 3.5 < counts[1] / counts[0] < 4.5


def test_a_30000_px_geotiff_is_read_by_window_and_its_nodata_skipped():
    with rasterio.open(
        "a.tif", "w", "GTiff", 30_000, 30_000, 1, dtype="uint8", nodata=0, tiled=True, sparse_ok=True
    ) as file:
        file.write(painted([[10, 20, 60, 50]], 100, 100), 1, window=((29_000, 29_100), (17_000, 17_100)))
    model = BrightSpots()
    tracemalloc.start()
    found = scene_detector(model, Tiling())(open_image("a.tif")).detections
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.boxes.tolist() == [[17_010, 29_020, 17_060, 29_050]]
    assert model.tiles <= 4 and peak < 100e6


@pytest.mark.parametrize("fill", [(0, 0, 0), (0, 90, 200)])
def test_tiles_of_one_colour_are_skipped_but_one_other_pixel_is_enough(fill):
    pixels = np.full((1000, 1000, 3), fill, np.uint8)
    pixels[999, 999, 0] = pixels[500, 0, 0] = 255
    model = BrightSpots()
    found = scene_detector(model, Tiling(256, 8))(open_image(pixels)).detections
    assert sorted(found.boxes.tolist()) == [[0, 500, 1, 501], [999, 999, 1000, 1000]]
    assert model.tiles == 3  # of 16: the two that share the first pixel, and the corner


def test_a_14000_px_png():
    Image.fromarray(painted([[13_000, 9000, 13_040, 9030]], 14_000, 14_000)).save("a.png", compress_level=1)
    assert scene_detector(BrightSpots(), Tiling())(open_image("a.png")).detections.boxes.tolist() == [
        [13_000, 9000, 13_040, 9030]
    ]


@pytest.fixture(scope="module")
def scene():
    return synthetic_scene(900, 700, np.random.default_rng(5))


@pytest.fixture(scope="module")
def detector(trained_run):
    return Detector(trained_run)


def test_files_arrays_and_pil_images_give_the_same_detections(detector, scene):
    image, truth = scene
    image.save("a.png")
    first, *others = detector("a.png"), detector(image), detector(np.asarray(image)), *detector.predict(".")
    assert min(precision_and_recall(truth.boxes, first.boxes)) > 0.85 and first.scores.min() >= 0.5
    assert len(others) == 3 and all((other.boxes == first.boxes).all() for other in others)
    assert set(first.counts()) <= set(detector.classes) and first[first.scores > 0.7].width == 900


def test_the_tile_batch_does_not_change_the_detections(trained_run, scene):
    one, eight = (
        Detector(trained_run, overrides=["EFPN.TEST.BATCH", n, "EFPN.PRECISION", "fp32"])(scene[0]) for n in (1, 8)
    )
    np.testing.assert_allclose(one.boxes, eight.boxes, atol=0.01)


def test_geojson_lands_on_the_objects(trained_run, detector, scene, efpn):
    path = put_raster("a.tif", np.asarray(scene[0]), **UTM)
    status, output = efpn("predict", path, "--model", trained_run, "--out", "new/folder")
    assert status == 0 and "storage-tank" in output and Path("new/folder/a.preview.jpg").exists()
    features = json.loads(Path("new/folder/a.geojson").read_text())["features"]
    shapes = [shapely.geometry.shape(feature["geometry"]) for feature in features]
    assert all(shape.exterior.is_ccw for shape in shapes)
    metres = (shapely.bounds(shapes).reshape(-1, 2) - [3, 0]) * METRES_PER_DEGREE
    np.testing.assert_allclose((metres * [2, -2]).reshape(-1, 4)[:, [0, 3, 2, 1]], detector(scene[0]).boxes, atol=0.05)


def test_resampling_to_a_ground_resolution(trained_run, scene):
    image, truth = scene
    path = put_raster(
        "a.tif",
        np.asarray(image.resize((2700, 2100))),
        crs=UTM["crs"],
        transform=UTM["transform"] @ Affine.scale(1 / 3),
    )
    detector = Detector(trained_run, resolution=0.5)
    assert min(precision_and_recall(truth.boxes * 3, detector(path).boxes)) > 0.85
    with pytest.raises(UserError, match="no coordinate system"):
        detector(image)


@pytest.mark.parametrize(
    ("crs", "transform", "metres"),
    [
        ("EPSG:4326", from_origin(0, 0, 1e-5, 1e-5), (1.1132, 1.1057)),
        ("EPSG:3857", from_origin(0, 8_399_738, 1, 1), (0.501, 0.5)),
    ],
)
def test_resolution_is_measured_on_the_ground(crs, transform, metres):
    assert metres_per_pixel(georeference(transform, crs), 10, 10) == pytest.approx(metres, abs=1e-3)


def test_a_box_across_the_antimeridian_is_cut():
    (geometry,) = footprints(
        corners(np.array([[0.0, 0, 20, 10]])), georeference(from_origin(179.99, 1, 1e-3, 1e-3), "EPSG:4326")
    )
    shape = shapely.geometry.shape(geometry)
    assert shape.area == pytest.approx(2e-4) and all(part.exterior.is_ccw for part in shape.geoms)


@pytest.mark.parametrize("format", ["dota", "coco"])
def test_predicting_then_scoring_equals_evaluating(trained_run, synthetic, efpn, format):
    efpn("predict", synthetic / "val", "--model", trained_run / "model.safetensors", "--out", "o", "--format", format)
    assert efpn("score", "o", synthetic, "--json", "s.json")[0] == 0
    expected = json.loads(next(trained_run.glob("eval/*/scores.json")).read_text())
    assert json.loads(Path("s.json").read_text())["AP"] == pytest.approx(expected["AP"], abs=0.01)


def test_one_bad_image_among_100(trained_run, efpn):
    for index in range(100):
        put(f"in/{index}.JPG", b"not an image" if index == 37 else None, size=(32, 32))
    status, output = efpn("predict", "in", "--model", trained_run, "--out", "out", "--no-preview")
    assert status == 1 and "37.JPG" in output and len(list(Path("out").glob("*.csv"))) == 99


def test_images_with_one_stem_do_not_overwrite_each_other():
    paths = [Path(name) for name in ("a/x.png", "a/x.tif", "b/X.png", "c/a/x.png", "a_x_png.jpg", "y.png")]
    assert unique_names(paths) == ["a_x_png_2", "a_x_tif", "b_X_png", "a_x_png_3", "a_x_png", "y"]


def test_users_text_stays_text():
    found = Prediction.from_boxes(np.ones((1, 4)), np.ones(1), np.zeros(1, int), ("=../a,b",))
    assert list(csv.reader(csv_text("@x", found).splitlines()))[1][:2] == ["'@x", "'=../a,b"]
    assert list(task_texts(2, found.class_names, {"x": found})) == ["Task2_=..%2Fa,b.txt"]


def test_the_model_file_holds_no_paths_and_stands_alone(trained_run, synthetic, detector, scene):
    content = Path(shutil.copy(trained_run / "model.safetensors", "m.safetensors")).read_bytes()
    assert str(synthetic).encode() not in content and str(trained_run).encode() not in content
    assert (Detector("m.safetensors")(scene[0]).boxes == detector(scene[0]).boxes).all()


@pytest.mark.slow
def test_real_geotiffs(real_data, trained_run, efpn):
    assert efpn("predict", real_data / "geotiff", "--model", trained_run, "--out", "o", "--score", 0)[0] == 0
    for path in (real_data / "geotiff").glob("*.tif"):
        with rasterio.open(path) as file:
            extent = shapely.box(*rasterio.warp.transform_bounds(file.crs, "EPSG:4326", *file.bounds)).buffer(1e-6)
        features = json.loads(Path(f"o/{path.stem}.geojson").read_text())["features"]
        assert features and all(extent.contains(shapely.geometry.shape(feature["geometry"])) for feature in features)


@pytest.mark.slow
def test_real_objects_in_a_utm_mosaic_land_where_they_are(real_data, efpn):
    pixels, truth = mosaic(1500)
    options = "--resolution", 0, "--classes", "airplane"
    assert efpn("predict", put_raster("a.tif", pixels, **UTM), "--out", "o", *options)[0] == 0
    features = json.loads(Path("o/a.geojson").read_text())["features"]
    degrees = shapely.bounds([shapely.geometry.shape(feature["geometry"]) for feature in features]).reshape(-1, 2)
    boxes = ((degrees - [3, 0]) * METRES_PER_DEGREE * [2, -2]).reshape(-1, 4)[:, [0, 3, 2, 1]]
    np.testing.assert_allclose(boxes, Detector(classes=["airplane"])(pixels).boxes, atol=0.1)
    precision, recall = precision_and_recall(truth.boxes, boxes)
    assert recall > 0.8 and precision > 0.7  # objects that the mosaic cuts are found, but are not in `truth`


def test_the_shipped_model_names_its_classes_and_finds_real_objects(real_data, efpn):
    scenes = open_dataset("nwpu_val").sample(13)
    status, output = efpn(
        "predict", *(scene.image for scene in scenes), "--out", "o", "--format", "dota", "--no-preview"
    )
    assert status == 0 and all(name in output for name in nwpu.CLASSES)
    dataset = replace(open_dataset("nwpu_val"), scenes=scenes)
    assert score(dataset, read_detections([Path("o")], dataset).found).summary()["mAP"] > 85


def test_the_shipped_model_turns_its_boxes_to_ships_and_leaves_empty_ground_alone(real_data):
    detector, mix = Detector(), open_dataset("builtin:val")
    ships = replace(mix, scenes=[scene for scene in mix.scenes if "HRSC" in scene.name][::20])
    found = {scene.name: detector(scene.image) for scene in ships.scenes}
    assert score(ships, found).oriented.ap["ship"] > 70
    empty = [scene for scene in mix.scenes if "empty" in scene.name]
    assert len(empty) == 9 and sum(len(detector(scene.image)) for scene in empty) <= 1
