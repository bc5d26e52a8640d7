"""The files that tell how a model did on a labelled dataset."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from efpn_d2.core.dataset import Dataset
from efpn_d2.core.detections import Detections
from efpn_d2.core.files import json_text
from efpn_d2.core.outputs import Sources, save_text
from efpn_d2.evaluation.confusion import confusion_matrix
from efpn_d2.evaluation.scores import Scores
from efpn_d2.evaluation.thresholds import JudgedDetections, Tally
from efpn_d2.images.bands import Rendering
from efpn_d2.reports.drawing import Layer, draw_scene, draw_scene_layers, save_sheet
from efpn_d2.reports.plots import plot_confusion, plot_precision_recall

_SHOWN_SCENES = 6
# Colour-blind readers can tell these apart.
_HIT_COLOR, _MISS_COLOR, _FALSE_ALARM_COLOR = "#40c8ff", "#ff3080", "#ffe000"


@dataclass
class EvaluationReport:
    """`found` is by scene name. Pictures show the detections that reach the thresholds of `tally`."""

    dataset: Dataset
    found: Mapping[str, Detections]
    scores: Scores
    judged: JudgedDetections
    tally: Tally
    rendering: Rendering

    def save(self, folder: Path, sources: Sources) -> None:
        figures = self.scores.as_json() | {"at_thresholds": self.tally.as_json()}
        save_text(folder / "scores.json", json_text(figures, indent=1), sources)
        plot_precision_recall(self.scores, folder / "precision_recall.png", sources)
        matrix = confusion_matrix(self.dataset, self.found, self.scores.protocol, self.tally.thresholds)
        plot_confusion(matrix, self.dataset.classes, folder / "confusion.png", sources)
        save_sheet(self._labels_beside_detections(), 2, folder / "detections.jpg", sources)
        # With no mistakes the sheet is still written, or that of an earlier evaluation would stay.
        worst = self.tally.worst_scenes(_SHOWN_SCENES) or [0]
        save_sheet([self._mistakes(scene) for scene in worst], 2, folder / "worst_scenes.jpg", sources)

    def _labels_beside_detections(self) -> list[Image.Image]:
        pictures = []
        for scene in self.dataset.sample(_SHOWN_SCENES):
            found = self.found[scene.name]
            confident = found[found.reach(self.tally.thresholds)]
            pictures.append(draw_scene(scene, self.dataset.classes, self.rendering))
            pictures.append(draw_scene(scene, self.dataset.classes, self.rendering, confident))
        return pictures

    def _mistakes(self, index: int) -> Image.Image:
        hits, misses, false_alarms = self.judged.mistakes(index, self.tally.thresholds)
        layers = [
            Layer(hits, "found", _HIT_COLOR),
            Layer(misses, "missed", _MISS_COLOR),
            Layer(false_alarms, "false alarms", _FALSE_ALARM_COLOR),
        ]
        scene = self.dataset.scenes[index]
        return draw_scene_layers(scene, layers, scene.name, self.rendering)
