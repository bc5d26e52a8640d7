"""The Detectron2 evaluator: collects each scene's detections, scores them and writes the reports."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm

from efpn_d2.core.dataset import Dataset
from efpn_d2.core.detections import CONFIDENT, Detections
from efpn_d2.core.errors import UserError
from efpn_d2.core.outputs import numbered, saving, why_protected
from efpn_d2.evaluation.recall import PROPOSAL_LIMITS, proposal_recall
from efpn_d2.evaluation.scoring import score
from efpn_d2.evaluation.thresholds import JudgedDetections
from efpn_d2.formats import dota_results
from efpn_d2.images.bands import AS_STORED, Rendering
from efpn_d2.modeling.inputs import as_detections
from efpn_d2.reports.evaluation import EvaluationReport
from efpn_d2.weights.run_folder import REPORT_FILES

logger = logging.getLogger(__name__)

THRESHOLDS_TASK = "thresholds"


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
    """Scores whole scenes.

    Args:
        output_dir: where to write metrics, detections and pictures, if anywhere.
        thresholds: the model's, one for each class. With none, those with the best F1 are chosen, and the results
            have them under "thresholds". A test split never chooses.
    """

    def __init__(
        self,
        dataset: Dataset,
        output_dir: Path | None = None,
        protocol: str = "",
        rendering: Rendering = AS_STORED,
        thresholds: Sequence[float] = (),
    ) -> None:
        self.dataset, self.output_dir, self.rendering = dataset, output_dir, rendering
        self.thresholds = list(thresholds)
        if dataset.split == "test" and not thresholds:
            self.thresholds = [CONFIDENT for _ in dataset.classes]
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

        judged = JudgedDetections(dataset, found, self.protocol)
        tally = judged.tally(np.array(self.thresholds) if self.thresholds else judged.best_thresholds())
        whose = "prediction's score thresholds" if self.thresholds else "the score thresholds with the best F1 here"
        logger.info("At %s:\n%s", whose, tally.table())
        if self.output_dir:
            report = EvaluationReport(dataset, found, scores, judged, tally, self.rendering)
            report.save(self.output_dir, _sources(self.dataset))
            logger.info("Scores, curves, sample detections and the worst scenes are in %s", self.output_dir)

        # Upright labels cannot judge an angle, so they must not choose the best checkpoint by it.
        results = (scores if dataset.oriented else replace(scores, oriented=None)).as_results()
        if not self.thresholds:
            results[THRESHOLDS_TASK] = dict(zip(dataset.classes, tally.thresholds.tolist()))
        return results

    def _write_zips(self, folder: Path, found: dict[str, Detections]) -> list[Path]:
        """For DOTA's server."""
        tasks = dota_results.tasks_for(any(own.oriented for own in found.values()))
        paths = [folder / f"Task{task}.zip" for task in tasks]
        for task, path in zip(tasks, paths):
            with saving(path, _sources(self.dataset)) as partial:
                dota_results.write_zip(partial, task, self.dataset.classes, found)
        return paths
