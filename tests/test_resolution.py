"""One resolution on the ground, in training and in prediction."""

from dataclasses import replace

import numpy as np
import pytest
import rasterio
from PIL import Image
from support import HALF_METRE, BrightSpots, on_ground, painted, put_geotiff, put_vectors, tiny_config

from efpn_d2 import Detector, Trainer, UserError
from efpn_d2.core.areas import resized
from efpn_d2.data.datasets import training_data
from efpn_d2.data.samples import TrainingSamples
from efpn_d2.evaluation.scoring import score
from efpn_d2.formats.catalog import open_dataset
from efpn_d2.images.opening import open_image
from efpn_d2.inference.detector import ImageDetector
from efpn_d2.inference.settings import ModelSettings
from efpn_d2.tiling.grid import Tiling

SPOTS = np.array([[40, 40, 60, 52], [120, 100, 140, 112], [200, 160, 220, 172]])  # at 0.5 m


def at_resolution(path, across, down, east=0):
    """The same objects in pixels of another size. Returns them as shapes on the ground."""
    zoom = np.array([0.5 / across, 0.5 / down])
    transform = rasterio.Affine(across, 0, 500_000 + east, 0, -down, 5_400_000)
    boxes = (SPOTS * np.tile(zoom, 2)).round().astype(int)
    put_geotiff(path, painted(boxes, *((300, 240) * zoom).round().astype(int)), transform, tiled=True)
    return on_ground(boxes, transform=transform)


def spot_finder(resolutions, enlarging=1, **options):
    settings = ModelSettings(("spot",), Tiling(), resolutions=resolutions, enlarging=enlarging)
    return ImageDetector(BrightSpots(), settings, **options)


def test_training_sees_every_scene_at_the_median_resolution_and_stores_it():
    metres = [(0.125, 0.125), (0.5, 0.5), (0.5, 0.5), (1, 1), (0.25, 1)]
    shapes = [at_resolution(f"d/{n}.tif", *own, east=1000 * n) for n, own in enumerate(metres)]
    put_vectors("d/labels.gpkg", [shape for own in shapes for shape in own])
    plain = {"EFPN.AUGMENT.COLOR": 0, "EFPN.AUGMENT.GREY_INVERSION": 0, "EFPN.AUGMENT.ROTATION": 0}
    plain |= {"EFPN.CROPS.ZOOM": [1, 1], "EFPN.CROPS.MOSAIC": 0, "EFPN.TILES.BACKGROUND_SHARE": 0, "DATASETS.TEST": []}
    trainer = Trainer(tiny_config("d", settings=plain | {"SOLVER.MAX_ITER": 1}))
    samples, files = TrainingSamples(trainer.cfg, training_data(trainer.cfg)), set()
    for sample in map(samples.__getitem__, range(40)):
        whole = sample["instances"][sample["instances"].gt_classes == 0].gt_boxes.tensor.numpy()
        seen = np.array(BrightSpots().boxes(sample["image"][0].numpy() > 137))
        assert all(np.abs(seen - box).max(axis=1).min() <= 0.01 for box in whole)
        assert any(sorted(box[2:] - box[:2]) == [12, 20] for box in whole)
        files.add(sample["file_name"])
    trainer.train()
    assert len(files) == 5 and Detector("run").settings.resolutions == (0.5,)


@pytest.mark.parametrize(
    ("metres", "enlarging", "seen"),
    [
        (0.125, 1, (240, 300)),
        (0.51, 1, (235, 294)),
        (1, 1, (120, 150)),
        (4, 1, (60, 76)),
        (0.125, 3, (240, 300)),
        (1, 3, (240, 300)),  # to the finest of the range, and no further
        (2, 3, (180, 225)),  # threefold
        (4, 1.5, (60, 76)),  # by more, to reach the range at all
    ],
)
def test_an_image_is_brought_into_the_models_range(metres, enlarging, seen):
    at_resolution("a.tif", metres, metres)
    detector, shapes = spot_finder((0.5, 2), enlarging), []
    find = detector._scenes.model.boxes
    detector._scenes.model.boxes = lambda bright: shapes.append(bright.shape) or find(bright)
    found = detector("a.tif")
    assert shapes == [seen]
    np.testing.assert_allclose(found.boxes * metres / 0.5, SPOTS, atol=max(1, 2 * metres))


@pytest.mark.parametrize(("enlarging", "kernel"), [(1, "BILINEAR"), (3, "LANCZOS")])
def test_only_a_model_that_enlarges_by_choice_sees_sharper_pixels_than_training_did(enlarging, kernel):
    ground, tiles = np.random.default_rng(0).integers(0, 100, (40, 50, 3), np.uint8), []
    put_geotiff("a.tif", ground, HALF_METRE @ rasterio.Affine.scale(2))

    class Watching(BrightSpots):
        def __call__(self, batch):
            tiles.extend(batch)
            return super().__call__(batch)

    ImageDetector(Watching(), ModelSettings(("spot",), Tiling(), resolutions=(0.5,), enlarging=enlarging))("a.tif")
    np.testing.assert_array_equal(tiles, [Image.fromarray(ground).resize((100, 80), Image.Resampling[kernel])])


def test_far_coarser_imagery_is_refused_unless_a_resolution_is_given():
    at_resolution("a.tif", 2.5, 2.5)
    with pytest.raises(UserError, match=r"a.tif has pixels of 2.5 m, far too coarse for a model of 0.5 m"):
        spot_finder((0.5,))("a.tif")
    assert len(spot_finder((0.5,), resolution=0)("a.tif")) == len(spot_finder((0,))("a.tif")) == 3


def test_overviews_are_read_in_place_of_the_full_image():
    put_geotiff("a.tif", np.full((600, 600), 200, np.uint8), tiled=True)
    with rasterio.open("a.tif", "r+") as file:
        file.build_overviews([2, 4])
    with rasterio.open("a.tif", "r+") as file:
        file.write(np.full((1, 600, 600), 50, np.uint8))  # which leaves the overviews as they were
    with open_image("a.tif") as image:
        assert [int(image.read((3, 3, 503, 503), (side, side)).mean()) for side in (100, 250, 300)] == [200, 200, 50]


def test_the_built_in_model_finds_the_same_aircraft_at_any_fine_resolution_and_refuses_landsat(real_data, efpn, caplog):
    photo = Image.open(real_data / "NWPU VHR-10 dataset/positive image set/001.jpg").crop((300, 300, 800, 700))
    detector, found = Detector(classes=["airplane"]), []
    for metres in (0.6, 0.1):
        pixels = np.asarray(photo.resize([round(side * 0.6 / metres) for side in photo.size], Image.Resampling.BICUBIC))
        put_geotiff("a.tif", pixels, HALF_METRE @ rasterio.Affine.scale(metres / 0.5))
        found.append(detector("a.tif"))
    assert found[0].names == found[1].names == ["airplane"] and "from 0.1 m to the model's 0.3 m" in caplog.text
    np.testing.assert_allclose(found[0].boxes, found[1].boxes / 6, atol=6)
    status, output = efpn("predict", real_data / "geotiff/RGB.byte.tif", "--out", "o")
    assert status == 1 and "far too coarse" in output.splitlines()[-1] and output.count("RGB.byte.tif") == 1


def test_the_built_in_model_finds_cars_in_imagery_of_half_a_metre(real_data):
    mix = open_dataset("builtin:val")
    (scene,) = (scene for scene in mix.scenes if "P1478" in scene.name)
    car_park = resized(scene, (0.13 / 0.5, 0.13 / 0.5))
    photo = Image.open(scene.image).resize((car_park.width, car_park.height), Image.Resampling.BICUBIC)
    put_geotiff("a.tif", np.asarray(photo))
    assert score(replace(mix, scenes=[car_park]), {scene.name: Detector()("a.tif")}).ap["vehicle"] > 80
