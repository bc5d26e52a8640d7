"""Which classes are taken for which."""

from collections.abc import Mapping

import numpy as np

from efpn_d2.core.dataset import Dataset
from efpn_d2.core.detections import Detections
from efpn_d2.evaluation.average_precision import first_claims
from efpn_d2.evaluation.truth import gather_detections, gather_truth


def confusion_matrix(dataset: Dataset, found: Mapping[str, Detections], protocol: str, min_score: float) -> np.ndarray:
    """Rows are true classes and columns detected ones. The last of each is the background."""
    truth = gather_truth(dataset, protocol)
    scene, detections = gather_detections(dataset, found)
    confident = np.argsort(-detections.scores, kind="stable")[: (detections.scores >= min_score).sum()]
    scene, detections = scene[confident], detections[confident]
    nearest, _, in_crowd = truth.match(detections, scene, truth.scene)
    hits = first_claims(nearest)
    judged = ((nearest < 0) | truth.counted[nearest]) & (hits | ~in_crowd)

    background = len(dataset.classes)
    matrix = np.zeros((background + 1, background + 1), int)
    np.add.at(matrix, (np.where(hits, truth.classes[nearest], background)[judged], detections.classes[judged]), 1)
    missed = truth.counted.copy()
    missed[nearest[hits]] = False
    np.add.at(matrix[:, background], truth.classes[missed], 1)
    return matrix
