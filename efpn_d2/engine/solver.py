"""The optimizer, and the moving average of the weights."""

from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.solver import get_default_optimizer_params
from torch import Tensor, nn

from efpn_d2.modeling.compat import move_towards
from efpn_d2.modeling.trunks import find_trunk


def build_optimizer(cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
    """Detectron2's groups of rates and decays, each split in two so that the trunk can have a rate of its own."""
    solver = cfg.SOLVER
    stock_groups = get_default_optimizer_params(
        model,
        base_lr=solver.BASE_LR,
        weight_decay=solver.WEIGHT_DECAY,
        weight_decay_norm=solver.WEIGHT_DECAY_NORM,
        bias_lr_factor=solver.BIAS_LR_FACTOR,
        weight_decay_bias=solver.WEIGHT_DECAY_BIAS,
    )
    group_of = {parameter: group for group in stock_groups for parameter in group["params"]}
    trunk = find_trunk(model)
    in_trunk = set(trunk[1].parameters()) if trunk else set()
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for parameter in model.parameters():  # in this order, which stored optimizer states depend on
        if group := group_of.get(parameter):
            factor = cfg.EFPN.SOLVER.TRUNK_LR_FACTOR if parameter in in_trunk else 1
            groups.setdefault((group["lr"] * factor, group["weight_decay"]), []).append(parameter)
    listed = [{"params": group, "lr": rate, "weight_decay": decay} for (rate, decay), group in groups.items()]
    if cfg.EFPN.SOLVER.OPTIMIZER == "AdamW":
        return torch.optim.AdamW(listed, fused=True)
    # Not fused: that kernel keeps a junk momentum if the loss scaler skips the first step.
    return torch.optim.SGD(listed, momentum=solver.MOMENTUM, nesterov=solver.NESTEROV, foreach=True)


class WeightAverage:
    """An exponential moving average of the trainable weights, with a short memory while they are young.

    It includes the statistics of BatchNorm, whose own memory is only a few small batches long.

    PyTorch's AveragedModel also copies and revisits every frozen weight and buffer, and takes 2.5 times as long.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.decay = decay
        trainable = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}
        self.live = trainable | batch_statistics(model) if decay else {}
        self.averages = {name: value.clone() for name, value in self.live.items()}

    def update(self, step: int) -> None:
        if self.averages:
            decay = min(self.decay, step / (step + 9))  # 0 at the first step, which forgets the initial values
            move_towards(list(self.averages.values()), list(self.live.values()), 1 - decay)

    def state_dict(self) -> dict[str, Any]:
        return {"live": self.live, "averages": self.averages}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, live in self.live.items():
            # Release 0.3 did not average the statistics, and the model has just been given the stored ones.
            live.copy_(state["live"].get(name, live))
            self.averages[name].copy_(state["averages"].get(name, live))


def batch_statistics(model: nn.Module) -> dict[str, Tensor]:
    """The running means and variances that training changes, by their names in the model's state."""
    norms = ((name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.BatchNorm2d))
    buffers = (pair for name, layer in norms for pair in layer.named_buffers(prefix=name))
    return {name: value for name, value in buffers if value.is_floating_point()}
