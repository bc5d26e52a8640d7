"""What a run writes as it begins and ends, apart from its checkpoints."""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from torch import Tensor

from efpn_d2.core.errors import UserError
from efpn_d2.core.files import fingerprint, read_lines, remove_partial_files, write_text
from efpn_d2.core.outputs import adopt, save_text, spare_path, why_protected
from efpn_d2.core.settings import CONFIG_KEY
from efpn_d2.engine.exporting.files import graphs_for_run
from efpn_d2.reports.plots import plot_losses
from efpn_d2.weights.reading import read_weights
from efpn_d2.weights.run_folder import (
    CHECKPOINT_KEY,
    CONFIG_FILE,
    FINAL,
    LOSS_PLOT,
    METRICS_FILE,
    MODEL_FILE,
    OF_THE_RUN,
    RunFolder,
)
from efpn_d2.weights.writing import write_model

logger = logging.getLogger(__name__)


def begin(folder: RunFolder, cfg: CfgNode, first_step: int) -> None:
    """With the folder locked: check that it is as the trainer found it, and make its files true from `first_step`."""
    if first_step == 0:
        folder.refuse_if_used()
    elif folder.has_trained_past(first_step):
        raise UserError(f"Another run has trained further in {folder.path} since this one read its checkpoint.")
    folder.claim_for_training()
    remove_partial_files(folder.path)
    # The steps from here on are about to be taken again.
    kept = [record for record in _metrics(folder) if record["iteration"] < first_step]
    write_text(folder.path / METRICS_FILE, "".join(json.dumps(record) + "\n" for record in kept))
    save_config(folder, cfg)
    logger.debug("Config:\n%s", cfg.dump())


def model_path(folder: RunFolder) -> Path:
    return spare_path(folder.path / MODEL_FILE, OF_THE_RUN)


def finish(folder: RunFolder, cfg: CfgNode, weights: Mapping[str, Tensor]) -> None:
    write_model(model_path(folder), cfg, weights, OF_THE_RUN)


def add_graphs(folder: RunFolder, cfg: CfgNode, weights: Mapping[str, Tensor]) -> None:
    """To the model file, which is whole before and after."""
    if graphs := graphs_for_run(cfg, model_path(folder)):
        checkpoint = {CHECKPOINT_KEY: fingerprint(folder.path / FINAL)}
        write_model(model_path(folder), cfg, weights, OF_THE_RUN, graphs | checkpoint)


def save_loss_plot(folder: RunFolder) -> None:
    if records := [record for record in _metrics(folder) if "total_loss" in record]:
        plot_losses(records, spare_path(folder.path / LOSS_PLOT, OF_THE_RUN), OF_THE_RUN)


def save_config(folder: RunFolder, cfg: CfgNode) -> None:
    usual, checkpoint = folder.path / CONFIG_FILE, folder.latest_checkpoint()
    unrecorded = checkpoint and usual.is_file() and why_protected(usual, OF_THE_RUN)
    # Release 0.2 wrote no receipt for it, but kept the same text in the checkpoint.
    if unrecorded and usual.read_bytes() == read_weights(str(checkpoint)).extras[CONFIG_KEY].encode():
        adopt(usual)
    path = spare_path(usual, OF_THE_RUN)
    save_text(path, cfg.dump(), OF_THE_RUN)
    if path != usual:
        logger.info("%s is yours, so the run's full config is in %s", usual, path)


def _metrics(folder: RunFolder) -> list[dict[str, Any]]:
    path, records = folder.path / METRICS_FILE, []
    for _, line in read_lines(path) if path.exists() else []:
        with suppress(json.JSONDecodeError):  # a kill can cut the last line short
            records.append(json.loads(line))
    return records
