"""Detections together with the image that they belong to."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from efpn_d2.core.detections import Detections
from efpn_d2.core.errors import UserError
from efpn_d2.formats.geojson import feature_collection
from efpn_d2.images.geography import Georeference
from efpn_d2.images.measuring import Measurements, measure


@dataclass(frozen=True)
class Prediction(Detections):
    """What a `Detector` found in one image. `path` is None for an image that was given in memory."""

    path: Path | None = None
    width: int = 0
    height: int = 0
    georeference: Georeference | None = None

    def measurements(self) -> Measurements:
        """Each rectangle's length, width and bearing: in metres and from north, if the image is georeferenced."""
        return measure(self.polygons, self.georeference)

    def to_geojson(self) -> dict[str, Any]:
        """A FeatureCollection in longitude and latitude."""
        return feature_collection(self, require_place_on_earth(self.georeference, self.path))


def require_georeference(georeference: Georeference | None, path: Path | None, purpose: str) -> Georeference:
    if georeference is None:
        raise UserError(
            f"{path or 'The image'} has no coordinate system and geotransform, which {purpose} needs. "
            "If it has only control points or RPCs, rectify it first, as gdalwarp does."
        )
    return georeference


def require_place_on_earth(georeference: Georeference | None, path: Path | None) -> Georeference:
    georeference = require_georeference(georeference, path, "GeoJSON")
    if not georeference.on_earth:
        raise UserError(
            f"{path}: its coordinate system does not lead to longitude and latitude, which GeoJSON needs. "
            "CSV has the boxes in pixels."
        )
    return georeference
