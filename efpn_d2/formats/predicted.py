"""A folder that `efpn predict` wrote, in any format and however it was edited since, read as labels."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from efpn_d2.core.dataset import Dataset
from efpn_d2.core.errors import UserError
from efpn_d2.formats import csv, dota_results, labelme, vector, yolo, yolo_layout
from efpn_d2.formats.builder import DatasetBuilder
from efpn_d2.formats.coco import RESULTS_FILE
from efpn_d2.formats.entries import Entry
from efpn_d2.formats.folders import Tree
from efpn_d2.formats.journal import Done, Journal
from efpn_d2.formats.results import read_detections
from efpn_d2.formats.vector_files import VECTOR_SUFFIXES

_FORMAT = "results of efpn predict"


def matches(tree: Tree) -> bool:
    return bool(_results(tree.root))


def splits(tree: Tree) -> list[str]:
    return []


def read(tree: Tree, split: str | None) -> Dataset:
    folder, results = _folder(tree.root), _results(tree.root)
    for done, files in results:
        if len(files) > 1 and not all(map(dota_results.task_file, files)):
            raise UserError(
                f"{files[0]} and {files[1]} both hold results for {done.scene}. Name one, or delete the other."
            )
    present = [(done, files) for done, files in results if done.image and (folder / done.image).is_file()]
    if not present:
        raise UserError(
            f"The images of {tree.root} are no longer where they were, such as {results[0][0].image or 'a URL'}."
        )
    kinds = {_kind(files[0]) for _, files in present}
    if len(kinds) > 1:
        raise UserError(
            f"{folder} holds results in several formats: {', '.join(sorted(kinds))}. Keep one, or name a file."
        )
    images = {done.scene: (folder / done.image).resolve() for done, _ in present}
    if len(images) < len(present):  # of two jobs, whose files had to get other names
        images = {files[0].stem: (folder / done.image).resolve() for done, files in present}

    every_file = list(dict.fromkeys(path for _, files in present for path in files))
    if kinds == {"vector"}:
        names = list(images) if every_file[0].suffix == ".gpkg" else [files[0].stem for _, files in present]
        dataset = vector.read_files(every_file, dict(zip(names, images.values())), tree.class_column, all_labelled=True)
    elif kinds == {"scored"}:
        dataset = _from_scored(every_file, images, present[0][0].thresholds)
    else:
        builder = DatasetBuilder(_FORMAT)
        parse = _parser(kinds.pop(), folder, builder)
        for (name, image), (_, files) in zip(images.items(), present):
            builder.add(name, image, parse(files[0]), in_shares=files[0].suffix == ".txt")
        dataset = builder.build()
    dataset.notes["images that are no longer there left out"] = len(results) - len(present)
    sought = set.intersection(*(set(done.sought) for done, _ in present))
    return replace(dataset, format=_FORMAT, sought=tuple(sorted(sought)))


def _folder(root: Path) -> Path:
    return root if root.is_dir() else root.parent


def _results(root: Path) -> list[tuple[Done, list[Path]]]:
    """Each image that has result files in the folder `root`, or has the file `root`, with those files."""
    folder = _folder(root)
    listed = ((done, [folder / Path(name).name for name in done.files]) for done in Journal(folder).all_done())
    existing = ((done, [path for path in files if path.is_file() and root in (folder, path)]) for done, files in listed)
    return [(done, files) for done, files in existing if files]


def _kind(path: Path) -> str:
    if dota_results.task_file(path) or path.name == RESULTS_FILE:
        return "scored"
    return "vector" if path.suffix in VECTOR_SUFFIXES else {".csv": "CSV", ".txt": "YOLO"}.get(path.suffix, "LabelMe")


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
