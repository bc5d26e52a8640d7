"""Reading the layers of a GeoJSON file, a GeoPackage or a Shapefile."""

import re
import warnings
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from shapely.errors import ShapelyError

from efpn_d2.core.dataset import class_key
from efpn_d2.core.errors import UserError
from efpn_d2.core.files import read_json
from efpn_d2.formats.entries import expecting

VECTOR_SUFFIXES = (".geojson", ".gpkg", ".shp")
# GDAL goes by a file's content, and some content would make it fetch addresses. So these must be what they are called.
_SIGNATURES = {".gpkg": b"SQLite format 3\0", ".shp": b"\0\0\x27\x0a"}
_AREA_NAMES = re.compile(r"((labell?ed|training|search)-)?(areas?|aois?)")


@dataclass
class VectorLayer:
    """N features.

    Attributes:
        geometries: (N,) shapely's, or None.
        columns: N values by name, with None for an empty cell.
        ids: what a GIS calls each feature.
        crs: as rasterio has it; None if the file does not say.
    """

    path: Path
    name: str
    geometries: np.ndarray
    columns: dict[str, list[Any]]
    ids: list[Any]
    crs: Any

    def __str__(self) -> str:
        return str(self.path) if self.name == self.path.stem else f"{self.path}, layer {self.name}"

    @property
    def marks_areas(self) -> bool:
        """Whether it shows the ground that was labelled, and not objects."""
        return _AREA_NAMES.fullmatch(class_key(self.name)) is not None

    @cached_property
    def has_area(self) -> np.ndarray:
        return shapely.get_dimensions(self.geometries) == 2

    @cached_property
    def index(self) -> shapely.STRtree:
        """Of the features that have an area."""
        polygons = self.geometries.copy()
        polygons[~self.has_area] = None
        return shapely.STRtree(polygons)

    def column(self, name: str) -> list[Any] | None:
        """In any letter case."""
        return next((values for own, values in self.columns.items() if class_key(own) == class_key(name)), None)


def read_layers(path: Path) -> list[VectorLayer]:
    """Every layer that has geometries."""
    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    if path.suffix.lower() not in (*VECTOR_SUFFIXES, ".json"):
        raise UserError(f"{path} must be GeoJSON, a GeoPackage or a Shapefile ({', '.join(VECTOR_SUFFIXES)}).")
    layers = _read_with_gdal(path) if path.suffix.lower() in _SIGNATURES else [_read_geojson(path)]
    for layer in layers:
        points, rows = shapely.get_coordinates(layer.geometries, return_index=True)
        if len(wrong := rows[~np.isfinite(points).all(axis=1)]):
            raise UserError(f"{layer}, feature {layer.ids[wrong[0]]}: a coordinate is not a number.")
    return layers


def _read_geojson(path: Path) -> VectorLayer:
    content = read_json(path)
    with expecting("GeoJSON", path):
        if content["type"] == "FeatureCollection":
            features = content["features"]
        else:
            features = [content if content["type"] == "Feature" else {"geometry": content}]
        geometries = np.array(
            [_geometry(item["geometry"], path, n) for n, item in enumerate(features, start=1)], object
        )
        rows = [item.get("properties") or {} for item in features]
        columns = {
            name: [_cell(row.get(name)) for row in rows] for name in dict.fromkeys(k for row in rows for k in row)
        }
        stated = content.get("crs") and content["crs"]["properties"]["name"]
    layer = VectorLayer(path, path.stem, geometries, columns, list(range(1, len(rows) + 1)), None)
    if stated:
        layer.crs = _named_crs(str(stated), path)
    elif not (np.abs(shapely.get_coordinates(geometries)) > [360, 90]).any():  # or it breaks the standard
        layer.crs = _named_crs("EPSG:4326", path)
    return layer


def _geometry(content: Any, path: Path, number: int) -> Any:
    try:
        return shapely.geometry.shape(content) if content else None
    except (ShapelyError, ValueError, TypeError, KeyError, AttributeError, IndexError) as error:
        raise UserError(f"{path}, feature {number}: its geometry cannot be read ({error}).") from None


def _named_crs(name: str, path: Path) -> Any:
    """By its code alone: GDAL would also take a file's name, or a URL to fetch."""
    from rasterio.crs import CRS

    code = "4326" if name.upper().endswith("CRS84") else re.split(r"[:/]", name)[-1]
    try:
        return CRS.from_authority("ESRI" if "ESRI" in name.upper() else "EPSG", int(code))
    except ValueError:
        raise UserError(f"{path}: the coordinate system {name} is not one that we know. Give its EPSG code.") from None


def _read_with_gdal(path: Path) -> list[VectorLayer]:
    # It tells PROJ where its data is, in a conda environment that was not activated.
    import rasterio  # noqa: F401

    # isort: split
    import pyogrio
    from pyogrio.errors import DataLayerError, DataSourceError

    with path.open("rb") as file:
        if not file.read(16).startswith(_SIGNATURES[path.suffix.lower()]):
            raise UserError(f"{path} is damaged, or is not a {path.suffix} file.")
    for part in (".shx", ".dbf") if path.suffix.lower() == ".shp" else ():
        if not any(path.with_suffix(spelling).is_file() for spelling in (part, part.upper())):
            raise UserError(
                f"{path} needs its {path.with_suffix(part).name}. A Shapefile is several files of one name."
            )
    try:
        with warnings.catch_warnings(action="ignore"):  # that heights and measures are dropped
            return [_layer(path, name) for name, kind in pyogrio.list_layers(path.absolute()) if kind]
    except (DataSourceError, DataLayerError, ShapelyError, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read {path}: {str(error).splitlines()[0]}") from None


def _layer(path: Path, name: str) -> VectorLayer:
    from pyogrio import raw
    from rasterio.crs import CRS

    about, ids, shapes, fields = raw.read(path.absolute(), layer=name, force_2d=True, return_fids=True)
    columns = {title: list(map(_cell, values.tolist())) for title, values in zip(about["fields"], fields)}
    crs = CRS.from_user_input(about["crs"]) if about["crs"] and "Undefined" not in about["crs"][:60] else None
    return VectorLayer(path, name, shapely.from_wkb(shapes, on_invalid="fix"), columns, ids.tolist(), crs)


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return value.strip() or None
    if isinstance(value, float):  # as a column of whole numbers is, if one cell is empty
        return None if np.isnan(value) else int(value) if value.is_integer() else value
    return value if isinstance(value, int) else None
