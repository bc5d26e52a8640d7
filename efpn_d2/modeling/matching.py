"""Matching anchors or proposals ("candidates") to true boxes, pair by pair.

A whole batch is matched at once, and on a GPU the host waits a fixed number of times, however many boxes it holds.

A box of class IGNORED marks a region that is neither object nor background.
N: images.  A: candidates in each.  G: true boxes in all of them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from detectron2.modeling.matcher import Matcher
from detectron2.structures import Instances
from torch import Tensor

from efpn_d2.modeling.anchor_grid import AnchorGrid

IGNORED = -1
# A candidate with this share of its area in an ignored region is not background.
IGNORED_COVER = 0.3
_PAIRS_AT_ONCE = 1 << 22  # on a CPU, where they stay in cache
_PAIRS_ON_A_GPU = 1 << 28  # two bytes each: 3,000 boxes with every guided anchor of a 1024 px tile
_NEVER = -1e4  # a logit; -inf would give NaN gradients


class TrueBoxes(NamedTuple):
    """A batch's (G, 4) boxes, with the class and image of each, and how many each image has."""

    boxes: Tensor
    classes: Tensor
    image: Tensor
    counts: list[int]

    @staticmethod
    def of(targets: list[Instances]) -> "TrueBoxes":
        boxes = torch.cat([own.gt_boxes.tensor for own in targets])
        classes = torch.cat([own.gt_classes for own in targets])
        return TrueBoxes(boxes, classes, image_of_each(targets, boxes.device), list(map(len, targets)))


class Matches(NamedTuple):
    """For (N, A) candidates: a row of the `TrueBoxes`, their IoU, and a label of 1 (object), 0 (background) or -1.

    On an `AnchorGrid`, an IoU under the matcher's lowest threshold may be given as 0.
    """

    box_index: Tensor
    iou: Tensor
    labels: Tensor


def split_ignored(targets: Instances) -> tuple[Instances, Tensor]:
    """The objects, and the boxes of the ignored regions."""
    ignored = targets.gt_classes == IGNORED
    return targets[~ignored], targets.gt_boxes.tensor[ignored]


def image_of_each(per_image: list[Instances], device: torch.device) -> Tensor:
    """The index of its image, for each row of all these Instances."""
    counts = torch.tensor([len(own) for own in per_image])
    return torch.repeat_interleave(counts).to(device, non_blocking=True)


def without_classes(logits: Tensor, labelled: Tensor | None, image: Tensor) -> Tensor:
    """Take the classes that a RoI's dataset does not label out of its softmax, so that they get no gradient.

    This is for background, which may be an unlabelled object. A labelled one is known to be of no other class.
    `logits` are (RoIs, classes + 1) with the background last, and `labelled` is (images, classes).
    """
    if labelled is None:
        return logits
    return logits.masked_fill(~F.pad(labelled, (0, 1), value=True)[image], _NEVER)


@torch.no_grad()
def match(candidates: Tensor, truth: TrueBoxes, matcher: Matcher, grid: AnchorGrid | None = None) -> Matches:
    """Label (N, A, 4) candidates by the matcher's thresholds. For the anchors of a `grid`, that is far quicker.

    If it allows low-quality matches, each box also claims one candidate: the best that overlaps it, and
    the nearest among equals. Detectron2 claims every equal, even those with no overlap.
    """
    boxes, is_region, shape = truth.boxes, truth.classes == IGNORED, candidates.shape[:2]
    if grid:
        box, position = grid.pairs(boxes, matcher.thresholds[1], is_region, IGNORED_COVER)
    else:
        box, position = _touching(boxes.split(truth.counts), candidates)
    image, with_region = truth.image[box], is_region[box]
    candidate, count = image * shape[1] + position, shape.numel()  # numbered through the batch
    own_boxes, own_candidates = boxes[box], candidates[image, position]  # (pairs, 4) each
    shared, candidate_area = _shared_area(own_boxes, own_candidates), _area(own_candidates)

    iou = (shared / (candidate_area + _area(own_boxes) - shared)).masked_fill_(with_region, 0)
    best_iou = _reduced(iou, candidate, count, "amax")
    box_index = _reduced(box.masked_fill(iou != best_iou[candidate], len(boxes)), candidate, count, "amin")
    labels = torch.full_like(box_index, matcher.labels[0], dtype=torch.int8)
    for threshold, label in zip(matcher.thresholds[1:-1], matcher.labels[1:]):
        labels.masked_fill_(best_iou >= threshold, label)

    covers = with_region & (shared >= IGNORED_COVER * candidate_area)
    labels.masked_fill_((labels == 0) & (_reduced(covers.float(), candidate, count, "amax") > 0), -1)
    if matcher.allow_low_quality_matches:
        offset = own_boxes - own_candidates
        distance = (offset[:, :2] + offset[:, 2:]).square().sum(dim=1)
        claims = _claims(box, candidate, iou, distance, len(boxes))
        # Where two boxes claim one candidate, "amax" picks the same winner on every run.
        box_index.scatter_reduce_(0, candidate[claims], box[claims], "amax", include_self=False)
        labels.index_fill_(0, candidate[claims], 1)
    return Matches(box_index.view(shape), best_iou.view(shape), labels.view(shape))


def _claims(box: Tensor, candidate: Tensor, iou: Tensor, distance: Tensor, boxes: int) -> Tensor:
    """The pair that each box claims, if it overlaps anything: the best, then the nearest, then the first."""
    running = iou >= (_reduced(iou, box, boxes, "amax")[box] * 0.9999).clamp(min=1e-9)
    for values in (distance, candidate.double()):
        values = values.masked_fill(~running, torch.inf)
        running &= values == _reduced(values, box, boxes, "amin")[box]
    return running.nonzero()[:, 0]


def _reduced(values: Tensor, groups: Tensor, count: int, how: str) -> Tensor:
    """One value for each of `count` groups, and 0 for an empty one."""
    return values.new_zeros(count).scatter_reduce_(0, groups, values, how, include_self=False)


def _area(boxes: Tensor) -> Tensor:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def _shared_area(first: Tensor, second: Tensor) -> Tensor:
    sides = (first[:, 2:].minimum(second[:, 2:]) - first[:, :2].maximum(second[:, :2])).clamp(min=0)
    return sides[:, 0] * sides[:, 1]


def _touching(boxes: Sequence[Tensor], candidates: Tensor) -> tuple[Tensor, Tensor]:
    """Every pair of a box and a candidate of its image that overlap. `boxes` are each image's."""
    step = max(1, (_PAIRS_ON_A_GPU if candidates.is_cuda else _PAIRS_AT_ONCE) // max(candidates.shape[1], 1))
    found, first_box = [], 0
    for own_boxes, (x0, y0, x1, y1) in zip(boxes, candidates.transpose(1, 2).contiguous()):
        for part in own_boxes.split(step):
            left, top, right, bottom = part.T[:, :, None]
            overlap = x0 < right
            overlap &= x1 > left
            overlap &= y0 < bottom
            overlap &= y1 > top
            box, position = overlap.nonzero().unbind(1)
            found.append((box + first_box, position))
            first_box += len(part)
    box, position = map(torch.cat, zip(*found))
    return box, position
