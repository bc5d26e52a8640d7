"""Resumable one-core training runs on the five real sets, and the processor time that each has used."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from efpn_d2.core.files import json_text, read_json, write_text

SETS = ("NWPU", "DIOR", "HIT-UAV", "SSDD", "HRSC")
_RECIPE = "Base-EFPN-lite.yaml"
_LEDGER = "benchmark.json"
_SECONDS_BETWEEN_ENTRIES = 2


class Splits(NamedTuple):
    train: str
    val: str


def splits_of(name: str) -> Splits:
    """NWPU has names of its own. The others are folders of DETECTRON2_DATASETS."""
    if name == "NWPU":
        return Splits("nwpu_train", "nwpu_val")
    folder = Path(os.environ.get("DETECTRON2_DATASETS", "datasets"), name)
    return Splits(f"{folder}:train", f"{folder}:val")


def train(folder: Path, dataset: str, settings: Mapping[str, Any]) -> None:
    """The default recipe, changed by `settings`. One core gives more than a share of several."""
    splits = splits_of(dataset)
    own = {"DATASETS.TRAIN": splits.train, "DATASETS.TEST": splits.val, "OUTPUT_DIR": folder}
    own |= {"DATALOADER.NUM_WORKERS": 0, "SOLVER.CHECKPOINT_PERIOD": 250, "MODEL.DEVICE": "cpu"}
    options = [str(part) for pair in {**own, **settings}.items() for part in pair]
    script = Path(__file__).parent.parent / "train_net.py"
    run_on_one_core(folder, [str(script), "--config-file", _RECIPE, "--resume", *options])


def run_on_one_core(folder: Path, arguments: Sequence[str], resumes: bool = True) -> None:
    """Run Python, unless it has finished here before. The time is noted as it goes, so that a kill loses none."""
    ledger = _ledger(folder)
    if ledger["finished"]:
        return
    sys.stderr.write(f"Training {folder.name}\n")
    environment, earlier = os.environ | {"OMP_NUM_THREADS": "1"}, ledger["seconds"] if resumes else 0.0
    with psutil.Popen([sys.executable, *arguments], env=environment, stdout=subprocess.DEVNULL) as process:
        while (status := process.poll()) is None:
            with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
                times = process.cpu_times()
                ledger["seconds"] = earlier + times.user + times.system
                write_text(folder / _LEDGER, json_text(ledger))
                process.wait(_SECONDS_BETWEEN_ENTRIES)
    if status:
        raise SystemExit(f"The run in {folder} failed.")
    write_text(folder / _LEDGER, json_text(ledger | {"finished": True}))


def core_minutes(folder: Path) -> float:
    """With loading and the final evaluation."""
    return _ledger(folder)["seconds"] / 60


def scores_of(folder: Path) -> dict[str, Any]:
    """A finished run's, with the oriented figures in place of the upright ones where it has both."""
    (path,) = folder.glob("eval/*/scores.json")
    scores = read_json(path)
    return scores | scores.get("oriented", {})


def _ledger(folder: Path) -> dict[str, Any]:
    path = folder / _LEDGER
    return read_json(path) if path.exists() else {"format_version": 1, "seconds": 0.0, "finished": False}
