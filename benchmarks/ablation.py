"""What the pyramid and the anchors add to the default recipe. If it is interrupted, run it again to continue."""

import argparse
import math
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from statistics import fmean, variance
from typing import Any, NamedTuple

from scipy.stats import t

from benchmarks.training import SETS, core_minutes, scores_of, train

_FIXED_ANCHORS = {"EFPN.CLUSTER_ANCHORS": False}
_PLAIN_PYRAMID = {"MODEL.EFPN.MBDB": False, "MODEL.EFPN.ATTENTION": False, "MODEL.EFPN.BOTTOM_UP": False}
_GUIDED = {
    "MODEL.PROPOSAL_GENERATOR.NAME": "GuidedAnchoringRPN",
    "MODEL.GUIDED_ANCHORING.SHAPES_FROM_ANCHORS": True,
    "MODEL.GUIDED_ANCHORING.LOCATION_THRESHOLD": 0.03,  # as the lite configs have it
}


class Variant(NamedTuple):
    title: str
    settings: dict[str, Any]


VARIANTS = {
    "fpn": Variant("FPN", _PLAIN_PYRAMID | _FIXED_ANCHORS),
    "efpn": Variant("EFPN", _FIXED_ANCHORS),
    "clustered": Variant("EFPN, clustered anchors (the default)", {}),
    "guided": Variant("EFPN, Guided Anchoring from the clusters", _GUIDED),
}
COLUMNS = ("mAP", "All-point mAP", "Commonest class", "AR@1000", "Core-minutes")


def figures(folder: Path) -> list[float]:
    """One for each of COLUMNS. The class with most objects has the steadiest AP."""
    scores = scores_of(folder)
    commonest = max(scores["objects"], key=scores["objects"].get)
    own = scores["AP_all_point"][commonest]
    return [scores["mAP"], scores["mAP_all_point"], own, scores["AR@1000"], core_minutes(folder)]


def table(runs: dict[str, list[Path]]) -> str:
    """Each variant's mean over its seeds, ± half their range."""
    by_variant = {name: list(zip(*map(figures, folders))) for name, folders in runs.items()}  # column, then seed
    rows = [["Model", *COLUMNS], ["---"] * (1 + len(COLUMNS))]
    for name, columns in by_variant.items():
        cells = (f"{fmean(seeds):.1f} ± {(max(seeds) - min(seeds)) / 2:.1f}" for seeds in columns)
        rows.append([VARIANTS[name].title, *cells])
    if all(len(folders) > 1 for folders in runs.values()):
        gaps = (least_significant_difference(list(groups)) for groups in zip(*by_variant.values()))
        rows.append(["Least significant difference", *(f"{gap:.1f}" for gap in gaps)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def least_significant_difference(groups: list[list[float]]) -> float:
    """Between the means of two equally large groups, at 95%, from the variance pooled over all of them."""
    size = len(groups[0])
    return float(t.ppf(0.975, len(groups) * (size - 1)) * math.sqrt(2 * fmean(map(variance, groups)) / size))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ablation", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("output/ablation"))
    parser.add_argument("--only", nargs="+", choices=SETS, default=["DIOR", "HIT-UAV"])
    parser.add_argument("--variants", nargs="+", choices=list(VARIANTS), default=list(VARIANTS))
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, each on one core")
    args = parser.parse_args()

    def folder(dataset: str, variant: str, seed: int) -> Path:
        return Path(args.out, f"{args.steps}_steps", f"{dataset}_{variant}_seed{seed}")

    def run(dataset: str, variant: str, seed: int) -> None:
        settings = VARIANTS[variant].settings | {"SOLVER.MAX_ITER": args.steps, "SEED": seed}
        train(folder(dataset, variant, seed), dataset, settings)

    with ThreadPoolExecutor(args.jobs) as pool:
        list(pool.map(run, *zip(*product(args.only, args.variants, args.seeds))))
    for dataset in args.only:
        runs = {variant: [folder(dataset, variant, seed) for seed in args.seeds] for variant in args.variants}
        print(f"{dataset}\n\n{table(runs)}\n")


if __name__ == "__main__":
    main()
