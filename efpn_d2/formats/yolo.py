"""YOLO: `class` and then a box, an oriented box or an outline, in shares of the image size, in `labels/`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from efpn_d2.core.affine import Size
from efpn_d2.core.dataset import Dataset
from efpn_d2.core.errors import UserError
from efpn_d2.core.files import read_lines
from efpn_d2.core.geometry import bounds, sides
from efpn_d2.formats import yolo_layout
from efpn_d2.formats.builder import DatasetBuilder
from efpn_d2.formats.entries import Entry, numbers
from efpn_d2.formats.folders import Tree, child, files_in, last_part, pairing_key, split_of, splits_among
from efpn_d2.formats.yolo_layout import MAX_CLASSES, Description
from efpn_d2.images.finding import full_path, is_image

_NOT_LABELS = ("classes", "readme")


def is_described(tree: Tree) -> bool:
    """Whether a data.yaml rules the folder. Roboflow also puts one beside labels in DOTA's format."""
    if yolo_layout.describe(tree.root) is None:
        return False
    return not any(map(is_image, tree.names)) or matches(tree)


def matches(tree: Tree) -> bool:
    """By the labels being all numbers; DOTA's hold class names."""
    if not any(map(is_image, tree.names)):
        return False
    for path in tree.likely_labels(".txt"):
        for _, line in read_lines(path):
            return not any(character.isalpha() and character not in "eE" for character in line)
    return yolo_layout.label_folder(_image_folder(tree)) is not None


def splits(tree: Tree) -> list[str]:
    description = yolo_layout.describe(tree.root)
    return list(description.places) if description else splits_among(_folder_images(tree))


def read(tree: Tree, split: str | None) -> Dataset:
    description = yolo_layout.describe(tree.root)
    if description:
        images, missing = _described_images(description, split)
    else:
        named = _folder_images(tree).items()
        images = [image for name, image in named if split in (None, split_of(name.partition("/")[0]))]
        missing = {}
    if description and description.content:
        names = yolo_layout.names_in_yaml(description.path, description.content)
    else:
        names = yolo_layout.class_names(_image_folder(tree))

    label_files, orphans = _label_files(images)
    has_keypoints = bool(description and description.content.get("kpt_shape"))
    entries = {image: parse(path, names, has_keypoints) for image, path in label_files.items()}
    if not names:
        used = (int(entry.name.removeprefix("class_")) for found in entries.values() for entry in found)
        names = [f"class_{i}" for i in range(max(used, default=0) + 1)]

    builder = DatasetBuilder("YOLO", names)
    builder.account_for(*label_files.values(), *orphans)
    builder.notes.update(missing)
    builder.notes["images with no label file taken as background"] = len(images) - len(label_files)
    builder.notes["label files with no image left out"] = len(orphans)
    for image in images:
        builder.add(f"{image.parent.as_posix()}/{image.stem}", image, entries.get(image, []), in_shares=True)
    return replace(builder.build(), labelled=bool(label_files))


def parse(path: Path, names: list[str], has_keypoints: bool = False) -> list[Entry]:
    lines = [(number, line.replace(",", " ").replace(";", " ").split() or [line]) for number, line in read_lines(path)]
    # A box, a confidence and a track id are as many values as an outline has, but only they all end in an integer.
    tracked = all(len(fields) in (7, 11) and fields[-1].isdecimal() and fields[-1] != "0" for _, fields in lines)
    entries = []
    for number, fields in lines:
        where = f"{path}, line {number}"
        label, *values = numbers(fields[:5] if has_keypoints else fields, where)
        if len(values) < 4:
            raise UserError(f"{where}: expected a class and then `cx cy w h` or x y pairs, found {' '.join(fields)!r}.")
        if len(values) % 2 or (tracked and not has_keypoints):
            raise UserError(
                f"{where}: column {len(fields)} ({fields[-1]}) is no part of a shape. It may be a confidence, a track "
                "id or an angle. Labels have only `class cx cy w h` or `class x y x y …`."
            )
        count = len(names) or MAX_CLASSES
        if not (label.is_integer() and 0 <= label < count):
            raise UserError(f"{where}: the class must be from 0 to {count - 1}, not {label:g}.")
        if max(map(abs, values)) > 2:
            raise UserError(f"{where}: coordinates must be shares of the image size, from 0 to 1, not {max(values):g}.")
        name = names[int(label)] if names else f"class_{int(label)}"
        entries.append(Entry(where, name, _box(values) if len(values) == 4 else values))
    return entries


def label_text(polygons: np.ndarray, classes: np.ndarray, size: Size, oriented: bool) -> str:
    """Four corners if `oriented`, and else a centre and a size."""
    boxes = bounds(polygons)
    upright = np.stack([(boxes[:, :2] + boxes[:, 2:]) / 2, sides(boxes)], axis=1)
    shares = ((polygons if oriented else upright) / size).reshape(len(polygons), 8 if oriented else 4)
    line = "{}" + " {:.7f}" * shares.shape[1] + "\n"
    return "".join(line.format(label, *own) for label, own in zip(classes.tolist(), shares.tolist()))


def _box(centre_and_size: Sequence[float]) -> Sequence[float]:
    x, y, width, height = centre_and_size
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def _image_folder(tree: Tree) -> Path:
    return child(tree.root, "images") or tree.root


def _folder_images(tree: Tree) -> dict[str, Path]:
    return tree.images(_image_folder(tree))


def _described_images(description: Description, split: str | None) -> tuple[list[Path], dict[str, int]]:
    """The images of one split or of all, and counts of what is listed but missing."""
    if not description.places:
        raise UserError(f"{description.path} does not say where its train and val images are.")
    listed = {name: yolo_layout.listed_images(description, name) for name in ([split] if split else description.places)}
    absent = [name for name, images in listed.items() if images is None]
    if len(absent) == len(listed):
        places = ", ".join(description.places[absent[0]])
        raise UserError(f"{description.path} names {places} for {absent[0]}, but there is no such folder or list.")
    images = [image for part in listed.values() for image in part or []]
    missing = {
        "listed splits that are missing": len(absent),
        "listed images that are missing left out": images.count(None),
    }
    return list({full_path(image): image for image in images if image}.values()), missing


def _label_files(images: list[Path]) -> tuple[dict[Path, Path], list[Path]]:
    """Each image's label file, where it has one; and the label files in those folders that belong to no image."""
    by_folder = defaultdict(list)
    for image in images:
        by_folder[image.parent].append(image)
    found: dict[Path, Path] = {}
    orphans: list[Path] = []
    for folder, own_images in by_folder.items():
        texts = files_in(yolo_layout.label_folder(folder) or folder, ".txt")
        by_key = {pairing_key(name): path for name, path in texts.items()}
        keys = [image.stem.casefold() for image in own_images]
        found |= {image: by_key[key] for image, key in zip(own_images, keys) if key in by_key}
        if unused := by_key.keys() - {*keys, *_NOT_LABELS}:
            unlisted = {last_part(name).casefold() for name in Tree(folder).images()}  # of other splits
            orphans += [by_key[key] for key in unused - unlisted if not split_of(key)]
    return found, orphans
