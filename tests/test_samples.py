"""What the network is shown in training."""

from collections import Counter
from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy import ndimage
from support import labels, one_scene, painted, put, tiny_config

from efpn_d2.core.dataset import Dataset
from efpn_d2.core.scene import Labels
from efpn_d2.data.colors import ColorChanges
from efpn_d2.data.samples import TrainingSamples
from efpn_d2.data.sampling import build_view_sampler
from efpn_d2.data.view import View
from efpn_d2.images.cache import SceneImages
from efpn_d2.images.opening import open_image
from efpn_d2.modeling.matching import IGNORED

TILES = {"EFPN.CROPS.SIZE": 0, "EFPN.TILES.SIZE": 100, "EFPN.TILES.OVERLAP": 20, "EFPN.TILES.BACKGROUND_SHARE": 0.1}
TRUE_COLORS = {"EFPN.AUGMENT.COLOR": 0, "EFPN.AUGMENT.GREY_INVERSION": 0}


@pytest.mark.parametrize(
    "settings",
    [
        {"EFPN.CROPS.ZOOM": [0.3, 2], "EFPN.AUGMENT.ROTATION": 0.5, "EFPN.CROPS.MOSAIC": 0},
        TILES | {"INPUT.MIN_SIZE_TRAIN": [70, 150], "EFPN.AUGMENT.QUARTER_TURNS": False},
    ],
)
def test_boxes_stay_on_their_objects(settings, tmp_path):
    image = Image.new("RGB", (260, 180))
    ImageDraw.Draw(image).ellipse((110, 60, 169, 89), (255, 0, 0))
    image.save("a.png")
    dataset = one_scene(labels([110, 60, 170, 90]), size=image.size, image=tmp_path / "a.png")
    samples = TrainingSamples(tiny_config(settings=settings | TRUE_COLORS | {"EFPN.TILES.MIN_VISIBLE": 1}), dataset)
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
    plain = {"EFPN.TILES.BACKGROUND_SHARE": 0, "EFPN.CROPS.MOSAIC": 0, "EFPN.CROPS.BY_OBJECTS": False}
    views = build_view_sampler(tiny_config(settings=plain), dataset)
    seen = Counter()
    for _, _, classes, ignored, _ in (views[i].targets(0.7) for i in range(200)):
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


def test_a_class_comes_up_by_the_fourth_root_of_its_objects_and_a_crowd_counts_as_its_root():
    crowd = labels([[30 * i, 0, 30 * i + 20, 20] for i in range(256)])  # counts as 16, whose fourth root is 2
    truth = Labels.join([crowd, labels([0, 100, 40, 140], 1)])
    cfg = tiny_config(settings={"EFPN.TILES.BACKGROUND_SHARE": 0})
    (spots,) = build_view_sampler(cfg, one_scene(truth, ("car", "pool"))).pickers
    random = np.random.default_rng(0)
    assert np.mean([spots.pick(random).extent[0] == 40 for _ in range(3000)]) == pytest.approx(1 / 3, abs=0.03)


def test_a_mosaic_has_its_boxes_on_its_objects(tmp_path):
    Image.fromarray(painted([[90, 40, 110, 54]], 200, 100)).save("a.png")
    dataset = one_scene(labels([90, 40, 110, 54]), size=(200, 100), image=tmp_path / "a.png")
    settings = {"EFPN.CROPS.MOSAIC": 1, "EFPN.TILES.BACKGROUND_SHARE": 0, "EFPN.AUGMENT.ROTATION": 0}
    views = build_view_sampler(tiny_config(settings=settings), dataset)
    for index in range(20):
        pixels, boxes = views[index].pixels(SceneImages()), views[index].targets(0.7).boxes
        assert pixels.shape == (96, 96, 3) and len(boxes) == 4
        drawn, shown = painted(boxes.round().astype(int), 96, 96) > 137, pixels[..., 0] > 137
        assert (drawn & shown).sum() > 0.9 * (drawn | shown).sum()


def test_a_mosaic_never_mixes_datasets_that_label_other_classes():
    (scene,) = one_scene(labels([10, 10, 30, 30])).scenes
    scenes = [replace(scene, labelled_classes=frozenset(name)) for name in "ab"]
    views = build_view_sampler(tiny_config(settings={"EFPN.CROPS.MOSAIC": 1}), Dataset("d", "d", ("a",), scenes))
    kinds = [{cell.scene.labelled_classes for cell in views[index].cells} for index in range(30)]
    assert all(len(own) == 1 for own in kinds) and len(set.union(*kinds)) == 2


def test_only_grey_samples_are_made_negatives():
    changes, random = ColorChanges(0, 0, grey_inversion=1), np.random.default_rng(0)
    grey, red = (np.full((16, 16, 3), color, np.uint8) for color in ((50, 51, 50), (90, 50, 50)))
    assert changes.apply(grey, random)[0, 0].tolist() == [205, 204, 205]
    assert changes.apply(red, random)[0, 0].tolist() == [90, 50, 50]


def test_scenes_are_kept_decoded_only_while_there_is_room_and_read_the_same_either_way():
    paths, images = [put(f"{name}.png", size=(100, 100)) for name in "abc"], SceneImages(room=70_000)
    for path in paths * 2:
        with images.open(path) as kept, open_image(path) as fresh:
            assert np.array_equal(*(image.read((5, 9, 70, 60), (40, 90)) for image in (kept, fresh)))
    assert list(images.decoded) == paths[:2]


def test_tint_bends_each_band_a_little_and_keeps_black_and_white():
    ramp, random = np.repeat(np.array([[[0], [64], [255]]], np.uint8), 4, axis=2), np.random.default_rng(0)
    tinted = np.array([ColorChanges(0, 0, 0, tint=0.5).apply(ramp, random)[0] for _ in range(200)])
    assert (tinted[:, 0] == 0).all() and (tinted[:, 2] == 255).all()
    powers = np.log(np.log(tinted[:, 1] / 255) / np.log(64 / 255)) / np.log(1.5)  # of 1.5, in each band's gamma
    assert 1 < np.abs(powers).max() < 1.36 and 0.4 < np.ptp(powers, axis=1).max() < 0.72


def test_greying_and_blur_leave_objects_in_place_and_further_bands_apart():
    spot = painted([[14, 6, 18, 10]], 32, 32)
    pixels = np.dstack([spot, spot // 2, spot // 4, np.full_like(spot, 7)])
    changed = ColorChanges(0, 0, 0, greying=1, blur=1).apply(pixels, np.random.default_rng(0))
    assert (np.ptp(changed[..., :3], axis=2) == 0).all() and (changed[..., 3] == 7).all()
    raised = changed[..., 0] - changed[0, 0, 0]
    assert (raised > 0).sum() > 16 and ndimage.center_of_mass(raised) == pytest.approx((7.5, 15.5), abs=0.1)


def test_upright_labels_of_the_classes_that_stay_upright_teach_their_angle():
    truth = labels([[10, 10, 40, 40], [50, 10, 80, 40]], [0, 1])
    dataset = one_scene(truth, ("ship", "storage-tank"), (200, 100), put("a.png"))
    settings = TILES | {"EFPN.ORIENTED": True, "EFPN.UPRIGHT_CLASSES": ["Storage tank"]}
    instances = TrainingSamples(tiny_config(settings=settings), dataset)[0]["instances"]
    assert instances.gt_oriented.tolist() == (instances.gt_classes == 1).tolist() and len(instances) == 2
