"""One training sample: a window of a scene, resized, turned and flipped, with its labels to match."""

import math
from dataclasses import astuple, dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from efpn_d2.core.affine import Affine, Flips, Size, Window
from efpn_d2.core.areas import pixels_outside
from efpn_d2.core.geometry import corners, intersection, sides
from efpn_d2.core.scene import CUT, Scene
from efpn_d2.images.bands import through_pillow
from efpn_d2.images.cache import SceneImages
from efpn_d2.tiling.clipping import clip, shows_enough
from efpn_d2.tiling.size_ranges import SizeRange

_PADDING = (124, 116, 104)  # ImageNet's mean, which the network sees as zero
FURTHER_BANDS_MEAN = 115
_SMALLEST_SIDE = 2  # pixels of the view
_FAR_LARGER = 1.5


class Targets(NamedTuple):
    """A box bounds what the view shows of its object. A polygon is whole, even where it leaves the view."""

    boxes: np.ndarray  # (N, 4)
    polygons: np.ndarray  # (N, 4, 2)
    classes: np.ndarray  # (N,)
    ignored: np.ndarray  # (N,)
    from_scene: np.ndarray  # (N, 2, 2): how each one's scene was zoomed, turned and flipped


@dataclass(frozen=True)
class View:
    """`window`, which may reach beyond the scene, is resized to `size`, turned clockwise by `angle`, and flipped.

    Objects outside `sizes` are for another scale to find.
    """

    scene: Scene
    window: Window
    size: Size
    angle: float = 0.0
    flips: Flips = Flips()
    sizes: SizeRange = SizeRange()

    @property
    def from_scene(self) -> Affine:
        return Affine.from_window(self.window, self.size).then(self._turn).then(self.flips.of_points(self.size))

    def targets(self, min_visible: float) -> Targets:
        """In the view's pixels. A piece with less than `min_visible` of its object is ignored."""
        labels, from_scene = self.scene.labels, self.from_scene
        window = np.array([[0, 0, *self.flips.of_size(self.size)]], float)
        if self.angle and not self.scene.oriented:
            polygons = corners(_around_mapped_ellipses(labels.boxes, from_scene))
            pieces = clip(polygons, window)
        else:
            polygons = from_scene(labels.polygons)
            pieces = clip(polygons, window, limits=from_scene(corners(labels.boxes)))
        cut, whole = ~shows_enough(pieces.share, min_visible), labels.difficulty[pieces.object] < CUT
        lengths = sides(labels.boxes[pieces.object]).max(axis=1)
        ignored = cut | ~whole | (sides(pieces.boxes).min(axis=1) < _SMALLEST_SIDE) | (lengths < self.sizes.shortest)
        shown = polygons[pieces.object] if self.scene.oriented else corners(pieces.boxes)
        # A part of a far larger object is background here. If it were ignored, it would be found as a small one.
        kept = ~(cut & whole & (lengths > _FAR_LARGER * self.sizes.longest))
        linear = np.broadcast_to(from_scene.linear, (kept.sum(), 2, 2))
        return Targets(pieces.boxes[kept], shown[kept], labels.classes[pieces.object[kept]], ignored[kept], linear)

    def pixels(self, images: SceneImages) -> np.ndarray:
        """(height, width, bands), beginning with RGB."""
        pixels = self._read_turned(images) if self.angle else self._read(self.window, self.size, images)
        return self.flips.of_pixels(pixels)

    @property
    def _turn(self) -> Affine:
        return Affine.rotation(self.angle, (self.size[0] / 2, self.size[1] / 2))

    def _read(self, window: Window, size: Size, images: SceneImages) -> np.ndarray:
        """`window` at `size`, blank where it leaves the scene or its area."""
        assert self.scene.image is not None
        (inside,) = intersection(np.array([window]), np.array([[0, 0, self.scene.width, self.scene.height]]))
        x0, y0, x1, y1 = Affine.from_window(window, size)(inside.reshape(2, 2)).round().astype(int).ravel().tolist()
        blank = np.array([*_PADDING, *[FURTHER_BANDS_MEAN] * (images.rendering.channels - 3)], np.uint8)
        pixels = np.tile(blank, size[0] * size[1]).reshape(size[1], size[0], -1)
        if x1 > x0 and y1 > y0:
            with images.open(self.scene.image) as image:
                # A scene that was brought to the run's resolution has another size than its file.
                in_file = inside * np.tile([image.width / self.scene.width, image.height / self.scene.height], 2)
                pixels[y0:y1, x0:x1] = image.read(tuple(in_file.tolist()), (x1 - x0, y1 - y0))
        if self.scene.area is not None and (outside := pixels_outside(self.scene.area, window, size)) is not None:
            pixels[outside] = blank
        return pixels

    def _read_turned(self, images: SceneImages) -> np.ndarray:
        """Read a square large enough to turn, then sample the view from it."""
        x0, y0, x1, y1 = self.window
        margin = math.ceil((math.hypot(x1 - x0, y1 - y0) - min(x1 - x0, y1 - y0)) / 2)
        outer_window = (x0 - margin, y0 - margin, x1 + margin, y1 + margin)
        width, height = self.size
        outer_size = round(width * (1 + 2 * margin / (x1 - x0))), round(height * (1 + 2 * margin / (y1 - y0)))
        outer = self._read(outer_window, outer_size, images)
        centred = Affine(c=(outer_size[0] - width) / 2, f=(outer_size[1] - height) / 2)
        to_outer = self._turn.inverse().then(centred)
        turning = self.size, Image.Transform.AFFINE, astuple(to_outer), Image.Resampling.BILINEAR
        return through_pillow(outer, lambda picture: picture.transform(*turning))


def _around_mapped_ellipses(boxes: np.ndarray, affine: Affine) -> np.ndarray:
    """An upright label only bounds its object, and would do so loosely once turned. Its inner ellipse does not."""
    centres = affine((boxes[:, :2] + boxes[:, 2:]) / 2)
    halves = np.sqrt((sides(boxes) / 2) ** 2 @ affine.linear.T**2)
    return np.hstack([centres - halves, centres + halves])
