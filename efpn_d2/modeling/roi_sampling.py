"""The RoIs of a batch that the second stage learns from, each with its object's labels."""

import torch
import torch.nn.functional as F
from detectron2.modeling import ROIHeads
from detectron2.modeling.proposal_generator.proposal_utils import add_ground_truth_to_proposals
from detectron2.structures import Instances
from detectron2.utils.events import get_event_storage
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from efpn_d2.modeling.examples import draw_examples
from efpn_d2.modeling.matching import IGNORED, TrueBoxes, match


def sample_rois(proposals: list[Instances], targets: list[Instances], heads: ROIHeads) -> list[Instances]:
    """Detectron2's `label_and_sample_proposals`, with the settings of `heads`, for targets that may be ignored."""
    truth = TrueBoxes.of(targets)
    usable = [torch.ones(len(own), dtype=torch.bool, device=truth.boxes.device) for own in proposals]
    if heads.proposal_append_gt:
        proposals = add_ground_truth_to_proposals(targets, proposals)
        usable = list(map(torch.cat, zip(usable, (truth.classes != IGNORED).split(truth.counts))))
    candidates = pad_sequence([own.proposal_boxes.tensor for own in proposals], batch_first=True)
    matches = match(candidates, truth, heads.proposal_matcher)
    labels = matches.labels.masked_fill(~pad_sequence(usable, batch_first=True), -1)

    drawn = image, position = draw_examples(labels, heads.batch_size_per_image, heads.positive_fraction)
    is_object, box = labels[drawn] == 1, matches.box_index[drawn]
    classes = torch.where(is_object, F.pad(truth.classes, (0, 1))[box], heads.num_classes)
    # Its row in the image's own targets. For background, any row will do.
    row = (box - torch.searchsorted(truth.image, image)) * is_object

    *counts, objects = torch.cat([_counts(image, len(targets)), is_object.sum()[None]]).tolist()
    storage = get_event_storage()
    storage.put_scalar("roi_head/num_fg_samples", objects / len(targets))
    storage.put_scalar("roi_head/num_bg_samples", (len(image) - objects) / len(targets))
    by_image = zip(proposals, targets, position.split(counts), row.split(counts), classes.split(counts))
    return [_labelled(*own) for own in by_image]


def _counts(image: Tensor, images: int) -> Tensor:
    return (image[:, None] == torch.arange(images, device=image.device)).sum(dim=0)


def _labelled(proposals: Instances, targets: Instances, position: Tensor, row: Tensor, classes: Tensor) -> Instances:
    labels = targets[row].get_fields() if len(targets) else {}
    return Instances(proposals.image_size, **proposals[position].get_fields() | labels | {"gt_classes": classes})
