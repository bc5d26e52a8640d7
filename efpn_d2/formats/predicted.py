"""A folder that `efpn predict` wrote, in any format and however it was edited since, read as labels."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from efpn_d2.core.areas import within
from efpn_d2.core.dataset import Dataset
from efpn_d2.core.errors import UserError
from efpn_d2.formats import csv, dota_results, labelme, vector, yolo, yolo_layout
from efpn_d2.formats.builder import DatasetBuilder
from efpn_d2.formats.coco import RESULTS_FILE
from efpn_d2.formats.entries import Entry
from efpn_d2.formats.folders import Tree
from efpn_d2.formats.journal import Journal, Result
from efpn_d2.formats.results import read_detections

_FORMAT = "results of efpn predict"
_KINDS = {".geojson": "GeoJSON", ".gpkg": "GeoPackage", ".csv": "CSV", ".txt": "YOLO"}
_WHOLE_JOB_KINDS = ("DOTA", "COCO", "GeoPackage")


def matches(tree: Tree) -> bool:
    return bool(_results(tree.root))


def splits(tree: Tree) -> list[str]:
    return []


def read(tree: Tree, split: str | None) -> Dataset:
    folder, listed = _folder(tree.root), _results(tree.root)
    results = [own for own in listed if own.done.image and (folder / own.done.image).is_file()]
    if not results:
        example = listed[0].done.image or "a URL"
        raise UserError(f"The images of {tree.root} are no longer where they were, such as {example}.")
    kind = _one_kind(results, folder)
    # Two jobs may have called two images alike, but not their files.
    names = [own.done.scene if kind in _WHOLE_JOB_KINDS else own.files[0].stem for own in results]
    images = {name: (folder / own.done.image).resolve() for name, own in zip(names, results)}

    every_file = list(dict.fromkeys(path for own in results for path in own.files))
    if kind in ("GeoJSON", "GeoPackage"):
        dataset = vector.read_files(every_file, images, tree.class_column, all_labelled=True)
    elif kind in _WHOLE_JOB_KINDS:
        dataset = _from_scored(every_file, images, results[0].done.thresholds)
    else:
        builder = DatasetBuilder(_FORMAT)
        parse = _parser(kind, folder, builder)
        for name, own in zip(names, results):
            builder.add(name, images[name], parse(own.files[0]), in_shares=kind == "YOLO")
        dataset = builder.build()

    # Ground that was not searched has no labels. A GeoPackage says which in a layer, which may have been edited.
    searched = {images[name]: own.area for name, own in zip(names, results) if own.area and kind != "GeoPackage"}
    scenes = [within(scene, searched[scene.image]) if scene.image in searched else scene for scene in dataset.scenes]
    dataset.notes["images that are no longer there left out"] = len(listed) - len(results)
    sought = set.intersection(*(set(own.done.sought) for own in results))
    return replace(dataset, format=_FORMAT, scenes=scenes, sought=tuple(sorted(sought)))


def _folder(root: Path) -> Path:
    return root if root.is_dir() else root.parent


def _results(root: Path) -> list[Result]:
    """Those in the folder `root`, or in the file."""
    results = Journal(_folder(root)).results()
    return results if root.is_dir() else [own._replace(files=[root]) for own in results if root in own.files]


def _one_kind(results: list[Result], folder: Path) -> str:
    """Where there are two sets of results, only the user knows which has the corrections."""
    for done, files, _ in results:
        if len(files) > 1 and not all(map(dota_results.task_file, files)):
            raise UserError(f"{files[0]} and {files[1]} both hold results for {done.scene}. Name one, or delete one.")
    kinds = sorted({_kind(own.files[0]) for own in results})
    if len(kinds) > 1:
        raise UserError(f"{folder} holds results in several formats: {', '.join(kinds)}. Keep one, or name a file.")
    return kinds[0]


def _kind(path: Path) -> str:
    if dota_results.task_file(path):
        return "DOTA"
    return "COCO" if path.name == RESULTS_FILE else _KINDS.get(path.suffix, "LabelMe")


def _parser(kind: str, folder: Path, builder: DatasetBuilder) -> Callable[[Path], list[Entry]]:
    if kind == "YOLO":
        names = yolo_layout.names_in_list(folder / yolo_layout.NAME_FILES[0])
        return lambda path: yolo.parse(path, names)
    return csv.parse if kind == "CSV" else lambda path: labelme.parse(path, builder)[0]


def _from_scored(files: list[Path], images: dict[str, Path], thresholds: dict[str, float]) -> Dataset:
    """These files hold the faint detections too, which are no labels."""
    empty = DatasetBuilder(_FORMAT, list(thresholds))
    for name, image in images.items():
        empty.add(name, image, [])
    unlabelled = replace(empty.build(), name=str(files[0].parent))
    by_scene = read_detections(files, unlabelled, first_category_id=1).found

    builder = DatasetBuilder(_FORMAT)
    for scene in unlabelled.scenes:
        found = by_scene[scene.name]
        found = found[found.reach(np.array(list(thresholds.values())))]
        shapes = found.polygons.reshape(-1, 8).tolist()
        builder.add(scene.name, scene.image, [Entry(scene.name, name, own) for name, own in zip(found.names, shapes)])
    return builder.build()
