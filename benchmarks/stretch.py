"""How many of NWPU's val objects a model finds in deep rasters that are a tenth cloud or fill."""

import argparse
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

from efpn_d2 import Detector, setup_process
from efpn_d2.core.detections import Detections
from efpn_d2.core.scene import Labels
from efpn_d2.core.shapes import Shapes
from efpn_d2.formats.catalog import open_dataset
from efpn_d2.images.raster import open_raster


class Encoding(NamedTuple):
    """Ground of 0 to 255 becomes `gain` times that, plus `offset`."""

    dtype: type
    gain: float
    offset: float
    cloud: float
    fills: tuple[float, float]

    def encode(self, rgb: np.ndarray) -> np.ndarray:
        return (rgb.astype(float) * self.gain + self.offset).astype(self.dtype)


ENCODINGS = {
    "16-bit": Encoding(np.uint16, 6, 200, cloud=9500, fills=(0, 65535)),
    "float": Encoding(np.float32, 0.3 / 255, 0, cloud=0.95, fills=(-9999, 3.4e38)),
}


def _with_strip(clear: np.ndarray, values: np.ndarray | float) -> np.ndarray:
    """Below the scene, so that it hides no object."""
    return np.vstack([clear, np.broadcast_to(values, (len(clear) // 9, *clear.shape[1:])).astype(clear.dtype)])


def _solid_cloud(clear: np.ndarray, encoding: Encoding, random: np.random.Generator) -> np.ndarray:
    return _with_strip(clear, encoding.cloud * random.uniform(0.95, 1.05, (len(clear) // 9, *clear.shape[1:])))


def _soft_clouds(clear: np.ndarray, encoding: Encoding, random: np.random.Generator) -> np.ndarray:
    """Billows that fade into a mirrored part of the ground below the scene, and cover a tenth of the whole."""
    below = clear[::-1][: len(clear) // 2]
    height, width = below.shape[:2]
    coarse = ndimage.gaussian_filter(random.normal(size=(height // 8 + 1, width // 8 + 1)), 8)
    billows = ndimage.zoom(coarse, 8, order=1)[:height, :width]
    opacity = np.clip(2 * (billows - np.quantile(billows, 0.7)) / billows.std(), 0, 1)[..., None]
    return np.vstack([clear, (below * (1 - opacity) + encoding.cloud * opacity).astype(clear.dtype)])


SPOILERS: dict[str, Callable[[np.ndarray, Encoding, np.random.Generator], np.ndarray]] = {
    "solid cloud": _solid_cloud,
    "soft clouds": _soft_clouds,
    "low fill": lambda clear, encoding, _: _with_strip(clear, encoding.fills[0]),
    "high fill": lambda clear, encoding, _: _with_strip(clear, encoding.fills[1]),
}


def count_found(truth: Labels, found: Detections) -> int:
    """The objects that a detection of their class overlaps by more than half."""
    own = [found.boxes[found.classes == label] for label in truth.classes]
    return sum(bool(Shapes(boxes).iou(Shapes(box[None])).max(initial=0) > 0.5) for boxes, box in zip(own, truth.boxes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="one with NWPU's classes; by default, the built-in")
    args = parser.parse_args()
    setup_process()
    detector, found = Detector(args.model), Counter[tuple[str, str]]()
    with tempfile.TemporaryDirectory() as scratch:
        for index, scene in enumerate(open_dataset("nwpu_val").scenes):
            rgb = np.asarray(Image.open(str(scene.image)))
            for row, (name, encoding) in enumerate(ENCODINGS.items()):
                clear = encoding.encode(rgb)
                cases = {kind: spoil(clear, encoding, np.random.default_rng(index)) for kind, spoil in SPOILERS.items()}
                for column, (kind, pixels) in enumerate(({"clear": clear} | cases).items()):
                    path = Path(scratch, f"{index}_{row}_{column}.tif")
                    with open_raster(path, "w", "GTiff", *pixels.shape[1::-1], 3, dtype=pixels.dtype) as file:
                        file.write(pixels.transpose(2, 0, 1))
                    found[name, kind] += count_found(scene.labels, detector(path))
                    path.unlink()
    for name in ENCODINGS:
        print(name, {kind: count for (own, kind), count in found.items() if own == name})


if __name__ == "__main__":
    main()
