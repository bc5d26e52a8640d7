"""From whatever a user calls an image to its `Prediction`, with any tile model."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import shapely
from PIL import Image

from efpn_d2.core.areas import Area, only_polygons
from efpn_d2.core.dataset import class_key
from efpn_d2.core.errors import UserError, suggestion
from efpn_d2.formats.placing import Raster, area_on, read_areas
from efpn_d2.images.finding import Place, as_place, find_images
from efpn_d2.images.opening import ImageLike, open_image
from efpn_d2.images.source import ImageSource
from efpn_d2.inference.prediction import Prediction, require_georeference
from efpn_d2.inference.resampling import asked_resampling, default_resampling
from efpn_d2.inference.scenes import OnProgress, SceneDetector, TileModel
from efpn_d2.inference.settings import ModelSettings
from efpn_d2.inference.sharing import SharedScene

Score = float | Literal["auto"] | None


class ImageDetector:
    """`efpn_d2.Detector` once its model is open. See that for the arguments.

    `thresholds` has the score at which a detection of each class counts: `score`, or else the model's own.
    `wanted` marks the classes that are reported.
    """

    def __init__(
        self,
        model: TileModel,
        settings: ModelSettings,
        score: Score = "auto",
        resolution: float | None = None,
        classes: Sequence[str] | None = None,
        aoi: str | Path | None = None,
    ) -> None:
        self.classes, self.runs_on = settings.classes, model.runs_on
        self.settings, self.score, self.resolution = settings, score, resolution
        given = given_score(score)
        self.thresholds = settings.class_thresholds if given is None else np.full(len(self.classes), given)
        self.aoi = None if aoi is None else read_areas(Path(aoi).expanduser())
        self.wanted = _wanted_classes(self.classes, classes)
        self._scenes = SceneDetector(model, settings)

    def __call__(self, image: ImageLike) -> Prediction:
        """Detect in one file, URL, PIL image, or (height, width, bands) array in RGB order."""
        place = None if isinstance(image, np.ndarray | Image.Image) else as_place(image)
        with self.open(image) as source:
            return self.detect(source, place, self.area_in(source, place))

    def predict(self, *files_or_folders: str | Path) -> Iterator[Prediction]:
        """Detect in each file or URL, and in every image below each folder."""
        return map(self, find_images(files_or_folders))

    def open(self, image: ImageLike) -> ImageSource:
        return open_image(image, self.settings.rendering)

    def area_in(self, source: ImageSource, place: Place | None, limit: Area = None) -> Area:
        """The part of the image to search: what the area of interest and `limit` both cover."""
        if self.aoi is None:
            return limit
        georeference = require_georeference(source.georeference, place, "an area of interest")
        area = area_on(self.aoi, Raster((source.width, source.height), georeference))
        return area if limit is None else only_polygons(shapely.intersection(area, limit))

    def detect(
        self,
        source: ImageSource,
        place: Place | None,
        area: Area = None,
        on_progress: OnProgress | None = None,
        shared: SharedScene | None = None,
    ) -> Prediction:
        if self.resolution is None:
            resampling = default_resampling(source, self.settings, place)
        else:
            resampling = asked_resampling(source, self.resolution, place)
        found, _ = self._scenes(source, resampling=resampling, area=area, on_progress=on_progress, shared=shared)
        found = found[self.wanted[found.classes]]
        found = found if self.score is None else found[found.reach(self.thresholds)]
        size = source.width, source.height
        shapes = found.polygons, found.scores, found.classes
        return Prediction(*shapes, self.classes, place, *size, source.georeference, area, oriented=found.oriented)


def given_score(score: Score) -> float | None:
    """The one threshold for all classes, if `score` is that."""
    if score is None or score == "auto":
        return None
    if isinstance(score, str) or not 0 <= score <= 1:
        raise UserError(f"The score must be from 0 to 1, not {score}.")
    return float(score)


def _wanted_classes(known: Sequence[str], asked: Sequence[str] | None) -> np.ndarray:
    """A mask over `known`."""
    keys = list(map(class_key, known))
    names = known if asked is None else [asked] if isinstance(asked, str) else asked
    for name in names:
        if class_key(name) not in keys:
            raise UserError(f"The model has no class {name}.{suggestion(name, known)} It knows: {', '.join(known)}.")
    return np.isin(keys, list(map(class_key, names)))
