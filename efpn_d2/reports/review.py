"""A folder with a web page for looking through detections. It needs no server and no network."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from efpn_d2.core.areas import Area, window_around
from efpn_d2.core.dataset import class_key, class_union
from efpn_d2.core.detections import Detections
from efpn_d2.core.errors import UserError, WriteError
from efpn_d2.core.files import json_text, read_json, read_text, text_digest, write_text
from efpn_d2.core.scene import Labels
from efpn_d2.images.finding import OUR_FOLDER_MARK
from efpn_d2.images.source import ImageSource
from efpn_d2.reports.drawing import class_color
from efpn_d2.reports.pyramid import TILE_SIDE, write_pyramid

_OWN_FILES, _LEAFLET_FILES = ("index.html", "review.js"), ("leaflet.js", "leaflet.css")


@dataclass
class ReviewPage:
    """Shows every scene that any job has added to its folder.

    Args:
        thresholds: the score from which the page at first shows a detection, by class.
        label_classes: the names of the classes of any labels.
    """

    folder: Path
    thresholds: np.ndarray
    label_classes: Sequence[str] = ()

    @property
    def path(self) -> Path:
        return self.folder / _OWN_FILES[0]

    def begin(self) -> None:
        """Refuse a folder that is not ours, and write all but the scenes."""
        if self.folder.exists() and not (self.folder / OUR_FOLDER_MARK).exists():
            raise UserError(f"{self.folder} is not a review page of ours. Move it, or write somewhere else.")
        write_text(self.folder / OUR_FOLDER_MARK, json_text({"format_version": 1}))
        for package, names in (("efpn_d2.reports", _OWN_FILES), ("xstatic.pkg.leaflet", _LEAFLET_FILES)):
            source = files(package) / ("page" if names is _OWN_FILES else "data")
            for name in names:
                write_text(self.folder / name, read_text(Path(str(source / name))))

    def add(self, name: str, image: ImageSource, found: Detections, area: Area, labels: Labels | None) -> None:
        """It replaces an earlier scene of this name."""
        scene_id = text_digest(name, 16)
        folder = self.folder / "scenes" / scene_id
        shutil.rmtree(folder, ignore_errors=True)
        try:
            full_zoom = write_pyramid(image, area, folder)
        except OSError as error:
            raise WriteError(f"Cannot write to {folder}: {error.strerror or error}.") from None

        names = class_union(found.class_names, self.label_classes)
        thresholds = [*self.thresholds.tolist(), *[0.0] * (len(names) - len(self.thresholds))]
        classes = [{"name": own, "color": class_color(i), "threshold": thresholds[i]} for i, own in enumerate(names)]
        scene = {
            "id": scene_id,
            "window": window_around(area, (image.width, image.height)),
            "tileSide": TILE_SIDE,
            "fullZoom": full_zoom,
            "classes": classes,
            "detections": _objects(found.polygons, found.classes) | {"scores": found.scores.round(7).tolist()},
            "labels": None if labels is None else _objects(labels.polygons, self._numbers_in(names)[labels.classes]),
        }
        write_text(folder / "data.js", _call("showScene", scene))
        write_text(folder / "about.json", json_text({"id": scene_id, "name": name}))

    def list_scenes(self) -> None:
        scenes = sorted(map(read_json, self.folder.glob("scenes/*/about.json")), key=lambda scene: scene["name"])
        write_text(self.folder / "scenes.js", _call("listScenes", scenes))

    def _numbers_in(self, names: Sequence[str]) -> np.ndarray:
        keys = list(map(class_key, names))
        return np.array([keys.index(class_key(name)) for name in self.label_classes], int)


def _objects(polygons: np.ndarray, classes: np.ndarray) -> dict[str, Any]:
    return {"corners": polygons.round(1).ravel().tolist(), "classes": classes.tolist()}


def _call(function: str, argument: Any) -> str:
    return f"{function}({json.dumps(argument, separators=(',', ':'))});\n"
