"""COCO's metrics through pycocotools, without its cap of 100 detections an image."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from efpn_d2.core.detections import Detections
from efpn_d2.core.geometry import area, sides
from efpn_d2.evaluation.truth import Truth


def coco_scores(
    classes: Sequence[str], truth: Truth, scene: np.ndarray, found: Detections
) -> tuple[dict[str, float], dict[str, float | None]]:
    """AP for each class over IoU 0.5 to 0.95, and COCO's other summary figures."""
    scenes = np.union1d(truth.scene, scene).tolist()

    def as_coco(scene: np.ndarray, boxes: np.ndarray, labels: np.ndarray, **more: np.ndarray) -> Any:
        columns = {"image_id": scene, "category_id": labels, "bbox": np.hstack([boxes[:, :2], sides(boxes)])}
        columns |= {"area": area(boxes), "id": np.arange(1, len(boxes) + 1), **more}  # id 0 means "unmatched"
        coco = COCO()
        coco.dataset = {
            "images": [{"id": i} for i in scenes],
            "categories": [{"id": i} for i in range(len(classes))],
            "annotations": [dict(zip(columns, row)) for row in zip(*(column.tolist() for column in columns.values()))],
        }
        coco.createIndex()
        return coco

    with redirect_stdout(io.StringIO()):
        evaluation = COCOeval(
            as_coco(truth.scene, truth.boxes, truth.classes, iscrowd=(~truth.counted).astype(int)),
            as_coco(scene, found.boxes, found.classes, score=found.scores),
            "bbox",
        )
        evaluation.params.maxDets = [max(len(found), 1)]
        evaluation.evaluate()
        evaluation.accumulate()
    precision = evaluation.eval["precision"][..., 0]  # IoU, recall, class, size band

    def mean(values: np.ndarray) -> float | None:
        return 100 * float(values[values >= 0].mean()) if (values >= 0).any() else None

    per_class = {name: ap for i, name in enumerate(classes) if (ap := mean(precision[:, :, i, 0])) is not None}
    bands = {name: mean(precision[..., band]) for band, name in enumerate(("AP_S", "AP_M", "AP_L"), start=1)}
    return per_class, {"AP50": mean(precision[0, ..., 0]), "AP75": mean(precision[5, ..., 0]), **bands}
