"""Matching anchors or proposals ("candidates") to true boxes, in bounded memory.

A box of class IGNORED marks a region that is neither object nor background.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from detectron2.modeling.matcher import Matcher
from detectron2.structures import Instances
from torch import Tensor

IGNORED = -1
# A candidate with this share of its area in an ignored region is not background.
IGNORED_COVER = 0.3
_PAIRS_AT_ONCE = 1 << 20
_NEVER = -1e4  # a logit; -inf would give NaN gradients


class Matches(NamedTuple):
    """For each candidate: its box, its IoU with it, and a label of 1 (object), 0 (background) or -1."""

    box_index: Tensor
    iou: Tensor
    labels: Tensor


def split_ignored(targets: Instances) -> tuple[Instances, Tensor]:
    """The objects, and the boxes of the ignored regions."""
    ignored = targets.gt_classes == IGNORED
    return targets[~ignored], targets.gt_boxes.tensor[ignored]


def image_of_each(per_image: list[Instances], device: torch.device) -> Tensor:
    """The index of its image, for each row of all these Instances."""
    return torch.cat([torch.full((len(own),), image, device=device) for image, own in enumerate(per_image)])


def without_classes(logits: Tensor, labelled: Tensor | None, image: Tensor) -> Tensor:
    """Take the classes that a RoI's dataset does not label out of its softmax, so that they get no gradient.

    `logits` are (RoIs, classes + 1) with the background last, and `labelled` is (images, classes).
    """
    if labelled is None:
        return logits
    return logits.masked_fill(~F.pad(labelled, (0, 1), value=True)[image], _NEVER)


@torch.no_grad()
def match(candidates: Tensor, boxes: Tensor, ignored: Tensor, matcher: Matcher) -> Matches:
    """Label candidates by the matcher's thresholds.

    If it allows low-quality matches, each box also claims one candidate: the best that overlaps it, and
    the nearest among equals. Detectron2 claims every equal, even those with no overlap.
    """
    columns = candidates.T.contiguous()
    areas = _area(columns)
    best_iou = torch.zeros_like(areas)
    box_index = torch.zeros_like(areas, dtype=torch.long)
    claims = []
    for chosen, near, shared in _intersections(columns, boxes):
        iou = shared / (areas[near] + _area(boxes[chosen].T)[:, None] - shared)
        top_iou, top_box = iou.max(dim=0)
        better = top_iou > best_iou[near]
        best_iou[near[better]] = top_iou[better]
        box_index[near[better]] = chosen[top_box[better]]
        if matcher.allow_low_quality_matches:
            claiming, claimed = _best_and_nearest(iou, boxes[chosen], columns[:, near])
            claims.append((chosen[claiming], near[claimed]))

    thresholds = areas.new_tensor(matcher.thresholds[1:-1])
    labels = box_index.new_tensor(matcher.labels)[torch.bucketize(best_iou, thresholds, right=True)]
    for _, near, shared in _intersections(columns, ignored):
        covered = near[shared.amax(dim=0) >= IGNORED_COVER * areas[near]]
        labels[covered[labels[covered] == 0]] = -1
    for claiming, claimed in claims:
        # Where two boxes claim one candidate, "amax" picks the same winner on every run.
        box_index.scatter_reduce_(0, claimed, claiming, "amax", include_self=False)
        labels[claimed] = 1
    return Matches(box_index, best_iou, labels)


def _area(columns: Tensor) -> Tensor:
    return (columns[2] - columns[0]) * (columns[3] - columns[1])


def _best_and_nearest(iou: Tensor, boxes: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """The boxes that overlap anything, and the candidate that each claims."""
    top = iou.amax(dim=1, keepdim=True)
    box, candidate = (iou >= (top * 0.9999).clamp(min=1e-9)).nonzero(as_tuple=True)
    offset = boxes[box].T - columns[:, candidate]
    nearest_first = (offset[:2] + offset[2:]).square().sum(dim=0).argsort(stable=True)
    order = nearest_first[box[nearest_first].argsort(stable=True)]
    claiming, counts = box[order].unique_consecutive(return_counts=True)
    return claiming, candidate[order[counts.cumsum(0) - counts]]


def _intersections(columns: Tensor, boxes: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield (box indices, candidate indices, their intersection areas) for clusters of nearby boxes.

    A cluster is halved until it and the candidates that reach it make few enough pairs, so a crowded
    tile costs little time as well as little memory.
    """
    everything = [torch.arange(n, device=boxes.device) for n in (len(boxes), columns.shape[1])]
    pending = [everything] if len(boxes) else []
    while pending:
        chosen, near = pending.pop()
        cluster = boxes[chosen]
        low, high = cluster[:, :2].amin(dim=0), cluster[:, 2:].amax(dim=0)
        x0, y0, x1, y1 = columns[:, near]
        near = near[(x0 < high[0]) & (y0 < high[1]) & (x1 > low[0]) & (y1 > low[1])]
        if len(chosen) > 1 and len(chosen) * len(near) > _PAIRS_AT_ONCE:
            longer_axis = int((high - low).argmax())
            halves = chosen[cluster[:, longer_axis].argsort(stable=True)].chunk(2)
            pending += [[half, near] for half in halves]
        elif len(near):
            x0, y0, x1, y1 = columns[:, near]
            left, top, right, bottom = cluster.T[:, :, None]
            widths = (x1.minimum(right) - x0.maximum(left)).clamp_(min=0)
            heights = (y1.minimum(bottom) - y0.maximum(top)).clamp_(min=0)
            yield chosen, near, widths.mul_(heights)
