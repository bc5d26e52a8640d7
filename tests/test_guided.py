import math

import pytest
import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling import build_model, build_proposal_generator
from detectron2.structures import ImageList
from detectron2.utils.events import EventStorage
from support import GUIDED, sample, tiny_config, true_boxes
from torchvision.ops import deform_conv2d

from efpn_d2.modeling.guided.targets import assign_levels, bounded_iou_loss, location_targets
from efpn_d2.modeling.proposals import Candidates

BASES = torch.tensor([32.0, 64, 128])
SHAPES = {f"p{level}": ShapeSpec(channels=8, stride=2**level) for level in (2, 3, 4)}


def locations(boxes, ignored=()):
    """The targets of a 128 px image, as {(y, x): value} for each level."""
    boxes, ignored = (torch.tensor(part, dtype=torch.float32).reshape(-1, 4) for part in (boxes, ignored))
    grids = [(32, 32), (16, 16), (8, 8)]
    flat = location_targets(
        boxes, ignored, grids=grids, strides=[4, 8, 16], base_sizes=BASES, center_ratio=0.2, ignore_ratio=0.5
    )
    maps = [part.view(grid) for part, grid in zip(flat.split([1024, 256, 64]), grids)]
    return [{(y, x): int(level[y, x]) for y, x in level.nonzero().tolist()} for level in maps]


def block(rows, columns, value):
    return {(y, x): value for y in rows for x in columns}


def test_a_box_belongs_to_the_level_nearest_its_size():
    sides = torch.tensor([4.0, 45, 46, 90, 91, 2000])  # the boundaries are 32√2 and 64√2
    assert assign_levels(torch.stack([0 * sides, 0 * sides, sides, sides], 1), BASES).tolist() == [0, 0, 1, 1, 2, 2]


def test_location_targets_of_one_box():
    # Its central fifth is x 36-44, y 45-51; its central half is x 30-50, y 40.5-55.5.
    fine, middle, coarse = locations([[20, 33, 60, 63]])
    assert fine == block(range(10, 14), range(7, 13), -1) | block([11, 12], [9, 10], 1)
    assert middle == block([5, 6], [4, 5], -1)
    assert coarse == {}


def test_a_4_px_box_has_a_positive_cell_even_in_an_ignored_region():
    assert locations([[13, 5, 17, 9]], [[0, 0, 24, 8]])[0] == block([0, 1], range(6), -1) | {(1, 3): 1}


def test_bounded_iou_loss_by_hand():
    # Half the width falls 0.5 short: 0.5 - β/2. A tenth too tall falls 1/11 short: (1/11)² / 2β.
    loss = bounded_iou_loss(torch.tensor([[10.0, 22]]).log(), torch.tensor([[20.0, 20]]).log())
    assert float(loss) == pytest.approx(0.4 + (1 / 11) ** 2 / 0.4)


def test_cells_are_matched_by_their_best_sample_shape():
    rpn = build_proposal_generator(tiny_config(settings=GUIDED | {"MODEL.RPN.IOU_THRESHOLDS": [0.3, 0.77]}), SHAPES)
    shapes = torch.cat([level.tensor for level in rpn.anchor_generator([torch.zeros(1, 8, n, n) for n in (16, 8, 4)])])
    # A 32 px square on cell (8, 8). One cell aside, the 32 px sample gives 28/36; diagonally, 784/1264.
    _, cells, boxes = rpn.shape_matches(shapes, true_boxes([[18, 18, 50, 50]]))
    assert [divmod(cell, 16) for cell in cells.tolist()] == [(7, 8), (8, 7), (8, 8), (8, 9), (9, 8)]
    assert boxes.unique(dim=0).tolist() == [[18, 18, 50, 50]]


def test_clustered_anchors_can_supply_the_base_sizes():
    keys = {
        "MODEL.GUIDED_ANCHORING.SHAPES_FROM_ANCHORS": True,
        "MODEL.ANCHOR_GENERATOR.SIZES": [[4, 9], [20, 45], [50, 200]],
    }
    assert build_proposal_generator(tiny_config(settings=GUIDED | keys), SHAPES).base_sizes.tolist() == [6, 30, 100]


def test_the_sparse_path_equals_a_dense_deformable_convolution():
    torch.manual_seed(0)
    rpn = build_proposal_generator(
        tiny_config(settings=GUIDED | {"MODEL.AERIAL_HEADS.MIN_OBJECTNESS": 0}), SHAPES
    ).eval()
    head = rpn.rpn_head.requires_grad_(False)
    for parameter in head.parameters():
        parameter.normal_(std=0.15)
    head.offsets.weight.normal_(std=4)
    head.adaption.weight[0].abs_()  # one channel that is never zero, so that no scores tie
    rpn.location_threshold, rpn.pre_nms_topk[False] = 0.5, 504
    features = {name: torch.randn(2, 8, 64 // s.stride, 96 // s.stride) for name, s in SHAPES.items()}
    proposals, _ = rpn(ImageList(None, [(64, 96)] * 2), features)

    for image in range(2):
        dense = []
        for name, shape in SHAPES.items():
            hidden = head.conv(features[name][image, None])
            guidance = head.location_and_shape(hidden[0].permute(1, 2, 0))
            offsets = head.offsets(guidance[..., 1:]).unflatten(2, (9, 4, 2)).permute(3, 2, 4, 0, 1).flatten(0, 2)
            kernel = head.adaption.weight.view(8, 3, 3, 8).permute(0, 3, 1, 2)
            adapted = deform_conv2d(hidden, offsets[None], kernel, padding=1).relu()
            outputs = head.objectness_and_deltas(adapted[0].permute(1, 2, 0))
            passes = guidance[..., 0] >= 0
            centres = (passes.nonzero().flip(1) + 0.5) * shape.stride
            halves = 8 * shape.stride * guidance[passes][:, 1:].exp() / 2
            dense.append(
                (torch.cat([centres - halves, centres + halves], 1), outputs[passes][:, 0], outputs[passes][:, 1:])
            )
        assert 20 < sum(len(level[0]) for level in dense) < 480  # of 504 cells
        (expected,) = rpn.choose([Candidates(*(part[None] for part in level)) for level in dense], [(64, 96)])
        torch.testing.assert_close(proposals[image].objectness_logits, expected.objectness_logits, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(
            proposals[image].proposal_boxes.tensor, expected.proposal_boxes.tensor, atol=1e-2, rtol=1e-4
        )


def test_a_blank_tile_where_no_cell_passes():
    model = build_model(tiny_config(settings=GUIDED))
    model.proposal_generator.rpn_head.location_and_shape.bias.data[0] = -20
    blank = sample((64, 64), []) | {"image": torch.zeros(3, 64, 64)}
    with EventStorage():
        sum(model([blank]).values()).backward()
    assert all(parameter.grad is not None and parameter.grad.isfinite().all() for parameter in model.parameters())
    assert len(model.eval()([blank])[0]["instances"]) == 0


def test_it_learns_a_box_on_a_stock_fpn():
    levels = ["p2", "p3", "p4", "p5", "p6"]
    stages = ["res2", "res3", "res4", "res5"]
    fpn = {
        "MODEL.BACKBONE.NAME": "build_resnet_fpn_backbone",
        "MODEL.RESNETS.OUT_FEATURES": stages,
        "MODEL.FPN.IN_FEATURES": stages,
        "MODEL.FPN.OUT_CHANNELS": 32,
        "MODEL.RPN.IN_FEATURES": levels,
    }
    torch.manual_seed(0)
    model, item = build_model(tiny_config(settings=GUIDED | fpn)), sample((96, 96), [[20, 40, 70, 60]])
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    history = []
    for _ in range(30):
        with EventStorage():
            losses = model([item])
        optimizer.zero_grad()
        sum(losses.values()).backward()
        optimizer.step()
        history.append({name: loss.item() for name, loss in losses.items()})
    for name in ("loss_location", "loss_shape", "loss_rpn_cls"):
        assert math.isfinite(history[0][name]) and history[-1][name] < history[0][name] / 2
