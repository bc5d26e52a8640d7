"""The Python API for prediction."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from efpn_d2.api.runtimes import open_model
from efpn_d2.core.errors import UserError
from efpn_d2.core.settings import from_pairs
from efpn_d2.inference.detector import ImageDetector, Score, given_score
from efpn_d2.inference.onnx_model import MIN_SCORE_KEY

logger = logging.getLogger(__name__)


class Detector(ImageDetector):
    """Finds objects in images of any size. Most models need neither PyTorch nor Detectron2.

    Args:
        model: a run folder, or a .safetensors, .pth or .onnx file that efpn_d2 wrote. By default, the
            ten-class model that comes with the package, which is for research use only.
        score: the least score to report. "auto" takes the model's own for each class, which are in `thresholds`.
            None gives all that evaluation would see.
        device: such as "cpu" or "cuda:1". A GPU by default, if there is one. `runs_on` says which was taken,
            and in what precision. On a CPU that is int8, if the model passed its check in that.
        bands: those to read, from 1, beginning with red, green and blue. By default, those of training.
        value_range: the values to read as black and white, in images of more than 8 bits. By default, those
            of training if it had any, or else each image's own.
        resolution: resample georeferenced images to this many metres a pixel, in place of the model's own. 0 reads
            them as they are.
        classes: report only these.
        aoi: a GeoJSON file, GeoPackage or Shapefile of the area to search.
        scales: detect at each of these scales, and merge.
        flip: also detect on the mirrored image.
        overrides: config `KEY, VALUE, ...` pairs. Keys that the weights depend on are refused.

    Example:
        >>> found = Detector("output/nwpu_lite")("harbor.tif")
        >>> found.counts(), found.boxes, found.to_geojson()
    """

    def __init__(
        self,
        model: str | Path | None = None,
        *,
        score: Score = "auto",
        device: str | None = None,
        bands: Sequence[int] | None = None,
        value_range: Sequence[float] | None = None,
        resolution: float | None = None,
        classes: Sequence[str] | None = None,
        aoi: str | Path | None = None,
        scales: Sequence[float] | None = None,
        flip: bool | None = None,
        overrides: Sequence[Any] = (),
    ) -> None:
        given = given_score(score)
        if resolution is not None and not resolution >= 0:
            raise UserError(f"The resolution must be 0 or more metres a pixel, not {resolution}.")
        named = {
            "MODEL.DEVICE": device,
            "EFPN.BANDS": bands,
            "EFPN.VALUE_RANGE": value_range,
            "EFPN.TEST.SCALES": scales,
            "EFPN.TEST.FLIP": flip,
        }
        changes = from_pairs(overrides) | {key: value for key, value in named.items() if value is not None}
        # A model drops faint detections itself, which must not overrule the score that was asked for.
        min_score = 1.0 if given is None or MIN_SCORE_KEY in changes else given
        super().__init__(*open_model(model, changes, min_score), score, resolution, classes, aoi)
        logger.info("Running on %s.", self.runs_on)
        if model is None:
            # A warning, so that it shows without any logging set up: other objects would silently go unfound.
            logger.warning("Using the built-in model (research use only). It knows: %s.", ", ".join(self.classes))
