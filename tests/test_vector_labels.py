"""Labels that were drawn in a GIS."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import rasterio
import shapely
from PIL import Image, ImageDraw
from rasterio.features import rasterize
from support import HALF_METRE, UTM, contents, on_ground, put, put_geotiff, put_vectors, rectangles

from efpn_d2 import UserError
from efpn_d2.core.scene import CUT
from efpn_d2.formats.catalog import open_dataset

BOXES = [[10, 20, 40, 35], [100, 50, 120, 90], [150, 10, 190, 30]]
NAMES = ["ship", "tank", "ship"]
EXPECTED = list(zip(NAMES, BOXES))
EAST = HALF_METRE @ rasterio.Affine.translation(200, 0)


@pytest.mark.parametrize("crs", [UTM, "EPSG:4326", "EPSG:3857", "EPSG:2154"])
@pytest.mark.parametrize("name", ["a.geojson", "drawn.GPKG", "labels/drawn.shp"])
def test_labels_land_on_their_pixels_from_any_format_and_coordinate_system(name, crs):
    put_geotiff("d/a.tif")
    path = put_vectors(f"d/{name.lower()}", on_ground(BOXES, crs), crs, Class=NAMES).rename(f"d/{name}")
    assert contents("d") == contents(path) == {"a": EXPECTED} and not open_dataset("d").oriented


def test_one_file_labels_many_rasters_and_an_object_on_their_seam_is_cut():
    put_geotiff("d/images/west.tif"), put_geotiff("d/images/east.tif", transform=EAST)
    put_geotiff("d/images/unlabelled.tif", transform=HALF_METRE @ rasterio.Affine.translation(0, 500))
    boxes = [[10, 20, 40, 35], [196, 50, 226, 60], [900, 0, 910, 10]]
    put_vectors("d/labels/all.gpkg", on_ground(boxes), kind=NAMES)
    dataset = open_dataset("d")
    assert contents("d") == {
        "east": [("tank", [0, 50, 26, 60])],
        "west": [("ship", [10, 20, 40, 35]), ("tank", [196, 50, 200, 60])],
    }
    assert [scene.labels.difficulty.tolist() for scene in dataset.scenes] == [[0], [0, CUT]]
    assert "no labels or labelled area left out: 1" in dataset.summary() and "no image left out: 1" in dataset.summary()


def test_of_two_dates_of_one_place_each_keeps_its_own_labels():
    put_geotiff("d/may.tif"), put_geotiff("d/june.tif"), put_geotiff("e/may.tif"), put_geotiff("e/june.tif")
    put_vectors("d/may.geojson", on_ground(BOXES[:1]), label=["ship"])
    put("d/june.geojson", '{"type": "FeatureCollection", "features": []}')
    assert contents("d") == {"june": [], "may": EXPECTED[:1]}
    put_vectors("e/both.gpkg", on_ground(BOXES), label=NAMES, image=["may.tif", "june", None])
    assert contents("e") == {"june": EXPECTED[1:], "may": EXPECTED[::2]}


def test_one_file_labels_the_folders_of_splits():
    put_geotiff("d/train/a.tif"), put_geotiff("d/val/b.tif", transform=EAST)
    put_vectors("d/labels.gpkg", on_ground([BOXES[0], [210, 0, 220, 10]]), label=NAMES[:2])
    assert contents("d", "train") == {"a": EXPECTED[:1]} and contents("d", "val") == {"b": [("tank", [10, 0, 20, 10])]}


def test_a_stray_vector_file_does_not_displace_other_labels():
    put_geotiff("d/train/images/a.tif"), put("d/train/labelTxt/a.txt", "1 1 9 1 9 9 1 9 car 0")
    put_vectors("d/footprints.geojson", on_ground(BOXES)), put_vectors("d/train/roads.shp", on_ground(BOXES))
    assert contents("d") == {"a": [("car", [1, 1, 9, 9])]}


def test_boxes_drawn_upright_on_another_grid_are_upright_and_turned_ones_are_not():
    put_geotiff("d/a.tif")
    for degrees, oriented in ((2.5, False), (30, True)):
        turned = rectangles([[60, 50, 40, 20, degrees]])[0]
        put_vectors("d/a.geojson", [shapely.Polygon([HALF_METRE @ corner for corner in turned])])
        (scene,) = open_dataset("d").scenes
        expected = turned if oriented else [[40, 40], [80, 40], [80, 60], [40, 60]]
        assert scene.oriented == oriented
        np.testing.assert_allclose(scene.labels.polygons[0], expected, atol=0.05)


@pytest.mark.parametrize(
    ("columns", "suffix", "classes"),
    [
        ({"CLASS": NAMES, "by": ["x", "x", "y"]}, "", NAMES),
        ({"species": NAMES, "id": [1, 2, 3], "note": ["a", "b", "c"], "area": [1.5, 1.5, 2.5]}, "", NAMES),
        ({"species": NAMES, "by": ["x", "x", "y"]}, "#By", ["x", "x", "y"]),
        ({"species": NAMES, "by": ["x", "x", "y"]}, "#none", ["boats"] * 3),
        ({"class": [1, 2, 1]}, "", ["1", "2", "1"]),
        ({"building": ["yes"] * 3}, "", ["building"] * 3),
        ({"id": [1, 2, 3]}, "", ["boats"] * 3),
    ],
)
def test_the_class_column_is_found_or_named(columns, suffix, classes):
    put_geotiff("d/a.tif"), put_vectors("d/boats.gpkg", on_ground(BOXES), **columns)
    assert contents(f"d{suffix}") == {"a": list(zip(classes, BOXES))}


@pytest.mark.parametrize(
    ("columns", "suffix", "message"),
    [
        ({"species": NAMES, "by": ["x", "x", "y"]}, "", r"species \(ship, tank\); by \(x, y\).*PATH#species"),
        ({"code": [1, 2, 1]}, "", r"code \(1, 2\)"),
        ({"species": NAMES}, "#specis", "no column specis. Did you mean species"),
        ({"class": ["ship", None, "ship"]}, "", "boats.gpkg, feature 2: its class is empty"),
    ],
)
def test_an_unclear_class_is_asked_for(columns, suffix, message):
    put_geotiff("d/a.tif"), put_vectors("d/boats.gpkg", on_ground(BOXES), **columns)
    with pytest.raises(UserError, match=message):
        open_dataset(f"d{suffix}")


def test_a_layer_for_each_class_with_points_and_a_layer_of_areas():
    put_geotiff("d/a.tif"), put_geotiff("d/empty.tif", transform=EAST)
    put_vectors("d/all.gpkg", [*on_ground(BOXES[::2]), shapely.Point(500_010, 5_399_990)], layer="ship")
    put_vectors("d/all.gpkg", on_ground(BOXES[1:2]), layer="tank")
    put_vectors(
        "d/all.gpkg", on_ground([[0, 0, 110, 100], [300, 0, 900, 50]], "EPSG:4326"), "EPSG:4326", "Labelled areas"
    )
    labelled, empty = open_dataset("d").scenes
    assert contents("d") == {"a": EXPECTED[:2], "empty": []} and labelled.labels.difficulty.tolist() == [0, CUT]
    np.testing.assert_allclose(
        [labelled.area.bounds, empty.area.bounds], [[0, 0, 110, 100], [100, 0, 200, 50]], atol=0.05
    )


def test_labels_on_no_raster_are_an_error_that_names_both_extents():
    put_geotiff("d/a.tif"), put_vectors("d/drawn.gpkg", [shapely.box(1000, 2000, 1010, 2020)])
    with pytest.raises(UserError, match=r"x 1000 to 1010, y 2000 to 2020.*x 500000 to 500100, y 5399950 to 5400000"):
        open_dataset("d")


def test_a_raster_across_the_antimeridian():
    fiji = rasterio.Affine(1, 0, 819_300, 0, -1, 8_118_000)
    boxes = [[10, 10, 30, 30], [170, 10, 190, 30]]
    shapes = on_ground(boxes, "EPSG:4326", fiji, "EPSG:32760")
    assert shapes[0].centroid.x > 179 and shapes[1].centroid.x < -179
    put_geotiff("d/a.tif", transform=fiji, crs="EPSG:32760"), put_vectors("d/a.gpkg", shapes, "EPSG:4326")
    assert contents("d") == {"a": [("object", box) for box in boxes]}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.gpkg", "<OGRVRTDataSource/>", "is not a .gpkg file"),
        ("a.gpkg", b"SQLite format 3\0" + bytes(200), "Cannot read"),
        ("a.geojson", '{"type": "FeatureCollection",\n"features": [', "line 2: not valid JSON"),
        ("a.geojson", '{"type": "Polygon", "coordinates": [[[0, 0]]]}', "feature 1: its geometry"),
        ("a.geojson", '{"type": "Point", "coordinates": [Infinity, 0]}', "feature 1: a coordinate is not a number"),
        (
            "a.geojson",
            json.dumps({"type": "FeatureCollection", "features": [], "crs": {"properties": {"name": "d/a.tif"}}}),
            "EPSG code",
        ),
    ],
)
def test_a_damaged_file_is_named(name, content, message):
    put_geotiff("d/a.tif"), put(f"d/{name}", content)
    with pytest.raises(UserError, match=message):
        open_dataset("d")


def test_a_shapefile_without_its_attributes_is_refused():
    put_geotiff("d/a.tif"), put_vectors("d/a.shp", on_ground(BOXES), label=NAMES)
    Path("d/a.dbf").unlink()
    with pytest.raises(UserError, match=r"needs its a\.dbf"):
        open_dataset("d")


def test_reading_an_area_before_any_raster_prints_nothing():
    put_vectors("aoi.gpkg", on_ground(BOXES))
    code = "from efpn_d2.formats.placing import Path, read_areas; read_areas(Path('aoi.gpkg'))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stderr == b""


def test_spacenets_buildings_lie_where_rasterio_burns_them(real_data):
    folder = real_data / "geotiff"
    dataset = open_dataset(f"{folder}/labels/sample_geotiff.geojson")
    (scene,) = dataset.scenes
    features = json.loads(Path(folder, "labels/sample_geotiff.geojson").read_text())["features"]
    with rasterio.open(scene.image) as file:
        burnt = rasterize([feature["geometry"] for feature in features], file.shape, transform=file.transform) > 0
    ours = Image.new("1", (scene.width, scene.height))
    for polygon in scene.labels.polygons:
        ImageDraw.Draw(ours).polygon((polygon - 0.5).ravel().tolist(), fill=1)
    assert dataset.classes == ("building",) and len(scene.labels) == 43
    assert np.asarray(ours)[burnt].mean() > 0.98 and burnt[np.asarray(ours)].mean() > 0.7
    with pytest.raises(UserError, match=r"elsewhere_no_crs.geojson lies on an image"):
        open_dataset(folder / "labels/elsewhere_no_crs.geojson")
