"""A training step of the default recipe, loading included, on each of three sets."""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

from detectron2.utils.events import EventStorage

from benchmarks.measuring import Row, Setting, Work, in_turns
from benchmarks.training import splits_of
from efpn_d2 import Trainer, load_config, setup_process

_SETS = {"NWPU": "sparse", "DIOR": "crowded", "HIT-UAV": "crowded and oriented"}


def rows(setting: Setting) -> Iterator[Row]:
    for name, kind in _SETS.items():
        contenders = [(_step, name, setting.device)]
        paths = [sys.path]
        if setting.baseline:
            contenders.append(contenders[0])
            paths.append([str(_only_the_package(setting.baseline, setting.scratch / name)), *sys.path])
        surroundings = [patch.object(sys, "path", path) for path in paths]
        costs = in_turns(*contenders, rounds=8, repeats=5, warm_ups=30, surroundings=surroundings)
        yield Row(f"Lite training step on {name}, {kind}", "the baseline" if setting.baseline else "", *costs)


def _only_the_package(checkout: Path, folder: Path) -> Path:
    """A folder from which Python imports that checkout's efpn_d2, and not its benchmarks."""
    folder.mkdir()
    for name in ("efpn_d2", "configs"):
        (folder / name).symlink_to(checkout.resolve() / name)
    return folder


def _step(dataset: str, device: str) -> Work:
    setup_process()
    folder = tempfile.TemporaryDirectory()
    keys = ["DATASETS.TRAIN", splits_of(dataset).train, "OUTPUT_DIR", folder.name, "MODEL.DEVICE", device]
    trainer = Trainer(load_config("Base-EFPN-lite.yaml", [*keys, "DATALOADER.NUM_WORKERS", 0]))
    trainer.resume_or_load(resume=False)

    def step() -> object:
        with EventStorage():
            trainer.run_step()
        trainer.scheduler.step()
        trainer.iter += 1
        return folder  # which must live as long as the work does

    return step
