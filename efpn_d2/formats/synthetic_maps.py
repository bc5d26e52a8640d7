"""Synthetic scenes as an analyst would have them: GeoTIFFs, with labels in a GeoPackage."""

from pathlib import Path

import numpy as np
from rasterio.crs import CRS

from efpn_d2.core.affine import Affine, Size
from efpn_d2.core.errors import UserError
from efpn_d2.core.files import make_folder
from efpn_d2.formats import geopackage
from efpn_d2.formats.synthetic import CLASSES, synthetic_scene
from efpn_d2.images.geography import Georeference
from efpn_d2.images.raster import open_raster

CROWDED = 0.6
_METRES = 0.5
_APART = 1000  # metres, from the scene of one seed to that of the next


def write_geotiff(path: Path, size: Size, seed: int) -> geopackage.MappedObjects:
    """Returns its objects."""
    picture, labels = synthetic_scene(*size, np.random.default_rng(seed), CROWDED)
    numbers = _METRES, 0, 500_000 + _APART * seed, 0, -_METRES, 5_400_000
    place = Georeference(Affine(*numbers), CRS.from_epsg(32631))
    make_folder(path.parent)
    with open_raster(path, "w", "GTiff", *size, 3, dtype="uint8", crs=place.crs, transform=numbers) as file:
        file.write(np.asarray(picture).transpose(2, 0, 1))
    return geopackage.MappedObjects(path.stem, place, labels.polygons, labels.classes, {})


def write_tutorial_scenes(folder: Path) -> None:
    labelled, new = folder / "labelled", folder / "new"
    if taken := [path for path in (labelled, new) if path.exists()]:
        raise UserError(f"{taken[0]} is already there. Delete it, or choose another --out.")
    objects = write_geotiff(labelled / "mosaic.tif", (1800, 1400), seed=0)
    geopackage.write(labelled / "labels.gpkg", "labels", CLASSES, [objects])
    for seed, name in enumerate(("west", "east"), start=1):
        write_geotiff(new / f"{name}.tif", (1000, 600), seed)
