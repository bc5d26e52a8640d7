"""Between our arrays and what Detectron2 models take and give."""

import numpy as np
import torch
from detectron2.structures import Boxes, Instances

from efpn_d2.core.detections import Detections
from efpn_d2.images.bands import channel_order


def image_tensor(rgb: np.ndarray, order: str) -> torch.Tensor:
    """(height, width, bands) that begin with RGB, to (bands, height, width) in `order`, which is RGB or BGR."""
    return torch.from_numpy(np.ascontiguousarray(rgb.transpose(2, 0, 1))[channel_order(rgb.shape[2], order)])


def as_detections(instances: Instances) -> Detections:
    instances = instances.to("cpu")
    scores, classes = instances.scores.double().numpy(), instances.pred_classes.numpy()
    if instances.has("pred_polygons"):
        return Detections(instances.pred_polygons.double().numpy(), scores, classes, oriented=True)
    return Detections.from_boxes(instances.pred_boxes.tensor.double().numpy(), scores, classes)


def as_instances(detections: Detections, width: int, height: int) -> Instances:
    instances = Instances(
        (height, width),
        pred_boxes=Boxes(torch.as_tensor(detections.boxes)),
        scores=torch.as_tensor(detections.scores),
        pred_classes=torch.as_tensor(detections.classes),
    )
    if detections.oriented:
        instances.pred_polygons = torch.as_tensor(detections.polygons)
    return instances
