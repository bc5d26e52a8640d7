"""Reading one window of a PNG or JPEG scene without decoding it all again: from memory, or from a tiled copy."""

import hashlib
import os
from pathlib import Path

from filelock import FileLock

from efpn_d2.core.errors import UserError, WriteError
from efpn_d2.core.files import atomic_path, make_folder
from efpn_d2.images.bands import AS_STORED, Rendering
from efpn_d2.images.opening import open_image
from efpn_d2.images.source import ArrayImage, ImageSource

_CACHE_VERSION = 2
_WORTH_CACHING = 2048 * 2048
_BLOCK = 256
_BYTES_IN_MEMORY = 512 << 20  # in each loader worker


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("EFPN_CACHE") or home / "efpn_d2")


class SceneImages:
    """Opens scenes for training, which comes back to each many times. It keeps small ones decoded while it has room."""

    def __init__(self, rendering: Rendering = AS_STORED, room: int = _BYTES_IN_MEMORY) -> None:
        self.rendering, self.room = rendering, room
        self.decoded: dict[Path, ArrayImage] = {}

    def open(self, path: Path) -> ImageSource:
        if path in self.decoded:
            return self.decoded[path]
        image = open_for_random_access(path, self.rendering)
        if not image.sequential:
            return image
        # Kept or not, it is read the same way: a sample must not depend on which came before it.
        with image:
            pixels = image.read((0, 0, image.width, image.height), (image.width, image.height))
        decoded = ArrayImage(pixels, self.rendering.in_order())
        if decoded.pixels.nbytes <= self.room:
            self.room -= decoded.pixels.nbytes
            self.decoded[path] = decoded
        return decoded


def open_for_random_access(path: Path, rendering: Rendering = AS_STORED) -> ImageSource:
    """`open_image`, through the cache if that makes windows cheaper. The copy is lossless."""
    image = open_image(path, rendering)
    if image.width * image.height <= _WORTH_CACHING or not image.sequential:
        return image
    with image:
        status = path.stat()
        scene = _digest(path.resolve(), *rendering)
        copy = cache_folder() / f"{scene}-{_digest(_CACHE_VERSION, status.st_size, status.st_mtime_ns)}.tif"
        if not copy.exists():
            try:
                _build_once(image, copy, scene, rendering.channels)
            except (WriteError, OSError) as error:
                raise UserError(
                    f"Cannot keep a tiled copy of {path}. {error} Point EFPN_CACHE at a folder with room for it."
                ) from None
    return open_image(copy, rendering.in_order())


def _build_once(image: ImageSource, copy: Path, scene: str, bands: int) -> None:
    make_folder(copy.parent, remedy="")
    with FileLock(copy.with_name(f"{scene}.lock")):
        if not copy.exists():  # another rank may have built it meanwhile
            for stale in copy.parent.glob(f"*{scene}-*.tif"):
                stale.unlink()
            _write_tiled(image, copy, bands)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def _write_tiled(image: ImageSource, path: Path, bands: int) -> None:
    from efpn_d2.images.raster import open_raster

    layout = {"tiled": True, "blockxsize": _BLOCK, "blockysize": _BLOCK, "bigtiff": "if_safer", "dtype": "uint8"}
    packing = {"compress": "zstd", "zstd_level": 1, "predictor": 2}
    with (
        atomic_path(path) as partial,
        open_raster(partial, "w", "GTiff", image.width, image.height, bands, **layout, **packing) as file,
    ):
        for top in range(0, image.height, _BLOCK):
            bottom = min(top + _BLOCK, image.height)
            rows = image.read((0, top, image.width, bottom), (image.width, bottom - top))
            file.write(rows.transpose(2, 0, 1), window=((top, bottom), (0, image.width)))
