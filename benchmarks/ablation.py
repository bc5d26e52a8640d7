"""The paper's ablation at lite scale on NWPU. If it is interrupted, run it again to continue."""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any

from efpn_d2 import load_config
from efpn_d2.files import read_lines
from efpn_d2.inference.models import load_network

CONFIG = "NWPU/efpn_R_18_lite.yaml"
_PLAIN = {"MODEL.EFPN.MBDB": False, "MODEL.EFPN.ATTENTION": False, "MODEL.EFPN.BOTTOM_UP": False}
VARIANTS: dict[str, dict[str, Any]] = {
    "EFPN": {},
    "EFPN, Guided Anchoring": {"MODEL.PROPOSAL_GENERATOR.NAME": "GuidedAnchoringRPN"},
    "EFPN, clustered anchors": {"EFPN.CLUSTER_ANCHORS": True},
    "EFPN, split MBDB branches": {"MODEL.EFPN.BRANCH_CHANNELS": 16},
    "EFPN, all-GroupNorm trunk": {"MODEL.RESNETS.NORM": "GN", "MODEL.BACKBONE.FREEZE_AT": 0},
    "FPN": _PLAIN,
    "FPN + MBDB": _PLAIN | {"MODEL.EFPN.MBDB": True},
    "FPN + attention": _PLAIN | {"MODEL.EFPN.ATTENTION": True},
    "FPN + bottom-up": _PLAIN | {"MODEL.EFPN.BOTTOM_UP": True},
}


def run_folder(out: Path, variant: str, seed: int) -> Path:
    return out / f"{'_'.join(variant.lower().replace(',', '').replace('+', '').split())}_seed{seed}"


def train(out: Path, variant: str, seed: int, steps: int) -> None:
    """On one core, which gets more from it than a share of several."""
    folder = run_folder(out, variant, seed)
    if (folder / "eval/nwpu_val/scores.json").exists():
        return
    unfitted = load_config("Base-EFPN-lite.yaml").MODEL.ANCHOR_GENERATOR
    settings = {
        "MODEL.ANCHOR_GENERATOR.SIZES": unfitted.SIZES,
        "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS": unfitted.ASPECT_RATIOS,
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
    print(f"Training {folder.name}", file=sys.stderr)
    subprocess.run(
        [*command, *options], env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=subprocess.DEVNULL, check=True
    )


def table_row(variant: str, folders: list[Path]) -> str:
    scores = [json.loads((folder / "eval/nwpu_val/scores.json").read_text()) for folder in folders]
    records = [json.loads(line) for folder in folders for _, line in read_lines(folder / "metrics.json")]
    weights = sum(parameter.numel() for parameter in load_network(folders[0])[1].parameters())
    cells = [variant]
    for name in ("mAP", "mAP_all_point", "AR@100"):
        values = [score[name] for score in scores]
        cells.append(f"{fmean(values):.1f} ± {(max(values) - min(values)) / 2:.1f}")
    cells += [f"{weights / 1e6:.2f}", f"{fmean(record['time'] for record in records if 'time' in record):.2f}"]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ablation", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("output/ablation"))
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, each on one core")
    args = parser.parse_args()
    out = args.out / f"{args.steps}_steps"
    with ThreadPoolExecutor(args.jobs) as pool:
        list(
            pool.map(
                lambda run: train(out, run[0], run[1], args.steps), [(v, seed) for v in VARIANTS for seed in args.seeds]
            )
        )
    print("| Model | mAP | All-point mAP | AR@100 | Parameters (M) | Seconds a step |\n|---|---|---|---|---|---|")
    for variant in VARIANTS:
        print(table_row(variant, [run_folder(out, variant, seed) for seed in args.seeds]))


if __name__ == "__main__":
    main()
