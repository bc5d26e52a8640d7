"""Inputs of any size, made from NWPU's val images or from random boxes."""

from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from rasterio.transform import from_origin

from efpn_d2.core.geometry import corners
from efpn_d2.core.scene import Labels
from efpn_d2.formats.catalog import open_dataset
from efpn_d2.images.raster import open_raster

_PATCH = 500


def mosaic(side: int) -> tuple[np.ndarray, Labels]:
    """A square of real pixels, and the objects that lie whole in it."""
    scenes = cycle(scene for scene in open_dataset("nwpu_val").scenes if min(scene.width, scene.height) >= _PATCH)
    canvas, polygons, classes = Image.new("RGB", (side, side)), [], []
    for y in range(0, side, _PATCH):
        for x in range(0, side, _PATCH):
            scene = next(scenes)
            canvas.paste(Image.open(str(scene.image)).crop((0, 0, _PATCH, _PATCH)), (x, y))
            whole = scene.labels[(scene.labels.boxes[:, 2:] <= np.minimum(_PATCH, [side - x, side - y])).all(axis=1)]
            polygons.append(whole.polygons + np.array([x, y]))
            classes.append(whole.classes)
    labels = np.concatenate(classes)
    return np.array(canvas), Labels(np.concatenate(polygons), labels, np.zeros_like(labels))


def utm_bytes(metres: float) -> dict[str, Any]:
    """For rasterio: a raster of 8 bits, with pixels of this size."""
    return {"crs": "EPSG:32631", "transform": from_origin(500_000, 5_400_000, metres, metres), "dtype": "uint8"}


def write_geotiff(path: Path, side: int, metres: float = 0.5) -> Path:
    """A tiled UTM GeoTIFF that repeats one mosaic."""
    block = mosaic(2048)[0].transpose(2, 0, 1)
    with open_raster(path, "w", "GTiff", side, side, 3, tiled=True, compress="jpeg", **utm_bytes(metres)) as file:
        for y in range(0, side, 2048):
            for x in range(0, side, 2048):
                part = block[:, : side - y, : side - x]
                file.write(part, window=((y, y + part.shape[1]), (x, x + part.shape[2])))
    return path


def crowd(count: int, side: int, seed: int = 0, classes: int = 3) -> Labels:
    """Boxes of 10 to 50 px, scattered over a square."""
    random = np.random.default_rng(seed)
    starts = random.uniform(0, side - 50, (count, 2))
    boxes = np.hstack([starts, starts + random.uniform(10, 50, (count, 2))])
    return Labels(corners(boxes), random.integers(classes, size=count), np.zeros(count, int))


def car_parks(count: int, side: int, seed: int = 0, classes: int = 3) -> Labels:
    """Rectangles of 50 by 12 px, side by side in rows of ten at any angle, scattered over a square."""
    random, rows = np.random.default_rng(seed), -(-count // 10)
    lorry = np.array([-25 - 6j, 25 - 6j, 25 + 6j, -25 + 6j])  # points as x + iy
    row = lorry + 14j * np.arange(-4.5, 5)[:, None]
    centres = random.uniform(80, side - 80, (rows, 1, 1, 2)) @ np.array([1, 1j])
    points = (row * np.exp(1j * random.uniform(0, np.pi, (rows, 1, 1))) + centres).reshape(-1, 4)[:count]
    labels = random.integers(classes, size=rows).repeat(10)[:count]
    return Labels(np.stack([points.real, points.imag], axis=-1), labels, np.zeros(count, int))
