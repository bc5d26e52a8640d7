"""DOTA's labels: `x1 y1 ... x4 y4 class [difficult]` lines, in a file an image in `labelTxt/`, beside `images/`."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from efpn_d2.core.dataset import Dataset, class_key
from efpn_d2.core.errors import UserError
from efpn_d2.core.files import read_lines
from efpn_d2.core.scene import CUT, DIFFICULT, PLAIN, Labels
from efpn_d2.formats.builder import DatasetBuilder
from efpn_d2.formats.entries import Entry, numbers
from efpn_d2.formats.folders import Tree, child, splits_among

_V1_0 = (
    "plane",
    "baseball-diamond",
    "bridge",
    "ground-track-field",
    "small-vehicle",
    "large-vehicle",
    "ship",
    "tennis-court",
    "basketball-court",
    "storage-tank",
    "soccer-ball-field",
    "roundabout",
    "harbor",
    "swimming-pool",
    "helicopter",
)
CLASSES = {"v1.0": _V1_0, "v1.5": (*_V1_0, "container-crane")}
_HEADER = re.compile(r"(imagesource|gsd|acquisition dates?)\s*:", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?[\d.]+")
_UPRIGHT_FOLDER = re.compile(r"(hbb|task2).*/", re.IGNORECASE)


def matches(tree: Tree) -> bool:
    return _label_folder(tree.root, None) is not None or bool(tree.likely_labels(".txt"))


def splits(tree: Tree) -> list[str]:
    return splits_among(tree.scene_images() or tree.files(".txt", _label_folder(tree.root, None)))


def read(tree: Tree, split: str | None, version: str | None = None) -> Dataset:
    """Without a `version`, the classes are those in the files, and the version follows from them."""
    hint = " If these are DOTA v1.5 labels, use the dota_v1.5 datasets." if version == "v1.0" else ""
    builder = DatasetBuilder("DOTA", CLASSES[version] if version else (), class_hint=hint)
    folder = _label_folder(tree.root, version)
    if version and folder is None:
        raise UserError(f"{tree.root} has no labelTxt or labelTxt-{version} folder.")
    labels = tree.files(".txt", folder)
    # The published archives unpack into a further folder, beside one that has the same objects as upright boxes.
    oriented = {name: path for name, path in labels.items() if not _UPRIGHT_FOLDER.search(name)}
    builder.account_for(*labels.values())
    for name, image, label_file in builder.pair(tree.scene_images(), oriented or labels, split):
        builder.add(name, image, parse(label_file))
    dataset = builder.build()
    if version is None:
        newer = "1.5" in (folder or tree.root).name or "container-crane" in map(class_key, dataset.classes)
        version = "v1.5" if newer else "v1.0"
    return replace(dataset, protocol=f"dota-{version}")


def _label_folder(root: Path, version: str | None) -> Path | None:
    if version:
        return child(root, f"labelTxt-{version}", "labelTxt", "annfiles")
    return child(root, "labelTxt", "annfiles", *(f"labelTxt-{known}" for known in CLASSES))


def parse(path: Path) -> list[Entry]:
    entries, file = [], str(path)
    for number, line in read_lines(path):
        if _HEADER.match(line):
            continue
        where = f"{file}, line {number}"
        fields = line.replace(",", " ").replace(";", " ").split()
        words = fields[8:]
        has_difficulty = len(words) > 1 and _NUMBER.fullmatch(words[-1])
        difficulty = numbers([words.pop()], where)[0] if has_difficulty else PLAIN
        if not words or any(map(_NUMBER.fullmatch, words)):
            raise UserError(f"{where}: expected 8 coordinates, a class name and a difficulty, found {line!r}.")
        if difficulty not in (PLAIN, DIFFICULT, CUT):
            raise UserError(f"{where}: the difficulty must be 0, 1 or 2, not {fields[-1]}.")
        entries.append(Entry(where, " ".join(words).strip("\"'"), numbers(fields[:8], where), int(difficulty)))
    return entries


def label_text(labels: Labels, classes: Sequence[str]) -> str:
    names, line = [one_word(name.replace(",", " ").replace(";", " ")) for name in classes], "{:.1f} " * 8 + "{} {}\n"
    difficulty = np.minimum(labels.difficulty, CUT)  # the format has no crowds, and other tools ignore cut pieces
    rows = zip(labels.polygons.reshape(-1, 8).tolist(), labels.classes.tolist(), difficulty.tolist())
    return "".join(line.format(*corners, names[label], level) for corners, label, level in rows)


def one_word(class_name: str) -> str:
    return "-".join(class_name.split())
