"""Opening a trained model in PyTorch: a run folder, a model file or a checkpoint."""

from pathlib import Path

from detectron2.config import CfgNode
from torch import nn

from efpn_d2.config.checks import check_config
from efpn_d2.config.loading import set_values, settle_device
from efpn_d2.core.errors import UserError
from efpn_d2.core.locked_keys import refuse_changes_to_model
from efpn_d2.core.settings import Settings, flatten, typed
from efpn_d2.engine.torch_model import TorchTileModel
from efpn_d2.inference.settings import ModelSettings
from efpn_d2.modeling.build import build_fast_model
from efpn_d2.weights.built_in import SHIPPED_MODEL
from efpn_d2.weights.loading import load_trained
from efpn_d2.weights.reading import read_weights
from efpn_d2.weights.run_folder import RunFolder


def load_network(model: str | Path | None, changes: Settings, min_score: float = 1.0) -> tuple[CfgNode, nn.Module]:
    """With no `model`, the one that comes with the package. It will report scores down to `min_score` at least."""
    model = SHIPPED_MODEL if model is None else model
    folder = Path(model).expanduser()
    path = RunFolder(folder).trained_model() if folder.is_dir() else model
    if path is None:
        raise UserError(f"{model} holds no trained model.")
    weights = read_weights(path)
    if weights.config is None:
        raise UserError(
            f"{path} has weights but no config, so efpn_d2 did not train it. Use --eval-only with a config."
        )
    cfg = weights.config
    cfg.MODEL.DEVICE, cfg.EFPN.PRECISION = "cuda", "auto"  # those of training suited another machine
    changes = typed(changes, flatten(cfg), "Command line")
    refuse_changes_to_model(flatten(cfg), changes, str(path))
    set_values(cfg, changes)
    for head in (cfg.MODEL.ROI_HEADS, cfg.MODEL.RETINANET):
        head.SCORE_THRESH_TEST = min(head.SCORE_THRESH_TEST, float(min_score))
    settle_device(cfg, insisted="MODEL.DEVICE" in changes)
    check_config(cfg)
    network = build_fast_model(cfg)
    load_trained(network, weights)
    return cfg, network.eval()


def open_tile_model(
    model: str | Path | None, changes: Settings, min_score: float
) -> tuple[TorchTileModel, ModelSettings]:
    cfg, network = load_network(model, changes, min_score)
    return TorchTileModel(cfg, network), ModelSettings.from_config(flatten(cfg))
