"""Does NWPU train as well from GeoTIFFs of mixed coordinate systems and resolutions, with one GeoPackage of labels?"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
import rasterio
import shapely
from PIL import Image
from pyogrio import raw
from rasterio.transform import from_origin
from rasterio.warp import transform_geom

from benchmarks.training import scores_of, train
from efpn_d2.core.files import make_folder
from efpn_d2.formats.catalog import open_dataset

_SYSTEMS, _LABELS_SYSTEM = ("EPSG:32631", "EPSG:32632"), "EPSG:4326"
_OWN_METRES, _METRES = 0.6, (0.3, 0.6, 0.8)  # what the plain files are taken to be, and what they are stored at
_APART = 2000  # metres


def write_dataset(folder: Path) -> None:
    """With rasterio and GDAL alone, as someone else's data would be."""
    shapes, names = [], []
    for row, split in enumerate(("train", "val")):
        dataset = open_dataset(f"nwpu_{split}")
        make_folder(folder / split)
        for index, scene in enumerate(dataset.scenes):
            crs, metres = _SYSTEMS[index % 2], _METRES[index % 3]
            left, top = 400_000 + _APART * index, 5_400_000 + _APART * row
            size = np.array([scene.width, scene.height])
            width, height = (size * _OWN_METRES / metres).round().astype(int).tolist()
            picture = Image.open(str(scene.image)).resize((width, height), Image.Resampling.LANCZOS)
            layout = {"crs": crs, "transform": from_origin(left, top, metres, metres), "tiled": True, "dtype": "uint8"}
            with rasterio.open(folder / split / f"{scene.name}.tif", "w", "GTiff", width, height, 3, **layout) as file:
                file.write(np.asarray(picture).transpose(2, 0, 1))
            on_ground = scene.labels.polygons / size * (width * metres, -height * metres) + (left, top)
            shapes += [transform_geom(crs, _LABELS_SYSTEM, shape) for shape in shapely.polygons(on_ground)]
            names += [dataset.classes[label] for label in scene.labels.classes]
    geometries = shapely.to_wkb([shapely.geometry.shape(shape) for shape in shapes])
    columns = [np.array(names, object)]
    raw.write(folder / "labels.gpkg", geometries, columns, ["class"], crs=_LABELS_SYSTEM, geometry_type="Polygon")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.georeferenced", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("output/georeferenced"))
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, each on one core")
    args = parser.parse_args()
    data = args.out / "data"
    if not (data / "labels.gpkg").exists():
        write_dataset(data)
    kinds = {"plain": {}, "georeferenced": {"DATASETS.TRAIN": data, "DATASETS.TEST": data}}

    def run(kind: str, seed: int) -> str:
        folder = args.out / f"{kind}_{args.steps}_steps_seed{seed}"
        train(folder, "NWPU", {**kinds[kind], "SOLVER.MAX_ITER": args.steps, "SEED": seed})
        scores = scores_of(folder)
        return f"| {kind} | {seed} | {scores['mAP']:.1f} | {scores['mAP_all_point']:.1f} |"

    with ThreadPoolExecutor(args.jobs) as pool:
        rows = pool.map(run, *zip(*product(kinds, args.seeds)))
        print("| Files | Seed | mAP | All-point mAP |", "|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
