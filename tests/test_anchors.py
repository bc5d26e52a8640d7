from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from detectron2.layers import ShapeSpec
from detectron2.modeling import build_anchor_generator
from hypothesis import given, settings
from hypothesis import strategies as st
from support import put, tiny_config

from benchmarks.anchors import held_out_fit, with_sizes
from efpn_d2 import UserError, fit_anchors, load_config
from efpn_d2.anchors.clustering import cluster_ratios, cluster_shapes
from efpn_d2.anchors.fit import best_ious, cluster_anchors
from efpn_d2.anchors.levels import lay_on_levels
from efpn_d2.formats.catalog import open_dataset

STRIDES = [4, 8, 16]


def planted(centres, noise=0.05):
    random = np.random.default_rng(0)
    counts = random.integers(200, 600, len(centres))
    return np.repeat(centres, counts, axis=0) * random.lognormal(0, noise, (counts.sum(), 2))


@pytest.mark.parametrize("noise", [0.03, 0.1])
@pytest.mark.parametrize("count", [2, 3, 5, 8])
def test_planted_clusters_are_recovered(count, noise):
    ratios, scales = 2.2 ** (np.arange(count) - count / 2), 8 * 2.0 ** np.arange(count)
    centres = np.column_stack([scales / ratios**0.5, scales * ratios**0.5])
    np.testing.assert_allclose(cluster_ratios(planted(centres, noise), 0).centres, ratios, rtol=0.05)
    np.testing.assert_allclose(cluster_shapes(planted(centres, noise), 0).centres, centres, rtol=0.05)


def test_wide_boxes_give_anchors_that_detectron2_generates_wide():
    cfg = tiny_config()
    cluster_anchors(planted([[40, 10], [120, 30], [400, 100]]), STRIDES).apply_to(cfg)
    generator = build_anchor_generator(cfg, [ShapeSpec(stride=stride) for stride in STRIDES])
    x0, y0, x1, y1 = np.concatenate([level.numpy() for level in generator.cell_anchors]).T
    np.testing.assert_allclose((x1 - x0) / (y1 - y0), 4, rtol=0.02)
    np.testing.assert_allclose(x1 - x0, [40, 120, 400], rtol=0.03)


@pytest.mark.parametrize("boxes", [[[30, 20]], [[30, 20]] * 500, [[30, 20], [90, 200]], [[4, 4], [900, 30], [50, 51]]])
def test_few_or_identical_boxes_each_get_an_anchor(boxes):
    assert best_ious(np.array(boxes, float), cluster_anchors(boxes, STRIDES).shapes).min() > 0.9


def test_a_rare_large_class_is_within_reach_of_an_anchor():
    random = np.random.default_rng(0)
    cars, harbors = random.lognormal(3, 0.4, (10_000, 2)), random.uniform(250, 350, (30, 2))
    assert best_ious(harbors, cluster_anchors(np.vstack([cars, harbors]), STRIDES).shapes).min() > 0.24


def test_small_objects_are_not_dealt_out_to_coarse_levels():
    scales = np.array([10.0, 15, 22, 35, 80])
    finest, middle, coarsest = lay_on_levels(scales, scales, STRIDES)
    assert finest == [10, 15, 22, 35] and 80 in middle and len({*middle, *coarsest}) == 8


def test_anchors_that_a_user_gives_are_not_clustered_away():
    sizes = ["MODEL.ANCHOR_GENERATOR.SIZES", [[8], [16], [32]]]
    own_file = put("c.yaml", "_BASE_: Base-EFPN-lite.yaml\nMODEL: {ANCHOR_GENERATOR: {ASPECT_RATIOS: [[1.0]]}}")
    given = [("Base-EFPN-lite.yaml", []), ("Base-EFPN-lite.yaml", sizes), (own_file, [])]
    given.append((own_file, [*sizes, "EFPN.CLUSTER_ANCHORS", True]))
    assert [load_config(*pair).EFPN.CLUSTER_ANCHORS for pair in given] == [True, False, False, True]


def test_no_boxes_is_an_error():
    with pytest.raises(UserError, match="at least one box"):
        cluster_anchors(np.zeros((0, 2)), STRIDES)


@settings(max_examples=30)
@given(st.lists(st.floats(2, 900), min_size=1, max_size=8), st.integers(1, 5))
def test_levels_are_equally_full_and_keep_every_scale(scales, levels):
    strides = [4 * 2**i for i in range(levels)]
    sizes = np.array(lay_on_levels(np.array(scales), np.array(scales), strides))
    assert sizes.shape[0] == levels and (np.diff(sizes.ravel()) >= 0).all()
    assert all(np.abs(np.log(sizes / scale)).min() < 0.13 for scale in scales)
    assert (sizes[1:, 0] >= 6 * np.array(strides[1:])).all()


def test_boxes_are_clustered_as_the_network_sees_them():
    put("d/images/a.png"), put("d/labelTxt/a.txt", "10 10 50 10 50 20 10 20 ship")
    resized = {"EFPN.CROPS.SIZE": 0, "INPUT.MIN_SIZE_TRAIN": [300], "EFPN.AUGMENT.QUARTER_TURNS": False}
    assert fit_anchors(tiny_config("d:all", settings=resized)).boxes.tolist() == [[120, 30]]
    assert fit_anchors(tiny_config("d:all", settings={"EFPN.AUGMENT.ROTATION": 0})).aspect_ratios == [
        pytest.approx([0.25, 4], rel=0.01)
    ]


def test_the_written_config_works_from_another_folder(efpn, synthetic, tmp_path, monkeypatch):
    (tmp_path / "data").symlink_to(synthetic)
    command = "anchors", "--config-file", "demo.yaml", "--out"
    status, output = efpn(*command, "new/a.yaml", "DATASETS.TRAIN", "data")
    assert status == 0 and "mean best IoU" in output and Path("new/a.png").exists()
    efpn(*command, "new/b.yaml", "DATASETS.TRAIN", "data")
    assert Path("new/a.yaml").read_text() == Path("new/b.yaml").read_text()
    assert "cannot replace" in efpn("anchors", "--config-file", "new/a.yaml", "--out", "new/a.yaml")[1]
    monkeypatch.chdir("/")
    cfg = load_config(tmp_path / "new/a.yaml")
    assert str(cfg.MODEL.ANCHOR_GENERATOR.SIZES) in output and not cfg.EFPN.CLUSTER_ANCHORS
    assert cfg.EFPN.CROPS.SIZE == 192 and Path(cfg.DATASETS.TRAIN[0]).exists()


def test_clustered_anchors_beat_the_defaults_on_other_scenes(real_data):
    dota = with_sizes(open_dataset(real_data / "dota-scoring"))
    for name, fitted, other in (
        ("NWPU", open_dataset("nwpu_train"), open_dataset("nwpu_val")),
        ("DOTA", replace(dota, scenes=dota.scenes[::2]), replace(dota, scenes=dota.scenes[1::2])),
    ):
        default, clustered = held_out_fit(f"{name}/efpn_X_101_32x8d.yaml", fitted, other)
        assert clustered > default
