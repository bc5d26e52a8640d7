"""From what a user types, a name or a path, to a dataset.

A layout is a module or object with `matches(tree)`, `splits(tree)` and `read(tree, split)`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from efpn_d2.core.dataset import Dataset, concatenate
from efpn_d2.core.errors import UserError, suggestion
from efpn_d2.formats import coco, dota, label_files, labelme, nwpu, predicted, rsod, unlabelled, vector, voc, yolo
from efpn_d2.formats.folders import SPLITS, Tree, child, split_of
from efpn_d2.formats.holdout import SIDES, hold_out
from efpn_d2.formats.mix_file import is_mix_file, read_mix_file
from efpn_d2.formats.mixing import BUILT_IN_MIX, read_mix
from efpn_d2.formats.overlooked import count_overlooked
from efpn_d2.formats.published import PUBLISHED_NAMES, datasets_home, read_published
from efpn_d2.formats.vector_files import VECTOR_SUFFIXES
from efpn_d2.images.finding import full_path

ALL_SPLITS = "all"
_PACKAGED = {"builtin": BUILT_IN_MIX}  # the data of the built-in model


@dataclass(frozen=True)
class Location:
    """A dataset that is found but not yet read. Two are equal if they would give the same scenes.

    With `is_held_out`, the dataset has no splits of its own, and `split` is one side of a holdout.
    """

    place: str
    split: str | None
    available_splits: tuple[str, ...] = field(compare=False)
    read_split: Callable[[str | None], Dataset] = field(compare=False)
    is_held_out: bool = False

    @property
    def undivided(self) -> "Location":
        return replace(self, split=None, is_held_out=False) if self.is_held_out else self

    def read(self, name: str) -> Dataset:
        return self.part_of(self.undivided.read_files(name))

    def part_of(self, undivided: Dataset) -> Dataset:
        return hold_out(undivided, self.split) if self.is_held_out and self.split and undivided.labelled else undivided

    def read_files(self, name: str) -> Dataset:
        dataset = replace(self.read_split(self.split), name=name, split=self.split)
        if not dataset.scenes:
            raise UserError(f"There are no labelled images in {dataset.summary()} docs/datasets.md shows the layouts.")
        return dataset


def open_dataset(spec: str | Path, default_split: str | None = None) -> Dataset:
    """Read a published dataset's name, or `path`, `path:split` or `path#class_column:split`.

    A path that holds several splits gives `default_split`, or else all of them. One with none is divided if it is
    asked for its train or val split by name.
    """
    return locate(str(spec), default_split).read(str(spec))


def open_splits(spec: str) -> dict[str, Dataset]:
    """Each split of a dataset by name, with "other" for scenes in none. If there is only one, its name is empty."""
    location = locate(spec)
    everything = location.read(spec)
    names = [name for name in location.available_splits if name in SPLITS]
    if location.split or len(names) < 2:
        return {"": everything}
    splits = {}
    for name in names:
        try:
            splits[name] = replace(location, split=name).read(spec)
        except UserError:
            continue  # it is listed but not there, as the summary of the whole says
    taken = {scene.image and full_path(scene.image) for split in splits.values() for scene in split.scenes}
    if others := [scene for scene in everything.scenes if (scene.image and full_path(scene.image)) not in taken]:
        splits["other"] = replace(everything, scenes=others, split="other")
    return splits


def is_dataset(spec: str) -> bool:
    """Whether `spec` can only mean a dataset, and not an image or a plain folder of them."""
    path = Path(spec).expanduser()
    if path.exists():
        return path.is_file() and path.suffix.lower() in (".json", ".yaml", ".yml", ".xml", *VECTOR_SUFFIXES)
    return spec in PUBLISHED_NAMES or _parts_of(spec) is not None


def holds_coco_labels(folder: str) -> bool:
    return Path(folder).is_dir() and coco in label_files.find(Path(folder)).values()


def locate(spec: str, default_split: str | None = None, divide: bool = False) -> Location:
    """With `divide`, a path that has no splits gives its `default_split` as if that had been named."""
    if spec in PUBLISHED_NAMES:
        return Location(spec, None, (), lambda _: read_published(spec))
    parts = _parts_of(spec)
    if parts is None:
        raise UserError(f"{spec} is neither a path nor a dataset name.{suggestion(spec, PUBLISHED_NAMES)}")
    path, column, named_split = parts
    tree = Tree(Path(path).expanduser(), column or None)
    layout = _layout_of(tree)
    available, place = layout.splits(tree), f"{full_path(tree.root)}#{column}"
    side = split_of(named_split) if named_split or not divide else default_split
    if not available and side in SIDES:
        return Location(place, side, (), partial(_read, layout, tree), is_held_out=True)
    split = _choose_split(path, available, named_split.casefold(), default_split)
    return Location(place, split, tuple(available), partial(_read, layout, tree))


def _parts_of(spec: str) -> tuple[str, str, str] | None:
    """The path, class column and split. A path may itself hold # or :, so the longest that exists is taken."""
    before_split, _, split = spec.rpartition(":")
    for rest, named_split in ((spec, ""), (before_split, split)):
        before_column, _, column = rest.rpartition("#")
        for path, named_column in ((rest, ""), (before_column, column)):
            hides_a_split = ":" in named_column and not named_split
            path = str(_PACKAGED[path]) if path in _PACKAGED and not Path(path).exists() else path
            if path and not hides_a_split and Path(path).expanduser().exists():
                return path, named_column, named_split
    return None


def _choose_split(path: str, available: list[str], named: str, default: str | None) -> str | None:
    if named == ALL_SPLITS or not (named or (default and available)):
        return None
    wanted = split_of(named) or named or default
    if wanted in available:
        return wanted
    if not available:
        raise UserError(f"{path} has no splits, so none called {wanted}. Give the path alone, or with :train or :val.")
    raise UserError(
        f"{path} has no {wanted} split. Name one that it has, as in {path}:{available[0]}: {', '.join(available)}."
    )


def _read(layout: Any, tree: Tree, split: str | None) -> Dataset:
    dataset = layout.read(tree, split)
    # The files of other splits are not overlooked, and each split folder has had its own counted.
    return dataset if split or layout in (_SplitFolders, _Mix, predicted) else count_overlooked(dataset, tree)


class _SplitFolders:
    """A dataset in any layout in each of train/, val/ and test/."""

    @staticmethod
    def folders(root: Path) -> dict[str, Path]:
        found = {split_of(path.name): path for path in sorted(root.iterdir()) if split_of(path.name) and path.is_dir()}
        return {split: found[split] for split in SPLITS if split in found}

    @classmethod
    def matches(cls, tree: Tree) -> bool:
        if not (tree.root.is_dir() and cls.folders(tree.root)):
            return False
        if vector.labels_all_splits(tree) and _has_only_images(next(iter(cls.folders(tree.root).values()))):
            return False
        return not child(tree.root, "annotations", "labelTxt") and not label_files.matches(tree)

    @classmethod
    def splits(cls, tree: Tree) -> list[str]:
        return list(cls.folders(tree.root))

    @classmethod
    def read(cls, tree: Tree, split: str | None) -> Dataset:
        folders = cls.folders(tree.root)
        subtrees = [Tree(folders[name], tree.class_column) for name in ([split] if split else folders)]
        dataset = concatenate([_read(_layout_of(subtree), subtree, None) for subtree in subtrees], "")
        outside = Tree(tree.root)
        outside.names = [name for name in tree.names if not split_of(name.partition("/")[0])]
        return count_overlooked(dataset, outside)


class _Mix:
    """A file that names other datasets."""

    @staticmethod
    def splits(tree: Tree) -> list[str]:
        return list(read_mix_file(tree.root).parts)

    @classmethod
    def read(cls, tree: Tree, split: str | None) -> Dataset:
        return read_mix(read_mix_file(tree.root), partial(cls.open_part, tree.root.parent), split)

    @staticmethod
    def open_part(folder: Path, spec: str, split: str) -> Dataset:
        """A relative path is taken from the mix's folder, or else from that of the published datasets."""
        if spec in PUBLISHED_NAMES:
            return open_dataset(spec)
        for home in (folder, datasets_home()):
            if parts := _parts_of(whole := str(home / Path(spec).expanduser())):
                if is_mix_file(Path(parts[0])):
                    raise UserError(f"{spec} is itself a mix. List its datasets here.")
                return open_dataset(whole, split)
        raise UserError(f"{spec} is neither in {folder} nor in {datasets_home()}.{suggestion(spec, PUBLISHED_NAMES)}")


def _has_only_images(folder: Path) -> bool:
    return _layout_of(Tree(folder)) in (unlabelled, predicted)


def _layout_of(tree: Tree) -> Any:
    if is_mix_file(tree.root):
        return _Mix
    if yolo.is_described(tree):  # its data.yaml overrules what the folders suggest
        return yolo
    # In order of how surely a layout is recognised.
    folder_layouts = (nwpu, rsod, _SplitFolders, voc, labelme, vector, yolo, dota, label_files, predicted, unlabelled)
    for layout in folder_layouts if tree.root.is_dir() else (predicted, vector, label_files):
        if layout.matches(tree):
            return layout
    raise UserError(f"{tree.root} holds no images, and no labels in a format that we read. See docs/datasets.md.")
