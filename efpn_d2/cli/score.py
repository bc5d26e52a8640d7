"""Score detections from any tool against a dataset or a folder of labels."""

import argparse
from pathlib import Path

from efpn_d2.cli.inspect import DATASET_HELP
from efpn_d2.evaluation.protocols import PROTOCOLS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "detections", type=Path, nargs="+", help="DOTA's Task 1 or Task 2 files, their folder or zip, or COCO results"
    )
    parser.add_argument("dataset", help=DATASET_HELP)
    parser.add_argument("--protocol", choices=list(PROTOCOLS), help="by default, the dataset's own")
    parser.add_argument("--json", type=Path, metavar="OUT", help="also write the scores, unrounded")
    parser.add_argument("--plot", type=Path, metavar="PNG", help="also draw the precision-recall curves")
    parser.add_argument(
        "--map",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "NEW"),
        help="rename a class, in detections and labels",
    )
    parser.add_argument("--first-category-id", type=int, metavar="N", help="the id of the first class in COCO results")


def run(args: argparse.Namespace) -> None:
    from efpn_d2.core.dataset import class_key
    from efpn_d2.core.errors import UserError
    from efpn_d2.core.files import json_text
    from efpn_d2.core.outputs import save_text
    from efpn_d2.evaluation.scoring import score
    from efpn_d2.formats.catalog import open_dataset
    from efpn_d2.formats.results import read_detections

    dataset = open_dataset(args.dataset, "val").with_renamed_classes(dict(args.map))
    for name, new in args.map:
        if class_key(new) not in map(class_key, dataset.classes):
            raise UserError(
                f"--map {name} {new}: {dataset.name} has neither class. It has {', '.join(dataset.classes)}."
            )
    results = read_detections(args.detections, dataset, args.first_category_id, dict(args.map))
    scores = score(dataset, results.found, args.protocol, results.upright)
    print(dataset.summary())
    print(scores.table())
    if args.json:
        save_text(args.json, json_text(scores.as_json(), indent=1))
    if args.plot:
        from efpn_d2.reports.plots import plot_precision_recall

        plot_precision_recall(scores, args.plot)
