"""Scoring a dataset's detections under a protocol."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from statistics import fmean

import numpy as np

from efpn_d2.core.dataset import Dataset
from efpn_d2.core.detections import Detections
from efpn_d2.core.errors import UserError
from efpn_d2.core.geometry import area, corners, intersection
from efpn_d2.evaluation.average_precision import Curve, first_claims
from efpn_d2.evaluation.protocols import PROTOCOLS, SIZE_BANDS
from efpn_d2.evaluation.scores import Scores
from efpn_d2.evaluation.truth import Truth, are_judged, gather_detections, gather_truth

logger = logging.getLogger(__name__)

_STRICT_IOU = 0.75


def score(
    dataset: Dataset,
    found: Mapping[str, Detections],
    protocol: str | None = None,
    upright: Mapping[str, Detections] | None = None,
) -> Scores:
    """Score detections, given by scene name and numbered by the dataset's classes.

    Oriented ones are scored twice: as they are, and as the boxes around them, or as `upright` if that is given.
    """
    protocol = protocol or dataset.protocol
    truth = gather_truth(dataset, protocol)
    if not truth.counted.any():
        raise UserError(f"{dataset.name} has no labelled objects to score against.")
    scene, detections = gather_detections(dataset, found)
    if not detections.oriented:
        return _upright_scores(dataset, protocol, truth, scene, detections)

    if not dataset.oriented:
        logger.info("The labels of %s are upright, so only the upright score is fair.", dataset.name)
    oriented = _oriented_scores(dataset, protocol, truth, scene, detections)
    if upright is not None:
        scene, detections = gather_detections(dataset, upright)
    boxes = detections.boxes
    if not PROTOCOLS[protocol].published_labels:  # a rectangle may leave the image, and the true boxes do not
        images = np.array([[0, 0, own.width or np.inf, own.height or np.inf] for own in dataset.scenes])
        boxes = intersection(boxes, images[scene])
    detections = replace(detections, polygons=corners(boxes), oriented=False)
    return replace(_upright_scores(dataset, protocol, truth, scene, detections), oriented=oriented)


def _upright_scores(dataset: Dataset, protocol: str, truth: Truth, scene: np.ndarray, found: Detections) -> Scores:
    ranking = _Ranking(dataset.classes, truth, scene, found)
    scores = ranking.scores(protocol)
    if PROTOCOLS[protocol].coco:
        from efpn_d2.evaluation.coco import coco_scores

        scores.ap, scores.extra = coco_scores(dataset.classes, truth, scene, found)
        return scores
    sizes, true_sizes = np.sqrt(area(found.boxes))[ranking.order], np.sqrt(area(truth.boxes))
    for band, (low, high) in SIZE_BANDS.items():
        curves = ranking.curves((true_sizes >= low) & (true_sizes < high), (sizes >= low) & (sizes < high))
        scores.extra[band] = fmean(_eleven_point(curves).values()) if curves else None
    return scores


def _oriented_scores(dataset: Dataset, protocol: str, truth: Truth, scene: np.ndarray, found: Detections) -> Scores:
    ranking = _Ranking(dataset.classes, truth, scene, found)
    scores = ranking.scores(protocol)
    ranking.require_iou_over(_STRICT_IOU)
    return replace(scores, ap_75=_eleven_point(ranking.curves()))


def _eleven_point(curves: Mapping[str, Curve]) -> dict[str, float]:
    return {name: 100 * curve.eleven_point() for name, curve in curves.items()}


class _Ranking:
    """Detections matched to objects. Its arrays are in `order`: class by class, and best first."""

    def __init__(self, classes: tuple[str, ...], truth: Truth, scene: np.ndarray, found: Detections) -> None:
        self.classes, self.truth, count = classes, truth, len(classes)
        order = np.argsort(-found.scores, kind="stable")
        self.order = order[np.argsort(found.classes[order].astype(np.min_scalar_type(count)), kind="stable")]
        matches = truth.match(found, scene * count + found.classes, truth.scene * count + truth.classes)
        self.nearest, self.iou, self.in_crowd = (values[self.order] for values in matches)
        self.hits = first_claims(self.nearest)
        self.class_ends = np.bincount(found.classes, minlength=count).cumsum()[:-1]

    def require_iou_over(self, threshold: float) -> None:
        self.nearest = np.where(self.iou > threshold, self.nearest, -1)
        self.hits = first_claims(self.nearest)

    def curves(self, objects: np.ndarray | bool = True, misses: np.ndarray | bool = True) -> dict[str, Curve]:
        """The masks say which objects count, and which detections do if they find none."""
        counted = self.truth.counted & objects
        judged = are_judged(self.nearest, self.hits, self.in_crowd, counted, misses)
        totals = np.bincount(self.truth.classes[counted], minlength=len(self.classes)).tolist()
        by_class = zip(self.classes, np.split(self.hits, self.class_ends), np.split(judged, self.class_ends), totals)
        return {name: Curve.from_hits(hits[own], total) for name, hits, own, total in by_class if total}

    def scores(self, protocol: str) -> Scores:
        curves = self.curves()
        totals = np.bincount(self.truth.classes[self.truth.counted], minlength=len(self.classes)).tolist()
        return Scores(
            protocol,
            ap=_eleven_point(curves),
            ap_all_point={name: 100 * curve.all_point() for name, curve in curves.items()},
            objects={name: total for name, total in zip(self.classes, totals) if total},
            curves=curves,
        )
