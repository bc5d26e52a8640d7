"""The YAML file that describes a mix of datasets. docs/mixing.md shows it to users."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from efpn_d2.core.dataset import class_key, class_union
from efpn_d2.core.errors import UserError, suggestion
from efpn_d2.core.files import read_yaml
from efpn_d2.core.settings import all_numbers
from efpn_d2.formats.folders import SPLITS
from efpn_d2.formats.holdout import SIDES

MIX_VERSION = 1
_VERSION_KEY = "efpn_mix"
_ALL_CLASSES = "all"
_MOST_ZOOM, _MOST_SHIFT = 16, 100
_PART_KEYS = ("dataset", "scenes", "except", "hold_out", "labels", "labels_where_present", "weight", "zoom", "shift")


@dataclass(frozen=True)
class MixPart:
    """One entry of a split.

    Attributes:
        where: its file and place, for messages.
        scenes: patterns for the names of the scenes to take. With none, all are.
        excepted: patterns for those to leave out.
        hold_out: the side to take, if the chosen scenes are to be divided.
        labels: the classes that are labelled in every scene. None: the dataset's own.
        labels_where_present: those that are labelled only in the scenes that have one of them.
        shift: pixels rightwards and downwards, from its labels to their objects.
    """

    where: str
    dataset: str
    scenes: tuple[str, ...]
    excepted: tuple[str, ...]
    hold_out: str | None
    labels: tuple[str, ...] | None
    labels_where_present: tuple[str, ...]
    weight: float
    zoom: tuple[float, float]
    shift: tuple[float, float]


@dataclass(frozen=True)
class MixFile:
    path: Path
    classes: tuple[str, ...]
    renamed: dict[str, str]
    parts: dict[str, list[MixPart]]  # by split


def is_mix_file(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in (".yaml", ".yml") and _VERSION_KEY in read_yaml(path)


def read_mix_file(path: Path) -> MixFile:
    content = read_yaml(path)
    if str(content[_VERSION_KEY]) != str(MIX_VERSION):
        raise UserError(f"{path}: {_VERSION_KEY} must be {MIX_VERSION}. If a newer efpn_d2 wrote the file, upgrade.")
    _refuse_unknown_keys(content, (_VERSION_KEY, "classes", "rename", *SPLITS), str(path))
    classes = class_union(_names(content.get("classes"), f"{path}, classes"))
    parts = {split: _parts(content[split], classes, f"{path}, {split}") for split in SPLITS if content.get(split)}
    if not (classes and parts):
        raise UserError(f"{path} needs `classes`, and a list of datasets under `train`, `val` or `test`.")
    rename = content.get("rename") or {}
    if not isinstance(rename, dict):
        raise UserError(f"{path}, rename: give pairs, as in {{plane: airplane}}.")
    new_names = [_one_class(new, classes, f"{path}, rename") for new in rename.values()]
    return MixFile(path, classes, dict(zip(map(str, rename), new_names)), parts)


def _parts(entries: Any, classes: tuple[str, ...], where: str) -> list[MixPart]:
    entries = entries if isinstance(entries, list) else [entries]
    return [_part(entry, classes, f"{where} entry {number}") for number, entry in enumerate(entries, 1)]


def _part(entry: Any, classes: tuple[str, ...], where: str) -> MixPart:
    entry = entry if isinstance(entry, dict) else {"dataset": entry}
    _refuse_unknown_keys(entry, _PART_KEYS, where)
    if not (entry.get("dataset") and isinstance(entry["dataset"], str)):
        raise UserError(f"{where} needs `dataset`: a path or a name, in quotes if it looks like a number.")
    if entry.get("hold_out") not in (None, *SIDES):
        raise UserError(f"{where}: hold_out must be train or val.")
    weight, zoom, shift = entry.get("weight", 1), entry.get("zoom", 1), entry.get("shift", [0, 0])
    zoom = zoom if isinstance(zoom, list) else [zoom, zoom]
    if not (all_numbers([weight]) and weight < 1e9):
        raise UserError(f"{where}: weight must be a number above 0.")
    if not (len(zoom) == 2 and all_numbers(zoom) and 1 / _MOST_ZOOM <= zoom[0] <= zoom[1] <= _MOST_ZOOM):
        raise UserError(f"{where}: zoom must be a number or [least, most], from 1/{_MOST_ZOOM} to {_MOST_ZOOM}.")
    if not (all_numbers(shift, -_MOST_SHIFT) and len(shift) == 2 and max(shift) < _MOST_SHIFT):
        raise UserError(f"{where}: shift must be [right, down], each under {_MOST_SHIFT} pixels.")
    return MixPart(
        where=where,
        dataset=entry["dataset"],
        scenes=_names(entry.get("scenes"), f"{where}, scenes"),
        excepted=_names(entry.get("except"), f"{where}, except"),
        hold_out=entry.get("hold_out"),
        labels=_classes(entry["labels"], classes, f"{where}, labels") if "labels" in entry else None,
        labels_where_present=_classes(entry.get("labels_where_present"), classes, f"{where}, labels_where_present"),
        weight=float(weight),
        zoom=(float(zoom[0]), float(zoom[1])),
        shift=(shift[0], shift[1]),
    )


def _names(value: Any, where: str) -> tuple[str, ...]:
    """One name, or a list of them. YAML would read 0017 as 15, so a number is refused."""
    names = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(name, str) and name.strip() for name in names):
        raise UserError(f"{where}: give names, in quotes if they look like numbers.")
    return tuple(name.strip() for name in names)


def _classes(value: Any, classes: tuple[str, ...], where: str) -> tuple[str, ...]:
    if value == _ALL_CLASSES:
        return classes
    return tuple(_one_class(name, classes, where) for name in _names(value, where))


def _one_class(name: Any, classes: tuple[str, ...], where: str) -> str:
    known = {class_key(own): own for own in classes}
    if not isinstance(name, str) or class_key(name) not in known:
        raise UserError(f"{where}: {name} is not one of `classes`.{suggestion(str(name), classes)}")
    return known[class_key(name)]


def _refuse_unknown_keys(content: dict[Any, Any], known: tuple[str, ...], where: str) -> None:
    for key in content:
        if key not in known:
            raise UserError(f"{where}: there is no key {key}.{suggestion(str(key), known)}")
