"""Bringing a vector layer's features into the pixels of a raster."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely

from efpn_d2.core.affine import Size
from efpn_d2.core.areas import Area, only_polygons
from efpn_d2.core.errors import UserError
from efpn_d2.formats.vector_files import VectorLayer, read_layers
from efpn_d2.images.geography import Georeference, extent_in, reproject

_EDGE_PARTS = 32  # a straight edge bends in another coordinate system


class Raster(NamedTuple):
    size: Size
    georeference: Georeference


class RasterIndex:
    """Finds the few rasters that a layer may reach, so that many files on many rasters are not all compared."""

    def __init__(self, rasters: Mapping[str, Raster]) -> None:
        self.rasters = rasters
        self._by_system: dict[str, tuple[list[str], shapely.STRtree]] = {}

    def near(self, layer: VectorLayer) -> list[str]:
        system = "" if layer.crs is None else layer.crs.to_wkt()
        if system not in self._by_system:
            extents = {name: extent_in(layer.crs, own.georeference, *own.size) for name, own in self.rasters.items()}
            names = [name for name, boxes in extents.items() for _ in boxes]
            self._by_system[system] = names, shapely.STRtree(shapely.box(*np.vstack(list(extents.values())).T))
        names, tree = self._by_system[system]
        return list(dict.fromkeys(names[index] for index in np.unique(tree.query(layer.geometries)[1]).tolist()))


def features_on(layer: VectorLayer, raster: Raster) -> tuple[np.ndarray, np.ndarray]:
    """The rows of the features that reach the raster, in order, and their shapes in its pixels."""
    extent = extent_in(layer.crs, raster.georeference, *raster.size)
    rows = np.unique(layer.index.query(shapely.box(*extent.T))[1])
    shapes = _in_pixels(layer.geometries[rows], layer, raster)
    reaches = shapely.intersects(shapely.box(0, 0, *raster.size), shapely.convex_hull(shapes))
    return rows[reaches], shapes[reaches]


def area_on(layers: Iterable[VectorLayer], raster: Raster) -> Area:
    """All that the layers cover of the raster, in its pixels."""
    pieces = []
    for layer in layers:
        for window in shapely.box(*extent_in(layer.crs, raster.georeference, *raster.size).T):
            # Clipped first: an area may reach far beyond where the raster's coordinate system holds.
            near = shapely.intersection(shapely.make_valid(layer.geometries[layer.index.query(window)]), window)
            bendable = shapely.segmentize(near, window.length / 4 / _EDGE_PARTS)
            pieces += shapely.make_valid(_in_pixels(bendable, layer, raster)).tolist()
    return only_polygons(shapely.intersection(shapely.union_all(pieces), shapely.box(0, 0, *raster.size)))


def read_areas(path: Path) -> list[VectorLayer]:
    """A file's layers of areas, or else all that have polygons."""
    layers = [layer for layer in read_layers(path) if layer.has_area.any()]
    if not layers:
        raise UserError(f"{path} holds no polygons, so it marks no area.")
    return [layer for layer in layers if layer.marks_areas] or layers


def on_no_raster(layer: VectorLayer, rasters: Sequence[Raster]) -> UserError:
    """With both extents, in one coordinate system where there is a way between them."""
    crs = rasters[0].georeference.crs
    extents = np.vstack([extent_in(layer.crs, raster.georeference, *raster.size, margin=0) for raster in rasters])
    if len(extents) and layer.crs:
        crs = layer.crs
    else:
        extents = np.vstack([extent_in(crs, raster.georeference, *raster.size, margin=0) for raster in rasters])
    covered = [*extents[:, :2].min(axis=0), *extents[:, 2:].max(axis=0)]
    drawn = _span(shapely.total_bounds(layer.geometries), layer.crs)
    return UserError(
        f"No feature of {layer} lies on an image. They span {drawn}, "
        f"and the images span {_span(covered, crs)}. Check the coordinate system that the file states."
    )


def _span(extent: Sequence[float], crs: Any) -> str:
    left, bottom, right, top = (f"{value:.9g}" for value in extent)
    system = "no stated coordinate system" if crs is None else ":".join(crs.to_authority() or ["a custom system"])
    return f"x {left} to {right}, y {bottom} to {top} in {system}"


def _in_pixels(geometries: np.ndarray, layer: VectorLayer, raster: Raster) -> np.ndarray:
    """A layer that states no coordinate system is taken to be in the raster's."""
    place = raster.georeference
    return shapely.transform(
        geometries, lambda points: place.transform.inverse()(reproject(points, layer.crs, place.crs))
    )
