"""Writing a dataset again in another format, with copies of its images."""

import logging
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml

from efpn_d2.core.areas import area_of
from efpn_d2.core.console import track
from efpn_d2.core.dataset import Dataset, class_union
from efpn_d2.core.errors import UserError
from efpn_d2.core.files import atomic_path, json_text, make_folder, safe_name, write_text
from efpn_d2.core.geometry import corners
from efpn_d2.core.scene import Labels, Scene
from efpn_d2.formats import coco, dota, geojson, geopackage, labelme, voc, yolo
from efpn_d2.formats.folders import SPLITS
from efpn_d2.formats.vector import DIFFICULTY_COLUMN
from efpn_d2.images.geography import Georeference
from efpn_d2.images.opening import georeference_of

logger = logging.getLogger(__name__)

_WORLD_FILES = (".tfw", ".jgw", ".pgw", ".wld", ".prj", ".ige", ".rrd")  # in place of the image's extension
_SIDECARS = (".aux.xml", ".ovr", ".msk")  # after it


class _Output(NamedTuple):
    """One split. `images` are where its scenes' images will be."""

    folder: Path
    dataset: Dataset
    images: list[Path]

    def write_each(self, subfolder: str, suffix: str, text: Callable[[Scene, Path], str]) -> None:
        for scene, image in zip(self.dataset.scenes, self.images):
            write_text(self.folder / subfolder / f"{image.stem}{suffix}", text(scene, image))


def convert(splits: Mapping[str, Dataset], format: str, folder: Path) -> None:
    """Each split goes in a folder of its name. `folder` must be empty."""
    if folder.exists() and any(folder.iterdir()):
        raise UserError(f"{folder} is not empty. Choose a new folder.")
    classes = class_union(*(dataset.classes for dataset in splits.values()))
    outputs = []
    for split, dataset in splits.items():
        if dataset.repeats_a_scene_name:
            raise UserError(f"{dataset.name} has two scenes of one name. Convert one split at a time.")
        if format != "gpkg" and any(scene.area is not None for scene in dataset.scenes):
            raise UserError(f"Only part of the ground of {dataset.name} is labelled, which only gpkg can record.")
        if dataset.partly_labelled:
            raise UserError(f"Some scenes of {dataset.name} do not label every class, which {format} cannot record.")
        if not dataset.labelled:
            logger.warning("The %s split of %s has no labels, and is left out.", split or "one", dataset.name)
            continue
        scenes = dataset.with_images().scenes
        images = [folder / split / "images" / f"{safe_name(s.name)}{s.image.suffix}" for s in scenes if s.image]
        outputs.append(_Output(folder / split, dataset.with_classes(classes), images))
    if not outputs:
        raise UserError("There are no labels to convert.")
    if format in ("gpkg", "geojson"):
        for output in outputs:
            list(map(_georeference, output.dataset.scenes))  # refused before anything is written
    for output in outputs:
        make_folder(output.folder / "images")
        for scene, image in track(list(zip(output.dataset.scenes, output.images)), "Copying images"):
            _copy_image(scene, image)
        WRITERS[format](output)
    if format == "yolo":
        places = {split: f"{split}/images" for split in SPLITS if (folder / split).is_dir()}
        write_text(folder / "data.yaml", yaml.safe_dump(places | {"names": list(classes)}, allow_unicode=True))


def _copy_image(scene: Scene, target: Path) -> None:
    source = scene.image
    assert source is not None
    if source.suffix.lower() == ".vrt":  # its sources must stay beside it
        target.symlink_to(source.resolve())
        return
    pairs = [(source, target), *((source.with_suffix(end), target.with_suffix(end)) for end in _WORLD_FILES)]
    pairs += [(Path(f"{source}{end}"), Path(f"{target}{end}")) for end in _SIDECARS]
    for old, new in pairs:
        if old.is_file():
            with atomic_path(new) as partial:
                shutil.copyfile(old, partial)


def _shapes(scene: Scene, labels: Labels) -> np.ndarray:
    return labels.polygons if scene.oriented else corners(labels.boxes)


def _georeference(scene: Scene) -> Georeference:
    place = georeference_of(scene.image) if scene.image else None
    if place is None:
        raise UserError(f"{scene.image} has no coordinate system, so its labels cannot be put on a map.")
    return place


def _names(labels: Labels, classes: Sequence[str]) -> list[str]:
    return [classes[label] for label in labels.classes.tolist()]


def _write_dota(output: _Output) -> None:
    output.write_each("labelTxt", ".txt", lambda scene, _: dota.label_text(scene.labels, output.dataset.classes))


def _write_yolo(output: _Output) -> None:
    def text(scene: Scene, image: Path) -> str:
        labels = scene.labels.whole
        return yolo.label_text(_shapes(scene, labels), labels.classes, (scene.width, scene.height), scene.oriented)

    output.write_each("labels", ".txt", text)


def _write_labelme(output: _Output) -> None:
    def text(scene: Scene, image: Path) -> str:
        labels, size = scene.labels.whole, (scene.width, scene.height)
        names = _names(labels, output.dataset.classes)
        return labelme.file_text(image.name, size, _shapes(scene, labels), names, scene.oriented, labels.difficulty)

    output.write_each("images", ".json", text)


def _write_voc(output: _Output) -> None:
    output.write_each(
        "Annotations", ".xml", lambda scene, image: voc.file_text(scene, image.name, output.dataset.classes)
    )


def _write_coco(output: _Output) -> None:
    file_names = [f"images/{image.name}" for image in output.images]
    write_text(output.folder / "annotations.json", coco.dataset_text(output.dataset, file_names))


def _write_geojson(output: _Output) -> None:
    def text(scene: Scene, image: Path) -> str:
        labels = scene.labels
        columns = {"class": _names(labels, output.dataset.classes), DIFFICULTY_COLUMN: labels.difficulty.tolist()}
        return json_text(geojson.features(_shapes(scene, labels), columns, _georeference(scene)))

    output.write_each("images", ".geojson", text)


def _write_geopackage(output: _Output) -> None:
    """With every scene's area, so that one with no objects is still known to be labelled."""
    rasters = [
        geopackage.MappedObjects(
            image.stem,
            _georeference(scene),
            _shapes(scene, scene.labels),
            scene.labels.classes,
            {DIFFICULTY_COLUMN: scene.labels.difficulty},
            area_of(scene),
        )
        for scene, image in zip(output.dataset.scenes, output.images)
    ]
    with atomic_path(output.folder / "labels.gpkg") as partial:
        geopackage.write(partial, "labels", output.dataset.classes, rasters)


WRITERS = {
    "coco": _write_coco,
    "dota": _write_dota,
    "geojson": _write_geojson,
    "gpkg": _write_geopackage,
    "labelme": _write_labelme,
    "voc": _write_voc,
    "yolo": _write_yolo,
}
