"""What clustering, Guided Anchoring and adaptive scale do on real data. These are counts, not timings."""

import argparse
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import get_cfg

from efpn_d2 import Detector, fit_anchors, load_config
from efpn_d2.anchors.fit import anchor_shapes, best_ious, training_boxes
from efpn_d2.core.dataset import Dataset
from efpn_d2.formats.catalog import open_dataset
from efpn_d2.tiling.adaptive_scale import best_shares, training_tiles
from efpn_d2.tiling.clipping import shows_enough
from efpn_d2.tiling.grid import Tiling


def with_sizes(dataset: Dataset) -> Dataset:
    """Labels that came without images get scenes just large enough, and no smaller than a tile."""
    scenes = []
    for scene in dataset.scenes:
        width, height = np.ceil(scene.labels.polygons.max(axis=(0, 1), initial=1024)).astype(int).tolist()
        scenes.append(scene if scene.width else replace(scene, width=width, height=height))
    return replace(dataset, scenes=scenes)


def held_out_fit(config: str, fitted: Dataset, other: Dataset) -> tuple[float, float]:
    """Mean best IoU on `other` of Detectron2's default anchors, and of those clustered from `fitted`."""
    cfg, stock = load_config(config), get_cfg().MODEL.ANCHOR_GENERATOR
    boxes = training_boxes(cfg, other)
    default, clustered = anchor_shapes(stock.SIZES, stock.ASPECT_RATIOS), fit_anchors(cfg, fitted).shapes
    return best_ious(boxes, default).mean(), best_ious(boxes, clustered).mean()


def objects_without_a_tile(dataset: Dataset, adaptive: bool) -> Counter[str]:
    missed: Counter[str] = Counter()
    for scene in dataset.scenes:
        labels, size = scene.labels, (scene.width, scene.height)
        tiles = training_tiles(labels, *size, Tiling(), 0.7) if adaptive else Tiling().tiles(*size)
        missed.update(dataset.classes[i] for i in labels.classes[~shows_enough(best_shares(labels, tiles), 0.7)])
    return missed


def anchors_per_image(model: Path) -> float:
    """How many anchors are scored at test time, on nwpu_val."""
    detector: Any = Detector(model, overrides=["EFPN.PRECISION", "fp32"])  # PyTorch, whose layers take hooks
    generator, counts = detector._scenes.model.model.proposal_generator, []

    def count(module: Any, inputs: Any, outputs: Any) -> None:
        guided = hasattr(generator, "likely_centres")
        counts.append(int(generator.likely_centres(outputs[1]).sum()) if guided else sum(x.numel() for x in outputs[0]))

    generator.rpn_head.register_forward_hook(count)
    scenes = open_dataset("nwpu_val").scenes
    for scene in scenes:
        detector(scene.image)
    return sum(counts) / len(scenes)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.anchors", description=__doc__)
    parser.add_argument("dota", help="DOTA scenes, or a folder of their labels")
    parser.add_argument("models", nargs="*", type=Path, help="NWPU models whose anchors to count")
    args = parser.parse_args()
    dota = with_sizes(open_dataset(args.dota))
    halves = [replace(dota, scenes=dota.scenes[start::2]) for start in (0, 1)]
    for name, parts in (("NWPU", [open_dataset("nwpu_train"), open_dataset("nwpu_val")]), ("DOTA", halves)):
        default, clustered = held_out_fit(f"{name}/efpn_X_101_32x8d.yaml", *parts)
        print(f"{name}: mean best IoU {default:.3f} with the defaults, {clustered:.3f} clustered")
    print("Objects:", dict(Counter(dota.classes[i] for scene in dota.scenes for i in scene.labels.classes)))
    for adaptive in (False, True):
        print(f"With no tile holding 70%, adaptive scale {adaptive}:", dict(objects_without_a_tile(dota, adaptive)))
    for model in args.models:
        print(f"{model}: {anchors_per_image(model):,.0f} anchors an image")


if __name__ == "__main__":
    main()
