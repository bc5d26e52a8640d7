"""CSV: a row for each detection, for spreadsheets."""

import csv
import io

import numpy as np

from efpn_d2.core.detections import Detections
from efpn_d2.images.geography import Georeference, to_degrees
from efpn_d2.images.measuring import measure

_CORNERS = ("x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4")


def csv_text(image_name: str, found: Detections, georeference: Georeference | None = None) -> str:
    columns = {"score": found.scores.round(4)} | dict(zip(("xmin", "ymin", "xmax", "ymax"), found.boxes.round(2).T))
    if georeference and georeference.on_earth:
        columns |= zip(("longitude", "latitude"), to_degrees(found.polygons.mean(axis=1), georeference).round(8).T)
    if found.oriented:
        columns |= zip(_CORNERS, found.polygons.reshape(-1, 8).round(2).T)
        columns |= measure(found.polygons, georeference).columns()
    figures = np.column_stack(list(columns.values()))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["image", "class", *columns])
    writer.writerows([_as_text(image_name), _as_text(name), *row] for name, row in zip(found.names, figures.tolist()))
    return text.getvalue()


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
