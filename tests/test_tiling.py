from pathlib import Path

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import detections, labels, precision_and_recall, put, random_boxes, turned_labels

from efpn_d2.core.detections import Detections
from efpn_d2.core.geometry import area, corners, sides
from efpn_d2.evaluation.scoring import score
from efpn_d2.formats.catalog import open_dataset
from efpn_d2.tiling.adaptive_scale import adaptive_rates, training_tiles
from efpn_d2.tiling.clipping import clip
from efpn_d2.tiling.grid import Tile, Tiling
from efpn_d2.tiling.merging import merge
from efpn_d2.tiling.parts import discount_parts

tilings = st.builds(lambda size, share: Tiling(size, int(size * share)), st.integers(128, 1200), st.floats(0, 0.6))


@given(tilings, st.integers(1, 4000), st.floats(0.1, 2), st.booleans())
def test_tiles_cover_the_scene_with_the_overlap_asked_for(tiling, width, scale, least_overlap):
    tiles = tiling.tiles(width, 1, scale, least_overlap)
    starts, ends = np.array([tile.window[::2] for tile in tiles]).T
    assert (starts[0], ends[-1]) == (0, width)
    assert ((ends[:-1] - starts[1:]) * max(1, round(width * scale)) / width >= tiling.overlap - 1e-6).all()
    assert len({tile.size for tile in tiles}) == 1 and tiles[0].size[0] <= tiling.size


def test_the_grid_is_dotas():
    assert [tile.window[0] for tile in Tiling().tiles(3000, 500)] == [0, 824, 1648, 1976]


@pytest.mark.parametrize(
    ("size", "rate"),
    [
        ((600, 600), 0.4951),
        ((900, 500), 0.4544),
        ((700, 200), 0.7143),
        ((1000, 50), 0.5),
        ((2000, 120), 0.25),
        ((50, 50), 1),
    ],
)
def test_rates_worked_by_hand(size, rate):
    assert adaptive_rates(np.array([size], float), Tiling(), 0.7)[0] == pytest.approx(rate, abs=1e-4)


@given(st.floats(400, 5000), st.floats(0.4, 1), st.integers(20, 200))
def test_the_rate_is_equation_17_where_both_sides_exceed_the_overlap(w, aspect, g):
    h = w * aspect
    papers = (10 * g * (w + h) + g * np.sqrt(100 * (w + h) ** 2 + 720 * w * h)) / (36 * w * h)
    ours = adaptive_rates(np.array([[w, h]]), Tiling(1024, g), 0.7)[0]
    assert ours == pytest.approx(min(papers, 1)) if papers * h >= g else ours <= papers


@given(tilings, st.floats(0.05, 1), st.integers(0, 9999), st.sampled_from([60, 500, 2500]), st.booleans())
def test_every_object_has_a_tile_that_holds_enough_of_it(tiling, threshold, seed, largest, slanted):
    boxes = random_boxes(6, 2500, 4, largest, seed)
    polygons = corners(boxes)
    if slanted:  # thin strips along the diagonals
        polygons[:, 1::2] = 0.9 * polygons[:, ::2] + 0.1 * polygons[:, 1::2]
    windows = shapely.box(
        *np.array([t.window for t in training_tiles(turned_labels(polygons), 2500, 2500, tiling, threshold)]).T
    )
    for shape in shapely.polygons(polygons):
        assert shapely.area(shapely.intersection(shape, windows)).max() >= (threshold - 1e-6) * shape.area


def test_native_tiles_are_kept_beside_the_shrunken_ones():
    tiles = training_tiles(labels([500, 500, 1500, 550]), 4000, 4000, Tiling(), 0.7)
    assert sorted({round(tile.scale, 3) for tile in tiles}) == [0.5, 1]


def test_a_cut_polygon_is_boxed_by_what_remains():
    diamond = np.array([[[0, 10], [10, 0], [20, 10], [10, 20]]], float)
    pieces = clip(diamond, np.array([[0, 0, 5, 50], [30, 0, 50, 50]]))
    assert (pieces.boxes.tolist(), pieces.share.tolist()) == ([[0, 5, 5, 15]], [25 / 200])


TWO = [Tile((0, 0, 600, 400), (600, 400), 1), Tile((400, 0, 1000, 400), (600, 400), 1)]


def merged(left, right):
    return merge(TWO, [left, right], 1000, 400).boxes.tolist()


def test_a_double_keeps_its_better_sighting():
    assert merged(detections([450, 50, 500, 90], 0.6), detections([452, 51, 501, 90], 0.9)) == [[452, 51, 501, 90]]


def test_a_fragment_yields_to_the_whole_even_if_it_scores_higher():
    assert merged(detections([570, 50, 599, 90], 0.99), detections([570, 50, 680, 90], 0.5)) == [[570, 50, 680, 90]]


def test_a_fragment_taken_for_another_class_is_dropped():
    assert merged(detections([570, 50, 600, 90], classes=1), detections([570, 50, 680, 90])) == [[570, 50, 680, 90]]


def test_an_object_wider_than_the_overlap_is_stitched():
    assert merged(detections([300, 50, 600, 90]), detections([400, 50, 750, 90])) == [[300, 50, 750, 90]]


def test_overlapping_neighbours_stay_two():
    ships = [[450, 50, 530, 130], [458, 58, 538, 138]]  # IoU 0.68
    assert sorted(merged(detections(ships, [0.9, 0.8]), detections(ships, [0.7, 0.95]))) == ships
    assert sorted(merged(detections(ships), detections([]))) == ships


@pytest.mark.parametrize("faint", [[570, 50, 680, 90], [572, 52, 690, 92]], ids=["nearer", "further"])
def test_a_faint_box_does_not_take_the_score_of_a_piece_that_a_sure_one_explains(faint):
    piece, wholes = detections([570, 50, 600, 90], 0.99), detections([faint, [571, 51, 650, 91]], [0.03, 0.99])
    assert merge(TWO, [piece, wholes], 1000, 400).scores.tolist() == [0.99, 0.03]


@pytest.mark.parametrize("scales", [(1,), (1, 0.5)])
def test_an_imperfect_detector_loses_nothing_to_the_merge(scales):
    """Each tile jitters its boxes, misses a tenth, and adds faint echoes. Overlaps can only win some misses back."""
    random, truth = np.random.default_rng(0), labels(random_boxes(600, 4000, 15, 120))

    def detect(tiles):
        pieces = clip(truth.polygons, np.array([tile.window for tile in tiles]))
        found = []
        for index, tile in enumerate(tiles):
            own = (pieces.window == index) & (pieces.share > 0.2)
            boxes = pieces.boxes[own][random.random(own.sum()) > 0.1]
            echoes = boxes[random.random(len(boxes)) < 0.3]
            jitter = np.concatenate([random.normal(0, 0.03, boxes.shape), random.normal(0, 0.15, echoes.shape)])
            both = np.vstack([boxes, echoes])
            both = (both + jitter * np.tile(sides(both), 2)).clip(
                np.tile(tile.window[:2], 2), np.tile(tile.window[2:], 2)
            )
            scores = np.concatenate([random.uniform(0.6, 1, len(boxes)), random.uniform(0.02, 0.2, len(echoes))])
            found.append(detections(both, scores)[area(both) > 0])
        merged = merge(tiles, found, 4000, 4000)
        return precision_and_recall(truth.boxes, merged.boxes[merged.scores > 0.5])

    precision, recall = detect([tile for scale in scales for tile in Tiling().tiles(4000, 4000, scale, True)])
    assert precision > 0.98 and recall > 1 - 0.1 ** len(scales) - 0.005


def through_tiles(truth, width, height, scales, random):
    """What a perfect detector would give: every piece that each tile shows."""
    tiles = [tile for scale in scales for tile in Tiling().tiles(width, height, scale, least_overlap=True)]
    pieces = clip(truth.polygons, np.array([tile.window for tile in tiles]))
    found = Detections.from_boxes(pieces.boxes, random.uniform(0.5, 1, len(pieces.boxes)), truth.classes[pieces.object])
    return merge(tiles, [found[pieces.window == i] for i in range(len(tiles))], width, height)


@given(st.integers(0, 9999), st.sampled_from([(1,), (1, 0.5)]))
def test_boxes_come_back_whole_and_once(seed, scales):
    boxes = random_boxes(150, 3000, 10, 170, seed)
    found = through_tiles(labels(boxes), 3000, 3000, scales, np.random.default_rng(seed))
    np.testing.assert_allclose(sorted(found.boxes.tolist()), sorted(boxes.tolist()))


@pytest.mark.parametrize("scales", [(1,), (1, 0.5)])
def test_real_labels_survive_tiling_and_merging(real_data, scales):
    dataset, random = open_dataset(real_data / "dota-scoring"), np.random.default_rng(0)
    found = {}
    for scene in dataset.scenes:
        width, height = (scene.labels.polygons.max(axis=(0, 1)) + 1).astype(int).tolist()
        found[scene.name] = through_tiles(scene.labels, width, height, scales, random)
    assert score(dataset, found, "dota-v1.5").summary()["mAP_all_point"] >= 99.5


def test_efpn_tile_writes_dota_tiles(efpn):
    scene = put("d/images/é a__b.png", size=(180, 100))
    put("d/labelTxt/é a__b.txt", "90 10 130 10 130 30 90 30 storage tank 1\n")
    assert efpn("tile", "d", "--out", "t", "--size", 100, "--overlap", 20)[0] == 0
    assert (
        Path("t/labelTxt/é a__b__1__80___0.txt").read_text()
        == "10.0 10.0 50.0 10.0 50.0 30.0 10.0 30.0 storage-tank 1\n"
    )
    left = open_dataset("t").scenes[0].labels
    assert (left.boxes.tolist(), left.difficulty.tolist()) == ([[90, 10, 100, 30]], [2])
    assert (np.asarray(Image.open("t/images/é a__b__1__80___0.png")) == np.asarray(Image.open(scene))[:, 80:]).all()
    status, output = efpn("tile", "d", "--out", "d")
    assert status == 1 and "already holds" in output


def test_an_unlabelled_folder_tiles(efpn):
    put("test/images/a.png")
    assert efpn("tile", "test", "--out", "t", "--size", 100, "--overlap", 0)[0] == 0
    assert sorted(path.name for path in Path("t").rglob("*.*")) == ["a__1__0___0.png", "a__1__100___0.png"]


def test_a_part_inside_a_likely_whole_of_its_class_is_doubted():
    boxes = [[0, 0, 100, 100], [10, 10, 30, 30], [40, 40, 60, 60], [90, 0, 110, 20], [0, 0, 70, 70]]
    found = discount_parts(detections(boxes, [0.8, 0.9, 0.7, 0.6, 0.2], [0, 0, 1, 0, 0]))
    # The others are of another class, half outside, and too large to be a part.
    assert found.scores.tolist() == pytest.approx([0.8, 0.7, 0.9 * (1 - 0.8**2 / 2), 0.6, 0.2])
    assert found.boxes[2].tolist() == boxes[1] and len(discount_parts(detections([]))) == 0


def test_a_row_of_likelier_objects_is_doubted_instead_of_them():
    boxes = [[0, 0, 100, 40], [0, 0, 30, 40], [35, 0, 65, 40], [70, 0, 100, 40]]
    found = discount_parts(detections(boxes, [0.8, 0.95, 0.9, 0.7]))
    assert found.scores.tolist() == pytest.approx([0.95, 0.9, 0.7, 0.4]) and found.boxes[3].tolist() == boxes[0]
    # One likelier part fills only 30% of it.
    found = discount_parts(detections(boxes, [0.8, 0.95, 0.75, 0.7]))
    assert found.scores.tolist() == pytest.approx([0.8, 0.95 * 0.68, 0.75 * 0.68, 0.7 * 0.68])
