"""Export a trained model to ONNX, checked against PyTorch, or to a half-size model file."""

import argparse
from pathlib import Path

from efpn_d2.cli.predict import add_model_arguments
from efpn_d2.core.errors import require_detectron2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="ending in .onnx or .safetensors")
    parser.add_argument(
        "--int8",
        nargs="?",
        const="",
        metavar="IMAGES",
        help="calibrate int8 on these, or on the run's data, and check it",
    )


def run(args: argparse.Namespace) -> None:
    require_detectron2()
    from efpn_d2.core.settings import from_pairs
    from efpn_d2.engine.exporting.files import export

    export(args.model, args.out, from_pairs(args.set), int8=args.int8 is not None, images=args.int8 or "")
    print(f"Wrote {args.out}.")
