"""Scoring oriented detections, and writing them to files and maps."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from rasterio.crs import CRS
from support import one_scene, polygon_iou, put, rectangles, turned_detections, turned_labels

from efpn_d2.core.affine import Affine
from efpn_d2.evaluation.scoring import score
from efpn_d2.formats.csv import csv_text
from efpn_d2.images.geography import Georeference
from efpn_d2.inference.prediction import Prediction

SHIP, OTHER_SHIP = [100, 100, 80, 10, 45], [300, 100, 80, 10, 0]


@pytest.mark.parametrize("protocol", ["dota-v1.0", "dota-v1.5"])
def test_task1_scores_equal_dota_devkits(real_data, efpn, protocol):
    folder = real_data / "dota-scoring"
    arguments = folder / "detections-task1", folder / "detections", folder / "labelTxt"
    assert efpn("score", *arguments, "--protocol", protocol, "--json", "s.json")[0] == 0
    ours = json.loads(Path("s.json").read_text())
    for scores, name in ((ours["oriented"], "expected-task1.json"), (ours, "expected.json")):
        devkit = json.loads((folder / name).read_text())[protocol]
        for suffix, kind in (("", "11-point"), ("_all_point", "all-point")):
            assert scores[f"AP{suffix}"] == pytest.approx(devkit[kind]["AP"], abs=1e-4)
            assert scores[f"mAP{suffix}"] == pytest.approx(devkit[kind]["mAP"], abs=1e-4)


def test_oriented_ap_by_hand():
    dataset = one_scene(turned_labels(rectangles([SHIP, OTHER_SHIP])), oriented=True)
    crossing, shifted = [100, 100, 80, 10, -45], [300, 102, 80, 10, 0]  # the same upright box; IoU 2/3
    scores = score(dataset, {"scene": turned_detections(rectangles([crossing, shifted, SHIP]), [0.9, 0.8, 0.7])})
    assert scores.ap["a"] == pytest.approx(100)
    assert scores.oriented.ap["a"] == pytest.approx(100 * 2 / 3)  # miss, hit, hit
    assert scores.oriented.ap_75["a"] == pytest.approx(100 * 6 / 11 / 3)  # miss, miss, hit


@given(st.integers(0, 9999))
def test_every_overlap_of_over_half_is_found_even_with_wedges(seed):
    random = np.random.default_rng(seed)
    wedges = random.uniform(0, 100, (40, 3, 2)) + 200 * np.arange(40)[:, None, None]
    share = random.uniform(0.25, 0.35, (40, 1, 1))  # of the way from the base to the tip: half the area is at 0.29
    bases = np.concatenate([wedges[:, :2], wedges[:, 1::-1] * (1 - share) + wedges[:, 2:] * share], axis=1)
    truth = wedges[:, [0, 1, 2, 2]]
    curve = score(one_scene(turned_labels(truth)), {"scene": turned_detections(bases)}).oriented.curves["a"]
    assert curve.recall[-1] == (polygon_iou(truth, bases) > 0.5).mean()


def test_a_rectangle_that_leaves_the_image_scores_fully_under_every_protocol(efpn):
    corners = "-40 20 20 40 17 49 -43 29"
    put("d/images/a.png"), put("d/labelTxt/a.txt", f"{corners} ship"), put("o/Task1_ship.txt", f"a 0.9 {corners}")
    for protocol in ("dota-v1.0", "voc", "coco"):
        assert efpn("score", "o", "d", "--protocol", protocol, "--json", "s.json")[0] == 0
        scores = json.loads(Path("s.json").read_text())
        assert [scores["mAP"], scores["oriented"]["mAP"], scores["oriented"]["mAP75"]] == pytest.approx([100] * 3)


@pytest.mark.parametrize("line", ["a 0.9 1 2 3 4", "a 0.9 1 2 3 4 5 6 7 nan", "b 0.9 1 2 3 4 5 6 7 8"])
def test_a_bad_task1_line_is_named(efpn, line):
    put("labelTxt/a.txt", "0 0 9 1 8 9 0 8 ship"), put("Task1_ship.txt", f"a 1 0 0 9 1 8 9 0 8\r\n\r\n{line}\r\n")
    status, output = efpn("score", "Task1_ship.txt", "labelTxt")
    assert status == 1 and "Task1_ship.txt, line 3" in output


def prediction(rows, transform=None, crs=None):
    georeference = Georeference(transform, CRS.from_user_input(crs)) if crs else None
    polygons = rectangles(rows)
    return Prediction(polygons, np.ones(1), np.zeros(1, int), ("ship",), georeference=georeference, oriented=True)


ENGINEERING = 'LOCAL_CS["site",UNIT["foot",0.3048],AXIS["Easting",EAST],AXIS["Northing",NORTH]]'


@pytest.mark.parametrize(
    ("row", "transform", "crs", "expected"),
    [
        ([0, 0, 80, 10, 30], None, None, (80, 10, 120)),
        ([0, 0, 10, 80, 30], None, None, (80, 10, 30)),
        # On UTM's central meridian, grid north is north and the grid is 0.9996 of the ground.
        ([0, 0, 80, 10, -60], Affine(0.5, 0, 5e5, 0, -0.5, 5e6), "EPSG:32631", (40 / 0.9996, 5 / 0.9996, 30)),
        # At 6°E 60°N, grid north is atan(tan 3° · sin 60°) east of north, and the grid is 0.99994 of the ground.
        ([0, 0, 80, 10, 90], Affine(1, 0, 667_294.8, 0, -1, 6_655_205.5), "EPSG:32631", (80.005, 10.001, 2.599)),
        # At 60°N a degree is 55,800 m east and 111,412 m north, so the side that is longer in pixels is the shorter.
        ([0, 0, 30, 20, 0], Affine(1e-5, 0, 180, 0, -1e-5, 60), "EPSG:4326", (22.282, 16.740, 0)),
        # South is up in this one, as in some scanned sheets.
        ([0, 0, 80, 10, 30], Affine(1, 0, 0, 0, 1, 0), ENGINEERING, (24.384, 3.048, 60)),
    ],
)
def test_length_width_and_bearing(row, transform, crs, expected):
    found = prediction(row, transform, crs)
    (written,) = csv.DictReader(csv_text("a", found, found.georeference).splitlines())
    names = ("length_m", "width_m", "bearing_deg") if crs else ("length_px", "width_px", "angle_deg")
    assert [float(written[name]) for name in names] == pytest.approx(expected, abs=0.051)
    assert [values[0] for values in found.measurements()[:2]] == pytest.approx(expected[:2], abs=2e-3)
    corners = [[float(written[f"{axis}{corner}"]) for axis in "xy"] for corner in "1234"]
    np.testing.assert_allclose(corners, found.polygons[0], atol=0.01)


def test_geojson_has_the_turned_rectangle_and_its_measurements():
    found = prediction(SHIP, Affine(1e-5, 0, 0, 0, -1e-5, 0), "EPSG:4326")
    (feature,) = found.to_geojson()["features"]
    shape = shapely.geometry.shape(feature["geometry"])
    assert shape.exterior.is_ccw and shape.area == pytest.approx(800e-10, rel=1e-3)
    properties = feature["properties"]  # a degree is 111,319 m east and 110,574 m north here
    assert (properties["length_m"], properties["width_m"], properties["bearing_deg"]) == (88.76, 11.09, 134.8)
