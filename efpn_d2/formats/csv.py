"""CSV: a row for each detection, for spreadsheets."""

import csv
import io
from pathlib import Path

import numpy as np

from efpn_d2.core.detections import Detections
from efpn_d2.core.errors import UserError
from efpn_d2.core.files import read_text
from efpn_d2.formats.entries import Entry, class_name, numbers
from efpn_d2.images.geography import Georeference, to_degrees
from efpn_d2.images.measuring import measure

_BOX = ("xmin", "ymin", "xmax", "ymax")
_CORNERS = ("x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4")


def csv_text(image_name: str, found: Detections, georeference: Georeference | None = None) -> str:
    columns = {"score": found.scores.round(4)} | dict(zip(_BOX, found.boxes.round(2).T))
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


def parse(path: Path) -> list[Entry]:
    """A file of ours, as a spreadsheet may have saved it again. The corners count where there are any."""
    text = read_text(path)
    separator = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip())
    try:
        line, titles = next(rows, (1, []))
        header = [title.lower() for title in titles]
        if not {"class", *_BOX} <= set(header):
            raise UserError(f"{path}, line {line}: expected the columns class, {', '.join(_BOX)}.")
        return [_entry(header, row, f"{path}, line {line}", separator) for line, row in rows]
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}.") from None


def _entry(header: list[str], row: list[str], where: str, separator: str) -> Entry:
    if any(row[len(header) :]):
        raise UserError(f"{where}: there are more cells than columns.")
    cells = dict(zip(header, row))
    shape = [cells.get(name, "") for name in (_CORNERS if cells.get(_CORNERS[0]) else _BOX)]
    name = cells.get("class", "")
    name = name[1:] if name == _as_text(name[1:]) else name
    decimal_mark = "." if separator == "," else ","
    return Entry(where, class_name(name, where), numbers((cell.replace(decimal_mark, ".") for cell in shape), where))


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
