"""From pixels to places on the Earth."""

from typing import Any, NamedTuple

import numpy as np

from efpn_d2.core.affine import Affine
from efpn_d2.core.errors import UserError

_LONGITUDE_LATITUDE = "EPSG:4326"
_EQUATOR_RADIUS, _ECCENTRICITY_SQUARED = 6_378_137.0, 6.69437999014e-3  # WGS 84
_DEGREE_DIGITS = 8  # about a millimetre
# Points all round it, since its sides bend in another coordinate system.
_UNIT_SQUARE = np.column_stack(
    [np.interp(np.arange(32) / 8, range(5), ends) for ends in ([0, 1, 1, 0, 0], [0, 0, 1, 1, 0])]
)


class Georeference(NamedTuple):
    """The map from an image's pixels to a coordinate reference system, which is as rasterio has it."""

    transform: Affine
    crs: Any

    @property
    def on_earth(self) -> bool:
        """Whether it leads to longitude and latitude. A drone mosaic's local system does not."""
        try:
            to_degrees(np.zeros((1, 2)), self)
        except UserError:
            return False
        return True

    @property
    def has_metres(self) -> bool:
        """Whether it gives distances on the ground, as a local system does too."""
        return self.on_earth or not self.crs.is_geographic


def to_degrees(points: np.ndarray, georeference: Georeference) -> np.ndarray:
    """(..., 2) pixel positions as longitude and latitude."""
    try:
        places = reproject(georeference.transform(points.reshape(-1, 2)), georeference.crs, _LONGITUDE_LATITUDE)
    except UserError:
        raise UserError("The image's coordinates cannot be turned into longitude and latitude.") from None
    if not (np.abs(places) <= [360, 90]).all():
        raise UserError("The image's coordinates lie off the Earth. Check its coordinate system.")
    places[:, 0] = (places[:, 0] + 180) % 360 - 180
    return places.reshape(points.shape)


def reproject(points: np.ndarray, source: Any, target: Any) -> np.ndarray:
    """(N, 2) points from one coordinate system to another. A `source` of None is the `target`."""
    from rasterio._err import CPLE_BaseError
    from rasterio.warp import transform

    if source is None or source == target or len(points) == 0:
        return points
    try:
        return np.array(transform(source, target, *points.T)).T
    except CPLE_BaseError:  # its text is the whole coordinate system, as JSON
        raise UserError("There is no way between the coordinate systems of two of the files.") from None


def extent_in(crs: Any, georeference: Georeference, width: int, height: int, margin: float = 0.02) -> np.ndarray:
    """Boxes in `crs` that hold the image: one, or two across the antimeridian, or none if it has no place there."""
    outline = georeference.transform((_UNIT_SQUARE * (1 + 2 * margin) - margin) * (width, height))
    try:
        points = reproject(outline, georeference.crs, crs or georeference.crs)
    except UserError:
        return np.zeros((0, 4))
    wraps = (crs or georeference.crs).is_geographic and crs != georeference.crs and np.ptp(points[:, 0]) > 180
    if wraps:
        east, west = points[points[:, 0] > 0], points[points[:, 0] <= 0]
        bottom, top = points[:, 1].min(), points[:, 1].max()
        return np.array([[east[:, 0].min(), bottom, 180, top], [-180, bottom, west[:, 0].max(), top]])
    return np.hstack([points.min(axis=0), points.max(axis=0)])[None] if np.isfinite(points).all() else np.zeros((0, 4))


def outline_on_earth(georeference: Georeference, width: int, height: int) -> Any:
    """The image's outline in longitude and latitude, a pixel inside its edge, so that neighbours do not touch."""
    import shapely

    ring = to_degrees(1 + _UNIT_SQUARE * (width - 2, height - 2), georeference)
    return shapely.geometry.shape(_cut_at_antimeridian(ring)) if np.ptp(ring[:, 0]) > 180 else shapely.Polygon(ring)


def metres_per_pixel(georeference: Georeference, width: int, height: int) -> tuple[float, float]:
    """Across and down, on the ground at the scene's centre, whatever its coordinate system's units or distortion."""
    if not georeference.has_metres:
        raise UserError("The image's coordinates lie off the Earth, so its resolution is unknown.")
    centre = np.full((2, 2), [width / 2, height / 2])
    across, down = np.linalg.norm(steps_on_ground(centre, centre + np.eye(2), georeference), axis=1).tolist()
    return across, down


def steps_on_ground(starts: np.ndarray, ends: np.ndarray, georeference: Georeference) -> np.ndarray:
    """The metres east and north, (..., 2), between nearby pixel positions. In a local system, north is its y."""
    if not georeference.on_earth:
        return (georeference.transform(ends) - georeference.transform(starts)) * georeference.crs.units_factor[1]
    start, end = (_from_earths_centre(to_degrees(points, georeference)) for points in (starts, ends))
    middle = (start + end) / 2
    east = np.cross([0, 0, 1], middle)
    north = np.cross(middle * [1, 1, 1 / (1 - _ECCENTRICITY_SQUARED)], east)  # the first is straight up
    along = [((end - start) * axis).sum(axis=-1) / np.linalg.norm(axis, axis=-1).clip(1e-9) for axis in (east, north)]
    return np.stack(along, axis=-1)


def _from_earths_centre(degrees: np.ndarray) -> np.ndarray:
    """(..., 2) longitudes and latitudes as (..., 3) metres."""
    longitude, latitude = np.moveaxis(np.radians(degrees), -1, 0)
    radius = _EQUATOR_RADIUS / np.sqrt(1 - _ECCENTRICITY_SQUARED * np.sin(latitude) ** 2)
    from_axis, height = radius * np.cos(latitude), radius * (1 - _ECCENTRICITY_SQUARED) * np.sin(latitude)
    return np.stack([from_axis * np.cos(longitude), from_axis * np.sin(longitude), height], axis=-1)


def footprints(polygons: np.ndarray, georeference: Georeference) -> list[dict[str, Any]]:
    """A GeoJSON geometry for each polygon, as RFC 7946 has them: anticlockwise, and cut at the antimeridian."""
    rings = to_degrees(polygons, georeference)
    steps = (rings[:, [1, 3]] - rings[:, :1] + 180) % 360 - 180
    clockwise = steps[:, 0, 0] * steps[:, 1, 1] < steps[:, 0, 1] * steps[:, 1, 0]
    rings[clockwise] = rings[clockwise, ::-1]
    rings = rings[:, [0, 1, 2, 3, 0]].round(_DEGREE_DIGITS)
    geometries = [{"type": "Polygon", "coordinates": [ring]} for ring in rings.tolist()]
    for index in np.flatnonzero(np.ptp(rings[..., 0], axis=1) > 180):
        geometries[index] = _cut_at_antimeridian(rings[index])
    return geometries


def _cut_at_antimeridian(ring: np.ndarray) -> dict[str, Any]:
    import shapely
    from shapely.geometry.polygon import orient

    eastward = shapely.Polygon(np.column_stack([ring[:, 0] % 360, ring[:, 1]]))
    halves = [
        (shapely.clip_by_rect(eastward, west, -90, west + 180, 90), shift) for west, shift in ((0, 0), (180, 360))
    ]
    parts = [np.array(orient(half).exterior.coords) - [shift, 0] for half, shift in halves if half.area]
    return {"type": "MultiPolygon", "coordinates": [[part.round(_DEGREE_DIGITS).tolist()] for part in parts]}
