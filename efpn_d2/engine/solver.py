"""The optimizer, and the moving average of the weights."""

from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import ResNet
from torch import Tensor, nn

_NORMS = (nn.GroupNorm, nn.LayerNorm, nn.modules.batchnorm._BatchNorm)


def build_optimizer(cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
    """Detectron2's rates and decays, in a few groups that one fused kernel each can update."""
    solver = cfg.SOLVER
    trunk = {p for module in model.modules() if isinstance(module, ResNet) for p in module.parameters()}
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            rate = solver.BASE_LR * (cfg.EFPN.SOLVER.TRUNK_LR_FACTOR if parameter in trunk else 1)
            decay = solver.WEIGHT_DECAY_NORM if isinstance(module, _NORMS) else solver.WEIGHT_DECAY
            if name == "bias":
                rate *= solver.BIAS_LR_FACTOR
                decay = decay if solver.WEIGHT_DECAY_BIAS is None else solver.WEIGHT_DECAY_BIAS
            if parameter.requires_grad:
                groups.setdefault((rate, decay), []).append(parameter)
    listed = [{"params": group, "lr": rate, "weight_decay": decay} for (rate, decay), group in groups.items()]
    if cfg.EFPN.SOLVER.OPTIMIZER == "AdamW":
        return torch.optim.AdamW(listed, fused=True)
    # Not fused: that kernel keeps a junk momentum if the loss scaler skips the first step.
    return torch.optim.SGD(listed, momentum=solver.MOMENTUM, nesterov=solver.NESTEROV, foreach=True)


class WeightAverage:
    """An exponential moving average of the trainable weights, with a short memory while they are young."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.decay = decay
        self.live = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad and decay}
        self.averages = {name: value.clone() for name, value in self.live.items()}

    def update(self, step: int) -> None:
        if self.averages:
            decay = min(self.decay, step / (step + 9))  # 0 at the first step, which forgets the initial values
            torch._foreach_lerp_(list(self.averages.values()), list(self.live.values()), 1 - decay)

    def state_dict(self) -> dict[str, Any]:
        return {"live": self.live, "averages": self.averages}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in state["live"].items():
            if name in self.live:
                self.live[name].copy_(value)
                self.averages[name].copy_(state["averages"][name])
