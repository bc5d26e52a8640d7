"""The whole workflow on synthetic scenes: no dataset, no download."""

import logging
from pathlib import Path

from efpn_d2.api.detector import Detector
from efpn_d2.cli.train import train
from efpn_d2.config.loading import load_config
from efpn_d2.core.errors import UserError
from efpn_d2.engine.trainer import Trainer
from efpn_d2.formats.synthetic import write_synthetic_dataset
from efpn_d2.formats.synthetic_maps import CROWDED, write_geotiff
from efpn_d2.images.finding import PREVIEW_SUFFIX
from efpn_d2.inference.job import PredictionJob
from efpn_d2.inference.result_files import ResultFiles

logger = logging.getLogger(__name__)


def run_demo(folder: Path) -> None:
    data, run, scene = folder / "synthetic", folder / "run", folder / "synthetic_scene.tif"
    if taken := [path for path in (data, run, scene) if path.exists()]:
        raise UserError(f"{taken[0]} is already there. Delete it, or choose another --out.")
    logger.info("1. Drawing synthetic scenes into %s. Scores on them say nothing of real images.", data)
    write_synthetic_dataset(data, {"train": 24, "val": 6}, (800, 600), CROWDED)

    logger.info("2. Clustering anchors, training a small oriented EFPN from scratch, and scoring it on whole scenes.")
    cfg = load_config("demo.yaml", ["DATASETS.TRAIN", data, "DATASETS.TEST", data, "OUTPUT_DIR", run])
    train(cfg, resume=False, trainer_class=Trainer)

    logger.info("3. Predicting a synthetic GeoTIFF, tile by tile, into GeoJSON.")
    write_geotiff(scene, (1600, 1200), seed=1)
    PredictionJob(Detector(run), ResultFiles(folder, [scene])).run()
    logger.info("Look at %s", folder / f"{scene.stem}{PREVIEW_SUFFIX}")
