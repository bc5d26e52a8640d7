"""Opening a raster so that it cannot make GDAL read other files, or addresses, that the user did not name.

A VRT is a list of other files, whatever it is called; and any raster may say that its overviews lie elsewhere.
"""

import os
import re
import warnings
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import rasterio
from rasterio.errors import NotGeoreferencedWarning
from rasterio.io import DatasetReader

from efpn_d2.core.errors import UserError
from efpn_d2.core.files import read_xml

TRUSTED_FOLDERS = "EFPN_TRUSTED_FOLDERS"
# Each of these holds its own pixels. Others, such as WMS, only say where the pixels are.
_DRIVERS = [
    *("GTiff", "PNG", "JPEG", "WEBP", "BMP", "GIF", "BIGGIF", "PNM", "AVIF", "HEIF", "JPEGXL"),
    *("JP2OpenJPEG", "JP2KAK", "JP2ECW", "JP2MrSID", "ECW", "MrSID", "NITF", "HFA", "ENVI", "EHdr", "AAIGrid"),
    *("GPKG", "MBTiles", "netCDF", "HDF5", "HDF5Image", "GRIB", "KEA", "RST", "SAGA"),
]
_SOURCE_TAGS = ("sourcefilename", "sourcedataset")
# A VRT of these kinds names files in other ways, or reads any file as raw bytes.
_REFUSED_TAGS = (
    "geoloctransformer",
    "rpctransformer",
    "dempath",
    "verticalshiftgrids",
    "processingsteps",
    "pixelfunctioncode",
)
_PLAIN_KINDS = ("", "vrtwarpeddataset", "vrtwarpedrasterband", "vrtsourcedrasterband", "vrtderivedrasterband")
_SIDECARS = (".ovr", ".OVR", ".msk", ".MSK")
_DEEPEST = 8


def open_checked(path: Path, depth: int = 0) -> Any:
    if depth > _DEEPEST:
        raise UserError(f"{path} is part of a chain of over {_DEEPEST} files that refer to each other.")
    is_vrt = _is_vrt(path)
    if is_vrt:
        _check_vrt(path.resolve(), path.stat().st_mtime_ns, os.environ.get(TRUSTED_FOLDERS, ""), depth)
    for sidecar in (Path(f"{path}{suffix}") for suffix in _SIDECARS):
        if sidecar.is_file():
            open_checked(sidecar, depth + 1).close()
    with warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning):
        file = DatasetReader(path.absolute(), driver=["VRT"] if is_vrt else _installed_drivers(), sharing=False)
    refuse_overviews_elsewhere(file, path)
    return file


def refuse_overviews_elsewhere(file: Any, name: object) -> None:
    if any(key.upper() == "OVERVIEW_FILE" for key in file.tags(ns="OVERVIEWS")):
        file.close()
        raise UserError(f"{name} says that its overviews are in another file, which you did not name.")


@cache
def _installed_drivers() -> list[str]:
    with rasterio.Env() as environment:
        return [name for name in _DRIVERS if name in environment.drivers()]


def _is_vrt(path: Path) -> bool:
    with path.open("rb") as file:
        return b"<VRTDataset" in file.read(1024).partition(b"\0")[0]  # as GDAL tells


@lru_cache(maxsize=1024)
def _check_vrt(path: Path, modified: int, trusted: str, depth: int) -> None:
    """Remembered, because a mosaic has thousands of sources, and training opens it for each sample."""
    folders = [path.parent, *(Path(folder).resolve() for folder in trusted.split(os.pathsep) if folder)]
    sources = set()
    for element in read_xml(path).iter():
        attributes = {name.lower(): value for name, value in element.attrib.items()}
        # GDAL takes an attribute for an element of its name, and the other way round.
        hidden = attributes.keys() & {*_SOURCE_TAGS, *_REFUSED_TAGS} or element.tag in ("subclass", "relativetovrt")
        moves_root = attributes.get("key", "").upper() in ("ROOT_PATH", "OVERVIEW_FILE")
        if (
            hidden
            or moves_root
            or element.tag in _REFUSED_TAGS
            or attributes.get("subclass", "").lower() not in _PLAIN_KINDS
        ):
            raise UserError(
                f"{path} is more than a mosaic or warp of image files. Make it a GeoTIFF with gdal_translate."
            )
        if element.tag in _SOURCE_TAGS:
            sources.add(_source(element.text or "", attributes.get("relativetovrt") == "1", path, folders))
    for source in sorted(sources):
        open_checked(source, depth + 1).close()


def _source(name: str, is_relative: bool, vrt: Path, folders: list[Path]) -> Path:
    if re.search(r"[:<\\]|^/vsi|^\s", name):
        raise UserError(f"{vrt} refers to {name}, which is not a plain file. Only images on this machine are read.")
    source = vrt.parent / name if is_relative else Path(name)
    if not any(source.resolve().is_relative_to(folder) for folder in folders):
        raise UserError(
            f"{vrt} refers to {name}, outside its own folder. To allow that, put its folder in {TRUSTED_FOLDERS}."
        )
    if not source.is_file():
        raise UserError(f"{vrt} refers to {name}, which is not there.")
    return source
