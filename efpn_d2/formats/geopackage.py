"""Writing a GeoPackage: one layer of objects for any number of rasters, and a table of counts."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely

from efpn_d2.core.areas import Area
from efpn_d2.core.errors import WriteError
from efpn_d2.formats.vector import IMAGE_COLUMN
from efpn_d2.images.geography import Georeference, reproject


class MappedObjects(NamedTuple):
    """The N objects of one raster. `columns` are further attributes, (N,) each. `area` is where they were sought."""

    image: str
    georeference: Georeference
    polygons: np.ndarray
    classes: np.ndarray
    columns: Mapping[str, np.ndarray]
    area: Area = None


def write(path: Path, layer: str, class_names: Sequence[str], rasters: Sequence[MappedObjects]) -> None:
    """In the coordinate system of the first raster. If the rasters have areas, a second layer shows them."""
    crs, names = rasters[0].georeference.crs, np.array(class_names, object)
    images = np.array([own.image for own in rasters], object)
    shapes = np.concatenate([_on_map(shapely.polygons(own.polygons), own.georeference, crs) for own in rasters])
    columns = {
        "class": names[np.concatenate([own.classes for own in rasters])],
        IMAGE_COLUMN: images.repeat([len(own.classes) for own in rasters]),
    }
    shared = [name for name in rasters[0].columns if all(name in own.columns for own in rasters)]
    columns |= {name: np.concatenate([own.columns[name] for own in rasters]) for name in shared}
    _write_layer(path, layer, columns, shapes, "Polygon", crs)

    if all(own.area is not None for own in rasters):
        areas = np.array([_on_map(own.area, own.georeference, crs) for own in rasters], object)
        _write_layer(path, "areas", {IMAGE_COLUMN: images}, areas, "MultiPolygon", crs)
    counts = np.concatenate([np.bincount(own.classes, minlength=len(names)) for own in rasters])
    table = {IMAGE_COLUMN: images.repeat(len(names)), "class": np.tile(names, len(images)), "count": counts}
    _write_layer(path, "counts", table)


def _on_map(shapes: Any, georeference: Georeference, crs: Any) -> Any:
    return shapely.transform(shapes, lambda points: reproject(georeference.transform(points), georeference.crs, crs))


def _write_layer(
    path: Path,
    name: str,
    columns: Mapping[str, np.ndarray],
    shapes: Any = None,
    kind: str | None = None,
    crs: Any = None,
) -> None:
    from pyogrio import raw
    from pyogrio.errors import DataLayerError, DataSourceError

    geometry = None if shapes is None else shapely.to_wkb(shapes)
    layout = {"layer": name, "driver": "GPKG", "geometry_type": kind, "crs": crs and crs.to_wkt()}
    try:
        with warnings.catch_warnings(action="ignore"):  # that a table has no coordinate system
            # Version 1.2 opens without a warning in older releases of QGIS too.
            raw.write(
                path.absolute(),
                geometry,
                list(columns.values()),
                list(columns),
                promote_to_multi=kind == "MultiPolygon",
                dataset_options={"VERSION": "1.2"},
                **layout,
            )
    except (DataSourceError, DataLayerError) as error:
        raise WriteError(f"Cannot write a GeoPackage in {path.parent}: {str(error).splitlines()[0]}") from None
