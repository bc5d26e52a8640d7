"""Telling radar from other imagery.

A radar looks sideways, so its smears, sidelobes and shadows lie along the picture's axes. A turned sample shows
what no radar would.
"""

import numpy as np

from efpn_d2.core.dataset import Dataset
from efpn_d2.core.scene import Scene
from efpn_d2.data.colors import is_grey
from efpn_d2.images.bands import Rendering
from efpn_d2.images.opening import open_image

_SCENES = 40
_PATCH = 256  # pixels
_APART = 2  # pixels, since a grain of speckle may be wider than one
_DARKEST = 8  # levels of 255, added to a sum so that rounding is not taken for speckle
_LEAST_SPECKLE = 0.14  # SSDD has 0.2, and the optical and thermal sets of docs/results.md up to 0.06


def is_radar(dataset: Dataset, rendering: Rendering) -> bool:
    """True if most scenes are grey and speckled."""
    speckled = [_speckle(scene, rendering) > _LEAST_SPECKLE for scene in dataset.sample(_SCENES) if len(scene.labels)]
    return 2 * sum(speckled) > len(speckled)


def _speckle(scene: Scene, rendering: Rendering) -> float:
    """Around one object: the median difference between nearby pixels, as a share of their sum. 0 if in colour."""
    assert scene.image is not None
    with open_image(scene.image, rendering) as image:
        size = np.array([image.width, image.height])
        corner = scene.labels.boxes[0, :2] * size / (scene.width, scene.height)
        patch = np.minimum(_PATCH, size)
        x, y = np.clip(corner - patch // 2, 0, size - patch).astype(int).tolist()
        width, height = patch.tolist()
        pixels = image.read((x, y, x + width, y + height), (width, height))
        # Stretching the faint noise of an optical sea would make it look like speckle, so that is undone.
        stretch = image.stretch
        black = 255 * abs(stretch.low[0]) / (stretch.high[0] - stretch.low[0]) if stretch else 0
    if min(width, height) <= _APART or not is_grey(pixels):
        return 0.0
    values = pixels[..., 0] + float(black)
    first, second = values[_APART:, _APART:], values[:-_APART, :-_APART]
    return float(np.median(np.abs(first - second) / (first + second + _DARKEST)))
