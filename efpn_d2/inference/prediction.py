"""Detections together with the image that they belong to."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np

from efpn_d2.core.affine import Affine
from efpn_d2.core.areas import Area
from efpn_d2.core.detections import Detections
from efpn_d2.core.errors import UserError
from efpn_d2.formats.geojson import feature_collection
from efpn_d2.formats.geopackage import MappedObjects
from efpn_d2.formats.journal import area_in
from efpn_d2.images.finding import Place
from efpn_d2.images.geography import Georeference
from efpn_d2.images.measuring import Measurements, measure

_PLAIN_FIELDS = ("polygons", "scores", "classes", "width", "height", "oriented")


@dataclass(frozen=True)
class Prediction(Detections):
    """What a `Detector` found in one image.

    Attributes:
        path: None for an image that was given in memory.
        area: the part that was searched, as shapely polygons in its pixels; None if all of it was.
    """

    path: Place | None = None
    width: int = 0
    height: int = 0
    georeference: Georeference | None = None
    area: Area = None

    def measurements(self) -> Measurements:
        """Each rectangle's length, width and bearing: in metres and from north, if the image is georeferenced."""
        return measure(self.polygons, self.georeference)

    def to_geojson(self) -> dict[str, Any]:
        """A FeatureCollection in longitude and latitude."""
        return feature_collection(self, require_place_on_earth(self.georeference, self.path))

    def on_map(self, image_name: str) -> MappedObjects:
        georeference = require_georeference(self.georeference, self.path, "a GeoPackage")
        columns = {"score": self.scores.round(4)} | (self.measurements().columns() if self.oriented else {})
        return MappedObjects(image_name, georeference, self.polygons, self.classes, columns, self.area)

    def as_arrays(self) -> dict[str, Any]:
        """All but the names of the classes and the image, as NumPy can store it without pickling."""
        arrays = {name: getattr(self, name) for name in _PLAIN_FIELDS}
        if self.georeference:
            arrays |= {"transform": astuple(self.georeference.transform), "crs": self.georeference.crs.to_wkt()}
        return arrays if self.area is None else arrays | {"area": self.area.wkb_hex}

    @staticmethod
    def from_arrays(arrays: Mapping[str, np.ndarray], class_names: tuple[str, ...], path: Place) -> "Prediction":
        from rasterio.crs import CRS

        fields: dict[str, Any] = {
            name: arrays[name] if arrays[name].ndim else arrays[name].item() for name in _PLAIN_FIELDS
        }
        if "crs" in arrays:
            transform = Affine(*arrays["transform"].tolist())
            fields["georeference"] = Georeference(transform, CRS.from_wkt(arrays["crs"].item()))
        return Prediction(class_names=class_names, path=path, area=area_in(arrays), **fields)


def require_georeference(georeference: Georeference | None, path: object, purpose: str) -> Georeference:
    if georeference is None:
        raise UserError(
            f"{path or 'The image'} has no coordinate system and geotransform, which {purpose} needs. "
            "If it has only control points or RPCs, rectify it first, as gdalwarp does."
        )
    return georeference


def require_place_on_earth(georeference: Georeference | None, path: object) -> Georeference:
    georeference = require_georeference(georeference, path, "GeoJSON")
    if not georeference.on_earth:
        raise UserError(
            f"{path}: its coordinate system does not lead to longitude and latitude, which GeoJSON needs. "
            "CSV has the boxes in pixels."
        )
    return georeference
