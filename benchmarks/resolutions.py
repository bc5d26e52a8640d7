"""How the built-in model does on georeferenced imagery that is coarser than its own, enlarged and as it is."""

import argparse
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.inputs import utm_bytes
from efpn_d2 import Detector
from efpn_d2.core.areas import resized
from efpn_d2.core.dataset import Dataset
from efpn_d2.evaluation.scoring import score
from efpn_d2.evaluation.thresholds import JudgedDetections
from efpn_d2.formats.catalog import open_dataset
from efpn_d2.images.raster import open_raster

_METRES = (0.5, 0.75, 1.0, 2.0, 4.0)
_NWPU_METRES = 0.4  # about, by its sports grounds. Its scenes of vehicles are far finer, and are left out
_DEPOT_METRES = {"P0005": 0.120, "P1888": 0.266}  # as their label files say


def as_geotiffs(dataset: Dataset, own_metres: Mapping[str, float], metres: float, folder: Path) -> Dataset:
    """Its scenes shrunk to pixels of `metres`. `own_metres` are by scene."""
    scenes = []
    for scene in dataset.scenes:
        zoom = own_metres[scene.name] / metres
        small, path = resized(scene, (zoom, zoom)), folder / f"{Path(scene.name).name}.tif"
        size = small.width, small.height
        picture = Image.open(str(scene.image)).convert("RGB").resize(size, Image.Resampling.BICUBIC)
        with open_raster(path, "w", "GTiff", *size, 3, **utm_bytes(metres)) as file:
            file.write(np.asarray(picture).transpose(2, 0, 1))
        scenes.append(replace(small, image=path))
    return replace(dataset, scenes=scenes)


def mean_ap(detector: Detector, dataset: Dataset) -> str:
    found = {scene.name: detector(str(scene.image)) for scene in dataset.scenes}
    return f"{score(dataset, found).summary()['mAP']:.1f}"


def vehicles_found(detector: Detector, dataset: Dataset) -> str:
    found = {scene.name: detector(str(scene.image)) for scene in dataset.scenes}
    tally = JudgedDetections(dataset, found, dataset.protocol).tally(detector.thresholds)
    vehicle = dataset.classes.index("vehicle")
    hits, objects, false_alarms = (
        counts[:, vehicle].sum() for counts in (tally.hits, tally.objects, tally.false_alarms)
    )
    return f"{hits} of {objects}, and {false_alarms} false"


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmarks.resolutions", description=__doc__).parse_args()
    detectors = [Detector(score=None), Detector(score=None, overrides=["EFPN.TEST.ENLARGING", 1])]
    nwpu, mix = open_dataset("nwpu_val"), open_dataset("builtin:test")
    vehicle = nwpu.classes.index("vehicle")
    nwpu = replace(nwpu, scenes=[scene for scene in nwpu.scenes if vehicle not in scene.labels.classes])
    nwpu_metres = {scene.name: _NWPU_METRES for scene in nwpu.scenes}
    depots = replace(mix, scenes=[scene for scene in mix.scenes if Path(scene.name).name in _DEPOT_METRES])
    depot_metres = {scene.name: _DEPOT_METRES[Path(scene.name).name] for scene in depots.scenes}

    print("| Pixels | NWPU val, mAP | As it is | DOTA's vehicles | As it is |\n|---|---|---|---|---|")
    for metres in _METRES:
        with tempfile.TemporaryDirectory() as folder:
            coarse_nwpu = as_geotiffs(nwpu, nwpu_metres, metres, Path(folder))
            coarse_depots = as_geotiffs(depots, depot_metres, metres, Path(folder))
            cells = [mean_ap(detector, coarse_nwpu) for detector in detectors]
            cells += [vehicles_found(detector, coarse_depots) for detector in detectors]
        print(f"| {metres:g} m | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
