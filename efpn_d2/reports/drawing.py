"""Pictures of scenes with their boxes, and the canvas for plots."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from efpn_d2.core.affine import Affine, Window
from efpn_d2.core.areas import window_around
from efpn_d2.core.detections import Detections
from efpn_d2.core.errors import require_for_training
from efpn_d2.core.outputs import Sources, saving
from efpn_d2.core.scene import Scene
from efpn_d2.images.bands import AS_STORED, Rendering, as_picture
from efpn_d2.images.opening import open_image
from efpn_d2.images.source import ImageSource

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SHEET_CELL = 800
_FONT_SIZE = 14
# Bright enough to show on land and water. Each is the one that looks least like all before it.
_COLORS = (
    *("#ff2222", "#00ddff", "#ffdd00", "#bb22ff", "#00ff88", "#ff99dd", "#1177dd", "#ccaa77", "#ee0077", "#ee8800"),
    *("#aaff00", "#aaeebb", "#cc6666", "#bb55cc", "#99aadd", "#99cc44", "#00cc00", "#00cc88", "#ff00dd", "#6666ff"),
)


class Layer(NamedTuple):
    """(N, 4, 2) outlines of one colour, and what the key calls them."""

    polygons: np.ndarray
    name: str
    color: str


def class_color(index: int) -> str:
    return _COLORS[index % len(_COLORS)]


def escape_dollars(text: str) -> str:
    """Keep matplotlib from reading a name as mathematics."""
    return text.replace("$", r"\$")


@contextmanager
def figure(path: Path, width: float, height: float, sources: Sources = ()) -> Iterator["Figure"]:
    """A figure that is saved to `path`. It avoids pyplot, whose state belongs to the user."""
    require_for_training("matplotlib")
    from matplotlib.figure import Figure

    canvas = Figure(figsize=(width, height), layout="constrained")
    yield canvas
    with saving(path, sources) as partial:
        canvas.savefig(partial, dpi=110)


def draw(
    image: ImageSource,
    polygons: np.ndarray,
    classes: np.ndarray,
    names: Sequence[str],
    title: str,
    side: int,
    window: Window,
) -> Image.Image:
    """`draw_layers`, with a layer for each class."""
    return draw_layers(image, _by_class(polygons, classes, names), title, side, window)


def draw_layers(image: ImageSource, layers: Sequence[Layer], title: str, side: int, window: Window) -> Image.Image:
    """`window`, at most `side` pixels long, with outlines and a key. Text on each box would hide a crowd."""
    picture = as_picture(image.overview(side, window))
    to_picture = Affine.from_window(window, picture.size)
    pen = ImageDraw.Draw(picture)
    for layer in layers:
        for polygon in to_picture(layer.polygons).tolist():
            pen.line([*map(tuple, polygon), tuple(polygon[0])], layer.color, width=2)
    key = [(title, "white"), *((f"{len(layer.polygons)} {layer.name}", layer.color) for layer in layers)]
    font = ImageFont.load_default(_FONT_SIZE)
    for row, (text, color) in enumerate(key):
        pen.text((6, 4 + row * (_FONT_SIZE + 4)), text, color, font, stroke_width=2, stroke_fill="black")
    return picture


def draw_scene(
    scene: Scene, names: Sequence[str], rendering: Rendering = AS_STORED, detections: Detections | None = None
) -> Image.Image:
    """The scene with `detections`, or else with its labels."""
    shown, kind = (scene.labels, "labels") if detections is None else (detections, "detected")
    return draw_scene_layers(scene, _by_class(shown.polygons, shown.classes, names), f"{scene.name}: {kind}", rendering)


def draw_scene_layers(scene: Scene, layers: Sequence[Layer], title: str, rendering: Rendering) -> Image.Image:
    assert scene.image is not None
    with open_image(scene.image, rendering) as image:
        return draw_layers(image, layers, title, _SHEET_CELL, window_around(scene.area, (image.width, image.height)))


def _by_class(polygons: np.ndarray, classes: np.ndarray, names: Sequence[str]) -> list[Layer]:
    return [Layer(polygons[classes == label], names[label], class_color(label)) for label in np.unique(classes)]


def save_picture(picture: Image.Image, path: Path, sources: Sources = ()) -> None:
    with saving(path, sources) as partial:
        picture.save(partial, quality=90)


def save_sheet(pictures: Sequence[Image.Image], columns: int, path: Path, sources: Sources = ()) -> None:
    rows = [pictures[start : start + columns] for start in range(0, len(pictures), columns)]
    width = max(picture.width for picture in pictures) + 4
    tops = np.cumsum([0, *(max(picture.height for picture in row) + 4 for row in rows)]).tolist()
    sheet = Image.new("RGB", (width * len(rows[0]), tops[-1]), "white")
    for row, top in zip(rows, tops):
        for column, picture in enumerate(row):
            sheet.paste(picture, (column * width, top))
    save_picture(sheet, path, sources)
