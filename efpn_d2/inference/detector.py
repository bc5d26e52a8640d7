"""From whatever a user calls an image to its `Prediction`, with any tile model."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np

from efpn_d2.core.detections import CONFIDENT
from efpn_d2.images.finding import find_images
from efpn_d2.images.geography import metres_per_pixel
from efpn_d2.images.opening import ImageLike, open_image
from efpn_d2.images.source import ImageSource
from efpn_d2.inference.prediction import Prediction, require_georeference
from efpn_d2.inference.scenes import OnProgress, SceneDetector, TileModel
from efpn_d2.inference.settings import ModelSettings

Score = float | Literal["auto"] | None


class ImageDetector:
    """`efpn_d2.Detector` once its model is open. See that for `score` and `resolution`.

    `thresholds` has the score at which a detection of each class counts: `score`, or else the model's own.
    """

    def __init__(
        self,
        model: TileModel,
        settings: ModelSettings,
        score: Score = "auto",
        resolution: float | None = None,
    ) -> None:
        self.classes, self.runs_on = settings.classes, model.runs_on
        self.settings, self.score, self.resolution = settings, score, resolution
        everywhere = CONFIDENT if score is None or isinstance(score, str) else score
        own = settings.thresholds if score in (None, "auto") else ()
        self.thresholds = np.array(own or [everywhere for _ in self.classes], float)
        self._scenes = SceneDetector(model, settings)

    def __call__(self, image: ImageLike) -> Prediction:
        """Detect in one file, PIL image, or (height, width, bands) array in RGB order."""
        with self.open(image) as source:
            return self.detect(source, Path(image) if isinstance(image, str | Path) else None)

    def predict(self, *files_or_folders: str | Path) -> Iterator[Prediction]:
        """Detect in each file, and in every image below each folder."""
        return map(self, find_images(files_or_folders))

    def open(self, image: ImageLike) -> ImageSource:
        return open_image(image, self.settings.rendering)

    def detect(
        self, source: ImageSource, path: Path | None = None, on_progress: OnProgress | None = None
    ) -> Prediction:
        resampling = (1.0, 1.0)
        if self.resolution:
            georeference = require_georeference(source.georeference, path, "resampling to a resolution")
            across, down = metres_per_pixel(georeference, source.width, source.height)
            resampling = across / self.resolution, down / self.resolution
        found = self._scenes(source, resampling=resampling, on_progress=on_progress).detections
        found = found if self.score is None else found[found.reach(self.thresholds)]
        return Prediction(
            found.polygons,
            found.scores,
            found.classes,
            self.classes,
            path,
            source.width,
            source.height,
            source.georeference,
            oriented=found.oriented,
        )
