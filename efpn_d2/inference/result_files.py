"""The files that a prediction job leaves in its folder."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from PIL import Image

from efpn_d2.core.dataset import Dataset
from efpn_d2.core.detections import Detections
from efpn_d2.core.errors import UserError
from efpn_d2.core.files import fingerprint, json_text, safe_name
from efpn_d2.core.outputs import refuse_if_protected, save_text, why_protected
from efpn_d2.formats import coco, dota_results
from efpn_d2.formats.csv import csv_text
from efpn_d2.images.finding import PREVIEW_SUFFIX, full_path
from efpn_d2.images.geography import Georeference
from efpn_d2.images.opening import open_image
from efpn_d2.inference.naming import unique_names
from efpn_d2.inference.prediction import Prediction
from efpn_d2.inference.settings import ModelSettings
from efpn_d2.reports.drawing import save_picture

logger = logging.getLogger(__name__)

WHOLE_JOB_FORMATS = ("dota", "coco")


@dataclass
class ResultFiles:
    """An image is known by its content, so that two flights' DJI_0001.jpg are two images, even from one card.

    Args:
        format: with none, georeferenced images give GeoJSON and the others CSV.
        dataset: gives its own names and ids to those of the images that are its scenes.
    """

    folder: Path
    images: Sequence[Path]
    format: str | None = None
    preview: bool = True
    dataset: Dataset | None = None

    @cached_property
    def scene_names(self) -> dict[Path, str]:
        """What the files that cover the whole job call each image."""
        scenes = self.dataset.scenes if self.dataset else []
        known = {full_path(scene.image): scene.name for scene in scenes if scene.image}
        names = [known.get(full_path(path), name) for path, name in zip(self.images, unique_names(self.images))]
        if len(set(names)) < len(names):
            raise UserError("Two of the images are scenes of one name. Predict one split at a time.")
        return dict(zip(self.images, names))

    @cached_property
    def file_names(self) -> dict[Path, str]:
        """What each image's own files are called, less their extensions."""
        return dict(zip(self.images, unique_names(self.images, self._is_free)))

    def save_image_results(self, path: Path, found: Prediction) -> None:
        name, format = self.file_names[path], self._format_for(found.georeference)
        if format in WHOLE_JOB_FORMATS:
            return
        text = json_text(found.to_geojson()) if format == "geojson" else csv_text(name, found, found.georeference)
        save_text(self._path(name, f".{format}"), text, _identity(path))
        if name != path.stem:
            logger.info("The name %s is taken, so the results of %s are in %s.%s", path.stem, path, name, format)

    def save_preview(self, path: Path, picture: Image.Image) -> None:
        save_picture(picture, self._path(self.file_names[path], PREVIEW_SUFFIX), _identity(path))

    def check_job_results(self, model: ModelSettings) -> None:
        """Refuse, before any work, what `save_job_results` would have to."""
        names = self._job_texts(model, {})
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

    def save_job_results(self, model: ModelSettings, found: Mapping[Path, Detections]) -> None:
        sources = [source for path in found for source in self._identities[path]]
        by_name = {self.scene_names[path]: detections for path, detections in found.items()}
        for name, text in self._job_texts(model, by_name).items():
            save_text(self.folder / name, text, sources, to_come=self._all_identities)

    def _job_texts(self, model: ModelSettings, found: Mapping[str, Detections]) -> dict[str, str]:
        if self.format == "dota":
            by_task = (
                dota_results.task_texts(task, model.classes, found) for task in dota_results.tasks_for(model.oriented)
            )
            return {name: text for texts in by_task for name, text in texts.items()}
        if self.format == "coco":
            return {coco.RESULTS_FILE: coco.results_text(model.classes, found, self.dataset)}
        return {}

    @cached_property
    def _identities(self) -> dict[Path, list[str]]:
        return {path: _identity(path) for path in self.images}

    @cached_property
    def _all_identities(self) -> list[str]:
        return [source for identity in self._identities.values() for source in identity]

    def _format_for(self, georeference: Georeference | None) -> str:
        return self.format or ("geojson" if georeference and georeference.on_earth else "csv")

    def _path(self, name: str, suffix: str) -> Path:
        return self.folder / f"{safe_name(name)}{suffix}"

    def _is_free(self, image: Path, name: str) -> bool:
        def is_protected(suffix: str) -> bool:
            path = self._path(name, suffix)
            return path.exists() and why_protected(path, _identity(image)) is not None

        if self.preview and is_protected(PREVIEW_SUFFIX):
            return False
        protected = [format for format in ("geojson", "csv") if is_protected(f".{format}")]
        if not protected:
            return True
        try:
            with open_image(image) as opened:
                return self._format_for(opened.georeference) not in protected
        except UserError:
            return True  # it will fail in its turn, and write nothing


def _identity(image: Path) -> list[str]:
    try:
        return [fingerprint(image)]
    except OSError:
        return []
