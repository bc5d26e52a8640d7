"""Find objects in images of any size."""

import argparse
import logging
import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from efpn_d2.core.errors import UserError, require_detectron2

if TYPE_CHECKING:
    from efpn_d2.inference.result_files import ResultFiles


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", metavar="RUN_OR_FILE", help="a run folder or model file; by default, our NWPU model")
    parser.add_argument(
        "--set", nargs=2, action="extend", default=[], metavar=("KEY", "VALUE"), help="change a config value"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "images", nargs="+", metavar="IMAGE_OR_FOLDER", help="or a dataset, such as nwpu_val or val.json"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    add_model_arguments(parser)
    parser.add_argument(
        "--format", choices=["geojson", "dota", "coco", "csv"], help="geojson if georeferenced, else csv"
    )
    parser.add_argument(
        "--score",
        type=float,
        metavar="S",
        help="the least to write: the model's own for each class, but all for dota and coco",
    )
    parser.add_argument("--bands", type=int, nargs="+", metavar="N", help="to read as red, green and blue, from 1")
    parser.add_argument(
        "--range", type=float, nargs=2, metavar=("BLACK", "WHITE"), help="of values, for images of over 8 bits"
    )
    parser.add_argument("--resolution", type=float, metavar="M", help="resample to this many metres a pixel")
    parser.add_argument("--scales", type=float, nargs="+", metavar="X", help="detect at each scale, and merge")
    parser.add_argument("--flip", action="store_true", default=None, help="also detect on the mirrored image")
    parser.add_argument("--no-preview", action="store_true", help="do not draw the detections")
    parser.add_argument("--device", help="cpu, cuda or cuda:N")
    parser.add_argument("--num-gpus", type=int, default=1, help="ranks that share the images")


def run(args: argparse.Namespace) -> None:
    from efpn_d2.api.detector import Detector
    from efpn_d2.inference.job import PredictionJob
    from efpn_d2.inference.result_files import WHOLE_JOB_FORMATS

    files = _result_files(args)
    options = {name: getattr(args, name) for name in ("model", "device", "bands", "resolution", "scales", "flip")}
    # DOTA and COCO files are for scoring, which needs the faint detections too.
    usual_score = None if args.format in WHOLE_JOB_FORMATS else "auto"
    options |= {
        "score": usual_score if args.score is None else args.score,
        "value_range": args.range,
        "overrides": args.set,
    }
    if args.num_gpus == 1 and "LOCAL_RANK" not in os.environ:
        PredictionJob(Detector(**options), files).run()
        return
    require_detectron2()
    from efpn_d2.core.settings import from_pairs
    from efpn_d2.engine.launch import Cluster, launch
    from efpn_d2.modeling.hardware import pick_device

    device = pick_device(args.device or from_pairs(args.set).get("MODEL.DEVICE"))
    launch(partial(_run_rank, options | {"device": device}, files), device, Cluster(args.num_gpus))


def _run_rank(options: dict[str, Any], files: "ResultFiles") -> None:
    import torch
    from detectron2.utils import comm

    from efpn_d2.api.detector import Detector
    from efpn_d2.api.process import setup_process
    from efpn_d2.engine.ranks import all_gather
    from efpn_d2.inference.job import PredictionJob, Ranks

    rank = comm.get_rank()
    setup_process(logging.ERROR if rank else logging.INFO)  # one rank is enough to introduce the model
    if options["device"] == "cuda":
        options["device"] = f"cuda:{torch.cuda.current_device()}"
    detector = Detector(**options)
    setup_process()
    PredictionJob(detector, files, Ranks(rank, comm.get_world_size(), all_gather)).run()


def _result_files(args: argparse.Namespace) -> "ResultFiles":
    """A dataset among the arguments adds its images, and gives them its names and ids."""
    from efpn_d2.formats import catalog
    from efpn_d2.images.finding import find_images
    from efpn_d2.inference.result_files import ResultFiles

    specs = [name for name in args.images if catalog.is_dataset(name)]
    if len(specs) > 1:
        raise UserError(f"Give one dataset at a time, not {' and '.join(specs)}.")
    images = [name for name in args.images if name not in specs]
    dataset = None
    if specs:
        dataset = catalog.open_dataset(specs[0]).with_images()
        images += [scene.image for scene in dataset.scenes]
    elif args.format == "coco" and len(images) == 1 and catalog.holds_coco_labels(images[0]):
        dataset = catalog.open_dataset(images[0])
    if dataset:
        print(dataset.summary())
    return ResultFiles(args.out, find_images(images), args.format, not args.no_preview, dataset)
