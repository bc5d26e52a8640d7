"""Find objects in images of any size."""

import argparse
import logging
import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from efpn_d2.core.errors import UserError, require_detectron2

if TYPE_CHECKING:
    from efpn_d2.core.dataset import Dataset
    from efpn_d2.inference.job import PredictionJob
    from efpn_d2.inference.result_files import ResultFiles


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", metavar="RUN_OR_FILE", help="a run folder or model file; by default, the built-in")
    parser.add_argument(
        "--set", nargs=2, action="extend", default=[], metavar=("KEY", "VALUE"), help="change a config value"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "images",
        nargs="+",
        metavar="IMAGE_OR_FOLDER",
        help="or the URL of a GeoTIFF, or a dataset such as nwpu_val or val.json",
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    add_model_arguments(parser)
    parser.add_argument(
        "--format",
        choices=["geojson", "gpkg", "csv", "dota", "coco", "yolo", "labelme"],
        help="geojson if georeferenced, else csv",
    )
    parser.add_argument(
        "--score",
        type=float,
        metavar="S",
        help="the least to write: the model's own for each class, but all for dota and coco",
    )
    parser.add_argument("--classes", nargs="+", metavar="NAME", help="report only these")
    parser.add_argument(
        "--aoi", type=Path, metavar="FILE", help="search only these polygons: GeoJSON, GeoPackage or Shapefile"
    )
    parser.add_argument("--review", action="store_true", help="also make a web page to zoom and pan in, in DIR/review")
    parser.add_argument("--skip-done", action="store_true", help="continue a job that was stopped")
    parser.add_argument("--bands", type=int, nargs="+", metavar="N", help="to read, from 1: red, green and blue first")
    parser.add_argument(
        "--range", type=float, nargs=2, metavar=("BLACK", "WHITE"), help="of values, for images of over 8 bits"
    )
    parser.add_argument(
        "--resolution", type=float, metavar="M", help="metres a pixel: by default the model's; 0 for no resampling"
    )
    parser.add_argument("--scales", type=float, nargs="+", metavar="X", help="detect at each scale, and merge")
    parser.add_argument("--flip", action="store_true", default=None, help="also detect on the mirrored image")
    parser.add_argument("--no-preview", action="store_true", help="do not draw the detections")
    parser.add_argument("--device", help="cpu, cuda or cuda:N")
    parser.add_argument(
        "--num-gpus", type=int, default=1, help="ranks that share the images, and the tiles of large ones"
    )


def run(args: argparse.Namespace) -> None:
    from efpn_d2.api.detector import Detector
    from efpn_d2.inference.job import PredictionJob
    from efpn_d2.inference.result_files import SCORING_FORMATS

    options = {
        name: getattr(args, name) for name in ("model", "bands", "resolution", "classes", "aoi", "scales", "flip")
    }
    usual_score = None if args.format in SCORING_FORMATS or args.review else "auto"
    options |= {
        "score": usual_score if args.score is None else args.score,
        "value_range": args.range,
        "overrides": args.set,
    }
    files = _result_files(args, options)
    labelled = _labelled(args.images, files) if args.review else None
    job = partial(PredictionJob, files=files, skip_done=args.skip_done, review=args.review, labelled=labelled)
    if args.num_gpus == 1 and "LOCAL_RANK" not in os.environ:
        job(Detector(**options, device=args.device)).run()
        return
    require_detectron2()
    from efpn_d2.core.settings import from_pairs
    from efpn_d2.engine.launch import Cluster, launch
    from efpn_d2.modeling.hardware import pick_device

    device = pick_device(args.device or from_pairs(args.set).get("MODEL.DEVICE"))
    launch(partial(_run_rank, options | {"device": device}, job), device, Cluster(args.num_gpus))


def _run_rank(options: dict[str, Any], job: "partial[PredictionJob]") -> None:
    import torch
    from detectron2.utils import comm

    from efpn_d2.api.detector import Detector
    from efpn_d2.api.process import setup_process
    from efpn_d2.engine.ranks import all_gather
    from efpn_d2.inference.sharing import Ranks

    rank = comm.get_rank()
    setup_process(logging.ERROR if rank else logging.INFO)  # one rank is enough to introduce the model
    if options["device"] == "cuda":
        options["device"] = f"cuda:{torch.cuda.current_device()}"
    detector = Detector(**options)
    setup_process()
    job(detector, ranks=Ranks(rank, comm.get_world_size(), all_gather)).run()


def _result_files(args: argparse.Namespace, options: dict[str, Any]) -> "ResultFiles":
    """A dataset among the arguments adds its images, and gives them its names and ids."""
    from efpn_d2.formats import catalog
    from efpn_d2.images.finding import as_place, find_images
    from efpn_d2.inference.result_files import ResultFiles

    local = [name for name in args.images if isinstance(as_place(name), Path)]
    specs = [name for name in local if catalog.is_dataset(name)]
    if len(specs) > 1:
        raise UserError(f"Give one dataset at a time, not {' and '.join(specs)}.")
    images = [name for name in args.images if name not in specs]
    dataset = None
    if specs:
        dataset = catalog.open_dataset(specs[0]).with_images()
        if dataset.repeats_an_image:
            raise UserError(f"Two entries of {specs[0]} have the same image. Predict one split at a time.")
        images += [scene.image for scene in dataset.scenes]
    elif args.format == "coco" and len(images) == len(local) == 1 and catalog.holds_coco_labels(images[0]):
        dataset = catalog.open_dataset(images[0])
    if dataset:
        print(dataset.summary())
    job = _describe_job(args, options, specs)
    return ResultFiles(args.out, find_images(images), args.format, not args.no_preview, dataset, job)


def _describe_job(args: argparse.Namespace, options: dict[str, Any], datasets: list[str]) -> str:
    """All that the results depend on but the images. The model and the area count by their content."""
    from efpn_d2.core.files import fingerprint

    model = Path(args.model or "").expanduser()
    paths = [*(sorted(model.glob("model*")) if args.model and model.is_dir() else [model]), args.aoi]
    contents = [fingerprint(path) for path in paths if path and path.is_file()]
    return repr((options | {"model": None, "aoi": None}, contents, args.review, datasets))


def _labelled(arguments: list[str], files: "ResultFiles") -> "Dataset | None":
    """The dataset that was named; or the one folder, if it turns out to have labels."""
    from efpn_d2.formats.catalog import open_dataset
    from efpn_d2.images.finding import as_place

    dataset, first = files.dataset, as_place(arguments[0])
    if dataset is None and len(arguments) == 1 and isinstance(first, Path) and first.is_dir():
        try:
            dataset = open_dataset(arguments[0])
        except UserError as error:
            logging.getLogger(__name__).warning("The review page will show no labels. %s", error)
    return dataset if dataset and dataset.labelled else None
