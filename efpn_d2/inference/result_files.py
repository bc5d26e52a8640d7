"""The files that a prediction job leaves in its folder."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from pathlib import Path

from PIL import Image

from efpn_d2.core.dataset import Dataset
from efpn_d2.core.errors import UserError
from efpn_d2.core.files import fingerprint, json_text, safe_name, text_digest
from efpn_d2.core.outputs import refuse_if_protected, save_text, saving, why_protected
from efpn_d2.formats import coco, dota_results, geopackage, labelme, yolo, yolo_layout
from efpn_d2.formats.csv import csv_text
from efpn_d2.formats.journal import Done, Journal
from efpn_d2.images.finding import PREVIEW_SUFFIX, Place, Url, full_path, naming_path
from efpn_d2.images.geography import Georeference
from efpn_d2.images.opening import open_image
from efpn_d2.inference.detector import ImageDetector
from efpn_d2.inference.naming import unique_names
from efpn_d2.inference.prediction import Prediction, require_georeference, require_place_on_earth
from efpn_d2.inference.settings import ModelSettings
from efpn_d2.reports.drawing import save_picture

logger = logging.getLogger(__name__)

SCORING_FORMATS = ("dota", "coco")  # which need the faint detections too
WHOLE_JOB_FORMATS = (*SCORING_FORMATS, "gpkg")
_SUFFIXES = {"geojson": ".geojson", "csv": ".csv", "yolo": ".txt", "labelme": ".json"}
_GEOPACKAGE, _LAYER = "detections.gpkg", "detections"


@dataclass
class ResultFiles:
    """An image is known by its content, so that two flights' DJI_0001.jpg are two images, even from one card.

    Args:
        format: with none, georeferenced images give GeoJSON and the others CSV.
        dataset: gives its own names and ids to those of the images that are its scenes.
        job: whatever else the results depend on, as text.
    """

    folder: Path
    images: Sequence[Place]
    format: str | None = None
    preview: bool = True
    dataset: Dataset | None = None
    job: str = ""

    @cached_property
    def scene_names(self) -> dict[Place, str]:
        """What the files that cover the whole job call each image."""
        scenes = self.dataset.scenes if self.dataset else []
        known = {full_path(scene.image): scene.name for scene in scenes if scene.image}
        names = [known.get(full_path(str(place)), name) for place, name in zip(self.images, unique_names(self.images))]
        if len(set(names)) < len(names):
            raise UserError("Two of the images are scenes of one name. Predict one split at a time.")
        return dict(zip(self.images, names))

    @cached_property
    def file_names(self) -> dict[Place, str]:
        """What each image's own files are called, less their extensions."""
        return dict(zip(self.images, unique_names(self.images, self._is_free)))

    def check_image(self, place: Place, georeference: Georeference | None) -> None:
        """Refuse, before it is searched, an image whose results the format cannot hold."""
        if self.format == "geojson":
            require_place_on_earth(georeference, place)
        elif self.format == "gpkg":
            require_georeference(georeference, place, "a GeoPackage")

    def save_image_results(self, place: Place, found: Prediction) -> None:
        format, name, stem = self._format_for(found.georeference), self.file_names[place], naming_path(place).stem
        if format not in WHOLE_JOB_FORMATS:
            path = self._path(name, _SUFFIXES[format])
            save_text(path, self._image_text(format, name, place, found), self._identities[place])
            if name != stem:
                logger.info("The name %s is taken, so the results of %s are in %s", stem, place, path.name)

    def note_as_done(self, place: Place, found: Prediction, detector: ImageDetector) -> None:
        format, journal = self._format_for(found.georeference), Journal(self.folder)
        if format in WHOLE_JOB_FORMATS:
            name, files = self.scene_names[place], self._job_files(detector.settings)
        else:
            name = self.file_names[place]
            files = [self._path(name, _SUFFIXES[format]).name]
        content = "".join(self._identities[place])
        thresholds = dict(zip(detector.classes, detector.thresholds.tolist()))
        sought = list(compress(detector.classes, detector.wanted))
        done = Done(journal.path_to(place), content, self._job, name, files, thresholds, sought)
        journal.note(place, done, found.as_arrays())

    def earlier_results(self, place: Place) -> Prediction | None:
        """What this same job found there before, unless its file has been deleted."""
        record = Journal(self.folder).look_up(place)
        if record is None:
            return None
        done, arrays = record
        is_same = [done.content] == self._identities[place] and done.job == self._job
        is_there = self.format in WHOLE_JOB_FORMATS or (self.folder / done.files[-1]).exists()
        return Prediction.from_arrays(arrays, tuple(done.thresholds), place) if is_same and is_there else None

    def save_preview(self, place: Place, picture: Image.Image) -> None:
        save_picture(picture, self._path(self.file_names[place], PREVIEW_SUFFIX), self._identities[place])

    def begin(self, model: ModelSettings) -> None:
        """Refuse, before any work, what `save_job_results` would have to."""
        names = self._job_files(model)
        for name in names:
            refuse_if_protected(self.folder / name, self._all_identities)
        if self.format == "dota":
            for path in self.folder.iterdir():
                if dota_results.task_file(path) and path.name not in names:
                    raise UserError(
                        f"{path} is from another job, and would be scored with this one. Move or delete it."
                    )
        if self.format == "coco" and self.dataset:
            ids = coco.category_ids(model.classes, self.dataset)
            if left_out := [name for label, name in enumerate(model.classes) if label not in ids]:
                logger.warning("Left out, as %s has no id for them: %s.", self.dataset.name, ", ".join(left_out))
        if self.format == "yolo":  # another model's list would change what the files already here mean
            listed = "".join(f"{name}\n" for name in model.classes)
            save_text(self.folder / yolo_layout.NAME_FILES[0], listed, [listed])

    def save_job_results(self, model: ModelSettings, found: Mapping[Place, Prediction]) -> None:
        sources = [source for place in found for source in self._identities[place]]
        by_name = {self.scene_names[place]: found[place] for place in self.images if place in found}
        for name, text in self._job_texts(model, by_name).items():
            save_text(self.folder / name, text, sources, to_come=self._all_identities)
        if self.format == "gpkg":
            with saving(self.folder / _GEOPACKAGE, sources, to_come=self._all_identities) as partial:
                geopackage.write(partial, _LAYER, model.classes, [own.on_map(name) for name, own in by_name.items()])

    def _image_text(self, format: str, name: str, place: Place, found: Prediction) -> str:
        size = found.width, found.height
        if format == "yolo":
            return yolo.label_text(found.polygons, found.classes, size, found.oriented)
        if format == "labelme":
            image = Journal(self.folder).path_to(place) or naming_path(place).name
            return labelme.file_text(image, size, found.polygons, found.names, found.oriented)
        return json_text(found.to_geojson()) if format == "geojson" else csv_text(name, found, found.georeference)

    def _job_files(self, model: ModelSettings) -> list[str]:
        return [_GEOPACKAGE] if self.format == "gpkg" else list(self._job_texts(model, {}))

    def _job_texts(self, model: ModelSettings, found: Mapping[str, Prediction]) -> dict[str, str]:
        if self.format == "dota":
            by_task = (
                dota_results.task_texts(task, model.classes, found) for task in dota_results.tasks_for(model.oriented)
            )
            return {name: text for texts in by_task for name, text in texts.items()}
        if self.format == "coco":
            return {coco.RESULTS_FILE: coco.results_text(model.classes, found, self.dataset if found else None)}
        return {}

    @cached_property
    def _job(self) -> str:
        return text_digest(f"{self.job} {self.format} {self.preview}")

    @cached_property
    def _identities(self) -> dict[Place, list[str]]:
        return {place: _identity(place) for place in self.images}

    @cached_property
    def _all_identities(self) -> list[str]:
        return [source for identity in self._identities.values() for source in identity]

    def _format_for(self, georeference: Georeference | None) -> str:
        return self.format or ("geojson" if georeference and georeference.on_earth else "csv")

    def _path(self, name: str, suffix: str) -> Path:
        return self.folder / f"{safe_name(name)}{suffix}"

    def _is_free(self, image: Place, name: str) -> bool:
        def is_protected(suffix: str) -> bool:
            path = self._path(name, suffix)
            return path.exists() and why_protected(path, self._identities[image]) is not None

        if self.preview and is_protected(PREVIEW_SUFFIX):
            return False
        protected = [format for format, suffix in _SUFFIXES.items() if is_protected(suffix)]
        if self.format or not protected:
            return self.format not in protected
        try:
            with open_image(image) as opened:
                return self._format_for(opened.georeference) not in protected
        except UserError:
            return True  # it will fail in its turn, and write nothing


def _identity(image: Place) -> list[str]:
    try:
        return [text_digest(image.address) if isinstance(image, Url) else fingerprint(image)]
    except OSError:
        return []
