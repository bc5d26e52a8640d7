"""Predicting a list of image files into a folder, on one rank or several."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from efpn_d2.core.console import format_table, progress_bar
from efpn_d2.core.detections import Detections
from efpn_d2.core.errors import UserError
from efpn_d2.core.files import make_folder
from efpn_d2.images.source import ImageSource
from efpn_d2.inference.detector import ImageDetector
from efpn_d2.inference.prediction import Prediction, require_place_on_earth
from efpn_d2.inference.result_files import WHOLE_JOB_FORMATS, ResultFiles
from efpn_d2.inference.scenes import OnProgress
from efpn_d2.reports.drawing import draw

logger = logging.getLogger(__name__)

_PREVIEW_SIDE = 2048
_WORK_PER_REWRITE = 20  # files that cover all scenes are rewritten when that costs under a twentieth of the time


class Ranks(NamedTuple):
    """This process among those that share a job. `all_gather` gives every one of them the value of each."""

    own: int = 0
    total: int = 1
    all_gather: Callable[[Any], list[Any]] = lambda value: [value]


@dataclass
class _Outcome:
    found: dict[Path, Detections] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    failed: list[str] = field(default_factory=list)

    @staticmethod
    def join(parts: Sequence["_Outcome"]) -> "_Outcome":
        found = {path: value for part in parts for path, value in part.found.items()}
        counts = sum((part.counts for part in parts), Counter())
        return _Outcome(found, counts, [path for part in parts for path in part.failed])


@dataclass
class PredictionJob:
    """Detects in `files.images`, and saves each one's results as soon as they are ready."""

    detector: ImageDetector
    files: ResultFiles
    ranks: Ranks = Ranks()

    def run(self) -> None:
        """Raises UserError at the end if any image failed. The results of the others are written."""
        images, folder = self.files.images, self.files.folder
        make_folder(folder)
        self.files.check_job_results(self.detector.settings)
        self.ranks.all_gather(len(self.files.file_names))  # every rank chooses the names before any writes
        outcome = _Outcome()
        try:
            self._predict_all(images[self.ranks.own :: self.ranks.total], outcome)
            outcome = _Outcome.join(self.ranks.all_gather(outcome))
        finally:
            self._save_job_results(outcome)
        if self.ranks.own == 0:
            thresholds = dict(zip(self.detector.classes, self.detector.thresholds))
            rows = [(name, count, f"{thresholds[name]:.3g}") for name, count in outcome.counts.most_common()]
            logger.info("%s", format_table(("class", "found", "scoring at least"), rows))
            logger.info("Results for %d of %d images are in %s", len(images) - len(outcome.failed), len(images), folder)
        self.ranks.all_gather(None)  # a rank that fails now must not have the first one stopped as it writes
        if outcome.failed:
            raise UserError(f"{len(outcome.failed)} of {len(images)} images failed: {', '.join(outcome.failed)}")

    def _predict_all(self, share: Sequence[Path], outcome: _Outcome) -> None:
        next_rewrite = 0.0
        with progress_bar(self.ranks.own == 0) as bar:
            images, tiles = bar.add_task("Images", total=len(share)), bar.add_task("Tiles")
            for path in share:
                try:
                    found = self._predict(path, lambda done, total: bar.update(tiles, completed=done, total=total))
                except UserError as error:
                    logger.error("%s", error)
                    outcome.failed.append(str(path))
                else:
                    outcome.counts.update(found[found.reach(self.detector.thresholds)].counts())
                    if self.files.format in WHOLE_JOB_FORMATS:
                        outcome.found[path] = Detections(
                            found.polygons, found.scores, found.classes, oriented=found.oriented
                        )
                if (started := time.monotonic()) >= next_rewrite:
                    self._save_job_results(outcome)
                    next_rewrite = started + _WORK_PER_REWRITE * (time.monotonic() - started)
                bar.advance(images)

    def _predict(self, path: Path, on_progress: OnProgress) -> Prediction:
        with self.detector.open(path) as image:
            if self.files.format == "geojson":
                require_place_on_earth(image.georeference, path)
            _tell_how_it_is_read(image, path)
            found = self.detector.detect(image, path, on_progress)
            self.files.save_image_results(path, found)
            if self.files.preview:
                shown = found[found.reach(self.detector.thresholds)]
                title = self.files.file_names[path]
                picture = draw(image, shown.polygons, shown.classes, found.class_names, title, _PREVIEW_SIDE)
                self.files.save_preview(path, picture)
        return found

    def _save_job_results(self, outcome: _Outcome) -> None:
        if outcome.found and self.ranks.own == 0:
            self.files.save_job_results(self.detector.settings, outcome.found)


def _tell_how_it_is_read(image: ImageSource, path: Path) -> None:
    if stretch := image.stretch:
        logger.info(
            "%s: values from %.6g to %.6g are read as black to white.", path, stretch.low.min(), stretch.high.max()
        )
    if image.georeference and not image.georeference.on_earth:
        logger.info("%s: its coordinate system has no place on the Earth, so its results are in pixels.", path)
