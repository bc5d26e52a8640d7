"""No limit, resizing or setting decides a prediction in silence."""

import json
from pathlib import Path

import numpy as np
import pytest
import rasterio.warp
from PIL import Image
from pycocotools.coco import COCO
from rasterio.transform import from_origin
from support import BrightSpots, bare_ground, painted, precision_and_recall, put, put_raster, scene_detector

from efpn_d2 import Detector, UserError, load_config
from efpn_d2.core.settings import flatten
from efpn_d2.formats.catalog import open_dataset
from efpn_d2.formats.synthetic import synthetic_scene
from efpn_d2.images.opening import open_image
from efpn_d2.inference.detector import ImageDetector
from efpn_d2.inference.settings import ModelSettings
from efpn_d2.tiling.grid import Tiling
from efpn_d2.weights.built_in import SHIPPED_MODEL


def crowd_of(patches, side, count):
    """A square of count × count objects, each in a cell of its own."""
    canvas = Image.new("RGB", (side * count, side * count))
    for index in range(count**2):
        canvas.paste(patches[index % len(patches)].resize((side, side)), (index % count * side, index // count * side))
    return canvas


def tank_patches(scenes, tank, margin):
    boxes = [(scene, box) for scene in scenes for box in scene.labels.boxes[scene.labels.classes == tank]]
    grown = [(scene, box + np.array([-1, -1, 1, 1]) * margin * (box[2] - box[0])) for scene, box in boxes]
    return [Image.open(scene.image).crop(box.round().tolist()) for scene, box in grown]


@pytest.fixture(scope="module")
def tanks(synthetic):
    return crowd_of(tank_patches(open_dataset(synthetic, "train").scenes, 1, 0.25), 60, 8)


@pytest.mark.parametrize(
    "limits",
    [
        ["MODEL.RPN.PRE_NMS_TOPK_TEST", 40, "MODEL.RPN.POST_NMS_TOPK_TEST", 40],
        ["MODEL.RPN.PRE_NMS_TOPK_TEST", 200, "MODEL.AERIAL_HEADS.CROWD_OBJECTNESS", 1],
        ["TEST.DETECTIONS_PER_IMAGE", 40],
    ],
    ids=["more proposals", "split for proposals", "split for detections"],
)
def test_a_crowded_tile_loses_no_objects_to_a_limit(trained_run, tanks, limits):
    found = Detector(trained_run, score=0.5, overrides=limits)(tanks)
    found = found[found.classes == 1]  # so small a model takes a sliver of a tank at a seam for a vehicle
    cells = {tuple(cell) for cell in (found.polygons.mean(axis=1) // 60).tolist()}
    assert len(cells) >= 60 and len(found) <= 70  # of 64


def test_an_onnx_export_keeps_more_proposals_in_a_crowd_too(trained_run, tanks, efpn):
    limits = ["MODEL.RPN.PRE_NMS_TOPK_TEST", 40, "MODEL.RPN.POST_NMS_TOPK_TEST", 40]
    efpn("export", "--model", trained_run, "--out", "m.onnx", "--set", *limits[:2], "--set", *limits[2:])
    expected = Detector(trained_run, overrides=[*limits, "EFPN.PRECISION", "fp32"])(tanks)
    assert len(Detector("m.onnx")(tanks)) == len(expected) >= 60


@pytest.mark.parametrize("precision", ["int8", "fp32"])
def test_the_built_in_model_takes_its_recipes_tiles_and_enlarging_unless_told_otherwise(precision):
    def taken(*overrides):
        settings = Detector(overrides=["EFPN.PRECISION", precision, *overrides]).settings
        return settings.tiling.size, settings.tiling.overlap, settings.enlarging

    for cfg in (load_config("builtin.yaml"), load_config(SHIPPED_MODEL)):
        assert taken() == (cfg.EFPN.TILES.SIZE, cfg.EFPN.TILES.OVERLAP, cfg.EFPN.TEST.ENLARGING)
    assert taken("EFPN.TILES.SIZE", 640, "EFPN.TILES.OVERLAP", 50, "EFPN.TEST.ENLARGING", 1) == (640, 50, 1)


def test_a_setting_that_is_newer_than_a_model_file_keeps_it_in_int8():
    assert "int8" in Detector(device="cpu", overrides=["EFPN.TEST.ENLARGING", 1]).runs_on


def test_the_built_in_model_finds_a_crowd_of_real_tanks(real_data):
    assert Detector()(real_data / "cases/crowded/crowd.png").counts() == {"storage-tank": 676}


class FirstFew(BrightSpots):
    def boxes(self, bright):
        return super().boxes(bright)[:20]


def test_splitting_gives_every_object_once_or_else_a_warning(caplog):
    truth = [[x, y, x + 10, y + 10] for x in range(10, 700, 50) for y in range(10, 500, 50)]
    found = scene_detector(FirstFew(), Tiling(), capacity=16)(open_image(painted(truth, 700, 500))).detections
    assert sorted(found.boxes.tolist()) == truth and not caplog.text
    dense = [[x, y, x + 4, y + 4] for x in range(0, 150, 8) for y in range(0, 150, 8)]
    scene_detector(FirstFew(), Tiling(), capacity=16)(open_image(painted(dense, 150, 150)))
    assert "more objects than the model can report" in caplog.text


def test_a_models_own_threshold_does_not_overrule_the_score_asked_for(trained_run, efpn):
    efpn("export", "--model", trained_run, "--out", "m.safetensors", "--set", "MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.99)
    image = synthetic_scene(400, 300, np.random.default_rng(3))[0]
    assert Detector("m.safetensors", score=0.1)(image).scores.min() < 0.99


@pytest.mark.parametrize("onnx", [False, True])
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("EFPN.CLASSES", '["ship"]'),
        ("INPUT.FORMAT", "RGB"),
        ("MODEL.PIXEL_STD", "[1,1,1]"),
        ("MODEL.EFPN.DILATIONS", "[1,1,1]"),
    ],
)
def test_what_the_weights_depend_on_cannot_be_set(efpn, exported, onnx, key, value):
    status, output = efpn(
        "predict", put("a.png"), "--out", "o", "--set", key, value, *(["--model", exported] if onnx else [])
    )
    assert status == 1 and f"was trained with {key}" in output


class Sizes(BrightSpots):
    def __call__(self, tiles):
        self.shape = tiles[0].shape[:2]
        return super().__call__(tiles)


@pytest.mark.parametrize("config", ["NWPU", "DOTA", "RSOD"])
@pytest.mark.parametrize(("scale", "side"), [(1, 800), (0.5, 400), (0.25, 200)])
def test_the_papers_resizing_does_not_undo_scales_or_resolution(config, scale, side):
    path = put_raster("a.tif", bare_ground(1000, 1000), crs="EPSG:32631", transform=from_origin(5e5, 0, 1, 1))
    for scales, resolution in (([scale], None), ([1], 1.0004 / scale)):
        cfg, model = load_config(f"{config}/efpn_X_101_32x8d.yaml", ["EFPN.TEST.SCALES", scales]), Sizes()
        ImageDetector(model, ModelSettings.from_config(flatten(cfg)), resolution=resolution)(path)
        assert model.shape == (side, side)


def test_resolution_makes_square_pixels_of_degrees_at_60_north(trained_run):
    image, truth = synthetic_scene(900, 700, np.random.default_rng(5))
    degrees = 0.5 / 111_412  # of latitude; one of longitude is half as long here
    wide = np.asarray(image.resize((1800, 700)))
    path = put_raster("a.tif", wide, crs="EPSG:4326", transform=from_origin(10, 60, degrees, degrees))
    found = Detector(trained_run, resolution=0.5)(path)
    assert min(precision_and_recall(truth.boxes * [2, 1, 2, 1], found.boxes)) > 0.85


def test_a_local_coordinate_system_gives_pixel_boxes(trained_run, efpn):
    crs = rasterio.CRS.from_wkt('LOCAL_CS["site",UNIT["metre",1],AXIS["Easting",EAST],AXIS["Northing",NORTH]]')
    image = np.asarray(synthetic_scene(400, 300, np.random.default_rng(3))[0])
    command = (
        "predict",
        put_raster("a.tif", image, crs=crs, transform=from_origin(0, 0, 0.5, 0.5)),
        "--model",
        trained_run,
    )
    for folder, options in {"csv": ["--format", "csv"], "default": [], "resampled": ["--resolution", 0.5]}.items():
        assert efpn(*command, "--out", folder, *options)[0] == 0
        header, *rows = Path(folder, "a.csv").read_text().splitlines()
        assert header.endswith("ymax") and len(rows) == len(Detector(trained_run)(image)) >= 3
    status, output = efpn(*command, "--out", "o", "--format", "geojson")
    assert status == 1 and "does not lead to longitude and latitude" in output and len(output) < 400


@pytest.mark.parametrize("given", ["d/gt.json", "d"])
def test_coco_results_have_their_datasets_ids(trained_run, synthetic, efpn, given):
    scenes, images, annotations = open_dataset(synthetic, "val").scenes, [], []
    for image_id, (name, scene) in enumerate(zip("321", scenes), start=1):
        put(f"d/{name}.jpg", scene.image.read_bytes())
        images.append({"id": image_id, "file_name": f"{name}.jpg", "width": 400, "height": 300})
        for x0, y0, x1, y1 in scene.labels.boxes[scene.labels.classes == 1].tolist():
            box = {"bbox": [x0, y0, x1 - x0, y1 - y0], "id": len(annotations) + 1}
            annotations.append({"image_id": image_id, "category_id": 7} | box)
    categories = [{"id": 7, "name": "Storage tank"}]
    put("d/gt.json", json.dumps({"info": {}, "images": images, "annotations": annotations, "categories": categories}))
    status, output = efpn("predict", given, "--model", trained_run, "--out", "o", "--format", "coco", "--score", 0.5)
    assert status == 0 and "has no id for them: plane" in output
    results = COCO("d/gt.json").loadRes("o/detections.json").dataset["annotations"]
    assert sorted((r["image_id"], r["category_id"]) for r in results) == [(a["image_id"], 7) for a in annotations]


def test_onnx_on_a_gpu_that_it_cannot_use_is_refused(exported):
    import onnxruntime

    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        pytest.skip("this ONNX Runtime can use a GPU")
    with pytest.raises(UserError, match="onnxruntime-gpu"):
        Detector(exported, device="cuda")
