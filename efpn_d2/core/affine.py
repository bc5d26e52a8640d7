"""The one kind of map between frames: a scene to a tile or crop, a stored photo to the shown one, pixels to the ground.

x runs right and y runs down, from the top left corner of the top left pixel.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

Window = tuple[int, int, int, int]  # x0, y0, x1, y1 in pixels
Box = tuple[float, float, float, float]  # the same, where it need not be whole pixels
Size = tuple[int, int]  # width, height


@dataclass(frozen=True)
class Affine:
    """Takes (x, y) to (a·x + b·y + c, d·x + e·y + f). GDAL's transforms and Pillow's have the same six numbers.

    Example:
        >>> to_tile = Affine.from_window((100, 0, 300, 200), (100, 100)).then(Affine.mirror_x(100))
        >>> to_tile(np.array([120.0, 40.0]))
        array([90., 20.])
    """

    a: float = 1.0
    b: float = 0.0
    c: float = 0.0
    d: float = 0.0
    e: float = 1.0
    f: float = 0.0

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Map (..., 2) points."""
        x, y = points[..., 0], points[..., 1]
        return np.stack([self.a * x + self.b * y + self.c, self.d * x + self.e * y + self.f], axis=-1)

    @property
    def linear(self) -> np.ndarray:
        """The (2, 2) matrix, without the shift."""
        return np.array([[self.a, self.b], [self.d, self.e]])

    def then(self, other: "Affine") -> "Affine":
        """This map, followed by `other`."""
        return Affine(
            other.a * self.a + other.b * self.d,
            other.a * self.b + other.b * self.e,
            other.a * self.c + other.b * self.f + other.c,
            other.d * self.a + other.e * self.d,
            other.d * self.b + other.e * self.e,
            other.d * self.c + other.e * self.f + other.f,
        )

    def inverse(self) -> "Affine":
        determinant = self.a * self.e - self.b * self.d
        a, b, d, e = (value / determinant for value in (self.e, -self.b, -self.d, self.a))
        return Affine(c=-self.c, f=-self.f).then(Affine(a, b, 0, d, e, 0))

    @staticmethod
    def to_window(size: Sequence[float], window: Sequence[float]) -> "Affine":
        """From a picture of `size` to the `window` that it shows."""
        x0, y0, x1, y1 = window
        return Affine((x1 - x0) / size[0], 0, x0, 0, (y1 - y0) / size[1], y0)

    @staticmethod
    def from_window(window: Sequence[float], size: Sequence[float]) -> "Affine":
        """From `window` to a picture of `size` that shows it."""
        return Affine.to_window(size, window).inverse()

    @staticmethod
    def rotation(angle: float, centre: Sequence[float]) -> "Affine":
        """Clockwise on the screen by `angle` radians, about `centre`."""
        x, y = centre
        cos, sin = math.cos(angle), math.sin(angle)
        return Affine(c=-x, f=-y).then(Affine(cos, -sin, x, sin, cos, y))

    @staticmethod
    def mirror_x(width: float) -> "Affine":
        return Affine(a=-1, c=width)

    @staticmethod
    def mirror_y(height: float) -> "Affine":
        return Affine(e=-1, f=height)


@dataclass(frozen=True)
class Flips:
    """One of the eight ways to lay a picture down: mirrored in x, mirrored in y, and then transposed."""

    x: bool = False
    y: bool = False
    transpose: bool = False

    def __bool__(self) -> bool:
        return self.x or self.y or self.transpose

    def of_points(self, size: Size) -> Affine:
        """Where the points of a picture of `size` go."""
        result = Affine()
        if self.x:
            result = result.then(Affine.mirror_x(size[0]))
        if self.y:
            result = result.then(Affine.mirror_y(size[1]))
        if self.transpose:
            result = result.then(Affine(0, 1, 0, 1, 0, 0))
        return result

    def of_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """A view of (height, width, bands) pixels."""
        if self.x:
            pixels = pixels[:, ::-1]
        if self.y:
            pixels = pixels[::-1]
        return pixels.swapaxes(0, 1) if self.transpose else pixels

    def of_size(self, size: Size) -> Size:
        return (size[1], size[0]) if self.transpose else size
