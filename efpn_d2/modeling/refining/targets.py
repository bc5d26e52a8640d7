"""What turned RoIs are to learn: the object that each belongs to, and the loss on its rectangle.

R: RoIs.  G: objects.
"""

from typing import NamedTuple

import numpy as np
import torch
from detectron2.structures import Instances
from torch import Tensor

from efpn_d2.core.geometry import best_in_groups, corners, touching_pairs
from efpn_d2.core.shapes import Shapes
from efpn_d2.modeling.matching import IGNORED, IGNORED_COVER
from efpn_d2.modeling.refining.coder import Frames, box_corners, decode, encode


class Truth(NamedTuple):
    """(G, 4, 2) polygons, (G,) classes, and whether each is oriented. If not, it only bounds its object."""

    polygons: Tensor
    classes: Tensor
    oriented: Tensor

    @staticmethod
    def of(targets: Instances) -> "Truth":
        """Of an image's targets, or of its sampled RoIs. Those of an image with no objects stand for themselves."""
        if targets.has("gt_polygons"):
            return Truth(targets.gt_polygons, targets.gt_classes, targets.gt_oriented)
        upright = torch.zeros_like(targets.gt_classes, dtype=torch.bool)
        boxes = targets.gt_boxes if targets.has("gt_boxes") else targets.proposal_boxes
        return Truth(box_corners(boxes.tensor), targets.gt_classes, upright)

    @staticmethod
    def join(parts: list["Truth"]) -> "Truth":
        return Truth(*map(torch.cat, zip(*parts)))

    def at(self, index: Tensor) -> "Truth":
        return Truth(*(values[index] for values in self))


class Matches(NamedTuple):
    """For each RoI: its object or -1, their IoU, and whether it lies in a region to be ignored."""

    object: Tensor
    iou: Tensor
    in_ignored: Tensor


@torch.no_grad()
def match_turned(rois: Tensor, roi_images: Tensor, truth: Truth, truth_images: Tensor) -> Matches:
    """By oriented IoU, for a whole batch. An upright label is compared with the box around the RoI."""
    arrays = (value.cpu().numpy() for value in (rois, roi_images, *truth, truth_images))
    roi_polygons, roi_image, polygons, classes, oriented, truth_image = arrays
    candidates, objects = Shapes.of_polygons(roi_polygons), Shapes.of_polygons(polygons)
    roi, other = touching_pairs(candidates.boxes, objects.boxes)
    same_image = roi_image[roi] == truth_image[other]
    roi, other = roi[same_image], other[same_image]
    boxes = candidates.boxes[roi]
    compared = Shapes(boxes, np.where(oriented[other, None, None], roi_polygons[roi], corners(boxes)))

    ignored = classes[other] == IGNORED
    covered = compared[ignored].shared_area(objects[other[ignored]]) >= IGNORED_COVER * compared[ignored].areas
    in_ignored = np.isin(np.arange(len(rois)), roi[ignored][covered])
    overlap = compared[~ignored].iou(objects[other[~ignored]])
    roi, other = roi[~ignored], other[~ignored]
    best = best_in_groups(roi, overlap)
    nearest, iou = np.full(len(rois), -1), np.zeros(len(rois), np.float32)
    nearest[roi[best]], iou[roi[best]] = other[best], overlap[best]
    return Matches(*(torch.from_numpy(values).to(rois.device) for values in (nearest, iou, in_ignored)))


def rectangle_loss(rois: Tensor, deltas: Tensor, truth: Truth, weights: Tensor) -> Tensor:
    """The summed L1 loss of (R, 7) deltas, with an object for each RoI and (7,) weights.

    An upright label says nothing of the angle, so the loss there is on the box around the predicted rectangle.
    """
    wanted, relevance = encode(rois, truth.polygons)
    errors = (deltas - wanted).abs() * relevance * weights
    extent, true_extent = (Frames.of_polygons(shape).extent for shape in (decode(rois, deltas), truth.polygons))
    extent_errors = (extent / true_extent).log().abs() * weights[2:4]
    shape_errors = torch.where(truth.oriented, errors[:, 2:].sum(dim=1), extent_errors.sum(dim=1))
    return errors[:, :2].sum() + shape_errors.sum()
