"""Writing GeoJSON: polygons in longitude and latitude."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from efpn_d2.core.detections import Detections
from efpn_d2.images.geography import Georeference, footprints
from efpn_d2.images.measuring import measure


def feature_collection(found: Detections, georeference: Georeference) -> dict[str, Any]:
    columns = {"score": found.scores.round(4)} | dict(zip(("xmin", "ymin", "xmax", "ymax"), found.boxes.round(2).T))
    if found.oriented:
        columns |= measure(found.polygons, georeference).columns()
    listed = {name: values.tolist() for name, values in columns.items()}
    return features(found.polygons, {"class": found.names} | listed, georeference)


def features(polygons: np.ndarray, columns: Mapping[str, Sequence[Any]], georeference: Georeference) -> dict[str, Any]:
    """A FeatureCollection of (N, 4, 2) polygons in pixels, with N values in each column."""
    rows = zip(footprints(polygons, georeference), zip(*columns.values()))
    listed = [{"type": "Feature", "geometry": shape, "properties": dict(zip(columns, row))} for shape, row in rows]
    return {"type": "FeatureCollection", "features": listed}
