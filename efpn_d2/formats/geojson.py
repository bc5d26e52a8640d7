"""GeoJSON: detections as polygons in longitude and latitude."""

from typing import Any

from efpn_d2.core.detections import Detections
from efpn_d2.images.geography import Georeference, footprints
from efpn_d2.images.measuring import measure


def feature_collection(found: Detections, georeference: Georeference) -> dict[str, Any]:
    geometries = footprints(found.polygons, georeference)
    rows = zip(geometries, found.names, found.scores.round(4).tolist(), found.boxes.round(2).tolist())
    features: list[dict[str, Any]] = [
        {
            "type": "Feature",
            "geometry": geometry,
            "properties": {"class": name, "score": score, "xmin": x0, "ymin": y0, "xmax": x1, "ymax": y1},
        }
        for geometry, name, score, (x0, y0, x1, y1) in rows
    ]
    if found.oriented:
        for name, values in measure(found.polygons, georeference).columns().items():
            for feature, value in zip(features, values.tolist()):
                feature["properties"][name] = value
    return {"type": "FeatureCollection", "features": features}
