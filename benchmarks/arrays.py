"""Scoring, merging and clustering, with no network."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import shapely

from benchmarks.inputs import car_parks, crowd
from benchmarks.measuring import Row, Setting, Work, measure
from efpn_d2.anchors.fit import cluster_anchors
from efpn_d2.cli import main
from efpn_d2.core.detections import Detections
from efpn_d2.core.files import write_text
from efpn_d2.core.geometry import bounds, corners
from efpn_d2.core.scene import Labels
from efpn_d2.formats.dota import label_text
from efpn_d2.formats.dota_results import ORIENTED_TASK, UPRIGHT_TASK, task_texts
from efpn_d2.images import measuring
from efpn_d2.tiling.clipping import clip
from efpn_d2.tiling.grid import Tile, Tiling
from efpn_d2.tiling.merging import merge
from efpn_d2.tiling.suppression import suppress

_CLASSES = ("plane", "ship", "vehicle")


def rows(setting: Setting) -> Iterator[Row]:
    folder = _write_scoring_case(setting.scratch / "scoring", oriented=False)
    ours, loop = measure(_our_score, folder), measure(_loop_score, folder, repeats=1, warm_ups=0)
    yield Row("Scoring 1,000,000 detections from files", "a loop over detections", ours, loop)
    for count in (30_000, 300_000):
        yield Row(
            f"Merging {count:,} crowded boxes",
            "SAHI",
            measure(_our_merge, count),
            measure(_sahi_merge, count, repeats=1, warm_ups=0),
        )
    folder = _write_scoring_case(setting.scratch / "oriented", oriented=True)
    ours, loop = measure(_our_score, folder), measure(_loop_oriented_score, folder, repeats=1, warm_ups=0)
    yield Row("Scoring 1,000,000 oriented detections from files", "a loop over detections, with GEOS", ours, loop)
    for count in (30_000, 300_000):
        yield Row(f"Merging {count:,} oriented boxes, parked in rows", "", measure(_our_oriented_merge, count))
    for count in (3_000, 30_000):
        ours, theirs = measure(_our_suppression, count), measure(_rotated_nms, count, repeats=1, warm_ups=0)
        yield Row(f"Suppressing {count:,} oriented boxes, six an object", "Detectron2's nms_rotated", ours, theirs)
    yield Row("Clustering 400,000 boxes", "", measure(_cluster))


def _write_scoring_case(folder: Path, oriented: bool) -> Path:
    """400 scenes of 150 objects, each with 2,500 detections: half near an object, half anywhere."""
    random, found, objects = np.random.default_rng(0), {}, car_parks if oriented else crowd
    for index in range(400):
        truth, clutter = objects(150, 2000, index), objects(1250, 2000, 1000 + index)
        write_text(folder / "labels" / f"P{index}.txt", label_text(truth, _CLASSES))
        near = truth[random.integers(150, size=1250)]
        if oriented:
            shaken = near.polygons + random.uniform(-3, 3, (1250, 1, 2))
        else:
            shaken = corners(near.boxes + random.uniform(-4, 4, (1250, 4)))
        polygons, classes = np.vstack([shaken, clutter.polygons]), np.concatenate([near.classes, clutter.classes])
        found[f"P{index}"] = Detections(polygons, random.random(2500), classes)
    for name, text in task_texts(ORIENTED_TASK if oriented else UPRIGHT_TASK, _CLASSES, found).items():
        write_text(folder / "detections" / name, text)
    return folder


def _our_score(folder: Path) -> Work:
    def score() -> str:
        main(["score", str(folder / "detections"), str(folder / "labels"), "--json", str(folder / "scores.json")])
        scores = json.loads((folder / "scores.json").read_text())
        return f"mAP {scores.get('oriented', scores)['mAP']:.3f}"

    return score


def _loop_score(folder: Path) -> Work:
    def overlaps(box: np.ndarray, truth: Labels) -> np.ndarray:
        (x0, y0, x1, y1), (left, top, right, bottom) = box, truth.boxes.T
        width = np.maximum(np.minimum(right, x1) - np.maximum(left, x0) + 1, 0)
        shared = width * np.maximum(np.minimum(bottom, y1) - np.maximum(top, y0) + 1, 0)
        return shared / ((x1 - x0 + 1) * (y1 - y0 + 1) + (right - left + 1) * (bottom - top + 1) - shared)

    return partial(_loop_map, folder, UPRIGHT_TASK, overlaps)


def _loop_oriented_score(folder: Path) -> Work:
    def overlaps(values: np.ndarray, truth: Labels) -> np.ndarray:
        points, result = values.reshape(4, 2), np.zeros(len(truth))
        near = ((truth.boxes[:, :2] < points.max(axis=0)) & (truth.boxes[:, 2:] > points.min(axis=0))).all(axis=1)
        if near.any():
            own, others = shapely.polygons(points), shapely.polygons(truth.polygons[near])
            shared = shapely.area(shapely.intersection(own, others))
            result[near] = shared / (own.area + shapely.area(others) - shared)
        return result

    return partial(_loop_map, folder, ORIENTED_TASK, overlaps)


def _loop_map(folder: Path, task: int, overlaps: Callable[[np.ndarray, Labels], np.ndarray]) -> str:
    """The method of DOTA_devkit: for each class, one comparison with its scene's objects for each detection."""

    def class_ap(name: str) -> float:
        truth = {}
        for path in (folder / "labels").iterdir():
            rows = [line.split()[:8] for line in path.read_text().splitlines() if name in line]
            polygons, zeros = np.array(rows, float).reshape(-1, 4, 2), np.zeros(len(rows), int)
            truth[path.stem] = Labels(polygons, zeros, zeros, bounds(polygons))
        lines = [line.split() for line in (folder / "detections" / f"Task{task}_{name}.txt").read_text().splitlines()]
        values = np.array([[float(field) for field in line[1:]] for line in lines])
        taken, hits = set(), []
        for index in np.argsort(-values[:, 0]):
            scene = lines[index][0]
            own = overlaps(values[index, 1:], truth[scene]) if len(truth[scene]) else np.zeros(1)
            best = (scene, np.argmax(own))
            hits.append(bool(np.max(own) > 0.5) and best not in taken)
            if hits[-1]:
                taken.add(best)
        found = np.cumsum(hits)
        recall, precision = found / sum(map(len, truth.values())), found / np.arange(1, len(hits) + 1)
        return float(np.mean([precision[recall >= level].max(initial=0) for level in np.arange(0, 1.1, 0.1)]))

    return f"mAP {100 * np.mean([class_ap(name) for name in _CLASSES]):.3f}"


def _tile_detections(count: int) -> tuple[list[Tile], list[Detections], int]:
    """About `count` sightings, at a thousand objects a megapixel."""
    side = int((count / 1.45 * 1000) ** 0.5)
    tiles, truth = Tiling().tiles(side, side, least_overlap=True), crowd(count, side)
    pieces = clip(truth.polygons, np.array([tile.window for tile in tiles]))
    kept = np.argsort(pieces.object, kind="stable")[:count]
    found = Detections.from_boxes(
        pieces.boxes[kept], np.random.default_rng(0).uniform(0.3, 1, count), truth.classes[pieces.object[kept]]
    )
    return tiles, [found[pieces.window[kept] == index] for index in range(len(tiles))], side


def _our_merge(count: int) -> Work:
    tiles, found, side = _tile_detections(count)
    return lambda: merge(tiles, found, side, side)


def _our_oriented_merge(count: int) -> Work:
    """Each tile sees every object that reaches it, a pixel or so from where the next tile does."""
    side, random = int((count / 1.45 * 1000) ** 0.5), np.random.default_rng(0)
    tiles, truth = Tiling().tiles(side, side, least_overlap=True), car_parks(count, side, classes=1)
    pieces = clip(truth.polygons, np.array([tile.window for tile in tiles]))
    kept = np.argsort(pieces.object, kind="stable")[:count]
    polygons = truth.polygons[pieces.object[kept]] + random.normal(0, 0.7, (count, 1, 2))
    found = Detections(polygons, random.uniform(0.3, 1, count), np.zeros(count, int), oriented=True)
    by_tile = [found[pieces.window[kept] == index] for index in range(len(tiles))]
    return lambda: merge(tiles, by_tile, side, side)


def _candidates(count: int) -> Detections:
    random, truth = np.random.default_rng(0), car_parks(count // 6, int((count * 170) ** 0.5), classes=1)
    polygons = truth.polygons.repeat(6, axis=0) + random.normal(0, 1, (count, 1, 2))
    return Detections(polygons, random.random(count), np.zeros(count, int), oriented=True)


def _our_suppression(count: int) -> Work:
    found = _candidates(count)
    return lambda: f"{len(suppress(found, 0.3))} kept"


def _rotated_nms(count: int) -> Work:
    import torch
    from detectron2.layers import nms_rotated

    found = _candidates(count)
    length, width, bearing, _ = measuring.measure(found.polygons, None)
    boxes = torch.tensor(np.column_stack([found.polygons.mean(axis=1), length, width, 90 - bearing]))
    return lambda: f"{len(nms_rotated(boxes, torch.tensor(found.scores), 0.3))} kept"


def _sahi_merge(count: int) -> Work:
    from sahi.postprocess.combine import GreedyNMMPostprocess
    from sahi.prediction import ObjectPrediction

    found = Detections.join(_tile_detections(count)[1])
    predictions = [
        ObjectPrediction(box, label, _CLASSES[label], score=score)
        for box, label, score in zip(found.boxes.tolist(), found.classes.tolist(), found.scores.tolist())
    ]
    return lambda: GreedyNMMPostprocess(0.5, "IOS", class_agnostic=False)(predictions)


def _cluster() -> Work:
    random = np.random.default_rng(0)
    boxes = random.lognormal(3.3, 0.7, (400_000, 1)) * random.lognormal(0, 0.35, (400_000, 2))
    return lambda: cluster_anchors(boxes, [4, 8, 16]).report().splitlines()
