"""Synthetic scenes that look a little like aerial images, for the demo and for checks."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from efpn_d2.core.files import make_folder, write_text
from efpn_d2.core.scene import Labels
from efpn_d2.formats.dota import label_text

CLASSES = ("plane", "storage-tank", "tennis-court", "vehicle")
_LENGTHS = ((36, 70), (22, 56), (50, 90), (16, 28))
_ASPECTS = (1.0, 1.0, 0.5, 0.45)
_HALF_PLANE = [
    (1, 0),
    (0.8, 0.12),
    (0.3, 0.12),
    (-0.2, 1),
    (-0.35, 1),
    (-0.15, 0.12),
    (-0.75, 0.08),
    (-1, 0.4),
    (-1, 0),
]
_SQUARE = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)], float)
_CELL = 100  # at most one object or row in each, so that none overlap
_ROW, _PARKED_LENGTHS, _PARKED_WIDTH, _PARKED_GAP = 5, (34, 46), 12, 7


class _Place(NamedTuple):
    centre: np.ndarray  # (2,)
    half_sides: np.ndarray  # (2, 2): along the object, and across it


def synthetic_scene(
    width: int, height: int, random: np.random.Generator, crowded: float = 0.0
) -> tuple[Image.Image, Labels]:
    """`crowded` is the share of vehicles that are a whole row of them, parked side by side at an angle."""
    image = _ground(width, height, random)
    pen = ImageDraw.Draw(image)
    polygons, classes = [], []
    for top in range(0, height - _CELL + 1, _CELL):
        for left in range(0, width - _CELL + 1, _CELL):
            if random.random() < 0.6:
                label, centre = int(random.integers(len(CLASSES))), np.array([left, top]) + _CELL / 2
                in_a_row = crowded and CLASSES[label] == "vehicle" and random.random() < crowded
                places = _parked_row(centre, random) if in_a_row else [_lone_place(label, centre, random)]
                polygons += [_draw_object(pen, label, place, random) for place in places]
                classes += [label] * len(places)
    grain = random.normal(0, 4, (height, width, 1))
    pixels = (np.asarray(image.filter(ImageFilter.GaussianBlur(0.6))) + grain).clip(0, 255).astype(np.uint8)
    labels = Labels(np.reshape(polygons, (-1, 4, 2)), np.array(classes, int), np.zeros(len(classes), int))
    return Image.fromarray(pixels), labels


def write_synthetic_dataset(folder: Path, counts: dict[str, int], size: tuple[int, int], crowded: float = 0.0) -> None:
    """Splits of scenes in DOTA's layout."""
    random = np.random.default_rng(0)
    for split, count in counts.items():
        make_folder(folder / split / "images")
        for index in range(count):
            image, labels = synthetic_scene(*size, random, crowded)
            image.save(folder / split / "images" / f"synthetic_{split}_{index}.jpg", quality=92)
            write_text(folder / split / "labelTxt" / f"synthetic_{split}_{index}.txt", label_text(labels, CLASSES))


def _ground(width: int, height: int, random: np.random.Generator) -> Image.Image:
    fields = random.uniform((70, 85, 55), (135, 135, 100), (height // 90 + 2, width // 90 + 2, 3))
    image = Image.fromarray(fields.astype(np.uint8)).resize((width, height), Image.Resampling.BICUBIC)
    pen = ImageDraw.Draw(image)
    for _ in range(1 + (width + height) // 300):
        pen.line(
            (random.random(4) * [width, height, width, height]).tolist(),
            (115, 115, 118),
            int(random.integers(6, 20)),
        )
    for x, y, radius in random.uniform((0, 0, 2), (width, height, 8), (width * height // 4000, 3)):
        pen.ellipse((x - radius, y - radius, x + radius, y + radius), (40, 70, 40))
    return image


def _lone_place(label: int, cell_centre: np.ndarray, random: np.random.Generator) -> _Place:
    length = random.uniform(*_LENGTHS[label])
    angle = 0.0 if CLASSES[label] == "storage-tank" else random.uniform(0, 2 * math.pi)
    axes = _half_sides(length, length * _ASPECTS[label], angle)
    return _Place(cell_centre + random.uniform(-1, 1, 2) * (_CELL / 2 - np.abs(axes).sum(axis=0)).clip(0), axes)


def _parked_row(cell_centre: np.ndarray, random: np.random.Generator) -> list[_Place]:
    axes = _half_sides(random.uniform(*_PARKED_LENGTHS), _PARKED_WIDTH, random.uniform(0, 2 * math.pi))
    step = axes[1] * 2 * (1 + _PARKED_GAP / _PARKED_WIDTH)
    return [_Place(cell_centre + (index - (_ROW - 1) / 2) * step, axes) for index in range(_ROW)]


def _half_sides(length: float, width: float, angle: float) -> np.ndarray:
    directions = np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
    return directions * (np.array([[length], [width]]) / 2)


def _draw_object(pen: ImageDraw.ImageDraw, label: int, where: _Place, random: np.random.Generator) -> np.ndarray:
    name = CLASSES[label]

    def place(points: object) -> list[float]:
        return list((np.asarray(points) @ where.half_sides + where.centre).ravel())

    pale = (int(random.integers(195, 250)),) * 3
    if name == "plane":
        pen.polygon(place(_HALF_PLANE + [(x, -y) for x, y in reversed(_HALF_PLANE)]), pale)
    elif name == "storage-tank":
        pen.ellipse(place(_SQUARE[::2]), pale, (70, 70, 70), 2)
    elif name == "tennis-court":
        pen.polygon(place(_SQUARE), ((60, 110, 160), (170, 90, 70))[random.integers(2)])
        pen.polygon(place(_SQUARE * 0.8), None, "white")
        pen.line(place([(0, -0.8), (0, 0.8)]), "white")
    else:
        pen.polygon(place(_SQUARE), ((200, 40, 40), (235, 235, 235), (40, 70, 190))[random.integers(3)])
        pen.polygon(place(_SQUARE * (0.2, 0.8) + (0.3, 0)), (25, 25, 35))
    return np.reshape(place(_SQUARE), (4, 2))
