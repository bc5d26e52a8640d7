"""Our fast heads against Detectron2's own."""

import copy
from unittest.mock import patch

import pytest
import torch
from detectron2.layers import FrozenBatchNorm2d, ShapeSpec
from detectron2.modeling import StandardROIHeads, build_model, build_proposal_generator, build_roi_heads
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.proposal_generator.proposal_utils import find_top_rpn_proposals
from detectron2.structures import Boxes, ImageList, Instances, pairwise_iou
from detectron2.utils.events import EventStorage
from hypothesis import given, settings
from hypothesis import strategies as st
from support import GUIDED, ONE_BOX_HEAD, random_boxes, sample, targets, tiny_config, true_boxes

from efpn_d2.modeling import matching
from efpn_d2.modeling.build import build_fast_model
from efpn_d2.modeling.examples import draw_examples
from efpn_d2.modeling.fast.folding import fold_batch_norms
from efpn_d2.modeling.fast.fusion import fuse_for_inference
from efpn_d2.modeling.fast.pooler import AlignedPooler
from efpn_d2.modeling.hardware import autocast, pick_dtype
from efpn_d2.modeling.matching import IGNORED, TrueBoxes, match
from efpn_d2.modeling.proposals import Candidates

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
def test_matching_a_batch_in_parts_equals_matching_all_pairs_of_each_image(seed, count):
    boxes = [tensor(random_boxes(number, 200, 10, 60, seed + number)) for number in (count, 0, 7)]
    candidates = tensor(random_boxes(3 * 800, 200, 10, 60, seed + 1)).reshape(3, 800, 4)
    matcher, truth = Matcher([0.3, 0.6], [0, -1, 1]), TrueBoxes.of([targets((200, 200), own) for own in boxes])
    with pytest.MonkeyPatch.context() as patching:
        patching.setattr(matching, "_PAIRS_AT_ONCE", 5000)
        ours = match(candidates, truth, matcher)
    for image, own in enumerate(boxes):
        index, labels = matcher(pairwise_iou(Boxes(own), Boxes(candidates[image])))
        assert ours.labels[image].tolist() == labels.tolist()
        assert truth.boxes[ours.box_index[image, labels != 0]].equal(own[index[labels != 0]])


def test_a_tiny_box_claims_one_anchor_and_a_stray_box_none():
    anchors = tensor([[x, 0, x + 32, 32] for x in range(0, 40, 4)])
    boxes = tensor([[26, 14, 30, 18], [500, 500, 510, 510]])
    matches = match(anchors[None], true_boxes(boxes), Matcher([0.3, 0.7], [0, -1, 1], allow_low_quality_matches=True))
    assert anchors[matches.labels[0] == 1].tolist() == [[12, 0, 44, 32]]


def test_ignored_regions_are_not_background_but_objects_in_them_count():
    candidates = tensor([[0, 0, 10, 10], [20, 20, 30, 30], [48, 0, 58, 10], [70, 70, 80, 80]])
    matches = match(candidates[None], true_boxes(candidates[1:2], [[0, 0, 50, 50]]), Matcher([0.5], [0, 1]))
    assert matches.labels.tolist() == [[-1, 1, 0, 0]]


@pytest.mark.parametrize("settings", [{}, GUIDED])
@pytest.mark.parametrize("objects", [[], [[80, 60, 110, 90]]])
def test_neither_stage_samples_an_ignored_region(settings, objects):
    model, region = build_model(tiny_config(settings=settings)), [0, 0, 60, 96]
    truth = targets((96, 128), [region, *objects], [IGNORED] + [0] * len(objects))
    boxes = tensor(random_boxes(300, 96, 4, 20))
    drawn = model.proposal_generator.sample(boxes[None], TrueBoxes.of([truth])).anchors
    proposals = Instances((96, 128), proposal_boxes=Boxes(boxes), objectness_logits=torch.zeros(300))
    with EventStorage():
        (rois,) = model.roi_heads.label_and_sample_proposals([proposals], [truth])
    for sampled in (drawn, rois.proposal_boxes.tensor):
        assert len(sampled) > 30
        assert (sampled[:, 2] > 60).all()


def test_examples_are_drawn_evenly_and_within_each_images_quota():
    torch.manual_seed(0)
    labels = torch.tensor([[1] * 10 + [0] * 20 + [-1] * 10, [1] + [0] * 39, [0] * 3 + [-1] * 37])
    favoured = (torch.arange(40) >= 20).expand(3, -1)
    chance = torch.zeros(3, 40)
    for _ in range(2000):
        chance[draw_examples(labels, 12, 1 / 3, favoured)] += 1 / 2000
    # The first image: 4 objects, 4 of its 10 favoured, and 4 of the other 16. The second: 1, 5 of 20, and 6 of 34.
    first = [0.4] * 10 + [4 / 16] * 10 + [0.4 + 0.6 * 4 / 16] * 10 + [0] * 10
    second = [1] + [6 / 34] * 19 + [0.25 + 0.75 * 6 / 34] * 20
    torch.testing.assert_close(chance, torch.tensor([first, second, [1] * 3 + [0] * 37]), atol=0.05, rtol=0)
    assert chance.sum(dim=1).tolist() == pytest.approx([12, 12, 3], abs=0.01)


def test_a_batch_of_rois_gets_the_labels_that_the_stock_heads_give():
    keys = {"MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 10**4}  # no random sampling
    heads = build_roi_heads(tiny_config(settings=keys), SHAPES)
    truth = [targets((96, 96), random_boxes(n, 96, 15, 40, n), torch.arange(n) % 3) for n in (4, 0, 9)]
    boxes = [tensor(random_boxes(count, 96, 15, 40, count)) for count in (200, 30, 90)]
    proposals = [Instances((96, 96), proposal_boxes=Boxes(own), objectness_logits=own[:, 0]) for own in boxes]

    def labelled(rois):
        rows = torch.cat([rois.proposal_boxes.tensor, rois.gt_classes[:, None]], dim=1)
        if rois.has("gt_boxes"):
            rows = torch.cat([rows, rois.gt_boxes.tensor * (rois.gt_classes < heads.num_classes)[:, None]], dim=1)
        return sorted(rows.tolist())

    with EventStorage():
        ours = heads.label_and_sample_proposals(proposals, truth)
        stock = StandardROIHeads.label_and_sample_proposals(heads, proposals, truth)
    assert list(map(labelled, ours)) == list(map(labelled, stock))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("threshold", [0.01, 0.7], ids=["few outlast NMS", "most do"])
def test_suppressing_the_best_first_gives_the_stock_rpns_proposals(training, threshold):
    keys = {"MODEL.RPN.NMS_THRESH": threshold, "MODEL.AERIAL_HEADS.CROWD_OBJECTNESS": 1}
    keys |= {f"MODEL.RPN.POST_NMS_TOPK_{mode}": 20 for mode in ("TRAIN", "TEST")}
    rpn = build_proposal_generator(tiny_config(settings=keys), SHAPES).train(training)
    torch.manual_seed(0)
    anchors = tensor(random_boxes(2 * 3 * 100, 128, 20, 60)).reshape(3, 2, 100, 4) - 10
    logits, sizes = torch.randn(3, 2, 100), [(96, 128), (70, 50)]
    ours = rpn.choose([Candidates(boxes, own, torch.zeros_like(boxes)) for boxes, own in zip(anchors, logits)], sizes)
    stock = find_top_rpn_proposals(list(anchors), list(logits), sizes, threshold, 100, 20, 0, training)
    torch.testing.assert_close(*([own.proposal_boxes.tensor for own in found] for found in (ours, stock)))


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
