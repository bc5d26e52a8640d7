"""Overlap, suppression and merging of turned rectangles, against GEOS and plain loops."""

from dataclasses import replace

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from support import (
    one_scene,
    polygon_iou,
    put,
    random_rectangles,
    rectangles,
    turned_detections,
    turned_labels,
)

from efpn_d2.core.affine import Affine, Flips
from efpn_d2.core.geometry import corners
from efpn_d2.core.polygons import centroids, least_rectangles, long_side_first, shared_area, signed_area
from efpn_d2.data.view import View
from efpn_d2.evaluation.scoring import score
from efpn_d2.formats.catalog import open_dataset
from efpn_d2.tiling.clipping import clip
from efpn_d2.tiling.grid import Tiling
from efpn_d2.tiling.merging import merge
from efpn_d2.tiling.suppression import suppress

seeds = st.integers(0, 9999)
flips = st.builds(Flips, st.booleans(), st.booleans(), st.booleans())


@given(seeds, st.booleans(), st.sampled_from([0, 1e6]))
def test_shared_areas_equal_geos(seed, on_a_grid, far):
    """On a small grid, edges and corners often coincide. Half of these polygons are concave."""
    points = np.random.default_rng(seed).uniform(0, 5, (2, 300, 4, 2))
    points = points.round() if on_a_grid else points
    points = points[:, shapely.is_valid(shapely.polygons(points)).all(axis=0)]
    expected = shapely.area(shapely.intersection(*shapely.polygons(points)))
    np.testing.assert_allclose(shared_area(*(points + far)), expected, atol=1e-7)
    geos_centroids = shapely.get_coordinates(shapely.centroid(shapely.polygons(points[0])))
    np.testing.assert_allclose(centroids(points[0]), geos_centroids, atol=1e-7)


@pytest.mark.parametrize("degrees", [0, 1e-13, 1e-9, 45, 90, 180])
def test_a_rectangle_shares_all_with_itself_and_none_with_its_neighbour(degrees):
    (rectangle,) = own = rectangles([300, 200, 40, 10, degrees])
    assert shared_area(own, own[:, ::-1]) == pytest.approx(400)
    assert shared_area(own, own + rectangle[3] - rectangle[0]) == pytest.approx(0, abs=1e-9)


@given(seeds, st.integers(0, 3), st.booleans())
def test_corners_come_in_one_order(seed, start, backwards):
    polygons = random_rectangles(20, 100, 5, 50, seed)
    ordered = long_side_first(np.roll(polygons[:, ::-1] if backwards else polygons, start, axis=1))
    np.testing.assert_array_equal(ordered, long_side_first(polygons))
    first, second = ordered[:, 1] - ordered[:, 0], ordered[:, 2] - ordered[:, 1]
    assert (first[:, 0] > 0).all() and (np.hypot(*first.T) > np.hypot(*second.T)).all()
    assert (signed_area(ordered) > 0).all()


@given(seeds, st.sampled_from([0.1, 0.5]))
def test_suppression_equals_a_greedy_loop(seed, threshold):
    random, polygons = np.random.default_rng(seed), random_rectangles(150, 60, 10, 40, seed)
    found = turned_detections(polygons, random.random(150), random.integers(2, size=150))
    expected, left = [], np.argsort(-found.scores)
    while len(left):
        best, left = left[0], left[1:]
        expected.append(best)
        same_class = left[found.classes[left] == found.classes[best]]
        left = left[~np.isin(left, same_class[polygon_iou(polygons[same_class], polygons[[best]]) > threshold])]
    assert suppress(found, threshold).tolist() == expected
    assert suppress(found, threshold, limit=3).tolist() == expected[:3]


def test_lorries_side_by_side_survive_where_their_upright_boxes_do_not():
    found = turned_detections(rectangles([[100 + 9 * i, 100 - 9 * i, 90, 12, 45] for i in range(8)]))
    assert len(suppress(found, 0.3)) == 8
    assert len(suppress(replace(found, oriented=False), 0.5)) == 4


def through_tiles(truth, size, scales, whole, tiling=None):
    """What a perfect detector would give. It sees a cut object `whole`, or else as the piece's least rectangle."""
    tiling = tiling or Tiling()
    tiles = [tile for scale in scales for tile in tiling.tiles(*size, scale, least_overlap=True)]
    windows = np.array([tile.window for tile in tiles])
    pieces = clip(truth.polygons, windows)
    polygons = truth.polygons[pieces.object]
    cut = pieces.share < (0.7 if whole else 1)
    in_tile = shapely.intersection(shapely.polygons(polygons[cut]), shapely.box(*windows[pieces.window[cut]].T))
    polygons[cut] = least_rectangles(in_tile)
    scores = np.random.default_rng(0).uniform(0.5, 1, len(polygons))
    found = turned_detections(polygons, scores, truth.classes[pieces.object])
    by_tile = [found[pieces.window == index] for index in range(len(tiles))]
    return merge(tiles, [own[suppress(own, 0.2)] for own in by_tile], *size)


def car_parks(seed, extent):
    """Rows of 12 lorries at any angle, with 2 px between them."""
    random, rows = np.random.default_rng(seed), []
    for x in range(150, extent - 100, 230):
        for y in range(150, extent - 100, 230):
            degrees = random.uniform(0, 180)
            step = 14j * np.exp(1j * np.radians(degrees))
            rows += [[x + (i * step).real, y + (i * step).imag, 90, 12, degrees] for i in np.arange(-5.5, 6)]
    return rectangles(rows)


def assert_same_objects(polygons, expected):
    assert len(polygons) == len(expected)
    nearest = np.linalg.norm(polygons.mean(axis=1) - expected.mean(axis=1)[:, None], axis=2).argmin(axis=1)
    assert polygon_iou(polygons[nearest], expected).min() > 0.999


@given(seeds, st.sampled_from([(1,), (1, 0.5)]), st.booleans(), flips)
def test_crowded_rectangles_come_back_whole_and_once_however_the_scene_is_laid(seed, scales, whole, laid):
    polygons = laid.of_points((1200, 1200))(car_parks(seed, 1200))
    found = through_tiles(turned_labels(polygons), (1200, 1200), scales, whole, Tiling(512, 128))
    assert found.oriented
    assert_same_objects(found.polygons, polygons)


@pytest.mark.parametrize("degrees", [0, 20, 45, 135])
def test_a_pier_longer_than_any_tile_is_stitched_into_its_rectangle(degrees):
    pier = rectangles([1200, 1200, 2000, 30, degrees])
    assert_same_objects(through_tiles(turned_labels(pier), (2400, 2400), (1,), whole=False).polygons, pier)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("scales", [(1,), (1, 0.5)])
def test_real_labels_survive_suppression_tiling_and_merging(real_data, scales, whole):
    dataset, found = open_dataset(real_data / "dota-scoring"), {}
    for scene in dataset.scenes:
        size = (scene.labels.polygons.max(axis=(0, 1)) + 1).astype(int).tolist()
        found[scene.name] = through_tiles(scene.labels, size, scales, whole)
    scores = score(dataset, found, "dota-v1.5").oriented
    assert scores.summary()["mAP_all_point"] >= 99.5
    assert scores.curves["large-vehicle"].recall[-1] == 1


@given(seeds, st.floats(-1, 1), flips)
def test_a_view_moves_each_corner_as_it_moves_the_pixels(seed, angle, laid):
    polygons = random_rectangles(30, 200, 10, 40, seed)
    scene = one_scene(turned_labels(polygons), oriented=True).scenes[0]
    targets = View(scene, (50, 50, 150, 150), (200, 200), angle, laid).targets(0.7)
    turned = (polygons @ [1, 1j] - (100 + 100j)) * 2 * np.exp(1j * angle)
    x, y = (-turned.real if laid.x else turned.real) + 100, (-turned.imag if laid.y else turned.imag) + 100
    expected = np.stack([y, x] if laid.transpose else [x, y], axis=-1)
    in_view = shapely.intersection(shapely.polygons(expected), shapely.box(0, 0, 200, 200))
    shown = shapely.area(in_view) > 0
    np.testing.assert_allclose(targets.polygons, expected[shown], atol=1e-6)
    np.testing.assert_allclose(targets.boxes, shapely.bounds(in_view[shown]), atol=1e-6)


def test_a_label_that_leaves_the_image_keeps_its_shape_and_is_learnt():
    diamond = [[-10, 50], [10, 30], [30, 50], [10, 70]]
    corner_in_box_only = "-30 0 0 -30 8 -22 -22 8 ship"
    (
        put("d/images/a.png"),
        put("d/labelTxt/a.txt", f"{' '.join(map(str, np.ravel(diamond)))} ship\n{corner_in_box_only}"),
    )
    dataset = open_dataset("d")
    assert "clipped to the image: 1" in dataset.summary() and "no area dropped: 1" in dataset.summary()
    for window in ((0, 0, 100, 100), (-50, 0, 50, 100)):  # the second shows padding where the corner would be
        targets = View(dataset.scenes[0], window, (100, 100)).targets(1.0)
        moved = Affine.from_window(window, (100, 100))
        assert targets.polygons.tolist() == moved(np.array([diamond])).tolist() and not targets.ignored.any()
        assert corners(targets.boxes).tolist() == moved(corners(np.array([[0, 30, 30, 70]]))).tolist()


def test_efpn_tile_keeps_a_tilted_objects_shape(efpn):
    put("d/images/a.png", size=(180, 100)), put("d/labelTxt/a.txt", "65 50 85 30 105 50 85 70 ship")
    assert efpn("tile", "d", "--out", "t", "--size", 100, "--overlap", 20)[0] == 0
    left, right = (scene.published for scene in open_dataset("t").scenes)
    assert (left.polygons.tolist(), left.difficulty.tolist()) == ([[[65, 50], [85, 30], [105, 50], [85, 70]]], [0])
    assert (right.polygons.tolist(), right.difficulty.tolist()) == ([[[-15, 50], [5, 30], [25, 50], [5, 70]]], [0])
