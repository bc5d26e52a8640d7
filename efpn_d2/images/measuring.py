"""The length, width and direction of rectangles: on the ground where the image has a georeference, else in pixels."""

from typing import NamedTuple

import numpy as np

from efpn_d2.images.geography import Georeference, steps_on_ground


class Measurements(NamedTuple):
    """For each of N rectangles, (N,) each.

    Attributes:
        length: of the long side.
        width: of the short side.
        bearing: of the long side, in degrees clockwise, from 0 up to 180. A rectangle has no front or back.
        on_ground: whether these are metres and degrees from north. If not, pixels and degrees from the image's up.
    """

    length: np.ndarray
    width: np.ndarray
    bearing: np.ndarray
    on_ground: bool

    def columns(self) -> dict[str, np.ndarray]:
        """Rounded, and named with their units, for a table."""
        names = ("length_m", "width_m", "bearing_deg") if self.on_ground else ("length_px", "width_px", "angle_deg")
        return dict(zip(names, (self.length.round(2), self.width.round(2), self.bearing.round(1) % 180)))


def measure(polygons: np.ndarray, georeference: Georeference | None) -> Measurements:
    """Along the lines that join the middles of opposite sides of (N, 4, 2) polygons."""
    middles = (polygons + np.roll(polygons, -1, axis=1)) / 2
    starts, ends = middles[:, :2], middles[:, 2:]  # (N, 2 lines, 2)
    ground = georeference if georeference and georeference.has_metres else None
    lines = steps_on_ground(starts, ends, ground) if ground else (ends - starts) * [1, -1]  # east, north
    lengths = np.linalg.norm(lines, axis=2)
    east, north = lines[np.arange(len(lines)), lengths.argmax(axis=1)].T
    bearing = np.degrees(np.arctan2(east, north)).round(9) % 180
    return Measurements(lengths.max(axis=1), lengths.min(axis=1), bearing, ground is not None)
