"""From a config's training data to anchors for it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from detectron2.config import CfgNode

from efpn_d2.anchors.clustering import Clusters, cluster_ratios, cluster_shapes, shape_iou
from efpn_d2.anchors.levels import lay_on_levels
from efpn_d2.config.loading import thawed
from efpn_d2.core.console import format_table
from efpn_d2.core.dataset import Dataset
from efpn_d2.core.errors import UserError
from efpn_d2.core.geometry import sides
from efpn_d2.data.datasets import reading_once, training_data
from efpn_d2.data.imagery import settle_resolution
from efpn_d2.data.sampling import TileSampler, build_view_sampler

_CROPS_SAMPLED = 3000
_FAIR_FIT = 0.6  # mean best IoU
PerLevel = list[list[float]]


def anchor_shapes(sizes: PerLevel, aspect_ratios: PerLevel) -> np.ndarray:
    """The (width, height) of each anchor that Detectron2 makes from these settings."""
    levels = max(len(sizes), len(aspect_ratios))
    pairs = zip(sizes * (levels // len(sizes)), aspect_ratios * (levels // len(aspect_ratios)))
    return np.array([(s / r**0.5, s * r**0.5) for scales, ratios in pairs for s in scales for r in ratios])


def best_ious(boxes: np.ndarray, shapes: np.ndarray) -> np.ndarray:
    """For each (width, height), the IoU of the anchor shape that fits it best."""
    return np.concatenate(
        [shape_iou(part, shapes).max(axis=1) for part in np.array_split(boxes, 1 + len(boxes) // 8192)]
    )


@dataclass
class Anchors:
    """`sizes` and `aspect_ratios` are for MODEL.ANCHOR_GENERATOR. `boxes` are the widths and heights fitted."""

    sizes: PerLevel
    aspect_ratios: PerLevel
    boxes: np.ndarray
    ratio_clusters: Clusters
    shape_clusters: Clusters
    previous_shapes: np.ndarray | None = None

    @property
    def shapes(self) -> np.ndarray:
        return anchor_shapes(self.sizes, self.aspect_ratios)

    @property
    def previous_ones_fit(self) -> bool:
        return self.previous_shapes is not None and bool(
            best_ious(self.boxes, self.previous_shapes).mean() >= _FAIR_FIT
        )

    def settings(self) -> dict[str, object]:
        return {
            "MODEL.ANCHOR_GENERATOR.SIZES": self.sizes,
            "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS": self.aspect_ratios,
            "EFPN.CLUSTER_ANCHORS": False,
        }

    def apply_to(self, cfg: CfgNode) -> None:
        cfg.merge_from_list([part for pair in self.settings().items() for part in pair])

    def report(self) -> str:
        rows = []
        for name, shapes in (("old", self.previous_shapes), ("new", self.shapes)):
            if shapes is not None:
                best = best_ious(self.boxes, shapes)
                rows.append(
                    (
                        name,
                        len(shapes),
                        f"{best.mean():.3f}",
                        *(f"{(best > t).mean():.1%}" for t in (0.5, 0.7)),
                    )
                )
        table = format_table(("anchors", "shapes", "mean best IoU", "over 0.5", "over 0.7"), rows)
        found = f"sizes {self.sizes}, aspect ratios (h/w) {self.aspect_ratios[0]}"
        return f"Anchors from {len(self.boxes):,} boxes: {found}\n{table}"


def cluster_anchors(boxes: np.ndarray, strides: Sequence[int], seed: int = 0) -> Anchors:
    """Anchors for (N, 2) box widths and heights, on pyramid levels with these strides."""
    boxes = np.asarray(boxes, float)
    if boxes.ndim != 2 or boxes.shape[1] != 2 or len(boxes) == 0 or not (np.isfinite(boxes) & (boxes > 0)).all():
        raise UserError("Clustering anchors needs at least one box, as a row of positive width and height.")
    boxes = boxes[np.random.default_rng(seed).permutation(len(boxes))]
    ratios, shapes = cluster_ratios(boxes, seed), cluster_shapes(boxes, seed)
    sizes = lay_on_levels(np.sqrt(shapes.centres.prod(axis=1)), np.sqrt(boxes.prod(axis=1)), strides)
    return Anchors(sizes, [[float(f"{ratio:.3g}") for ratio in ratios.centres]], boxes, ratios, shapes)


def training_boxes(cfg: CfgNode, dataset: Dataset) -> np.ndarray:
    """Widths and heights as the network meets them: tiled or cropped, resized and turned."""
    views = build_view_sampler(cfg, dataset)
    count = len(views) if isinstance(views, TileSampler) else _CROPS_SAMPLED
    targets = (views[index].targets(views.min_visible) for index in range(count))
    return np.concatenate([sides(own.boxes[~own.ignored]) for own in targets])


def fit_anchors(cfg: CfgNode, dataset: Dataset | None = None) -> Anchors:
    """Cluster the boxes of DATASETS.TRAIN. The same SEED gives the same anchors.

    Example:
        >>> anchors = fit_anchors(cfg)
        >>> anchors.apply_to(cfg)
    """
    features = (
        cfg.MODEL.RETINANET.IN_FEATURES if cfg.MODEL.META_ARCHITECTURE == "RetinaNet" else cfg.MODEL.RPN.IN_FEATURES
    )
    strides = [2 ** int(name[-1]) for name in features]  # p3 and res3 both have stride 8
    with reading_once():
        if dataset is None:
            cfg = thawed(cfg)
            settle_resolution(cfg)
            dataset = training_data(cfg)
    anchors = cluster_anchors(training_boxes(cfg, dataset), strides, max(cfg.SEED, 0))
    anchors.previous_shapes = anchor_shapes(cfg.MODEL.ANCHOR_GENERATOR.SIZES, cfg.MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS)
    return anchors
