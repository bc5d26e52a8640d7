"""Opening whatever a user calls an image."""

import os
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image, JpegImagePlugin

from efpn_d2.core.affine import Box, Flips, Size
from efpn_d2.core.errors import UserError
from efpn_d2.images.bands import AS_STORED, Rendering
from efpn_d2.images.finding import Url, as_place
from efpn_d2.images.geography import Georeference
from efpn_d2.images.headers import Header, exif_flips, read_header
from efpn_d2.images.source import MAX_PIXELS_IN_MEMORY, ArrayImage, ImageSource, TurnedImage

ImageLike = str | os.PathLike[str] | Url | np.ndarray | Image.Image
_PICTURE_SUFFIXES = (".bmp", ".jpeg", ".jpg", ".png", ".webp")


def open_image(image: ImageLike, rendering: Rendering = AS_STORED) -> ImageSource:
    """Open a file, a URL, an RGB array or a PIL image. A file's pixels are not read until they are asked for.

    A photo is turned by its EXIF orientation, as viewers and labelling tools show it. A georeferenced image is
    not: its transform, and every GIS, go by the stored pixels.
    """
    if isinstance(image, np.ndarray):
        return ArrayImage(image, rendering)
    if isinstance(image, Image.Image):
        stored: ImageSource = _from_pillow(image, rendering)
        flips = exif_flips(image)
    elif isinstance(place := as_place(image), Url):
        from efpn_d2.images.remote import RemoteImage

        return RemoteImage(place, rendering)
    else:
        stored = _open_file(place, rendering)
        is_gis_raster = stored.georeference and not stored.sequential  # whose list of blocks may be long
        header = None if is_gis_raster else read_header(place)
        flips = header.flips if header and not stored.georeference else Flips()
    return TurnedImage(stored, flips) if flips else stored


def image_header(path: Path) -> Header:
    """The size and orientation that `open_image` would give, without its cost where that can be done."""
    header = read_header(path)
    if header and not header.flips:
        return header
    with _open_file(path, AS_STORED) as stored:
        flips = header.flips if header and not stored.georeference else Flips()
        return Header((stored.width, stored.height), flips)


def georeference_of(path: Path) -> Georeference | None:
    """Without opening a picture that cannot have one."""
    if is_plain_picture(path):
        return None
    with _open_file(path, AS_STORED) as stored:
        return stored.georeference


def is_plain_picture(path: Path) -> bool:
    """One with at most three bands of data, and no coordinate system."""
    return path.suffix.lower() in _PICTURE_SUFFIXES and not Path(f"{path}.aux.xml").exists()


def _open_file(path: Path, rendering: Rendering) -> ImageSource:
    if path.is_dir():
        raise UserError(f"{path} is a folder, not an image. Detector.predict takes folders.")
    if not path.is_file():
        raise UserError(f"There is no image {path}.")
    # A JPEG is georeferenced only with a sidecar, as its world file names no coordinate system.
    if path.suffix.lower() in (".jpg", ".jpeg") and is_plain_picture(path):
        try:
            return _JpegImage(path, rendering)
        except (SyntaxError, OSError):
            pass  # not a JPEG, whatever its name
    from efpn_d2.images.raster import RasterImage

    return RasterImage(path, rendering)


def _from_pillow(image: Image.Image, rendering: Rendering) -> ArrayImage:
    if image.mode not in ("RGB", "RGBA", "L", "I", "I;16", "F"):
        image = image.convert("RGB")
    pixels = np.asarray(image)
    has_alpha = image.mode == "RGBA" and 4 not in rendering.bands
    return ArrayImage(pixels, rendering, pixels[..., 3] > 0 if has_alpha else None)


class _JpegImage(ImageSource):
    def __init__(self, path: Path, rendering: Rendering) -> None:
        self.path, self.rendering = path, rendering
        self.file = JpegImagePlugin.JpegImageFile(path)  # Image.open would refuse over 179 megapixels
        self.width, self.height = self.file.size
        if self.width * self.height > MAX_PIXELS_IN_MEMORY:
            raise UserError(f"{path} has over {MAX_PIXELS_IN_MEMORY:,} pixels, the limit for a JPEG file.")

    @cached_property
    def _decoded(self) -> ArrayImage:
        try:
            return _from_pillow(self.file, self.rendering)
        except (OSError, UserError) as error:
            raise UserError(f"Cannot read the image {self.path}: {error}") from None
        finally:
            self.file.close()

    def read(self, window: Box, size: Size) -> np.ndarray:
        return self._decoded.read(window, size)

    def close(self) -> None:
        self.file.close()
