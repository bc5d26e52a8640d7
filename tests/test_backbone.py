import numpy as np
import pytest
import torch
from detectron2.config import get_cfg
from detectron2.modeling import build_backbone, build_model
from detectron2.structures import PolygonMasks
from detectron2.utils.events import EventStorage
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import correlate2d
from scipy.special import expit
from support import sample, tiny_config
from torch import nn

from efpn_d2 import UserError, add_efpn_config, load_config
from efpn_d2.modeling.attention import Attention
from efpn_d2.modeling.mbdb import MBDB


def millions_of_weights(config, *overrides):
    with torch.device("meta"):
        backbone = build_backbone(load_config(config, overrides))
    return sum(m.weight.numel() for m in backbone.modules() if isinstance(m, nn.Conv2d | nn.Linear)) / 1e6


@pytest.mark.parametrize(
    ("name", "expected"), [("fpn_mbdb", 66.42), ("fpn_ap", 60.33), ("fpn_abup", 65.90), ("efpn", 72.52)]
)
def test_weight_counts_match_the_papers_table(name, expected):
    assert millions_of_weights(f"ablations/{name}.yaml") == pytest.approx(expected, abs=0.02)


def test_split_branches_are_smaller():
    assert millions_of_weights("ablations/efpn.yaml", "MODEL.EFPN.BRANCH_CHANNELS", 64) == pytest.approx(63.3, abs=0.05)


def test_attention_follows_equations_1_to_8():
    torch.manual_seed(0)
    module, x = Attention(32, reduction=16).double(), torch.randn(2, 32, 5, 7).double()
    w0, w1, kernel = (parameter.detach().numpy() for parameter in module.parameters())
    assert w0.shape == (2, 32)
    for f, result in zip(x.numpy(), module(x).detach().numpy()):
        average, largest = f.sum(axis=(1, 2)) / 35, f.max(axis=(1, 2))
        m_c = expit(w1 @ np.maximum(w0 @ average, 0) + w1 @ np.maximum(w0 @ largest, 0))
        f_c = np.maximum(m_c[:, None, None] * f, 0) + f
        m_s = expit(
            correlate2d(f_c.sum(axis=0) / 32, kernel[0, 0], "same") + correlate2d(f_c.max(axis=0), kernel[0, 1], "same")
        )
        np.testing.assert_allclose(result, np.maximum(m_s * f_c, 0) + f)


def test_mbdb_looks_at_three_dilations():
    torch.manual_seed(0)
    x = torch.randn(1, 8, 9, 9, requires_grad=True)
    MBDB(8, 32, dilations=(3, 2, 1), norm="")(x)[0, :, 4, 4].sum().backward()
    seen = {(y - 4, x - 4) for y, x in x.grad[0].abs().sum(0).nonzero().tolist()}
    assert seen == {(d * y, d * x) for d in (1, 2, 3) for y in (-1, 0, 1) for x in (-1, 0, 1)}


@settings(max_examples=15)
@given(st.integers(1, 130), st.integers(1, 130))
def test_any_input_size(height, width):
    outputs = build_backbone(tiny_config()).eval()(torch.zeros(1, 3, height, width))
    shapes = {f"p{level}": (1, 32, -(-height // 2**level), -(-width // 2**level)) for level in (2, 3, 4)}
    assert {name: value.shape for name, value in outputs.items()} == shapes


def test_group_norm_is_where_the_method_puts_it():
    def norms(module):
        return {type(m).__name__ for m in module.modules() if "Norm" in type(m).__name__ and not list(m.children())}

    with torch.device("meta"):
        usual, all_gn = (build_backbone(load_config(f"DOTA/efpn_X_101_32x8d{end}.yaml")) for end in ("", "_gn"))
    assert norms(usual.bottom_up) == {"FrozenBatchNorm2d"}
    assert norms(usual.laterals) == norms(usual.outputs) == {"FastGroupNorm"}
    assert norms(all_gn) == {"FastGroupNorm", "GroupNorm"}
    assert all(parameter.requires_grad for parameter in all_gn.parameters())
    assert not hasattr(usual.bottom_up, "res5")


def test_resnext_groups_without_their_width_are_refused():
    with pytest.raises(UserError, match="WIDTH_PER_GROUP 8"):
        build_backbone(load_config("Base-EFPN.yaml", ["MODEL.RESNETS.WIDTH_PER_GROUP", 64]))


LEVELS = ["p2", "p3", "p4"]
MASK_RCNN = {
    "MASK_ON": True,
    "RPN.IN_FEATURES": LEVELS,
    "ROI_HEADS.NAME": "StandardROIHeads",
    "ROI_HEADS.IN_FEATURES": LEVELS,
    "ROI_HEADS.BATCH_SIZE_PER_IMAGE": 16,
    "ROI_BOX_HEAD.NAME": "FastRCNNConvFCHead",
    "ROI_BOX_HEAD.NUM_FC": 1,
}
RETINANET = {"META_ARCHITECTURE": "RetinaNet", "RETINANET.IN_FEATURES": LEVELS}


@pytest.mark.parametrize(("keys", "loss"), [(MASK_RCNN, "loss_mask"), (RETINANET, "loss_cls")])
def test_backbone_trains_inside_a_plain_detectron2_model(keys, loss):
    cfg = get_cfg()
    add_efpn_config(cfg)
    common = {"DEVICE": "cpu", "BACKBONE.NAME": "build_efpn_backbone", "RESNETS.DEPTH": 18, "EFPN.OUT_CHANNELS": 32}
    cfg.merge_from_list([part for key, value in (common | keys).items() for part in (f"MODEL.{key}", value)])
    torch.manual_seed(0)
    model, item = build_model(cfg), sample((70, 90), [[10, 10, 50, 45]])
    item["instances"].gt_masks = PolygonMasks([[np.array([10, 10, 50, 10, 50, 45], float)]])
    trainable = [parameter for parameter in model.backbone.parameters() if parameter.requires_grad]
    before = [parameter.clone() for parameter in trainable]
    with EventStorage():
        losses = model([item])
    sum(losses.values()).backward()
    torch.optim.Adam(model.parameters()).step()
    assert 0 < losses[loss] < 1e3
    assert all(parameter.grad is not None for parameter in trainable)
    assert np.mean([not old.equal(new) for old, new in zip(before, trainable)]) > 0.9
