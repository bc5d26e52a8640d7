"""Reading any tool's detections: DOTA's Task 1 and Task 2 files, or COCO results."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import NamedTuple
from zipfile import BadZipFile, ZipFile

import numpy as np

from efpn_d2.core.dataset import Dataset, class_key
from efpn_d2.core.detections import Detections
from efpn_d2.core.errors import UserError
from efpn_d2.core.geometry import corners
from efpn_d2.formats import coco, dota_results
from efpn_d2.formats.dota_results import task_file
from efpn_d2.formats.result_rows import ResultRows, SceneIndex

logger = logging.getLogger(__name__)

_MAX_UNZIPPED_BYTES = 4 << 30


class Results(NamedTuple):
    """Detections by scene name. `upright` is there where Task 2 files lie beside the Task 1 files in `found`."""

    found: dict[str, Detections]
    upright: dict[str, Detections] | None = None


def read_detections(
    paths: Sequence[Path],
    dataset: Dataset,
    first_category_id: int | None = None,
    renamed: Mapping[str, str] | None = None,
) -> Results:
    """From Task1_<class>.txt or Task2_<class>.txt files, a folder or zip of them, or a COCO results file."""
    index = SceneIndex(dataset, renamed or {})
    with TemporaryDirectory() as scratch:
        files = [file for path in paths for file in _result_files(path, Path(scratch))]
        _refuse_two_sets(files)
        parts = [
            dota_results.read(file, kind, index)
            if (kind := task_file(file))
            else coco.read_results(file, index, first_category_id)
            for file in files
        ]
    if index.unknown_classes:
        logger.warning("Not scored, as %s has no such class: %s.", dataset.name, ", ".join(index.unknown_classes))
    by_kind = [[part for part in parts if part.oriented == oriented] for oriented in (True, False)]
    return Results(*(_by_scene(own, dataset) for own in by_kind if own))


def _by_scene(parts: list[ResultRows], dataset: Dataset) -> dict[str, Detections]:
    scene, label, values = map(np.concatenate, zip(*parts))
    order = np.argsort(scene, kind="stable")
    order = order[label[order] >= 0]
    oriented, shapes = parts[0].oriented, values[:, 1:].take(order, axis=0)
    polygons = shapes.reshape(-1, 4, 2) if oriented else corners(shapes)
    everything = Detections(polygons, values[order, 0], label[order], dataset.classes, oriented=oriented)
    ends = np.searchsorted(scene[order], range(len(dataset.scenes) + 1)).tolist()
    return {item.name: everything[start:end] for item, start, end in zip(dataset.scenes, ends, ends[1:])}


def _result_files(path: Path, scratch: Path) -> list[Path]:
    if not path.exists():
        raise UserError(f"There is no {path}.")
    if path.is_dir():
        files = [file for file in sorted(path.iterdir()) if task_file(file) or file.name == coco.RESULTS_FILE]
    elif path.suffix.lower() == ".zip":
        files = _unzip(path, Path(mkdtemp(dir=scratch)))
    else:
        files = [path] if task_file(path) or path.suffix.lower() == ".json" else []
    if not files:
        raise UserError(
            f"{path}: expected Task1_<class>.txt or Task2_<class>.txt files, a zip of them, "
            "or a COCO results .json file."
        )
    return files


def _refuse_two_sets(files: list[Path]) -> None:
    """Results of two jobs may lie side by side, and only the user knows which are meant."""
    coco_files = [file for file in files if not task_file(file)]
    if coco_files and len(files) > 1:
        other = next((file for file in files if file != coco_files[0]), coco_files[0])
        others = other.with_name(f"Task{kind.task}_*.txt") if (kind := task_file(other)) else other
        raise UserError(f"There are two sets of detections. Which is to be scored: {coco_files[0]} or {others}?")
    seen: dict[tuple[int, str], Path] = {}
    for file in files:
        if kind := task_file(file):
            key = kind.task, class_key(kind.class_name)
            if key in seen:
                raise UserError(f"There are two files for one class. Which is to be scored: {seen[key]} or {file}?")
            seen[key] = file


def _unzip(path: Path, folder: Path) -> list[Path]:
    try:
        with ZipFile(path) as archive:
            members = [item for item in archive.infolist() if task_file(Path(item.filename))]
            if sum(item.file_size for item in members) > _MAX_UNZIPPED_BYTES:
                raise UserError(f"{path} unpacks to over {_MAX_UNZIPPED_BYTES >> 30} GiB, the limit.")
            return [Path(archive.extract(item, folder)) for item in members]
    except BadZipFile as error:
        raise UserError(f"Cannot read {path}: {error}.") from None
