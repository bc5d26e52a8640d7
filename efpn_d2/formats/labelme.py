"""LabelMe, and X-AnyLabeling after it: a JSON file of `shapes` for each image."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from efpn_d2.core.affine import Size
from efpn_d2.core.dataset import Dataset
from efpn_d2.core.errors import UserError
from efpn_d2.core.files import json_text, mentions, read_json
from efpn_d2.core.geometry import bounds
from efpn_d2.core.scene import DIFFICULT, PLAIN
from efpn_d2.formats.builder import NOT_SHAPES, DatasetBuilder
from efpn_d2.formats.entries import Entry, class_name, ellipse, expecting, points, stated_size
from efpn_d2.formats.folders import Tree, splits_among

# The numbers of points that each kind of shape may have.
_POINTS = {"rectangle": (2, 4), "oriented_rectangle": (4,), "rotation": (4,), "circle": (2,), "mask": (2,)}
_MARKS = ("point", "points", "line", "linestrip")
_NOT_CLASSES = ("__ignore__", "_background_")


def matches(tree: Tree) -> bool:
    return any(mentions(path, "shapes") for path in tree.likely_labels(".json"))


def splits(tree: Tree) -> list[str]:
    return splits_among(tree.scene_images() or tree.files(".json"))


def read(tree: Tree, split: str | None) -> Dataset:
    builder = DatasetBuilder("LabelMe")
    for name, image, path in builder.pair(tree.scene_images(), tree.files(".json"), split):
        builder.add(name, image, *parse(path, builder))
    return builder.build()


def parse(path: Path, builder: DatasetBuilder) -> tuple[list[Entry], Size | None]:
    """Its objects, and the size of the image that they were drawn on."""
    content = read_json(path)
    with expecting("a LabelMe file of shapes", path):
        size = stated_size(content.get("imageWidth"), content.get("imageHeight"), str(path))
        return _entries(content["shapes"], path, builder), size


def file_text(
    image_path: str,
    size: Size,
    polygons: np.ndarray,
    names: Sequence[str],
    oriented: bool,
    difficulty: np.ndarray | None = None,
) -> str:
    """`image_path` is from the file's own folder. A tilted rectangle is a polygon, which every release can edit."""
    kind, drawn = ("polygon", polygons) if oriented else ("rectangle", bounds(polygons).reshape(-1, 2, 2))
    shapes: list[dict[str, Any]] = [
        {"label": name, "points": corners, "group_id": None, "shape_type": kind, "flags": {}}
        for name, corners in zip(names, drawn.round(2).tolist())
    ]
    for index in () if difficulty is None else np.flatnonzero(difficulty == DIFFICULT):
        shapes[index]["difficult"] = True
    image = {"imagePath": image_path, "imageData": None, "imageHeight": size[1], "imageWidth": size[0]}
    return json_text({"version": "5.0.1", "flags": {}, "shapes": shapes, **image})


def _entries(shapes: list[dict[str, Any]], path: Path, builder: DatasetBuilder) -> list[Entry]:
    objects = defaultdict(list)
    for number, shape in enumerate(shapes, start=1):
        where, kind = f"{path}, shape {number}", shape.get("shape_type") or "polygon"
        name = class_name(shape["label"], where)
        if kind in _MARKS:
            builder.notes[NOT_SHAPES] += 1
        elif name in _NOT_CLASSES:
            builder.notes[f"{name} shapes left out"] += 1
        else:
            # Polygons of one class and group are the parts of one object.
            is_part = kind == "polygon" and shape.get("group_id") is not None
            key = (name, shape["group_id"]) if is_part else number
            difficulty = DIFFICULT if shape.get("difficult") is True else PLAIN
            objects[key].append(Entry(where, name, _coordinates(kind, shape["points"], where), difficulty))
    return [
        parts[0]._replace(coordinates=[value for part in parts for value in part.coordinates])
        for parts in objects.values()
    ]


def _coordinates(kind: str, pairs: list[Sequence[Any]], where: str) -> Sequence[float]:
    if kind != "polygon" and kind not in _POINTS:
        raise UserError(f"{where}: the shape_type {kind!r} is not one that we know.")
    if len(pairs) < 3 if kind == "polygon" else len(pairs) not in _POINTS[kind]:
        raise UserError(f"{where}: a {kind} cannot have {len(pairs)} points.")
    values = points(pairs, where)
    if kind == "circle":  # its centre, and a point on it
        radius = math.dist(values[:2], values[2:])
        return ellipse(values[:2], (radius, radius))
    if kind == "mask":  # its first and last pixels
        return [*values[:2], values[2] + 1, values[3] + 1]
    return values
