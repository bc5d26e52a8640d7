"""Building a model in the form that runs fastest."""

import torch
from detectron2.config import CfgNode
from detectron2.modeling import build_model
from torch import nn

from efpn_d2.core.errors import UserError
from efpn_d2.modeling.fast.convolution import use_fast_convolutions
from efpn_d2.modeling.fast.folding import fold_batch_norms
from efpn_d2.modeling.fast.stem import use_fast_stems


def build_fast_model(cfg: CfgNode) -> nn.Module:
    """Detectron2's `build_model`, channels-last and with frozen norms folded. The state dict is the same."""
    try:
        model = build_model(cfg)
    except (AssertionError, KeyError, ValueError) as error:  # how Detectron2 reports a bad setting
        raise UserError(f"The MODEL settings do not fit together: {error}") from error
    fold_batch_norms(model)
    use_fast_convolutions(model)
    use_fast_stems(model)
    return model.to(memory_format=torch.channels_last)
