"""The default recipe on five real sets, beside Ultralytics. If it is interrupted, run it again to continue."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.training import SETS, core_minutes, run_on_one_core, scores_of, train
from efpn_d2.core.settings import from_pairs


def train_both(args: argparse.Namespace, dataset: str) -> None:
    ours, peer = folders(args.out, dataset)
    train(ours, dataset, from_pairs(args.set))
    if args.peer_weights:
        arguments = (dataset, core_minutes(ours), args.peer_weights, peer)
        run_on_one_core(peer, ["-m", "benchmarks.yolo_peer", *map(str, arguments)], resumes=False)


def folders(out: Path, dataset: str) -> tuple[Path, Path]:
    return out / dataset, out / f"{dataset}_ultralytics"


def cells(folder: Path) -> list[str]:
    scores = scores_of(folder)
    strict = f"{scores['mAP75']:.1f}" if "mAP75" in scores else ""
    return [f"{scores['mAP']:.1f}", strict, f"{core_minutes(folder):.1f}"]


def class_line(dataset: str, scores: dict[str, Any]) -> str:
    return f"{dataset}: " + ", ".join(f"{name} {value:.1f}" for name, value in scores["AP"].items())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("output/accuracy"))
    parser.add_argument("--only", nargs="+", choices=SETS, default=SETS)
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, each on one core")
    parser.add_argument("--peer-weights", type=Path, help="COCO YOLOv5n as safetensors: train Ultralytics for as long")
    parser.add_argument("--set", nargs=2, action="extend", default=[], metavar=("KEY", "VALUE"), help="change ours")
    args = parser.parse_args()
    with ThreadPoolExecutor(args.jobs) as pool:
        list(pool.map(partial(train_both, args), args.only))

    tools = ("Ours", "Ultralytics")[: 2 if args.peer_weights else 1]
    header = ["Set", *(name for tool in tools for name in (f"{tool}: mAP", "at IoU 0.75", "Core-minutes"))]
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for dataset in args.only:
        row = [cell for folder in folders(args.out, dataset)[: len(tools)] for cell in cells(folder)]
        print(f"| {' | '.join([dataset, *row])} |")
    for dataset in args.only:
        print(class_line(dataset, scores_of(folders(args.out, dataset)[0])))


if __name__ == "__main__":
    main()
