"""Which classes are taken for which."""

from collections.abc import Mapping

import numpy as np

from efpn_d2.core.dataset import Dataset
from efpn_d2.core.detections import Detections
from efpn_d2.evaluation.truth import gather_detections, gather_truth, judge


def confusion_matrix(
    dataset: Dataset, found: Mapping[str, Detections], protocol: str, min_score: np.ndarray | float
) -> np.ndarray:
    """Rows are true classes and columns detected ones. The last of each is the background.

    `min_score` is one for all classes, or one for each.
    """
    truth = gather_truth(dataset, protocol)
    scene, detections = gather_detections(dataset, found)
    best_first = np.argsort(-detections.scores, kind="stable")
    confident = best_first[detections.reach(min_score)[best_first]]
    scene, detections = scene[confident], detections[confident]
    nearest, hit, false_alarm = judge(truth, detections, scene, truth.scene)

    background = len(dataset.classes)
    matrix = np.zeros((background + 1, background + 1), int)
    np.add.at(matrix, (truth.classes[nearest[hit]], detections.classes[hit]), 1)
    np.add.at(matrix[background], detections.classes[false_alarm], 1)
    missed = truth.counted.copy()
    missed[nearest[hit]] = False
    np.add.at(matrix[:, background], truth.classes[missed], 1)
    return matrix
