"""The Detectron2 evaluator: collects each scene's detections, scores them and writes the reports."""

import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm

from efpn_d2.core.dataset import Dataset
from efpn_d2.core.detections import Detections
from efpn_d2.core.errors import UserError
from efpn_d2.core.files import json_text
from efpn_d2.core.outputs import numbered, save_text, saving, why_protected
from efpn_d2.evaluation.confusion import confusion_matrix
from efpn_d2.evaluation.recall import PROPOSAL_LIMITS, proposal_recall
from efpn_d2.evaluation.scores import Scores
from efpn_d2.evaluation.scoring import score
from efpn_d2.formats import dota_results
from efpn_d2.images.bands import AS_STORED, Rendering
from efpn_d2.modeling.inputs import as_detections
from efpn_d2.reports.drawing import draw_scene, save_sheet
from efpn_d2.reports.plots import plot_confusion, plot_precision_recall
from efpn_d2.weights.run_folder import REPORT_FILES

logger = logging.getLogger(__name__)

_SHOWN_SCORE = 0.5
_SHOWN_SCENES = 6


def report_folder(cfg: CfgNode, dataset: Dataset) -> Path:
    """OUTPUT_DIR/eval/ and the end of the dataset's name or path: enough of it to tell the test sets apart.

    It gets a number if that folder has another dataset's reports, or edited ones.
    """

    def ending(name: str, parts: int) -> str:
        return re.sub(r"[^\w.-]+", "_", "_".join(Path(name).parts[-parts:])).strip("._") or "dataset"

    names = {*cfg.DATASETS.TEST, dataset.name}
    parts = next((n for n in range(1, 99) if len({ending(name, n) for name in names}) == len(names)), 99)
    folders = (Path(cfg.OUTPUT_DIR, "eval", name) for name in numbered(ending(dataset.name, parts)))
    sources = _sources(dataset)
    return next(folder for folder in folders if not any(why_protected(folder / name, sources) for name in REPORT_FILES))


def _sources(dataset: Dataset) -> list[str]:
    return [f"{scene.name} {scene.width} {scene.height}" for scene in dataset.scenes]


class SceneEvaluator(DatasetEvaluator):
    """Scores whole scenes. With `output_dir` it also writes metrics, detections and pictures there."""

    def __init__(
        self, dataset: Dataset, output_dir: Path | None = None, protocol: str = "", rendering: Rendering = AS_STORED
    ) -> None:
        self.dataset, self.output_dir, self.rendering = dataset, output_dir, rendering
        self.protocol = protocol or dataset.protocol
        self.scenes = {str(scene.image_id): scene for scene in dataset.scenes}
        if len(self.scenes) < len(dataset.scenes) or dataset.repeats_a_scene_name:
            raise UserError(f"{dataset.name} has two scenes of one name or id. Evaluate one split at a time.")
        self.reset()

    def reset(self) -> None:
        self.found: dict[str, Detections] = {}
        self.recall: dict[str, np.ndarray] = {}

    def process(self, inputs: list[dict[str, Any]], outputs: list[dict[str, Any]]) -> None:
        """An output may hold "tile_proposals", an array a tile."""
        for item, output in zip(inputs, outputs):
            scene = self.scenes[str(item["image_id"])]
            self.found[scene.name] = as_detections(output["instances"])
            if output.get("tile_proposals"):
                self.recall[scene.name] = proposal_recall(scene.labels.whole.boxes, output["tile_proposals"])

    def evaluate(self) -> dict[str, dict[str, float]]:
        shares = comm.gather((self.found, self.recall))
        if not comm.is_main_process():
            return {}
        found = {name: value for share, _ in shares for name, value in share.items()}
        recall = {name: value for _, share in shares for name, value in share.items()}
        zips = self._write_zips(self.output_dir, found) if self.output_dir else []
        if not self.dataset.labelled:
            where = f" Its detections are in {' and '.join(map(str, zips))}" if zips else ""
            logger.info("%s has no labels to score.%s", self.dataset.name, where)
            return {}

        dataset = replace(self.dataset, scenes=[scene for scene in self.dataset.scenes if scene.name in found])
        if len(dataset.scenes) < len(self.dataset.scenes):
            logger.warning("The loader gave %d of %d scenes. Only those are scored.", len(found), len(self.scenes))
        scores = score(dataset, found, self.protocol)
        if recall:
            means = 100 * np.concatenate([recall[name] for name in sorted(recall)]).mean(axis=0)
            scores.extra |= {f"AR@{limit}": mean for limit, mean in zip(PROPOSAL_LIMITS, means.tolist())}
        logger.info("%s\n%s", self.dataset.name, scores.table())
        if self.output_dir:
            self._write_reports(self.output_dir, dataset, scores, found)
        # Upright labels cannot judge an angle, so they must not choose the best checkpoint by it.
        return (scores if dataset.oriented else replace(scores, oriented=None)).as_results()

    def _write_zips(self, folder: Path, found: dict[str, Detections]) -> list[Path]:
        """For DOTA's server."""
        tasks = dota_results.tasks_for(any(own.oriented for own in found.values()))
        paths = [folder / f"Task{task}.zip" for task in tasks]
        for task, path in zip(tasks, paths):
            with saving(path, _sources(self.dataset)) as partial:
                dota_results.write_zip(partial, task, self.dataset.classes, found)
        return paths

    def _write_reports(self, folder: Path, dataset: Dataset, scores: Scores, found: dict[str, Detections]) -> None:
        sources = _sources(self.dataset)
        save_text(folder / "scores.json", json_text(scores.as_json(), indent=1), sources)
        plot_precision_recall(scores, folder / "precision_recall.png", sources)
        matrix = confusion_matrix(dataset, found, self.protocol, _SHOWN_SCORE)
        plot_confusion(matrix, dataset.classes, _SHOWN_SCORE, folder / "confusion.png", sources)
        pictures = []
        for scene in dataset.sample(_SHOWN_SCENES):
            confident = found[scene.name][found[scene.name].scores >= _SHOWN_SCORE]
            pictures.append(draw_scene(scene, dataset.classes, self.rendering))
            pictures.append(draw_scene(scene, dataset.classes, self.rendering, confident))
        save_sheet(pictures, 2, folder / "detections.jpg", sources)
        logger.info("Scores, curves and sample detections are in %s", folder)
