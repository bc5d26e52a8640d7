"""The files that `efpn export` writes, and the graphs that a run adds to its model file."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from detectron2.config import CfgNode
from torch import nn

from efpn_d2.core.dataset import Dataset, concatenate
from efpn_d2.core.errors import UserError, require_for_training
from efpn_d2.core.outputs import refuse_if_protected, saving
from efpn_d2.core.settings import Settings
from efpn_d2.data.datasets import evaluation_data, read_dataset, training_parts
from efpn_d2.engine.exporting.int8_check import Int8Data
from efpn_d2.engine.models import load_network
from efpn_d2.images.finding import full_path
from efpn_d2.inference.graphs import GRAPHS_KEY
from efpn_d2.inference.onnx_model import LABEL_OFFSET_KEY, graph_follows
from efpn_d2.weights.built_in import local_path
from efpn_d2.weights.run_folder import RunFolder, model_file_of
from efpn_d2.weights.writing import kernels_of, write_model

if TYPE_CHECKING:
    from efpn_d2.engine.exporting.traced_model import TracedModel

logger = logging.getLogger(__name__)


def export(model: str | Path | None, path: Path, changes: Settings, int8: bool = False, images: str = "") -> None:
    """Write ONNX, or a model file with fp16 kernels. int8 is calibrated on `images`, or else on the run's data."""
    if path.suffix.lower() not in (".onnx", ".safetensors"):
        raise UserError(f"The exported file's name must end in .onnx or .safetensors, not {path.name}.")
    sources = _sources(model)
    refuse_if_protected(path, sources)
    cfg, network = load_network(model, {**changes, "MODEL.DEVICE": "cpu"})
    data = _int8_data(cfg, images) if int8 else None
    if path.suffix.lower() == ".onnx":
        content = _traced(cfg, network).as_onnx(data)
        with saving(path, sources) as partial:
            partial.write_bytes(content)
        return

    kernels = kernels_of(network)
    with torch.no_grad():
        for kernel in kernels.values():
            kernel.copy_(kernel.half())  # so that the checks see what the file will hold
    if data:
        graphs = _traced(cfg, network).as_metadata(data)
    elif not (graphs := _graphs_to_keep(model, changes)):
        with _doing_without_graphs():
            graphs = _traced(cfg, network).as_metadata(None)
    tensors = {name: value.half() if name in kernels else value for name, value in network.state_dict().items()}
    write_model(path, cfg, tensors, sources, graphs)


def graphs_for_run(cfg: CfgNode, model_file: Path) -> dict[str, str]:
    """The metadata that lets a finished run's model predict in int8, and without PyTorch. Empty if it cannot."""
    with _doing_without_graphs():
        traced, data = _traced(*load_network(model_file, {"MODEL.DEVICE": "cpu"})), _int8_data(cfg, "")
        if data.judging is None:
            logger.info("int8 is left out: there is no labelled val split to check it on.")
        return traced.as_metadata(data if data.judging else None)
    return {}


@contextmanager
def _doing_without_graphs() -> Iterator[None]:
    """Users' own parts can fail a tracer in any way, and the model is whole without a graph."""
    try:
        yield
    except Exception as error:
        logger.debug("No graph was made.", exc_info=True)
        logger.info("The model will predict only with PyTorch. %s", str(error).partition("\n")[0])


def _traced(cfg: CfgNode, network: nn.Module) -> "TracedModel":
    require_for_training("onnx")
    from efpn_d2.engine.exporting.traced_model import TracedModel

    return TracedModel(cfg, network)


def _graphs_to_keep(model: str | Path | None, changes: Settings) -> dict[str, str]:
    file = model_file_of(local_path(model))
    if not (file and file.precisions and graph_follows(file, changes)):
        return {}
    return {key: file.metadata[key] for key in (GRAPHS_KEY, LABEL_OFFSET_KEY)}


def _int8_data(cfg: CfgNode, images: str) -> Int8Data:
    if images:
        calibrating, judging = (read_dataset(images, side).with_images() for side in ("train", "val"))
        return Int8Data(calibrating, _fit_to_judge(judging, cfg))
    if not cfg.DATASETS.TRAIN:
        raise UserError("This model does not say what it was trained on. Give --int8 a folder of images like those.")
    calibrating = concatenate(training_parts(cfg), " + ".join(cfg.DATASETS.TRAIN))
    with_labels = (dataset for dataset in evaluation_data(cfg) if _fit_to_judge(dataset, cfg).labelled)
    return Int8Data(calibrating, next(with_labels, None))


def _fit_to_judge(dataset: Dataset, cfg: CfgNode) -> Dataset:
    """Its labels count only if the model knows their classes. A test split never chooses."""
    with suppress(UserError):
        if dataset.labelled and dataset.split != "test":
            return dataset.with_classes(cfg.EFPN.CLASSES)
    return replace(dataset, labelled=False)


def _sources(model: str | Path | None) -> list[str]:
    """An export may be replaced by a later one of the same run, and by no other."""
    if model is None:
        return ["built in"]
    path = Path(model).expanduser()
    return [full_path(path.parent if RunFolder(path.parent).latest_checkpoint() and path.is_file() else path)]
