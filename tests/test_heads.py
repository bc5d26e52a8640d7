"""Our fast heads against Detectron2's own."""

import copy
from unittest.mock import patch

import pytest
import torch
from detectron2.layers import FrozenBatchNorm2d, ShapeSpec
from detectron2.modeling import build_model, build_proposal_generator, build_roi_heads
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.poolers import ROIPooler
from detectron2.structures import Boxes, ImageList, Instances, pairwise_iou
from detectron2.utils.events import EventStorage
from hypothesis import given, settings
from hypothesis import strategies as st
from support import GUIDED, ONE_BOX_HEAD, random_boxes, sample, targets, tiny_config

from efpn_d2.modeling import matching
from efpn_d2.modeling.build import build_fast_model
from efpn_d2.modeling.fast.folding import fold_batch_norms
from efpn_d2.modeling.fast.fusion import fuse_for_inference
from efpn_d2.modeling.fast.pooler import AlignedPooler
from efpn_d2.modeling.hardware import autocast, pick_dtype
from efpn_d2.modeling.matching import IGNORED, match

NONE = torch.zeros(0, 4)
SHAPES = {f"p{level}": ShapeSpec(channels=8, stride=2**level) for level in (2, 3, 4)}


def tensor(boxes):
    return torch.as_tensor(boxes, dtype=torch.float32)


def pyramid(images=2):
    torch.manual_seed(0)
    return {
        name: torch.randn(images, 8, 96 // s.stride, 128 // s.stride, requires_grad=True) for name, s in SHAPES.items()
    }


@settings(max_examples=20)
@given(st.integers(0, 999), st.integers(1, 60))
def test_matching_in_parts_equals_matching_all_pairs(seed, count):
    boxes, candidates = tensor(random_boxes(count, 200, 10, 60, seed)), tensor(random_boxes(800, 200, 10, 60, seed + 1))
    matcher = Matcher([0.3, 0.6], [0, -1, 1])
    index, labels = matcher(pairwise_iou(Boxes(boxes), Boxes(candidates)))
    with pytest.MonkeyPatch.context() as patching:
        patching.setattr(matching, "_PAIRS_AT_ONCE", 500)
        ours = match(candidates, boxes, NONE, matcher)
    assert ours.labels.tolist() == labels.tolist()
    assert ours.box_index[labels != 0].equal(index[labels != 0])


def test_a_tiny_box_claims_one_anchor_and_a_stray_box_none():
    anchors = tensor([[x, 0, x + 32, 32] for x in range(0, 40, 4)])
    boxes = tensor([[26, 14, 30, 18], [500, 500, 510, 510]])
    matches = match(anchors, boxes, NONE, Matcher([0.3, 0.7], [0, -1, 1], allow_low_quality_matches=True))
    assert anchors[matches.labels == 1].tolist() == [[12, 0, 44, 32]]


def test_ignored_regions_are_not_background_but_objects_in_them_count():
    candidates = tensor([[0, 0, 10, 10], [20, 20, 30, 30], [48, 0, 58, 10], [70, 70, 80, 80]])
    matches = match(candidates, candidates[1:2], tensor([[0, 0, 50, 50]]), Matcher([0.5], [0, 1]))
    assert matches.labels.tolist() == [-1, 1, 0, 0]


@pytest.mark.parametrize("settings", [{}, GUIDED])
@pytest.mark.parametrize("objects", [[], [[80, 60, 110, 90]]])
def test_neither_stage_samples_an_ignored_region(settings, objects):
    model, region = build_model(tiny_config(settings=settings)), [0, 0, 60, 96]
    truth = targets((96, 128), [region, *objects], [IGNORED] + [0] * len(objects))
    boxes = tensor(random_boxes(300, 96, 4, 20))
    drawn = model.proposal_generator.sample([boxes], [truth]).anchors
    proposals = Instances((96, 128), proposal_boxes=Boxes(boxes), objectness_logits=torch.zeros(300))
    with EventStorage():
        (rois,) = model.roi_heads.label_and_sample_proposals([proposals], [truth])
    for sampled in (drawn, rois.proposal_boxes.tensor):
        assert len(sampled) > 30
        assert (sampled[:, 2] > 60).all()


def test_rpn_gives_the_stock_rpns_proposals_losses_and_gradients():
    everything = {"MODEL.RPN.BATCH_SIZE_PER_IMAGE": 10**6}  # no random sampling
    ours = build_proposal_generator(tiny_config(settings=everything), SHAPES)
    stock = build_proposal_generator(
        tiny_config(settings=everything | {"MODEL.PROPOSAL_GENERATOR.NAME": "RPN"}), SHAPES
    )
    stock.load_state_dict(ours.state_dict())
    truth = [targets((96, 128), [[10, 12, 43, 43], [60, 20, 124, 86]]), targets((96, 128), [])]
    results = []
    for rpn in (ours, stock):
        features = pyramid()
        with EventStorage():
            proposals, losses = rpn(ImageList(None, [(96, 128)] * 2), features, truth)
        (1e6 * sum(losses.values())).backward()
        gradients = [value.grad for value in (*features.values(), *rpn.parameters())]
        results.append(([part.proposal_boxes.tensor for part in proposals], losses, gradients))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


def test_half_the_background_anchors_are_among_those_rated_highest():
    def share_in_the_top(hard):
        keys = {"MODEL.AERIAL_HEADS.HARD_NEGATIVES": hard, "MODEL.RPN.BATCH_SIZE_PER_IMAGE": 32}
        rpn, features = build_proposal_generator(tiny_config(settings=keys), SHAPES), pyramid(1)
        everywhere = torch.cat([level.flatten() for level in rpn.rpn_head(list(features.values()))[0]])
        with EventStorage(), patch.object(rpn, "sampled_losses") as losses:
            rpn(ImageList(None, [(96, 128)]), features, [targets((96, 128), [])])
        return (losses.call_args.args[1] >= everywhere.topk(128).values[-1] - 1e-7).float().mean()

    assert 0.5 <= share_in_the_top(True) < 0.7 and share_in_the_top(False) < 0.2


@pytest.mark.parametrize("refine", [True, False])
def test_a_score_is_the_geometric_mean_of_the_heads_and_the_objectness(refine):
    proposal = Instances((96, 128), proposal_boxes=Boxes(tensor([[9, 9, 50, 40]])), objectness_logits=torch.zeros(1))
    keys = {"MODEL.AERIAL_HEADS.REFINE": refine, "MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.0}
    features, scores = pyramid(1), []
    for share in (0.0, 0.25):
        torch.manual_seed(0)
        cfg = tiny_config(settings=keys | {"MODEL.AERIAL_HEADS.OBJECTNESS_SHARE_TEST": share})
        scores.append(build_roi_heads(cfg, SHAPES).eval()(None, features, [proposal])[0][0].scores)
    torch.testing.assert_close(scores[1], scores[0] ** 0.75 * 0.5**0.25)


def test_an_upright_model_never_turns_a_box():
    heads = build_roi_heads(tiny_config(), SHAPES).eval()
    for layer in (heads.refining_head.guess_deltas, heads.refining_head.refining_deltas):
        layer.bias.data.fill_(2.0)
    boxes = tensor(random_boxes(20, 96, 8, 40))
    polygons = heads.refine(pyramid(1), [Boxes(boxes)], torch.zeros(20), 0.0).polygons
    assert (polygons[:, 1] - polygons[:, 0]).abs().amin(dim=1).max() < 1e-3
    assert (polygons.amin(dim=1) - boxes[:, :2]).abs().max() > 1


def test_pooler_equals_roi_align_in_value_and_gradient():
    beyond = [[-30, -20, 40, 50], [100, 70, 160, 130], [5, 5, 5.5, 5.5]]
    boxes = [Boxes(tensor(random_boxes(40, 96, 2, 90))), Boxes(tensor(beyond))]
    ours = AlignedPooler(output_size=7, strides=[4, 8, 16], sampling_ratio=2, canonical_size=64)
    stock = ROIPooler(7, [1 / 4, 1 / 8, 1 / 16], 2, "ROIAlignV2", canonical_box_size=64)
    results = []
    for pooler in (ours, stock):
        levels = list(pyramid().values())
        pooled = pooler(levels, boxes)
        results.append((pooled, torch.autograd.grad(pooled.square().sum(), levels)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


def test_folding_frozen_norms_changes_neither_features_nor_gradients_nor_names():
    torch.manual_seed(0)
    plain = build_model(tiny_config(settings={"MODEL.RESNETS.NORM": "FrozenBN"})).backbone.bottom_up.double()
    for norm in (module for module in plain.modules() if isinstance(module, FrozenBatchNorm2d)):
        for buffer in norm.buffers():
            buffer.uniform_(0.5, 1)
    folded = copy.deepcopy(plain)
    fold_batch_norms(folded)
    x = torch.randn(1, 3, 40, 40).double()
    outputs = [trunk(x)["res4"] for trunk in (plain, folded)]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sum(), list(t.parameters())) for y, t in zip(outputs, (plain, folded)))
    )
    assert list(plain.state_dict()) == list(folded.state_dict())


@pytest.mark.parametrize("onednn", [True, False])
@pytest.mark.parametrize(("depth", "norm"), [(18, "BN"), (50, "FrozenBN"), (18, "GN")])
def test_the_fused_copy_gives_the_same_features(depth, norm, onednn, monkeypatch):
    if not onednn:  # the path that a GPU takes
        monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    torch.manual_seed(0)
    keys = {"MODEL.RESNETS.DEPTH": depth, "MODEL.RESNETS.NORM": norm, "MODEL.RESNETS.STEM_OUT_CHANNELS": 64}
    plain = build_model(tiny_config(settings=keys)).backbone.eval()
    for value in (value for value in plain.state_dict().values() if value.ndim == 1):
        value.uniform_(0.3, 0.8)
    x = torch.randn(2, 3, 75, 52)
    with torch.no_grad():
        torch.testing.assert_close(fuse_for_inference(plain, torch.float32)(x), plain(x), rtol=1e-3, atol=1e-3)


def test_fusing_leaves_the_original_to_go_on_training():
    model = build_fast_model(tiny_config())
    before = {name: value.clone() for name, value in model.state_dict().items()}
    fuse_for_inference(model, torch.bfloat16)
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert model.training and all(weight.requires_grad for weight in model.parameters())


CASES = {
    "no objects": ((64, 64), []),
    "4 px objects": ((64, 64), random_boxes(5, 64, 4, 4)),
    "3,000 objects": ((512, 512), random_boxes(3000, 512, 4, 20)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("settings", [{}, GUIDED | ONE_BOX_HEAD], ids=["rpn", "guided"])
@pytest.mark.parametrize("case", CASES)
def test_every_parameter_gets_a_finite_gradient(case, settings, dtype):
    model = build_fast_model(tiny_config(settings=settings))
    with EventStorage(), autocast(model.device, dtype):
        losses = model([sample(*CASES[case])] * 2)
    sum(losses.values()).backward()
    assert all(loss.dtype == torch.float32 for loss in losses.values())
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters())
    assert (losses["loss_rpn_loc"] > 0) == (case != "no objects")


def test_boxes_stay_in_fp32_under_mixed_precision():
    model = build_fast_model(tiny_config(settings={"MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.0})).eval()
    with torch.no_grad(), autocast(model.device, torch.bfloat16):
        found = model([sample((64, 600), [])])[0]["instances"]
    for values in (found.pred_boxes.tensor, found.scores):
        assert (values != values.bfloat16().float()).float().mean() > 0.5


def test_a_cpu_without_native_bf16_stays_in_fp32(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    assert pick_dtype("auto", torch.device("cpu")) == torch.float32
