"""A record, in a folder of results, of each image that is done.

It lets a stopped job go on, and tells which images the results belong to when they are read back as labels.
"""

import json
import os
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
import shapely

from efpn_d2.core.areas import Area
from efpn_d2.core.files import atomic_path, json_text, text_digest
from efpn_d2.core.outputs import RECEIPTS, written_for
from efpn_d2.images.finding import Place, Url

_VERSION = 1
Arrays = dict[str, Any]


@dataclass(frozen=True)
class Done:
    """One image of one job.

    Attributes:
        image: its path from the folder of results; empty for a URL.
        content: a digest of the image.
        job: a digest of the model and the options.
        scene: what the results call it.
        files: those in the folder that have its results, from earlier jobs and then from this one.
        thresholds: the score at which a detection counts, by class.
        sought: the classes that were reported.
    """

    image: str
    content: str
    job: str
    scene: str
    files: list[str]
    thresholds: dict[str, float]
    sought: list[str]


class Result(NamedTuple):
    """`area` is the part of the image that was searched."""

    done: Done
    files: list[Path]
    area: Area


def area_in(arrays: Mapping[str, Any]) -> Area:
    return shapely.from_wkb(arrays["area"].item()) if "area" in arrays else None


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder, self.records = folder, folder / RECEIPTS / "done"

    def path_to(self, image: Place) -> str:
        return "" if isinstance(image, Url) else os.path.relpath(image.absolute(), self.folder.resolve())

    def note(self, image: Place, done: Done, arrays: Arrays) -> None:
        """`arrays` are what was found."""
        earlier, _ = self.look_up(image) or (done, None)
        if earlier.content == done.content:
            done = replace(done, files=[*(name for name in earlier.files if name not in done.files), *done.files])
        with atomic_path(self._record(image)) as partial:
            np.savez(partial, about=json_text({"format_version": _VERSION, **asdict(done)}), **arrays)

    def look_up(self, image: Place) -> tuple[Done, Arrays] | None:
        return _read(self._record(image))

    def results(self) -> list[Result]:
        """The images whose files are still there. A file that was deleted may since have been written for others."""
        records = sorted(filter(None, map(_read, self.records.glob("[!.]*.npz"))), key=lambda record: record[0].image)
        claims = defaultdict(list)
        for index, (done, _) in enumerate(records):
            for name in done.files:
                claims[self.folder / Path(name).name].append(index)
        files = defaultdict(list)
        for path, indices in claims.items():
            are_in_it = written_for(path, [records[index][0].content for index in indices]) if path.is_file() else []
            for index in compress(indices, are_in_it):
                files[index].append(path)
        return [Result(done, files[i], area_in(arrays)) for i, (done, arrays) in enumerate(records) if files[i]]

    def _record(self, image: Place) -> Path:
        known_as = image.address if isinstance(image, Url) else self.path_to(image)
        return self.records / f"{text_digest(known_as)}.npz"


def _read(record: Path) -> tuple[Done, Arrays] | None:
    """None if it is missing, damaged or of another version: its image is then simply not done."""
    with suppress(OSError, ValueError, KeyError, TypeError, EOFError, BadZipFile), np.load(record) as content:
        about = json.loads(str(content["about"]))
        if about.pop("format_version") == _VERSION:
            return Done(**about), {name: content[name] for name in content.files if name != "about"}
    return None
