"""Write a dataset, or the results of predict, as labels in another format."""

import argparse
from pathlib import Path

from efpn_d2.cli.inspect import DATASET_HELP


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", help=DATASET_HELP)
    parser.add_argument(
        "--format", required=True, choices=["coco", "dota", "geojson", "gpkg", "labelme", "voc", "yolo"]
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder, for images and labels")


def run(args: argparse.Namespace) -> None:
    from efpn_d2.formats.catalog import open_splits
    from efpn_d2.formats.conversion import convert

    splits = open_splits(args.dataset)
    for dataset in splits.values():
        print(dataset.summary())
    convert(splits, args.format, args.out)
    print(f"Wrote {sum(len(own.scenes) for own in splits.values() if own.labelled):,} scenes to {args.out}")
