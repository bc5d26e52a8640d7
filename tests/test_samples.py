"""What the network is shown in training."""

from collections import Counter
from itertools import permutations

import numpy as np
import pytest
from PIL import Image, ImageDraw
from support import labels, one_scene, put, tiny_config

from efpn_d2.data.samples import TrainingSamples
from efpn_d2.data.sampling import build_view_sampler
from efpn_d2.data.view import View
from efpn_d2.modeling.matching import IGNORED

TILES = {"EFPN.CROPS.SIZE": 0, "EFPN.TILES.SIZE": 100, "EFPN.TILES.OVERLAP": 20}


@pytest.mark.parametrize(
    "settings",
    [
        {"EFPN.CROPS.ZOOM": [0.3, 2], "EFPN.AUGMENT.ROTATION": 0.5},
        TILES | {"INPUT.MIN_SIZE_TRAIN": [70, 150], "EFPN.AUGMENT.QUARTER_TURNS": False},
    ],
)
def test_boxes_stay_on_their_objects(settings, tmp_path):
    image = Image.new("RGB", (260, 180))
    ImageDraw.Draw(image).ellipse((110, 60, 169, 89), (255, 0, 0))
    image.save("a.png")
    dataset = one_scene(labels([110, 60, 170, 90]), size=image.size, image=tmp_path / "a.png")
    samples = TrainingSamples(
        tiny_config(settings=settings | {"EFPN.AUGMENT.COLOR": 0, "EFPN.TILES.MIN_VISIBLE": 1}), dataset
    )
    checked = 0
    for item in map(samples.__getitem__, range(60)):
        blue, _, red = item["image"].numpy().astype(int)
        if item["instances"].gt_classes.tolist() == [0]:
            y, x = np.nonzero(red - blue > 110)
            assert (
                np.abs(
                    item["instances"].gt_boxes.tensor[0].numpy() - [x.min(), y.min(), x.max() + 1, y.max() + 1]
                ).max()
                < 2
            )
            checked += 1
    assert checked > 30


def test_pieces_under_the_threshold_and_marked_pieces_are_ignored():
    truth = labels([[90, 0, 130, 20], [60, 30, 110, 50], [10, 60, 30, 80], [150, 0, 170, 20]], difficulty=[0, 1, 2, 0])
    found = View(one_scene(truth).scenes[0], (0, 0, 100, 100), (100, 100)).targets(0.7)
    assert found.boxes.tolist() == [[90, 0, 100, 20], [60, 30, 100, 50], [10, 60, 30, 80]]
    assert found.ignored.tolist() == [True, False, True]


def test_an_epoch_has_every_occupied_tile_and_changing_empty_ones():
    dataset = one_scene(labels([[30 + 80 * i, 30, 50 + 80 * i, 50] for i in range(9)]), size=(740, 740))
    views = build_view_sampler(tiny_config(settings=TILES), dataset)
    epochs = [[views[i].window for i in range(start, start + 10)] for start in range(0, 50, 10)]
    assert len(views) == 10
    assert all(sorted(x0 for x0, y0, _, _ in epoch if y0 == 0) == list(range(0, 720, 80)) for epoch in epochs)
    assert len({window for epoch in epochs for window in epoch if window[1]}) > 1


def test_crops_balance_the_classes_and_hold_even_a_huge_object(tmp_path):
    common = [[2000 + 200 * i, 100, 2020 + 200 * i, 120] for i in range(30)]
    dataset = one_scene(labels([*common, [100, 3000, 900, 3400]], [0] * 30 + [1]), ("common", "huge"))
    views = build_view_sampler(tiny_config(settings={"EFPN.TILES.BACKGROUND_SHARE": 0}), dataset)
    seen = Counter()
    for _, _, classes, ignored in (views[i].targets(0.7) for i in range(200)):
        seen.update(set(classes[~ignored].tolist()))
    assert seen.total() == 200 and 80 < seen[1] < 120


def test_ignored_pieces_reach_the_model_as_such(tmp_path):
    truth = labels([[10, 10, 40, 40], [50, 50, 80, 80]], difficulty=[0, 2])
    dataset = one_scene(truth, size=(100, 100), image=put(tmp_path / "a.png", size=(100, 100)))
    assert TrainingSamples(tiny_config(settings=TILES), dataset)[0]["instances"].gt_classes.tolist() == [0, IGNORED]


def test_shuffling_moves_bands_whole(tmp_path):
    Image.new("RGB", (100, 100), (10, 20, 30)).save("a.png")
    dataset = one_scene(labels([10, 10, 40, 40]), size=(100, 100), image=tmp_path / "a.png")
    settings = TILES | {"EFPN.AUGMENT.COLOR": 0, "EFPN.AUGMENT.BAND_SHUFFLE": 1}
    samples = TrainingSamples(tiny_config(settings=settings), dataset)
    assert {tuple(samples[i]["image"][:, 0, 0].tolist()) for i in range(40)} == set(permutations((10, 20, 30)))
