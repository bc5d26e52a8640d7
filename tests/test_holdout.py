"""Dividing a dataset with no splits, and learning from part of an image."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio
import shapely
from support import (
    HALF_METRE,
    UTM,
    detections,
    on_ground,
    painted,
    put,
    put_geotiff,
    put_vectors,
    random_boxes,
    tiny_config,
)

from efpn_d2 import Trainer, UserError
from efpn_d2.data.datasets import evaluation_data, training_data
from efpn_d2.data.samples import TrainingSamples
from efpn_d2.evaluation.scoring import score
from efpn_d2.formats.catalog import open_dataset

BOXES = random_boxes(200, 1000, 8, 20).round()


def sides(spec):
    return open_dataset(f"{spec}:train"), open_dataset(f"{spec}:val")


def mosaic(folder="d", pixels=None):
    put_geotiff(f"{folder}/a.tif", np.zeros((1000, 1000), np.uint8) if pixels is None else pixels)
    put_vectors(f"{folder}/labels.gpkg", on_ground(BOXES))


def ground(dataset):
    """In UTM, by rasterio."""
    parts = []
    for scene in dataset.scenes:
        with rasterio.open(scene.image) as file:
            area = shapely.affinity.affine_transform(
                scene.area or shapely.box(0, 0, *file.shape[::-1]), file.transform.to_shapely()
            )
            parts.append(shapely.geometry.shape(rasterio.warp.transform_geom(file.crs, UTM, area)).buffer(0))
    return shapely.union_all(parts)


def test_a_folder_is_divided_by_image_with_copies_and_tiles_of_one_scene_together():
    names = [*(f"{n}" for n in range(14)), *(f"big__1__{x}___0" for x in (0, 100, 200))]
    for name in names:
        put(f"d/{name}.png"), put(f"d/{name}.txt", "1 1 9 1 9 9 1 9 car 0")
    for name in ("3", "4", "5"):
        shutil.copy(f"d/{name}.png", f"d/copy{name}.png"), shutil.copy(f"d/{name}.txt", f"d/copy{name}.txt")
    train, val = ({scene.name for scene in side.scenes} for side in sides("d"))
    assert len(train | val) == 20 and not train & val and 4 <= len(val) <= 6
    assert (
        all((name in val) == (f"copy{name}" in val) for name in "345")
        and len({name in val for name in names[14:]}) == 1
    )


def test_rasters_that_overlap_in_other_coordinate_systems_share_no_ground_between_the_sides():
    mosaic()
    x, y = rasterio.warp.transform(UTM, "EPSG:3857", [500_100], [5_399_900])
    put_geotiff("d/b.tif", np.zeros((500, 500), np.uint8), rasterio.Affine(1, 0, x[0], 0, -1, y[0]), "EPSG:3857")
    train, val = sides("d")
    assert len(train.scenes) == 2 and ground(train).intersection(ground(val)).area < 20  # m², of rounding
    assert ground(train).union(ground(val)).area == pytest.approx(500**2, rel=1e-3)
    counted = [len(side.scenes[0].labels.whole) for side in (train, val)]
    assert 25 <= counted[1] <= 55 and 185 <= sum(counted) <= 200


def test_correcting_a_few_labels_leaves_the_holdout_where_it_was():
    mosaic()
    before = ground(sides("d")[1])
    put_vectors("d/labels.gpkg", on_ground(BOXES[5:]))
    assert ground(sides("d")[1]).intersection(before).area > 0.8 * before.area


@pytest.mark.parametrize("crop", [96, 0], ids=["crops", "tiles"])
def test_no_training_sample_shows_the_ground_that_is_held_out(crop):
    mosaic()
    held_out = shapely.contains_xy(
        sides("d")[1].scenes[0].area.buffer(-3), *np.meshgrid(np.arange(1000), np.arange(1000))
    )
    put_geotiff("d/a.tif", np.uint8(255) * held_out)
    plain = {"EFPN.AUGMENT.COLOR": 0, "EFPN.AUGMENT.GREY_INVERSION": 0, "EFPN.TILES.BACKGROUND_SHARE": 0.5}
    cfg = tiny_config("d", settings=plain | {"EFPN.CROPS.SIZE": crop, "EFPN.TILES.SIZE": 160, "EFPN.TILES.OVERLAP": 40})
    samples = TrainingSamples(cfg, training_data(cfg))
    brightest = [int(samples[index]["image"].max()) for index in range(60)]
    assert max(brightest) == 124  # the blank that stands in for it


def test_detections_outside_the_labelled_area_are_not_judged():
    mosaic()
    val = sides("d")[1]
    assert score(val, {"a": detections(BOXES)}).summary()["mAP"] == pytest.approx(100)


def test_only_a_dataset_that_is_on_both_sides_is_divided(caplog):
    mosaic(pixels=painted(BOXES.astype(int), 1000, 1000)), mosaic("other")
    both = tiny_config("d", settings={"DATASETS.TEST": "./d/", "SOLVER.MAX_ITER": 1})
    assert (training_data(both).split, evaluation_data(both)[0].split) == ("train", "val")
    trainer, (train, val) = Trainer(both), (side.scenes[0] for side in sides("d"))
    trainer.train()
    (trained_on,) = trainer.data_loader.samples.views.scenes
    scores = json.loads(Path("run/eval/d/scores.json").read_text())
    assert trained_on.area.equals(train.area) and scores["objects"] == {"labels": len(val.labels.whole)}
    assert "flatters" not in caplog.text
    for changes in ({"DATASETS.TEST": "other"}, {"EFPN.HOLD_OUT": False}):
        cfg = tiny_config("d", settings=changes)
        assert training_data(cfg).scenes[0].area is evaluation_data(cfg)[0].scenes[0].area is None


def test_too_little_to_divide_is_said():
    put_geotiff("d/a.tif", transform=HALF_METRE), put_vectors("d/a.gpkg", on_ground([[10, 10, 90, 90]]))
    with pytest.raises(UserError, match="too few objects"):
        sides("d")
