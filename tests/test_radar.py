"""Radar is told from other imagery, and its samples are not turned."""

import numpy as np
import pytest
from support import labels, one_scene, put, put_raster, tiny_config

from efpn_d2 import Trainer
from efpn_d2.data.radar import is_radar
from efpn_d2.engine.preparation import complete_config
from efpn_d2.formats.catalog import open_dataset
from efpn_d2.images.bands import AS_STORED

RANDOM = np.random.default_rng(0)
SPECKLE = RANDOM.rayleigh(30, (200, 300))  # the amplitude of a single look
SEA = RANDOM.normal(400, 6, (200, 300))  # as an optical sensor's counts


@pytest.mark.parametrize(
    ("pixels", "radar"),
    [
        (SPECKLE.astype(np.uint8), True),
        ((SPECKLE * 20).astype(np.uint16), True),
        ((SPECKLE**2 / 1e5).astype(np.float32), True),
        (SEA.astype(np.uint16), False),
        ((SEA / 8).astype(np.uint8), False),
        (RANDOM.integers(3, size=(200, 300), dtype=np.uint8), False),
        (RANDOM.rayleigh(30, (200, 300, 3)).astype(np.uint8), False),
        (SPECKLE[:2].astype(np.uint8), False),
    ],
    ids=["bytes", "amplitude", "power", "deep sea", "sea", "night", "colour", "a sliver"],
)
def test_speckle_is_told_from_noise_at_any_depth(pixels, radar):
    dataset = one_scene(labels([280, 0, 299, 2]), size=pixels.shape[1::-1], image=put_raster("a.tif", pixels))
    assert is_radar(dataset, AS_STORED) is radar


@pytest.mark.parametrize("name", ["SSDD", "HIT-UAV", "HRSC", "DIOR"])
def test_of_the_real_sets_only_ssdd_is_radar(real_data, name):
    assert is_radar(open_dataset(f"{real_data / name}:train"), AS_STORED) is (name == "SSDD")


def radar_config(objects, settings=()):
    put("d/labelTxt/a.txt", "".join(f"{x} {y} {x + 5} {y} {x + 5} {y + 5} {x} {y + 5} ship\n" for x, y in objects))
    put("d/images/.keep", ""), put_raster("d/images/a.tif", SPECKLE.astype(np.uint8))
    return tiny_config("d", settings={"DATASETS.TEST": [], "SOLVER.MAX_ITER": 1, **dict(settings)})


CROWD = [(x, y) for x in range(0, 280, 7) for y in range(0, 175, 7)]


@pytest.mark.parametrize(
    ("objects", "settings", "turns"),
    [(CROWD, {}, (0, False)), (CROWD[1:], {}, (0.5, True)), (CROWD, {"EFPN.AUGMENT.ROTATION": 0.2}, (0.2, True))],
    ids=["by default", "too few objects", "the user's own"],
)
def test_a_large_radar_set_is_not_turned_unless_asked(objects, settings, turns):
    augment = complete_config(radar_config(objects, settings)).EFPN.AUGMENT
    assert turns == (augment.ROTATION, augment.QUARTER_TURNS)


@pytest.mark.parametrize(("checked", "rotation"), [(True, 0), (False, 0.5)])
def test_a_resumed_run_is_turned_as_it_was(checked, rotation):
    Trainer(radar_config(CROWD, {"EFPN.AUGMENT.CHECK_RADAR": checked})).train()
    trainer = Trainer(radar_config(CROWD))
    trainer.resume_or_load(resume=True)
    assert (trainer.start_iter, rotation) == (1, trainer.cfg.EFPN.AUGMENT.ROTATION)
