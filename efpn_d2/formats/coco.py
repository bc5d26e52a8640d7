"""COCO: labels in one JSON file of images, annotations and categories; results in a list of detections."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from efpn_d2.core.affine import Affine
from efpn_d2.core.dataset import Dataset, class_key, class_union
from efpn_d2.core.detections import Detections
from efpn_d2.core.errors import UserError
from efpn_d2.core.files import json_text, mentions, read_json
from efpn_d2.core.geometry import bounds, sides
from efpn_d2.core.scene import CROWD, CUT, PLAIN
from efpn_d2.formats.builder import DatasetBuilder
from efpn_d2.formats.entries import Entry, class_name, expecting, numbers, stated_size, turned_box
from efpn_d2.formats.listed_images import find_listed, usual_places
from efpn_d2.formats.result_rows import ResultRows, SceneIndex, plausible

RESULTS_FILE = "detections.json"
Json = dict[str, Any]
_OUTLINE_SLACK = 1.5  # pixels by which an outline's extent may differ from its bbox


def is_label_file(path: Path) -> bool:
    return path.suffix.lower() == ".json" and mentions(path, "categories") and mentions(path, "images")


def splits_in_file(path: Path) -> list[str]:
    return []


def read_file(path: Path, split: str | None = None) -> Dataset:
    content = read_json(path)
    with expecting("a COCO file of images, annotations and categories", path):
        return _build(path, content)


def _build(path: Path, content: Json) -> Dataset:
    annotations = content.get("annotations", [])
    images = {str(image["id"]): image for image in content["images"]}
    categories = _categories(content["categories"], {int(item["category_id"]) for item in annotations}, path)
    if len(images) < len(content["images"]):
        raise UserError(f"{path}: two images have the same id.")
    builder = DatasetBuilder("COCO", class_union(list(categories.values())))
    builder.account_for(path)

    entries = defaultdict(list)
    for number, item in enumerate(annotations, start=1):
        where = f"{path}, annotation {number}"
        if str(item["image_id"]) not in images or int(item["category_id"]) not in categories:
            raise UserError(f"{where}: image {item['image_id']} or category {item['category_id']} is not listed.")
        difficulty = CROWD if int(item.get("iscrowd") or 0) else PLAIN
        name = categories[int(item["category_id"])]
        entries[str(item["image_id"])].append(Entry(where, name, _coordinates(item, where), difficulty))

    places = usual_places(path, path.stem.rpartition("_")[2], path.stem)
    files = find_listed([image["file_name"] for image in images.values()], places)
    have_images = any(files)
    for (key, image), file in zip(images.items(), files):
        size = stated_size(image.get("width"), image.get("height"), f"{path}, image {key}")
        builder.add_listed(image["file_name"], file, entries[key], size, have_images=have_images, coco_id=image["id"])
    return replace(builder.build(), categories=categories, labelled="annotations" in content)


def _categories(listed: list[Json], used_ids: set[int], path: Path) -> dict[int, str]:
    """The class of each id, in order. Roboflow lists the project's name as the parent of all, which is no class."""
    names = {int(item["id"]): class_name(item["name"], str(path)) for item in listed}
    if len(names) < len(listed):
        raise UserError(f"{path}: two categories have the same id.")
    parents = {
        int(parent["id"])
        for parent in listed
        if parent.get("supercategory") in (None, "", "none")
        and any(item is not parent and item.get("supercategory") == parent["name"] for item in listed)
    }
    return {i: names[i] for i in sorted(names) if i in used_ids or i not in parents}


def _coordinates(item: Json, where: str) -> Sequence[float]:
    if len(item.get("bbox") or ()) != 4:
        raise UserError(f"{where}: needs a bbox of x, y, width and height.")
    x, y, width, height = numbers(item["bbox"], where)
    box = (x, y, x + width, y + height)
    attributes = item.get("attributes")
    if isinstance(attributes, dict) and attributes.get("rotation"):  # CVAT's: the bbox is from before the turn
        return turned_box(box, math.radians(numbers([attributes["rotation"]], where)[0]))
    return outline_in_box(item.get("segmentation"), box) or box


def outline_in_box(segmentation: Any, box: Sequence[float]) -> list[float] | None:
    """The object's outline, fitted to its box exactly; None if it has none, or one that the box contradicts."""
    try:
        outline = np.concatenate(segmentation, dtype=float).reshape(-1, 2)
    except (TypeError, ValueError):  # none, or a mask
        return None
    if len(outline) < 3:
        return None
    xs, ys = outline.T.tolist()  # on so few points, NumPy's calls would take most of the time
    extent = min(xs), min(ys), max(xs), max(ys)
    is_near = all(abs(own - stated) <= _OUTLINE_SLACK for own, stated in zip(extent, box))
    if not (is_near and extent[2] > extent[0] and extent[3] > extent[1] and math.isfinite(sum(xs) + sum(ys))):
        return None
    if extent != tuple(box):
        outline = Affine.from_window(extent, (1, 1)).then(Affine.to_window((1, 1), box))(outline)
    return outline.round(6).ravel().tolist()


def dataset_text(dataset: Dataset, file_names: Sequence[str]) -> str:
    """Labels, with ids from 1. A cut piece becomes a crowd, which is not counted either."""
    images: list[Json] = []
    annotations: list[Json] = []
    for image_id, (scene, file_name) in enumerate(zip(dataset.scenes, file_names), start=1):
        images.append({"id": image_id, "file_name": file_name, "width": scene.width, "height": scene.height})
        labels = scene.labels
        boxes = bounds(labels.polygons) if scene.oriented else labels.boxes
        for label, level, box, polygon in zip(
            labels.classes.tolist(), labels.difficulty.tolist(), boxes, labels.polygons
        ):
            x, y, width, height = np.round([*box[:2], *(box[2:] - box[:2])], 2).tolist()
            item = {
                "id": len(annotations) + 1,
                "image_id": image_id,
                "category_id": label + 1,
                "iscrowd": int(level >= CUT),
            }
            shape = {"bbox": [x, y, width, height], "area": round(width * height, 2)}
            outline = {"segmentation": [polygon.round(2).ravel().tolist()]} if scene.oriented else {}
            annotations.append(item | shape | outline)
    categories = [{"id": number, "name": name} for number, name in enumerate(dataset.classes, start=1)]
    return json_text({"images": images, "annotations": annotations, "categories": categories})


def results_text(classes: Sequence[str], found: Mapping[str, Detections], dataset: Dataset | None = None) -> str:
    """COCO results for detections by scene name. They also carry the names, for want of ids that others know.

    With a `dataset`, the ids are its own, and classes that it has no id for are left out.
    """
    image_ids = {scene.name: scene.coco_id for scene in dataset.scenes if scene.coco_id is not None} if dataset else {}
    ids = category_ids(classes, dataset)
    results = []
    for name, part in sorted(found.items()):
        image_id = image_ids.get(name, int(name) if name.isdecimal() else name)
        boxes = np.hstack([part.boxes[:, :2], sides(part.boxes)]).round(2)
        outlines = part.polygons.reshape(-1, 8).round(2).tolist() if part.oriented else [None] * len(part)
        for label, box, outline, score in zip(part.classes.tolist(), boxes.tolist(), outlines, part.scores.tolist()):
            if label in ids:
                shape = {"bbox": box, "segmentation": [outline]} if outline else {"bbox": box}
                names = {"file_name": name, "category_name": classes[label]}
                results.append({"image_id": image_id, "category_id": ids[label], **shape, "score": score, **names})
    return json_text(results)


def category_ids(classes: Sequence[str], dataset: Dataset | None) -> dict[int, int]:
    """The id for each class's index."""
    if dataset is None or not dataset.categories:
        return {label: label + 1 for label in range(len(classes))}
    id_of = {class_key(name): category for category, name in dataset.categories.items()}
    return {label: id_of[class_key(name)] for label, name in enumerate(classes) if class_key(name) in id_of}


def read_results(path: Path, index: SceneIndex, first_category_id: int | None) -> ResultRows:
    content = read_json(path)
    items: Any = content.get("annotations") if isinstance(content, dict) else content
    try:
        values = np.array([(item["score"], *item["bbox"]) for item in items], float).reshape(len(items), 5)
        images = [(item.get("file_name"), str(item["image_id"])) for item in items]
        categories = [item.get("category_name") or int(item["category_id"]) for item in items]
    except (KeyError, TypeError, ValueError):
        raise UserError(f"{path} must be a list of items with image_id, category_id, bbox and score.") from None
    values[:, 3:] += values[:, 1:3]
    if not plausible(values).all():
        raise UserError(f"{path}, item {plausible(values).argmin() + 1}: the bbox must be x, y, width and height.")

    scenes = {}
    for file_name, image_id in dict.fromkeys(images):
        found = [index.scene(file_name or ""), index.ids.get(image_id, -1), index.scene(image_id)]
        if max(found) < 0:
            raise index.no_scene(image_id, f"{path}, item {images.index((file_name, image_id)) + 1}")
        scenes[file_name, image_id] = next(scene for scene in found if scene >= 0)
    labels = _category_labels(list(dict.fromkeys(categories)), index, first_category_id, path)
    scene_of, label_of = [scenes[key] for key in images], [labels[category] for category in categories]
    return ResultRows(np.array(scene_of, int), np.array(label_of, int), _with_rectangles(values, items))


def _with_rectangles(values: np.ndarray, items: list[Json]) -> np.ndarray:
    """Corners in place of the boxes, if every item's segmentation is one quadrilateral that fills its box."""
    try:
        polygons = np.array([item["segmentation"] for item in items], float).reshape(len(items), 4, 2)
    except (KeyError, TypeError, ValueError):
        return values
    agree = len(items) and np.abs(bounds(polygons) - values[:, 1:]).max() <= _OUTLINE_SLACK
    return np.hstack([values[:, :1], polygons.reshape(-1, 8)]) if agree else values


def _category_labels(categories: Sequence[Any], index: SceneIndex, first_id: int | None, path: Path) -> dict[Any, int]:
    ids = {category for category in categories if isinstance(category, int)}
    dataset, known = index.dataset, index.dataset.categories
    if first_id is None and ids and not known:
        if (0 in ids) == (len(dataset.classes) in ids):
            raise UserError(f"{path}: category ids may count from 0 or from 1. Say which with --first-category-id.")
        first_id = 0 if 0 in ids else 1
    if first_id is not None:
        known = dict(enumerate(dataset.classes, start=first_id))
    if unknown := ids - set(known):
        raise UserError(f"{path}: category id {min(unknown)} is not one of {dataset.name}'s {sorted(known)}.")
    return {category: index.label(known.get(category, str(category))) for category in categories}
