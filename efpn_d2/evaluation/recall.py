"""How many objects the proposals reach, whatever their class."""

from collections.abc import Sequence

import numpy as np

from efpn_d2.core.geometry import touching_pairs
from efpn_d2.core.shapes import Shapes

PROPOSAL_LIMITS = (100, 300, 1000)
_THRESHOLDS = np.linspace(0.5, 0.95, 10)


def proposal_recall(truth: np.ndarray, tile_proposals: Sequence[np.ndarray]) -> np.ndarray:
    """(objects, limits): the share of IoU thresholds at which each object is found by each tile's best proposals.

    A proposal finds one object at most; the closest pairs are made first.
    """
    recall = np.zeros((len(truth), len(PROPOSAL_LIMITS)))
    if not len(truth) or not tile_proposals:
        return recall
    proposals = np.concatenate(tile_proposals)
    rank = np.concatenate([np.arange(len(boxes)) for boxes in tile_proposals])
    objects, candidates = touching_pairs(truth, proposals)
    overlap = Shapes(truth[objects]).iou(Shapes(proposals[candidates]))
    order = np.argsort(-overlap)[: (overlap >= _THRESHOLDS[0]).sum()]
    for column, limit in enumerate(PROPOSAL_LIMITS):
        used = set()
        for pair in order[rank[candidates[order]] < limit]:
            if not recall[objects[pair], column] and candidates[pair] not in used:
                used.add(candidates[pair])
                recall[objects[pair], column] = (overlap[pair] >= _THRESHOLDS).mean()
    return recall
