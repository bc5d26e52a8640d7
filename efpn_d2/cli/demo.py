"""Train, score and predict on synthetic scenes, in a few minutes."""

import argparse
from pathlib import Path

from efpn_d2.core.errors import require_detectron2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=Path("output/demo"), metavar="DIR", help="(%(default)s)")
    parser.add_argument("--scenes-only", action="store_true", help="just draw the GeoTIFFs and labels of the tutorial")


def run(args: argparse.Namespace) -> None:
    if args.scenes_only:
        from efpn_d2.formats.synthetic_maps import write_tutorial_scenes

        write_tutorial_scenes(args.out)
        print(f"Synthetic scenes are in {args.out / 'labelled'}, with their labels, and in {args.out / 'new'}.")
        return
    require_detectron2()
    from efpn_d2.cli.demo_steps import run_demo

    run_demo(args.out)
