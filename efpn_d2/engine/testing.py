"""Running a model over a dataset's whole scenes, shared among the ranks."""

from collections.abc import Iterable, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm

from efpn_d2.core.affine import Affine
from efpn_d2.core.console import track
from efpn_d2.core.dataset import Dataset
from efpn_d2.core.settings import flatten
from efpn_d2.data.registry import as_record
from efpn_d2.engine.ranks import wait_for_ranks
from efpn_d2.images.bands import channel_order
from efpn_d2.images.opening import open_image
from efpn_d2.inference.resampling import own_resampling
from efpn_d2.inference.scenes import SceneDetector, TileModel
from efpn_d2.inference.settings import ModelSettings
from efpn_d2.modeling.inputs import as_instances

Item = dict[str, Any]


def scene_batches(dataset: Dataset) -> list[list[Item]]:
    """This rank's scenes, one a batch, as Detectron2's dicts. They hold no pixels, since a scene may be huge."""
    records = map(as_record, dataset.scenes[comm.get_rank() :: comm.get_world_size()])
    return [[{key: value for key, value in record.items() if key != "annotations"}] for record in records]


class SceneModel:
    """Takes and gives what a Detectron2 model does at test time, but tiles each input and merges the results.

    An input with no "image" is read from its "file_name", window by window.
    """

    def __init__(self, cfg: CfgNode, tile_model: TileModel) -> None:
        self.tile_model = tile_model
        self.detector = SceneDetector(self.tile_model, ModelSettings.from_config(flatten(cfg)))
        self.to_rgb = channel_order(len(cfg.MODEL.PIXEL_MEAN), cfg.INPUT.FORMAT)

    def __call__(self, batch: list[Item]) -> list[Item]:
        return [self._detect_in_pixels(item) if "image" in item else self._detect_in_file(item) for item in batch]

    def _detect_in_file(self, item: Item) -> Item:
        with open_image(Path(item["file_name"]), self.detector.settings.rendering) as image:
            resampling = own_resampling(image, self.detector.settings)
            result = self.detector(image, resampling=resampling, area=item.get("labelled_area"), keep_proposals=True)
        instances = as_instances(result.detections, image.width, image.height)
        return {"instances": instances, "tile_proposals": result.tile_proposals}

    def _detect_in_pixels(self, item: Item) -> Item:
        """From a user's loader, which may have resized them."""
        pixels = item["image"][self.to_rgb].float().round().clamp(0, 255).byte().permute(1, 2, 0).numpy()
        image = open_image(pixels, self.detector.settings.rendering.in_order())
        found = self.detector(image).detections
        width, height = item.get("width", image.width), item.get("height", image.height)
        to_scene = Affine.to_window((image.width, image.height), (0, 0, width, height))
        return {"instances": as_instances(replace(found, polygons=to_scene(found.polygons)), width, height)}


def evaluate_scenes(model: SceneModel, loader: Iterable[list[Item]], evaluator: DatasetEvaluator, name: str) -> Any:
    """Detectron2's `inference_on_dataset`, with a progress bar, and with patience for the slowest rank."""
    evaluator.reset()
    total = len(loader) if isinstance(loader, Sized) else None
    for batch in track(loader, f"Detecting in {name}", total, visible=comm.is_main_process()):
        evaluator.process(batch, model(batch))
    wait_for_ranks()
    results = evaluator.evaluate() or {}
    wait_for_ranks()
    return results
