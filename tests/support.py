"""Small models and inputs that several test files use."""

from pathlib import Path

import numpy as np
import pytest
import rasterio
import shapely
import torch
from detectron2.structures import Boxes, Instances
from PIL import Image
from pyogrio import raw
from rasterio.warp import transform_geom
from scipy import ndimage

from efpn_d2 import UserError, load_config
from efpn_d2.core.dataset import Dataset
from efpn_d2.core.detections import Detections
from efpn_d2.core.geometry import corners
from efpn_d2.core.scene import Labels, Scene
from efpn_d2.core.shapes import Shapes
from efpn_d2.formats.catalog import open_dataset
from efpn_d2.inference.scenes import SceneDetector, TileResult
from efpn_d2.inference.settings import ModelSettings
from efpn_d2.modeling.matching import IGNORED, TrueBoxes
from efpn_d2.weights.reading import fetch

ROOT = Path(__file__).parent.parent
ORIENTED = {"EFPN.ORIENTED": True}
GUIDED = {"MODEL.PROPOSAL_GENERATOR.NAME": "GuidedAnchoringRPN"}
ONE_BOX_HEAD = {"MODEL.AERIAL_HEADS.REFINE": False}
TINY = {
    "MODEL.DEVICE": "cpu",
    "MODEL.RESNETS.DEPTH": 50,
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 16,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 32,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 16,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 512,
    "MODEL.RPN.PRE_NMS_TOPK_TEST": 200,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 200,
    "MODEL.ROI_HEADS.NMS_THRESH_TEST": 0.3,
    "DATALOADER.NUM_WORKERS": 0,
    "SOLVER.IMS_PER_BATCH": 2,
    "SOLVER.MAX_ITER": 4,
    "EFPN.CROPS.SIZE": 96,
    "EFPN.CLUSTER_ANCHORS": False,
    "EFPN.ORIENTED": False,
    "EFPN.TEST.INT8": False,
}

# Enough for a tiny model to learn the synthetic scenes well, in about a minute.
LEARNING = {
    "SOLVER.MAX_ITER": 400,
    "EFPN.CROPS.SIZE": 192,
    "EFPN.CROPS.ZOOM": [1, 1],
    "EFPN.AUGMENT.ROTATION": 0,
    "EFPN.AUGMENT.COLOR": 0,
    "EFPN.AUGMENT.GREY_INVERSION": 0,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 96,
}


def pairs(settings):
    return [str(part) for pair in settings.items() for part in pair]


def tiny_options(data, folder, settings=()):
    return pairs(TINY | {"DATASETS.TRAIN": data, "DATASETS.TEST": data, "OUTPUT_DIR": folder} | dict(settings))


def tiny_config(data="none", folder="run", settings=()):
    return load_config("demo.yaml", tiny_options(data, folder, settings))


def targets(size, boxes, classes=None):
    boxes = torch.as_tensor(boxes, dtype=torch.float32).reshape(-1, 4)
    classes = torch.zeros(len(boxes), dtype=torch.long) if classes is None else torch.as_tensor(classes).long()
    return Instances(size, gt_boxes=Boxes(boxes), gt_classes=classes)


def true_boxes(boxes, ignored=()):
    """Of a batch of one image."""
    classes = [0] * len(boxes) + [IGNORED] * len(ignored)
    return TrueBoxes.of([targets((1, 1), [list(box) for box in (*boxes, *ignored)], classes)])


def sample(size, boxes, classes=None):
    return {"image": torch.randint(255, (3, *size), dtype=torch.uint8), "instances": targets(size, boxes, classes)}


def random_boxes(count, extent, least, most, seed=0):
    random = np.random.default_rng(seed)
    sizes = random.uniform(least, most, (count, 2))
    starts = random.random((count, 2)) * (extent - sizes)
    return np.hstack([starts, starts + sizes])


def labels(boxes, classes=0, difficulty=0):
    boxes = np.array(boxes, float).reshape(-1, 4)
    return Labels(corners(boxes), np.zeros(len(boxes), int) + classes, np.zeros(len(boxes), int) + difficulty)


def rectangles(rows):
    """From rows of x, y, length, width and degrees clockwise, by complex arithmetic of their own."""
    x, y, length, width, degrees = np.array(rows, float).reshape(-1, 5).T[:, :, None]
    points = x + 1j * y + (length * [-1, 1, 1, -1] + 1j * width * [-1, -1, 1, 1]) / 2 * np.exp(1j * np.radians(degrees))
    return np.stack([points.real, points.imag], axis=-1)


def random_rectangles(count, extent, least, most, seed=0):
    low, high = [0, 0, least, least, 0], [extent, extent, most, most, 360]
    return rectangles(np.random.default_rng(seed).uniform(low, high, (count, 5)))


def polygon_iou(first, second):
    """By GEOS, row by row."""
    first, second = shapely.polygons(np.asarray(first, float)), shapely.polygons(np.asarray(second, float))
    shared = shapely.area(shapely.intersection(first, second, grid_size=1e-7))
    return shared / (shapely.area(first) + shapely.area(second) - shared)


def turned_labels(polygons, classes=0, difficulty=0):
    return Labels(polygons, np.zeros(len(polygons), int) + classes, np.zeros(len(polygons), int) + difficulty)


def turned_detections(polygons, scores=1.0, classes=0):
    count = len(polygons)
    return Detections(polygons, np.zeros(count) + scores, np.zeros(count, int) + classes, oriented=True)


def one_scene(truth, classes=("a",), size=(10_000, 10_000), image=None, oriented=False):
    return Dataset("test", "test", classes, [Scene("scene", image, *size, truth, truth, oriented=oriented)])


def detections(boxes, scores=1.0, classes=0):
    boxes = np.array(boxes, float).reshape(-1, 4)
    return Detections.from_boxes(boxes, np.zeros(len(boxes)) + scores, np.zeros(len(boxes), int) + classes)


def put(path, content=None, size=(200, 100)):
    """Write text, bytes, or else a noise image."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if content is None:
        random = np.random.default_rng(list(path.name.encode()))
        Image.fromarray(random.integers(255, size=(size[1], size[0], 3), dtype=np.uint8)).save(path)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def put_raster(path, pixels, **profile):
    pixels = np.atleast_3d(pixels)
    height, width, count = pixels.shape
    with rasterio.open(path, "w", width=width, height=height, count=count, dtype=pixels.dtype, **profile) as file:
        file.write(pixels.transpose(2, 0, 1))
    return Path(path)


def objects_by_scene(dataset):
    return {
        scene.name: [
            (dataset.classes[label], box) for label, box in zip(scene.labels.classes, scene.labels.boxes.tolist())
        ]
        for scene in dataset.scenes
    }


def contents(spec, split=None):
    return objects_by_scene(open_dataset(spec, split))


class BrightSpots:
    """A stand-in network that finds each white patch, so that the scene path can be checked exactly."""

    batch_size, runs_on, label_offset = 3, "nothing", (0.0, 0.0)

    def __init__(self):
        self.tiles = 0

    def __call__(self, tiles):
        self.tiles += len(tiles)
        return [TileResult(detections(self.boxes(tile[..., 0] > 127))) for tile in tiles]

    def boxes(self, bright):
        spots = ndimage.find_objects(ndimage.label(bright)[0]) if bright.any() else []
        return [[x.start, y.start, x.stop, y.stop] for y, x in spots]


def scene_detector(model, tiling, **options):
    return SceneDetector(model, ModelSettings(("spot",), tiling, **options))


def painted(boxes, width, height):
    pixels = np.full((height, width), 20, np.uint8)
    for x0, y0, x1, y1 in boxes:
        pixels[y0:y1, x0:x1] = 255
    return pixels


def bare_ground(width, height):
    """Nearly black. One colour would never reach the network."""
    return np.random.default_rng(0).integers(2, size=(height, width, 3), dtype=np.uint8)


def iou(first, second):
    """Of boxes, row by row."""
    return Shapes(first).iou(Shapes(second))


def precision_and_recall(truth, boxes):
    """Each true box may be found once, at IoU 0.5."""
    found = {int(overlap.argmax()) for overlap in (iou(truth, box[None]) for box in boxes) if overlap.max() > 0.5}
    return len(found) / max(len(boxes), 1), len(found) / len(truth)


def hub_file(name):
    """A pretrained model, or else a skip."""
    try:
        return fetch(name)
    except UserError as error:
        pytest.skip(str(error))


UTM, HALF_METRE = "EPSG:32631", rasterio.Affine(0.5, 0, 500_000, 0, -0.5, 5_400_000)


def put_geotiff(path, pixels=None, transform=HALF_METRE, crs=UTM, **profile):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pixels = np.zeros((100, 200, 3), np.uint8) if pixels is None else pixels
    return put_raster(path, pixels, crs=crs, transform=transform, **profile)


def on_ground(boxes, crs=UTM, transform=HALF_METRE, raster_crs=UTM):
    """Pixel boxes as shapely polygons in `crs`, by rasterio's own functions."""
    shapes = [shapely.Polygon([transform @ corner for corner in own]) for own in corners(np.array(boxes, float))]
    return [shapely.geometry.shape(transform_geom(raster_crs, crs, shape)) for shape in shapes]


def put_vectors(path, shapes, crs=UTM, layer=None, **columns):
    """As GDAL, and so QGIS, writes them."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    fields = [np.array(values, None if isinstance(values[0], int | float) else object) for values in columns.values()]
    raw.write(path, shapely.to_wkb(shapes), fields, list(columns), layer=layer, crs=crs, geometry_type="Unknown")
    return Path(path)
