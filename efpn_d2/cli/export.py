"""Export a trained model to ONNX, and check it against PyTorch."""

import argparse
from pathlib import Path

from efpn_d2.cli.predict import add_model_arguments
from efpn_d2.errors import require_detectron2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.onnx")


def run(args: argparse.Namespace) -> None:
    require_detectron2()
    from efpn_d2.inference.export import export_onnx

    agreement = export_onnx(args.model, args.out, args.set)
    print(f"Wrote {args.out}. ONNX Runtime reproduced {agreement:.1%} of PyTorch's detections on test tiles.")
