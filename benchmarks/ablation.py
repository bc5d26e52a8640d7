"""The paper's ablation at lite scale on NWPU. If it is interrupted, run it again to continue."""

import argparse
import math
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from statistics import fmean, variance
from typing import Any

from scipy.stats import t

from benchmarks.lite import predict_one_image
from benchmarks.measuring import Work, measure
from benchmarks.x101 import one_step
from efpn_d2 import Trainer, load_config
from efpn_d2.core.files import read_json
from efpn_d2.engine.models import load_network
from efpn_d2.modeling.hardware import pick_device

CONFIG = "NWPU/efpn_R_18_plain.yaml"
SCORES = "eval/nwpu_val/scores.json"
FIGURES = ("mAP", "mAP_all_point", "AR@100")
_PLAIN = {"MODEL.EFPN.MBDB": False, "MODEL.EFPN.ATTENTION": False, "MODEL.EFPN.BOTTOM_UP": False}
VARIANTS: dict[str, dict[str, Any]] = {
    "FPN": _PLAIN,
    "FPN + MBDB": _PLAIN | {"MODEL.EFPN.MBDB": True},
    "FPN + attention": _PLAIN | {"MODEL.EFPN.ATTENTION": True},
    "FPN + bottom-up": _PLAIN | {"MODEL.EFPN.BOTTOM_UP": True},
    "EFPN": {},
    "EFPN, split MBDB branches": {"MODEL.EFPN.BRANCH_CHANNELS": 16},
    "EFPN, Guided Anchoring": {"MODEL.PROPOSAL_GENERATOR.NAME": "GuidedAnchoringRPN"},
    "EFPN, all-GroupNorm trunk": {"MODEL.RESNETS.NORM": "GN", "MODEL.BACKBONE.FREEZE_AT": 0},
}


def run_folder(out: Path, variant: str, seed: int) -> Path:
    return out / f"{'_'.join(variant.lower().replace(',', '').replace('+', '').split())}_seed{seed}"


def train(out: Path, variant: str, seed: int, steps: int) -> None:
    """On one core, which gets more from it than a share of several."""
    folder = run_folder(out, variant, seed)
    if (folder / SCORES).exists():
        return
    settings = {
        "EFPN.CROPS.ZOOM": [0.5, 1.0],
        "EFPN.TEST.SCALES": [0.7],
        "MODEL.AERIAL_HEADS.MIN_OBJECTNESS": 0.0,  # so that recall is not cut short
        "MODEL.RPN.PRE_NMS_TOPK_TEST": 1000,
        "MODEL.RPN.POST_NMS_TOPK_TEST": 1000,
        "DATALOADER.NUM_WORKERS": 0,
        "SOLVER.MAX_ITER": steps,
        "SOLVER.CHECKPOINT_PERIOD": 200,
        "SEED": seed,
        "OUTPUT_DIR": folder,
    }
    options = [str(part) for pair in (settings | VARIANTS[variant]).items() for part in pair]
    command = [sys.executable, str(Path(__file__).parent.parent / "train_net.py"), "--config-file", CONFIG, "--resume"]
    sys.stderr.write(f"Training {folder.name}\n")
    subprocess.run(
        [*command, *options], env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=subprocess.DEVNULL, check=True
    )


def scores(folders: list[Path], name: str) -> list[float]:
    return [read_json(folder / SCORES)[name] for folder in folders]


def table_row(variant: str, folders: list[Path]) -> str:
    cells = [variant]
    for name in FIGURES:
        values = scores(folders, name)
        cells.append(f"{fmean(values):.1f} ± {(max(values) - min(values)) / 2:.1f}")
    weights = sum(parameter.numel() for parameter in load_network(folders[0], {})[1].parameters())
    step = measure(_training_step, folders[0], repeats=40, warm_ups=5)
    image = measure(predict_one_image, folders[0], pick_device(), repeats=20)
    cells += [f"{weights / 1e6:.2f}", f"{step.seconds * 1000:.0f}", f"{image.seconds * 1000:.0f}"]
    return f"| {' | '.join(cells)} |"


def least_significant_difference(groups: list[list[float]]) -> float:
    """Between the means of two equally large groups, at 95%, from the variance pooled over all of them."""
    size = len(groups[0])
    return float(t.ppf(0.975, len(groups) * (size - 1)) * math.sqrt(2 * fmean(map(variance, groups)) / size))


def _training_step(folder: Path) -> Work:
    """From the trained weights, so that the proposals are typical."""
    scratch = tempfile.TemporaryDirectory()
    trainer = Trainer(load_config(folder / "config.yaml", ["OUTPUT_DIR", scratch.name]))
    trainer.network.load_state_dict(load_network(folder, {})[1].state_dict())

    return one_step(trainer, scratch)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ablation", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("output/ablation"))
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, each on one core")
    args = parser.parse_args()
    out = args.out / f"{args.steps}_steps"
    with ThreadPoolExecutor(args.jobs) as pool:
        list(pool.map(lambda run: train(out, run[0], run[1], args.steps), product(VARIANTS, args.seeds)))

    # Timed only now, one at a time, with nothing else running.
    runs = {variant: [run_folder(out, variant, seed) for seed in args.seeds] for variant in VARIANTS}
    print(
        "| Model | mAP | All-point mAP | AR@100 | Parameters (M) | Step (ms) | 800 px image (ms) |\n" + "|---" * 7 + "|"
    )
    for variant, folders in runs.items():
        print(table_row(variant, folders), flush=True)
    if len(args.seeds) > 1:
        gaps = (least_significant_difference([scores(folders, name) for folders in runs.values()]) for name in FIGURES)
        print(f"| Least significant difference | {' | '.join(f'{gap:.1f}' for gap in gaps)} | | | |")


if __name__ == "__main__":
    main()
