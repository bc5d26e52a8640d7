"""A dataset's files and folders, whatever their letter case."""

import os
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from efpn_d2.core.errors import UserError
from efpn_d2.images.finding import IMAGE_SUFFIXES, walk

SPLITS = ("train", "val", "test")
_SPLIT_SPELLINGS = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}
_SAMPLED_FILES = 20


def child(folder: Path | None, *names: str) -> Path | None:
    """The first of `names` that `folder` holds."""
    if folder is None or not folder.is_dir():
        return None
    entries = {name.casefold(): name for name in os.listdir(folder)}  # noqa: PTH208
    return next((folder / entries[name.casefold()] for name in names if name.casefold() in entries), None)


def split_of(name: str) -> str | None:
    """The split that a folder of this name holds, such as "val" for Valid or CVAT's obj_Validation_data."""
    word = re.sub(r"^obj_(.+)_data$", r"\1", name.casefold())
    word = _SPLIT_SPELLINGS.get(word, word)
    return word if word in SPLITS else None


def splits_among(names: Iterable[str]) -> list[str]:
    """The splits that are the first folder of any of these relative paths."""
    found = {split_of(folder) for folder in {name.partition("/")[0] for name in names if "/" in name}}
    return [split for split in SPLITS if split in found]


def last_part(name: str) -> str:
    return name.rpartition("/")[2]


def pairing_key(name: str) -> str:
    """A file's path less its extension, as it is compared with its partner's. b.jpg.txt belongs to b.jpg."""
    key = name.casefold()
    return key.rpartition(".")[0] if key.endswith(IMAGE_SUFFIXES) else key


class Tree:
    """The files below `root`, listed once however many readers look at them. `root` may itself be a file.

    `class_column` is the one that the user named, for vector labels.
    """

    def __init__(self, root: Path, class_column: str | None = None) -> None:
        self.root, self.class_column = root, class_column
        self._listings: dict[tuple[tuple[str, ...], Path], dict[str, Path]] = {}

    @cached_property
    def names(self) -> list[str]:
        return list(walk(self.root)) if self.root.is_dir() else []

    def images(self, folder: Path | None = None) -> dict[str, Path]:
        return self._listing(IMAGE_SUFFIXES, folder or self.root)

    def scene_images(self) -> dict[str, Path]:
        """Those in `images/`, or all of them where there is no such folder."""
        return self.images(child(self.root, "images"))

    def files(self, suffix: str, folder: Path | None = None) -> dict[str, Path]:
        """Those at any depth below `folder`, or the root, by their path from it, less the extension."""
        return self._listing((suffix,), folder or self.root)

    def likely_labels(self, suffix: str) -> list[Path]:
        """Some files that are named after an image; or any, where there are no images. They tell the format."""
        stems = {folded_stem(name) for name in self.names if name.lower().endswith(IMAGE_SUFFIXES)}
        names = [name for name in self.names if name.lower().endswith(suffix)]
        named = [name for name in names if pairing_key(folded_stem(name)) in stems] if stems else names
        filled = (path for path in map(self.root.joinpath, named) if path.stat().st_size)
        return [path for path, _ in zip(filled, range(_SAMPLED_FILES))]

    def _listing(self, suffixes: tuple[str, ...], folder: Path) -> dict[str, Path]:
        if (suffixes, folder) not in self._listings:
            prefix = "".join(f"{part}/" for part in folder.relative_to(self.root).parts)
            names = [name for name in self.names if name.startswith(prefix) and name.lower().endswith(suffixes)]
            self._listings[suffixes, folder] = _by_stem(folder, (name.removeprefix(prefix) for name in names))
        return self._listings[suffixes, folder]


def files_in(folder: Path | None, *suffixes: str) -> dict[str, Path]:
    """The files of one folder, by their name less the extension."""
    if folder is None or not folder.is_dir():
        return {}
    return _by_stem(folder, (name for name in walk(folder, deep=False) if name.lower().endswith(suffixes)))


def folded_stem(name: str) -> str:
    """A file's name in one letter case, without its folders and extension."""
    return last_part(name).rpartition(".")[0].casefold()


def _by_stem(folder: Path, names: Iterable[str]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for name in names:
        stem = name.rpartition(".")[0]
        if stem in found:
            raise UserError(f"{found[stem]} and {name} share a name, so their labels cannot be told apart.")
        found[stem] = folder / name
    return found
