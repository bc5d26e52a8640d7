"""The images that int8 is calibrated on, and whether it then does as well as PyTorch."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import filterfalse, islice
from typing import NamedTuple

import numpy as np
from detectron2.config import CfgNode

from efpn_d2.core.console import track
from efpn_d2.core.dataset import Dataset
from efpn_d2.core.detections import Detections
from efpn_d2.core.geometry import touching_pairs
from efpn_d2.core.scene import Labels
from efpn_d2.core.settings import flatten
from efpn_d2.data.registry import as_record
from efpn_d2.engine.testing import SceneModel
from efpn_d2.evaluation.scoring import score
from efpn_d2.images.opening import open_image
from efpn_d2.images.source import is_blank
from efpn_d2.inference.planning import plan_tiles
from efpn_d2.inference.resampling import own_resampling
from efpn_d2.inference.scenes import TileModel
from efpn_d2.inference.settings import ModelSettings
from efpn_d2.modeling.inputs import as_detections

MOST_LOSS = 0.5  # points of mAP
_LEAST_OBJECTS = 20  # fewer would pass anything
_CALIBRATION_TILES = 24
_CHECKED_PIXELS = 1e9  # as the network sees them, which bounds the check's time


class Int8Data(NamedTuple):
    """Where `judging` has no labels, int8 is judged by how well it finds PyTorch's own detections."""

    calibrating: Dataset
    judging: Dataset | None


class Verdict(NamedTuple):
    passed: bool
    reason: str


def calibration_tiles(dataset: Dataset, settings: ModelSettings) -> Iterator[np.ndarray]:
    """Tiles as prediction cuts them, from scenes throughout the dataset, with objects wherever any are labelled."""
    random, scenes = np.random.default_rng(0), dataset.sample(_CALIBRATION_TILES)
    tiles_a_scene = math.ceil(_CALIBRATION_TILES / len(scenes))
    for scene in track(scenes, "Calibrating int8", len(scenes)):
        assert scene.image is not None
        with open_image(scene.image, settings.rendering) as image:
            resampling = own_resampling(image, settings)
            tiles = plan_tiles(settings, image.width, image.height, resampling, scene.area)
            windows = np.array([tile.window for tile in tiles], float).reshape(-1, 4)
            has_objects = np.isin(np.arange(len(tiles)), touching_pairs(windows, scene.labels.boxes)[0])
            best_first = (tiles[index] for index in np.argsort(random.random(len(tiles)) - has_objects))
            pixels = (image.read(tile.window, tile.size) for tile in best_first)
            yield from islice(filterfalse(is_blank, pixels), tiles_a_scene)


def judge(cfg: CfgNode, reference: TileModel, int8: TileModel, dataset: Dataset | None) -> Verdict:
    if dataset is None:
        return Verdict(False, "there is no labelled val split to check it on")
    settings = ModelSettings.from_config(flatten(cfg))
    dataset = _affordable_part(dataset, settings)
    expected, measure = _detect_all(cfg, reference, dataset, "PyTorch"), "mAP"
    if not dataset.labelled:
        dataset, measure = _labelled_by(expected, dataset, settings), "mAP_all_point"
    objects = sum(len(scene.labels.whole) for scene in dataset.scenes)
    if objects < _LEAST_OBJECTS:
        return Verdict(False, f"{dataset.name} has {objects} objects, and {_LEAST_OBJECTS} are needed to check it")

    def mean_ap(found: Mapping[str, Detections]) -> float:
        """Upright labels cannot judge an angle."""
        scores = score(dataset, found, cfg.EFPN.TEST.PROTOCOL)
        return (scores.oriented if scores.oriented and dataset.oriented else scores).summary()[measure]

    before, after = mean_ap(expected), mean_ap(_detect_all(cfg, int8, dataset, "int8"))
    reason = f"it scores {after:.2f} mAP on {dataset.name}, and PyTorch {before:.2f}"
    return Verdict(before - after <= MOST_LOSS, reason)


def _affordable_part(dataset: Dataset, settings: ModelSettings) -> Dataset:
    pixels = sum(scene.width * scene.height for scene in dataset.scenes) * sum(scale**2 for scale in settings.scales)
    return replace(dataset, scenes=dataset.sample(max(1, int(len(dataset.scenes) * min(1, _CHECKED_PIXELS / pixels)))))


def _detect_all(cfg: CfgNode, model: TileModel, dataset: Dataset, name: str) -> dict[str, Detections]:
    detect, scenes = SceneModel(cfg, model), track(dataset.scenes, f"Checking {name}", len(dataset.scenes))
    return {scene.name: as_detections(detect([as_record(scene)])[0]["instances"]) for scene in scenes}


def _labelled_by(found: Mapping[str, Detections], dataset: Dataset, settings: ModelSettings) -> Dataset:
    """With the detections that prediction would report as its labels."""
    scenes = []
    for scene in dataset.scenes:
        confident = found[scene.name][found[scene.name].reach(settings.class_thresholds)]
        labels = Labels(confident.polygons, confident.classes, np.zeros(len(confident), int))
        scenes.append(replace(scene, labels=labels, published=labels, oriented=settings.oriented))
    name = f"PyTorch's own detections in {dataset.name}"
    return replace(dataset, name=name, classes=settings.classes, scenes=scenes, labelled=True, protocol="voc")
