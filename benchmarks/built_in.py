"""How the built-in model does on ground that it never trained on, through `efpn predict` with its defaults."""

import argparse
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

from PIL import Image

from benchmarks.commands import EFPN
from efpn_d2 import Detector
from efpn_d2.core.areas import resized
from efpn_d2.core.console import format_table
from efpn_d2.core.dataset import Dataset
from efpn_d2.core.detections import Detections
from efpn_d2.evaluation.scores import Scores
from efpn_d2.evaluation.scoring import score
from efpn_d2.evaluation.thresholds import JudgedDetections
from efpn_d2.formats.catalog import open_dataset
from efpn_d2.formats.published import datasets_home
from efpn_d2.formats.results import read_detections

_RESIZINGS = (0.6, 1.6)
_GEOTIFFS = ("sample_geotiff.tif", "OSBS_029.tif")  # a wooded suburb, and a wood
Found = dict[str, Detections]


def predict(images: str | Path, dataset: Dataset, model: str) -> Found:
    """The format is the one that keeps the faint detections too, which AP needs."""
    with tempfile.TemporaryDirectory() as out:
        command = [EFPN, "predict", str(images), "--model", model, "--format", "dota", "--no-preview", "--out", out]
        subprocess.run(command, check=True, capture_output=True)
        return read_detections([Path(out)], dataset).found


def scores_on(spec: str, model: str) -> Scores:
    dataset = open_dataset(spec)
    return score(dataset, predict(spec, dataset, model))


def scores_when_resized(spec: str, factor: float, model: str) -> Scores:
    dataset = open_dataset(spec)
    dataset = replace(dataset, scenes=[resized(scene, (factor, factor)) for scene in dataset.scenes])
    with tempfile.TemporaryDirectory() as folder:
        for scene in dataset.scenes:
            picture = Image.open(str(scene.image)).resize((scene.width, scene.height), Image.Resampling.BICUBIC)
            picture.save(Path(folder, f"{scene.name}.png"), compress_level=1)
        return score(dataset, predict(folder, dataset, model))


def show(title: str, scores: Scores) -> None:
    print(f"\n{title}\n{scores.table()}", flush=True)


def part_of(mix: Dataset, *words: str) -> Dataset:
    """The scenes of the entries whose names have one of these words."""
    return replace(mix, scenes=[s for s in mix.scenes if any(word in s.source.name.lower() for word in words)])


def judge_ground_set_aside(detector: Detector, model: str) -> None:
    spec = "builtin:test"
    mix = open_dataset(spec)
    found = predict(spec, mix, model)
    show(f"RSOD, of {spec}", score(part_of(mix, "rsod"), found))

    dota = JudgedDetections(part_of(mix, "dota", "yolo-obb"), found, mix.protocol).tally(detector.thresholds)
    print(f"\nDOTA, of {spec}, at the model's thresholds\n{dota.table()}")

    empty = [found.get(scene.name, Detections()) for scene in part_of(mix, "empty").scenes]
    false_alarms = sum(int(own.reach(detector.thresholds).sum()) for own in empty)
    print(f"\n{false_alarms} false alarms in {len(empty)} images of empty ground", flush=True)


def judge_nwpu(split: str, model: str) -> None:
    """NWPU leaves most small cars and boats unlabelled, so finding them counts against a model."""
    spec = f"nwpu_{split}"
    dataset = open_dataset(spec)
    found = predict(spec, dataset, model)
    show(spec, score(dataset, found))
    scenes = []
    for scene in dataset.scenes:
        absent = {"vehicle", "ship"} - {dataset.classes[label] for label in scene.labels.classes}
        scenes.append(replace(scene, labelled_classes=frozenset(dataset.classes) - absent))
    title = f"{spec}, with vehicles and ships judged only in the scenes that label any"
    show(title, score(replace(dataset, scenes=scenes), found))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="builtin", help="another model with the same classes")
    parser.add_argument("--test", action="store_true", help="also score the test splits. Only for a finished model")
    args = parser.parse_args()
    detector, home = Detector(args.model), datasets_home()

    judge_nwpu("val", args.model)
    for factor in _RESIZINGS:
        show(f"nwpu_val, resized by {factor}", scores_when_resized("nwpu_val", factor, args.model))
    for name in ("HRSC", "DIOR"):
        show(f"{name}:val", scores_on(f"{home / name}:val", args.model))
    if args.test:
        judge_nwpu("test", args.model)
        judge_ground_set_aside(detector, args.model)
        rows = [(name, str(detector(home / "geotiff" / name).counts())) for name in _GEOTIFFS]
        print(format_table(("image", "found"), rows))


if __name__ == "__main__":
    main()
