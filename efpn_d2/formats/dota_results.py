"""DOTA's result files, one for each class.

Task 1 is oriented, with `scene score x1 y1 ... x4 y4` lines. Task 2 is upright, with `scene score x0 y0 x1 y1`.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np

from efpn_d2.core.detections import Detections
from efpn_d2.core.errors import UserError
from efpn_d2.core.files import read_lines, read_text, safe_name
from efpn_d2.formats.dota import one_word
from efpn_d2.formats.entries import numbers
from efpn_d2.formats.result_rows import ResultRows, SceneIndex, plausible

ORIENTED_TASK, UPRIGHT_TASK = 1, 2
_FIELDS = {ORIENTED_TASK: "score x1 y1 x2 y2 x3 y3 x4 y4", UPRIGHT_TASK: "score xmin ymin xmax ymax"}
_FILE_NAME = re.compile(r"task([12])_(.+)\.txt", re.IGNORECASE)


class TaskFile(NamedTuple):
    task: int
    class_name: str


def task_file(path: Path) -> TaskFile | None:
    """What a file of this name holds; None if it is not a result file."""
    found = _FILE_NAME.fullmatch(path.name)
    return TaskFile(int(found[1]), unquote(found[2])) if found else None


def tasks_for(oriented: bool) -> list[int]:
    return [ORIENTED_TASK, UPRIGHT_TASK] if oriented else [UPRIGHT_TASK]


def task_texts(task: int, classes: Sequence[str], found: Mapping[str, Detections]) -> dict[str, str]:
    """The text of each file, by name. A class with no detections has an empty one, as the server requires."""
    lines: list[list[str]] = [[] for _ in classes]
    template = "%s %.8f" + " %.2f" * (len(_FIELDS[task].split()) - 1) + "\n"
    for scene in sorted(found):
        own = found[scene]
        shapes = own.polygons.reshape(-1, 8) if task == ORIENTED_TASK else own.boxes
        for label, score, shape in zip(own.classes.tolist(), own.scores.tolist(), shapes.tolist()):
            lines[label].append(template % (scene, score, *shape))
    return {f"Task{task}_{safe_name(one_word(name))}.txt": "".join(own) for name, own in zip(classes, lines)}


def write_zip(path: Path, task: int, classes: Sequence[str], found: Mapping[str, Detections]) -> None:
    with ZipFile(path, "w", ZIP_DEFLATED) as archive:
        for name, text in task_texts(task, classes, found).items():
            archive.writestr(name, text)


def read(path: Path, kind: TaskFile, index: SceneIndex) -> ResultRows:
    count = len(_FIELDS[kind.task].split())
    lines = list(filter(None, map(str.strip, read_text(path).split("\n"))))
    if not lines:
        return ResultRows(np.zeros(0, int), np.zeros(0, int), np.zeros((0, count)))
    with suppress(ValueError, IndexError):
        # A scene's name may hold spaces, so the numbers are counted from the right.
        names = [line.rsplit(None, count)[-count - 1] for line in lines]
        values = np.loadtxt(lines, usecols=range(-count, 0), comments=None, ndmin=2)
        scene_of = {name: index.scene(name) for name in set(names)}
        if min(scene_of.values()) >= 0 and plausible(values).all():
            label = index.label(kind.class_name)
            return ResultRows(np.fromiter(map(scene_of.get, names), int), np.full(len(lines), label), values)
    raise _first_mistake(path, kind.task, index)


def _first_mistake(path: Path, task: int, index: SceneIndex) -> UserError:
    count = len(_FIELDS[task].split())
    for number, line in read_lines(path):
        where = f"{path}, line {number}"
        name, *fields = line.rsplit(None, count)
        if len(fields) != count or not plausible(np.array([numbers(fields, where)]))[0]:
            return UserError(f"{where}: expected `scene {_FIELDS[task]}` between spaces, found {line!r}.")
        if index.scene(name) < 0:
            return index.no_scene(name, where)
    return UserError(f"{path} is not a Task {task} file.")
