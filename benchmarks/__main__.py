"""Print our time and memory beside each peer's, from one run. Nothing else should be running."""

import argparse
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.measuring import Cost, Row, Setting
from efpn_d2.modeling.hardware import pick_device

GROUPS = ("x101", "lite", "lite_step", "oriented", "arrays", "commands", "maps", "growth")


def describe(cost: Cost | None) -> str:
    if cost is None:
        return ""
    parts = [f"{cost.seconds:.3g} s", cost.peak_mb and f"{cost.peak_mb:,.0f} MB", cost.note]
    return ", ".join(str(part) for part in parts if part)


def markdown(row: Row) -> str:
    ratio = f"{row.theirs.seconds / row.ours.seconds:.3g}x" if row.theirs else ""
    return f"| {row.work} | {describe(row.ours)} | {row.against} | {describe(row.theirs)} | {ratio} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--device", default=pick_device(), choices=["cpu", "cuda"])
    parser.add_argument("--model", type=Path, required=True, help="a run of NWPU/efpn_R_18_lite.yaml")
    parser.add_argument("--guided-model", type=Path, help="one trained alike, with Guided Anchoring")
    parser.add_argument("--oriented-run", type=Path, help="the folder of an oriented lite run, timed on its val set")
    parser.add_argument("--baseline", type=Path, help="another checkout, to time the lite training step against")
    args = parser.parse_args()
    print("| Work | Ours | Against | Theirs | Their time / ours |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        setting = Setting(Path(scratch), args.device, args.model, args.guided_model, args.oriented_run, args.baseline)
        for group in args.only:
            for row in import_module(f"benchmarks.{group}").rows(setting):
                print(markdown(row), flush=True)


if __name__ == "__main__":
    main()
