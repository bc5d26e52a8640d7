"""Pascal VOC and its kin: an XML file for each image, in `Annotations/` or beside the images.

Besides VOC's box, an object may have roLabelImg's turned box, SSDD's four corners, the outline of LabelMe's XML,
or the `rotation` that CVAT adds to its exports.
"""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from efpn_d2.core.affine import Size
from efpn_d2.core.dataset import Dataset
from efpn_d2.core.errors import UserError
from efpn_d2.core.files import read_xml, xml_root_tag
from efpn_d2.core.scene import DIFFICULT, PLAIN, Scene
from efpn_d2.formats.builder import DatasetBuilder
from efpn_d2.formats.entries import Entry, class_name, numbers, stated_size, turned_box
from efpn_d2.formats.folders import Tree, child, files_in, last_part, split_of, splits_among
from efpn_d2.formats.splits import listed_split

_CORNERS = ("x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4")
_DIFFICULTY = {"": PLAIN, "0": PLAIN, "false": PLAIN, "unspecified": PLAIN, "1": DIFFICULT, "true": DIFFICULT}


class VocFile(NamedTuple):
    entries: list[Entry]
    size: Size | None
    from_rolabelimg: bool


def matches(tree: Tree) -> bool:
    return any(xml_root_tag(path) in ("annotation", None) for path in tree.likely_labels(".xml"))


def splits(tree: Tree) -> list[str]:
    return list(_lists(tree)) or splits_among(_images(tree) or _label_files(tree))


def read(tree: Tree, split: str | None) -> Dataset:
    builder = DatasetBuilder("Pascal VOC")
    images, labels, lists = _images(tree), _label_files(tree), _lists(tree)
    chosen = set(listed_split(lists[split], map(last_part, images or labels))) if split and lists else None
    for name, image, label_file in builder.pair(images, labels, None if lists else split):
        if chosen is None or last_part(name) in chosen:
            file = parse(label_file)
            builder.add(name, image, file.entries, file.size, ignores_exif=file.from_rolabelimg)
    return builder.build()


def _images(tree: Tree) -> dict[str, Path]:
    return tree.images(child(tree.root, "JPEGImages", "images"))


def _label_files(tree: Tree) -> dict[str, Path]:
    found = tree.files(".xml", child(tree.root, "Annotations"))
    return {name: path for name, path in found.items() if not name.lower().endswith(".aux")}  # GDAL's sidecars


def _lists(tree: Tree) -> dict[str, Path]:
    files = files_in(child(child(tree.root, "ImageSets"), "Main"), ".txt")
    return {split_of(name) or name.casefold(): path for name, path in files.items()}


def parse(path: Path) -> VocFile:
    root = read_xml(path)
    if root.tag != "annotation":
        raise UserError(f"{path}: expected a Pascal VOC <annotation>, found <{root.tag}>.")
    entries = []
    for number, item in enumerate(root.findall("object"), start=1):
        where = f"{path}, object {number}"
        difficult = item.findtext("difficult", "").strip().lower()
        if difficult not in _DIFFICULTY:
            raise UserError(f"{where}: <difficult> must be 0 or 1, not {difficult}.")
        if item.findtext("deleted", "").strip() != "1":
            name = class_name(item.findtext("name"), where)
            entries.append(Entry(where, name, _shape(item, where), _DIFFICULTY[difficult]))
    width = root.findtext("size/width") or root.findtext("imagesize/ncols")
    height = root.findtext("size/height") or root.findtext("imagesize/nrows")
    from_rolabelimg = any(kind.text in ("bndbox", "robndbox") for kind in root.iterfind("object/type"))
    return VocFile(entries, stated_size(width, height, f"{path}, <size>"), from_rolabelimg)


def file_text(scene: Scene, image_name: str, classes: Sequence[str]) -> str:
    """An oriented object has SSDD's four corners beside its box."""

    def add(parent: Element, tag: str, **children: object) -> Element:
        element = SubElement(parent, tag)
        for name, value in children.items():
            SubElement(element, name).text = str(value)
        return element

    root, labels = Element("annotation"), scene.labels.whole
    SubElement(root, "filename").text = image_name
    add(root, "size", width=scene.width, height=scene.height, depth=3)
    for label, level, box, polygon in zip(labels.classes, labels.difficulty, labels.boxes, labels.polygons):
        item = add(root, "object", name=classes[label], difficult=level)
        add(item, "bndbox", **dict(zip(("xmin", "ymin", "xmax", "ymax"), box.round(2))))
        if scene.oriented:
            add(item, "rotated_bndbox", **dict(zip(_CORNERS, polygon.round(2).ravel())))
    indent(root)
    return tostring(root, encoding="unicode") + "\n"


def _shape(item: Element, where: str) -> Sequence[float]:
    def values(parent: str, *tags: str) -> Sequence[float]:
        texts = list(map(item.findall(parent)[0].findtext, tags))  # a path would be many times slower
        if None in texts:
            raise UserError(f"{where}: <{parent}> lacks <{tags[texts.index(None)]}>.")
        return numbers(texts, where)

    if item.find("robndbox") is not None:
        x, y, width, height, radians = values("robndbox", "cx", "cy", "w", "h", "angle")
        return turned_box((x - width / 2, y - height / 2, x + width / 2, y + height / 2), radians)
    if item.find("rotated_bndbox") is not None:
        return values("rotated_bndbox", *_CORNERS)
    if item.find("bndbox") is not None:
        return turned_box(values("bndbox", "xmin", "ymin", "xmax", "ymax"), _cvat_rotation(item, where))
    outline = numbers((point.findtext(axis) for point in item.iterfind("polygon/pt") for axis in "xy"), where)
    if len(outline) < 4:
        raise UserError(f"{where}: needs a <bndbox>, <robndbox>, <rotated_bndbox> or <polygon> of <pt> points.")
    if angle := _cvat_rotation(item, where):
        xs, ys = outline[::2], outline[1::2]
        return turned_box((min(xs), min(ys), max(xs), max(ys)), angle)
    return outline


def _cvat_rotation(item: Element, where: str) -> float:
    """In radians. CVAT's VOC export has it as an element, and its LabelMe export as text."""
    found = re.findall(r"\brotation=([^,\s]+)", item.findtext("attributes", ""))
    for attribute in item.iterfind("attributes/attribute"):
        if attribute.findtext("name", "").strip().lower() == "rotation":
            found.append(attribute.findtext("value"))
    return math.radians(numbers(found, where)[0]) if found else 0.0
