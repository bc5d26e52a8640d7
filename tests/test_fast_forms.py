"""Each faster form of a layer or a search against the plain one, from PyTorch, Detectron2 or SciPy."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from detectron2.layers import Conv2d, FrozenBatchNorm2d, get_norm
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.backbone.resnet import BasicStem
from detectron2.modeling.matcher import Matcher
from detectron2.structures import Boxes
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from support import random_boxes, true_boxes
from torch import nn

from efpn_d2.core.groups import linked_groups
from efpn_d2.engine.exporting.byte_layers import BlockConv2d, PatchStem, SampledGroupNorm
from efpn_d2.images import clouds
from efpn_d2.images.bands import channel_order
from efpn_d2.modeling.anchor_grid import AnchorGrid
from efpn_d2.modeling.fast import winograd
from efpn_d2.modeling.fast.cells import weighted_rows
from efpn_d2.modeling.fast.convolution import use_fast_convolutions
from efpn_d2.modeling.fast.folding import fold_batch_norms
from efpn_d2.modeling.fast.fusion import fuse_for_inference
from efpn_d2.modeling.fast.group_norm import group_norm
from efpn_d2.modeling.fast.stem import pool_after_relu
from efpn_d2.modeling.matching import match

SEEDS = st.integers(0, 9999)


def shaken(module):
    torch.manual_seed(0)
    for value in module.state_dict().values():
        value.uniform_(*((0.5, 1.5) if value.ndim == 1 else (-0.2, 0.2)))
    return module


@settings(max_examples=40)
@given(SEEDS, st.integers(0, 40), st.sampled_from([0.0, 0.5]), st.sampled_from([(1, 8), (4, 60), (40, 300)]))
def test_matching_on_the_grid_equals_matching_by_search(seed, count, offset, sides):
    sizes, ratios = [[7, 20], [33, 50], [70, 150]], [[0.4, 1, 2.2]]
    generator = DefaultAnchorGenerator(sizes=sizes, aspect_ratios=ratios, strides=[4, 8, 16], offset=offset)
    levels = [torch.zeros(1, 1, 96 // stride, 160 // stride) for stride in (4, 8, 16)]
    anchors = Boxes.cat(generator(levels)).tensor
    boxes, ignored = (torch.tensor(random_boxes(n, 330, *sides, seed + n)).float() - 80 for n in (count, 3))
    matcher = Matcher([0.3, 0.6], [0, -1, 1], allow_low_quality_matches=True)
    truth, batch = true_boxes(boxes, ignored), anchors[None]
    expected, found = (match(batch, truth, matcher, grid) for grid in (None, AnchorGrid(generator, levels)))
    assert found.labels.equal(expected.labels)
    assert found.box_index[found.labels == 1].equal(expected.box_index[found.labels == 1])


@given(st.integers(1, 9), st.integers(1, 9), st.sampled_from([torch.float32, torch.bfloat16]))
def test_pooling_after_relu(height, width, dtype):
    x = torch.randn(2, 3, height, width).to(dtype, memory_format=torch.channels_last).relu()
    assert pool_after_relu(x).equal(F.max_pool2d(x, 3, 2, 1))


@settings(max_examples=30)
@given(SEEDS, st.integers(1, 3), st.integers(1, 14), st.integers(1, 14), st.integers(1, 3), st.booleans())
def test_winograd_convolution_and_its_gradients(seed, count, height, width, dilation, channels_last):
    torch.manual_seed(seed)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    shapes = (count, 5, height, width), (7, 5, 3, 3)
    x, kernel = (torch.randn(shape).contiguous(memory_format=layout).requires_grad_() for shape in shapes)
    bias, outward = torch.randn(7, requires_grad=True), torch.randn(count, 7, height, width)
    outputs = winograd.convolve(x, kernel, bias, dilation), F.conv2d(x, kernel, bias, 1, dilation, dilation)
    torch.testing.assert_close(*outputs, atol=3e-4, rtol=1e-4)
    gradients = (torch.autograd.grad(y, [x, kernel, bias], outward) for y in outputs)
    torch.testing.assert_close(*gradients, atol=2e-3, rtol=1e-4)


@pytest.mark.parametrize(
    ("geometry", "suits"),
    [
        ({"padding": 1}, True),
        ({"padding": 2, "dilation": 2}, True),
        ({"padding": 0}, False),
        ({"padding": 1, "stride": 2}, False),
        ({"padding": 1, "groups": 2}, False),
        ({"padding": (1, 2), "dilation": (1, 2)}, False),
    ],
)
@pytest.mark.parametrize("norm", ["", "GN", "FrozenBN"])
def test_a_layer_gives_the_same_in_every_fast_form(geometry, suits, norm, monkeypatch):
    calls, convolve = [], winograd.convolve
    monkeypatch.setattr(winograd, "_SUITS_CPU", True)
    monkeypatch.setattr(winograd, "convolve", lambda *arguments: calls.append(1) or convolve(*arguments))
    model = nn.Sequential(shaken(Conv2d(64, 64, 3, norm=get_norm(norm, 64), activation=F.relu_, **geometry)))
    x = torch.randn(1, 64, 23, 26)
    expected = model(x)
    fold_batch_norms(model)
    use_fast_convolutions(model)
    for form in (model, fuse_for_inference(model, torch.float32)):
        torch.testing.assert_close(form(x), expected, atol=1e-3, rtol=1e-4)
    assert len(calls) == 2 * suits
    with torch.autocast("cpu", torch.bfloat16):
        model(x)
    assert len(calls) == 2 * suits


def test_the_gradient_of_weighted_rows():
    table, rows, weights = torch.randn(50, 6, requires_grad=True), torch.randint(45, (30, 4)).int(), torch.rand(30, 4)
    outward = torch.randn(30, 6)
    plain = (table[rows] * weights[:, :, None]).sum(dim=1)
    gradients = (torch.autograd.grad(sums, table, outward) for sums in (weighted_rows(table, rows, weights), plain))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(("form", "shape"), [("of_rows", (5, 48)), ("of_channels_last", (2, 48, 5, 7))])
def test_group_norm_and_its_gradients(form, shape):
    norm, x, outward = shaken(group_norm(48)), (torch.randn(shape) * 3 + 2).requires_grad_(), torch.randn(shape)
    outputs = getattr(norm, form)(x), F.group_norm(x, 3, norm.weight, norm.bias)
    torch.testing.assert_close(*outputs, atol=1e-5, rtol=1e-4)
    gradients = (torch.autograd.grad(y, [x, *norm.parameters()], outward) for y in outputs)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_group_norm_keeps_a_maps_type_and_layout():
    y = group_norm(32).of_channels_last(torch.randn(2, 32, 4, 5).to(torch.bfloat16, memory_format=torch.channels_last))
    assert y.dtype == torch.bfloat16 and y.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(("side", "tolerance"), [(16, 1e-4), (120, 0.1)])
def test_sampled_group_norm_is_exact_on_small_maps_and_near_on_large(side, tolerance):
    norm = shaken(group_norm(32))
    x = torch.randn(1, 32, side, side) + torch.linspace(0, 3, side)[:, None] + torch.linspace(0, 3, side)
    torch.testing.assert_close(SampledGroupNorm(norm)(x), norm(x), atol=tolerance, rtol=0)


@pytest.mark.parametrize("bands", [3, 5])
def test_the_stem_on_patches(bands):
    stem, order, std = shaken(BasicStem(bands, 8, "FrozenBN")), channel_order(bands, "BGR"), torch.rand(bands, 1, 1) + 1
    pixels = torch.randn(1, 16, 24, bands)
    expected = stem(pixels.permute(0, 3, 1, 2)[:, order] / std)
    torch.testing.assert_close(PatchStem(stem, order, std)(pixels), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("groups", "stride"), [(8, 1), (4, 2)])
def test_narrow_groups_as_blocks(groups, stride):
    layer = shaken(Conv2d(64, 64, 3, stride, 1, groups=groups, bias=False, norm=FrozenBatchNorm2d(64)))
    x = torch.randn(1, 64, 6, 7)
    assert BlockConv2d.suits(layer)
    torch.testing.assert_close(BlockConv2d(layer)(x), layer(x), atol=1e-4, rtol=1e-4)


@given(SEEDS, st.integers(0, 80))
def test_linked_groups_are_connected_components(seed, links):
    first, second = np.random.default_rng(seed).integers(60, size=(2, links))
    _, component = connected_components(coo_array((np.ones(links), (first, second)), shape=(60, 60)))
    assert linked_groups(60, first, second).tolist() == np.unique(component, return_index=True)[1][component].tolist()


@given(SEEDS, st.integers(3, 9))
def test_the_filters_for_clouds(seed, side):
    values = np.random.default_rng(seed).random((13, 20))
    assert (clouds._greatest_nearby(values, side) == ndimage.maximum_filter(values, side)).all()
    assert (clouds._opened(values, side) == ndimage.grey_opening(values, side)).all()
