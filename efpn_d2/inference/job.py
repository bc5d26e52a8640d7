"""Predicting a list of images into a folder, on one rank or several."""

import logging
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from efpn_d2.core.areas import window_around
from efpn_d2.core.console import format_table, progress_bar
from efpn_d2.core.dataset import Dataset
from efpn_d2.core.errors import UserError
from efpn_d2.core.files import make_folder
from efpn_d2.core.scene import Scene
from efpn_d2.formats.placing import Raster, on_no_raster
from efpn_d2.images.finding import Place, full_path
from efpn_d2.images.source import ImageSource
from efpn_d2.inference.detector import ImageDetector
from efpn_d2.inference.prediction import Prediction
from efpn_d2.inference.result_files import SCORING_FORMATS, WHOLE_JOB_FORMATS, ResultFiles
from efpn_d2.inference.scenes import OnProgress
from efpn_d2.inference.sharing import Ranks, SharedScene, divide
from efpn_d2.reports.drawing import draw
from efpn_d2.reports.review import ReviewPage

logger = logging.getLogger(__name__)

_PREVIEW_SIDE = 2048
_WORK_PER_REWRITE = 20  # files that cover all scenes are rewritten when that costs under a twentieth of the time


@dataclass
class _Outcome:
    """`outside` are the images that the area of interest does not reach."""

    found: dict[Place, Prediction] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    failed: list[str] = field(default_factory=list)
    outside: list[Raster] = field(default_factory=list)

    @staticmethod
    def join(parts: Sequence["_Outcome"]) -> "_Outcome":
        return _Outcome(
            {place: value for part in parts for place, value in part.found.items()},
            sum((part.counts for part in parts), Counter()),
            [place for part in parts for place in part.failed],
            [raster for part in parts for raster in part.outside],
        )


@dataclass
class PredictionJob:
    """Detects in `files.images`, and saves each one's results as soon as they are ready.

    Args:
        skip_done: pass over the images that the same job has finished before.
        review: also make a review page.
        labelled: a dataset whose labels that page shows.
    """

    detector: ImageDetector
    files: ResultFiles
    ranks: Ranks = Ranks()
    skip_done: bool = False
    review: bool = False
    labelled: Dataset | None = None

    def __post_init__(self) -> None:
        self._scenes, self._labelled_scenes = _by_image(self.files.dataset), _by_image(self.labelled)
        label_classes = self.labelled.classes if self.labelled else ()
        self._page = ReviewPage(self.files.folder / "review", self.detector.thresholds, label_classes)

    def run(self) -> None:
        """Raises UserError at the end if any image failed. The results of the others are written."""
        images, outcome = self.files.images, _Outcome()
        make_folder(self.files.folder)
        if self.ranks.own == 0:
            self.files.begin(self.detector.settings)
            if self.review:
                self._page.begin()
        pending = self._take_earlier_results(outcome) if self.skip_done else images
        # Every rank chooses the names before any writes. Machines may not all see the same files as done.
        pending, _ = self.ranks.all_gather((pending, len(self.files.file_names)))[0]
        try:
            self._predict_all(*divide(pending, self.ranks), outcome)
            outcome = _Outcome.join(self.ranks.all_gather(outcome))
        finally:
            self._save_job_results(outcome)
        if self.ranks.own == 0 and len(outcome.outside) < len(images):
            self._summarise(outcome)
        self.ranks.all_gather(None)  # a rank that fails now must not have the first one stopped as it writes
        if self.detector.aoi and len(outcome.outside) == len(images):
            raise on_no_raster(self.detector.aoi[0], outcome.outside)
        if outcome.failed:
            raise UserError(f"{len(outcome.failed)} of {len(images)} images failed: {', '.join(outcome.failed)}")

    def _take_earlier_results(self, outcome: _Outcome) -> list[Place]:
        """Returns the images that are still to do."""
        pending = []
        for place in self.files.images:
            if (found := self.files.earlier_results(place)) is None:
                pending.append(place)
            elif self.ranks.own == 0:
                self._record(place, found, outcome)
        if self.ranks.own == 0:
            logger.info(
                "%d of %d images are done already.", len(self.files.images) - len(pending), len(self.files.images)
            )
        return pending

    def _predict_all(self, together: Sequence[Place], alone: Sequence[Place], outcome: _Outcome) -> None:
        next_rewrite = 0.0
        work = [(place, self.ranks) for place in together] + [(place, Ranks()) for place in alone]
        with progress_bar(self.ranks.own == 0) as bar:
            images, tiles = bar.add_task("Images", total=len(work)), bar.add_task("Tiles")

            def show_progress(done: int, total: int) -> None:
                bar.update(tiles, completed=done, total=total)

            for place, ranks in work:
                try:
                    with SharedScene(ranks) as shared, self.detector.open(place) as image:
                        self._predict(image, place, outcome, show_progress, shared)
                except UserError as error:
                    if len(self.files.images) == 1:
                        raise
                    if ranks.own == 0:
                        logger.error("%s", error)
                        outcome.failed.append(str(place))
                if (started := time.monotonic()) >= next_rewrite:
                    self._save_job_results(outcome)
                    next_rewrite = started + _WORK_PER_REWRITE * (time.monotonic() - started)
                bar.advance(images)

    def _predict(
        self, image: ImageSource, place: Place, outcome: _Outcome, on_progress: OnProgress, shared: SharedScene
    ) -> None:
        """Of the ranks that share an image, the first reports it."""
        reports = shared.ranks.own == 0
        self.files.check_image(place, image.georeference)
        scene = self._scenes.get(full_path(str(place)))
        area = self.detector.area_in(image, place, scene and scene.area)
        if area is not None and area.is_empty and image.georeference:
            if reports:
                outcome.outside.append(Raster((image.width, image.height), image.georeference))
            return
        if reports:
            _tell_how_it_is_read(image, place)
        everything = self.detector.detect(image, place, area, on_progress, shared)
        if not reports:
            return
        confident, name = everything[everything.reach(self.detector.thresholds)], self.files.file_names[place]
        found = everything if self.files.format in SCORING_FORMATS else confident
        # Saved first, so that a picture which fails loses nothing.
        self.files.save_image_results(place, found)
        self._record(place, found, outcome)
        if self.files.preview:
            window = window_around(area, (image.width, image.height))
            shown = confident.polygons, confident.classes, confident.class_names
            self.files.save_preview(place, draw(image, *shown, name, _PREVIEW_SIDE, window))
        if self.review:
            labelled = self._labelled_scenes.get(full_path(str(place)))
            self._page.add(name, image, everything, area, labelled.labels if labelled else None)
        self.files.note_as_done(place, found, self.detector)

    def _record(self, place: Place, found: Prediction, outcome: _Outcome) -> None:
        outcome.counts.update(found[found.reach(self.detector.thresholds)].counts())
        if self.files.format in WHOLE_JOB_FORMATS:
            outcome.found[place] = found

    def _save_job_results(self, outcome: _Outcome) -> None:
        if self.ranks.own == 0 and outcome.found:
            self.files.save_job_results(self.detector.settings, outcome.found)
        if self.ranks.own == 0 and self.review:
            self._page.list_scenes()

    def _summarise(self, outcome: _Outcome) -> None:
        thresholds, total = dict(zip(self.detector.classes, self.detector.thresholds)), len(self.files.images)
        rows = [(name, count, f"{thresholds[name]:.3g}") for name, count in outcome.counts.most_common()]
        logger.info("%s", format_table(("class", "found", "scoring at least"), rows))
        if outcome.outside:
            logger.info("%d images lie outside the area of interest.", len(outcome.outside))
        done = total - len(outcome.failed) - len(outcome.outside)
        logger.info("Results for %d of %d images are in %s", done, total, self.files.folder)
        if self.review:
            logger.info("To look through them, open %s", self._page.path)


def _by_image(dataset: Dataset | None) -> Mapping[str, Scene]:
    return {full_path(scene.image): scene for scene in dataset.scenes if scene.image} if dataset else {}


def _tell_how_it_is_read(image: ImageSource, place: Place) -> None:
    if image.stretch:
        bands = ", ".join(map(str, dict.fromkeys(image.bands)))
        logger.info("%s: values from %s are read as black to white, in bands %s.", place, image.stretch, bands)
    elif image.band_count > 3:
        logger.info("%s: of its %d bands, %s are read.", place, image.band_count, ", ".join(map(str, image.bands)))
    if image.georeference and not image.georeference.on_earth:
        logger.info(
            "%s: its coordinate system has no place on the Earth, so it has no longitudes and latitudes.", place
        )
