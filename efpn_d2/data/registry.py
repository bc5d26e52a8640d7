"""To and from Detectron2's DatasetCatalog. Importing this module puts the published datasets in it."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode

from efpn_d2.core.dataset import Dataset
from efpn_d2.core.errors import UserError
from efpn_d2.core.scene import CROWD, CUT, PLAIN, Scene
from efpn_d2.formats.builder import DatasetBuilder
from efpn_d2.formats.catalog import open_dataset
from efpn_d2.formats.coco import outline_in_box
from efpn_d2.formats.entries import Entry, expecting, numbers, stated_size, turned_box
from efpn_d2.formats.published import PUBLISHED, PUBLISHED_NAMES


@dataclass(frozen=True)
class _OurRecords:
    """What we put in the catalog. Detectron2 calls it for its dicts; we take the Dataset itself."""

    read: Callable[[], Dataset]

    def __call__(self) -> list[dict[str, Any]]:
        return [as_record(scene) for scene in self.read().scenes]


def register_dataset(name: str, path: str | Path) -> list[str]:
    """Put a dataset in any format that we read into Detectron2's catalog, for its own trainer and evaluators.

    Args:
        name: what to call it in DATASETS.TRAIN or DATASETS.TEST.
        path: as `efpn inspect` takes it, such as "data/ships:train".

    Returns:
        Its classes.

    Example:
        >>> cfg.MODEL.ROI_HEADS.NUM_CLASSES = len(register_dataset("ships_train", "data/ships:train"))
    """
    if name in DatasetCatalog:
        raise UserError(f"Detectron2's catalog already has a dataset called {name}.")
    dataset = open_dataset(path).with_images()
    _register(name, lambda: dataset, dataset.classes)
    return list(dataset.classes)


@contextmanager
def in_catalog(datasets: Iterable[Dataset]) -> Iterator[None]:
    """Let Detectron2's loaders and evaluators find datasets that a config names by path."""
    added = {dataset.name: dataset for dataset in datasets if dataset.name not in DatasetCatalog}
    for name, dataset in added.items():
        _register(name, partial(added.__getitem__, name), dataset.classes)
    try:
        yield
    finally:
        for name in added:
            DatasetCatalog.remove(name)
            MetadataCatalog.remove(name)


def is_registered(name: str) -> bool:
    return name in DatasetCatalog


def read_registered(name: str) -> Dataset:
    """Whatever the catalog has under `name`: a user's own nwpu_val takes the place of ours."""
    if isinstance(entry := DatasetCatalog[name], _OurRecords):
        return entry.read()
    try:
        records = DatasetCatalog.get(name)
    except OSError as error:
        raise UserError(f"Cannot read the dataset {name}: {error}") from None
    classes = MetadataCatalog.get(name).get("thing_classes")
    if not classes:
        raise UserError(f"Set MetadataCatalog.get({name!r}).thing_classes to name the dataset's classes.")
    builder = DatasetBuilder("Detectron2", classes)
    with expecting("in Detectron2's standard format", name):
        for number, record in enumerate(records):
            where, image_id = str(record["file_name"]), record.get("image_id", number)
            entries = [_entry(item, classes, where) for item in record.get("annotations", [])]
            size = stated_size(record.get("width"), record.get("height"), where)
            builder.add(str(image_id), Path(record["file_name"]), entries, size, coco_id=image_id)
    return builder.build()


def as_record(scene: Scene) -> dict[str, Any]:
    """A scene in Detectron2's standard format."""
    labels = scene.labels
    annotations = [
        {"bbox": box, "bbox_mode": BoxMode.XYXY_ABS, "category_id": label, "iscrowd": int(difficulty >= CUT)}
        for box, label, difficulty in zip(labels.boxes.tolist(), labels.classes.tolist(), labels.difficulty.tolist())
    ]
    size = {"width": scene.width, "height": scene.height}
    area = {} if scene.area is None else {"labelled_area": scene.area}
    return {"file_name": str(scene.image), "image_id": scene.image_id, **size, **area, "annotations": annotations}


def _entry(item: dict[str, Any], classes: Sequence[str], where: str) -> Entry:
    if not 0 <= item["category_id"] < len(classes):
        raise UserError(f"{where}: category_id {item['category_id']} is not an index into its {len(classes)} classes.")
    box = numbers(np.ravel(item["bbox"]), where)
    if item["bbox_mode"] == BoxMode.XYWHA_ABS:  # the angle is anticlockwise, in degrees
        x, y, width, height, angle = box
        shape = turned_box((x - width / 2, y - height / 2, x + width / 2, y + height / 2), -math.radians(angle))
    else:
        shape = BoxMode.convert(list(box), BoxMode(item["bbox_mode"]), BoxMode.XYXY_ABS)
        shape = outline_in_box(item.get("segmentation"), shape) or shape
    return Entry(where, classes[item["category_id"]], shape, CROWD if item.get("iscrowd") else PLAIN)


def _register(name: str, read: Callable[[], Dataset], classes: Sequence[str]) -> None:
    DatasetCatalog.register(name, _OurRecords(read))
    MetadataCatalog.get(name).thing_classes = list(classes)


def _register_published_datasets() -> None:
    """Nothing is read until it is asked for."""
    for name, (family, _) in PUBLISHED_NAMES.items():
        if name not in DatasetCatalog:
            _register(name, partial(open_dataset, name), PUBLISHED[family].classes)


_register_published_datasets()
