"""Choosing each class's score threshold on val, storing it with the model, and reporting at it."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import f1_score
from support import detections, labels, one_scene, tiny_config

from efpn_d2 import Detector, Trainer, UserError, load_config
from efpn_d2.engine.evaluator import SceneEvaluator
from efpn_d2.evaluation.thresholds import JudgedDetections
from efpn_d2.modeling.inputs import as_instances

IMAGE = "val/images/synthetic_val_0.jpg"


def row(*places):
    return [[100 * place, 0, 100 * place + 50, 50] for place in places]


def test_precision_recall_and_count_error_by_hand():
    first = one_scene(labels(row(0, 1, 2, 3), difficulty=[0, 0, 0, 1]), ("a", "b"))
    dataset = replace(first, scenes=[*first.scenes, replace(one_scene(labels(row(0))).scenes[0], name="other")])
    found = {
        "scene": detections(row(0, 3, 1, 8, 9), [0.9, 0.85, 0.6, 0.2, 0.1]),  # 3 is difficult, so counts neither way
        "other": detections(row(0, 0, 5), [0.8, 0.7, 0.4], [0, 0, 1]),
    }
    judged = JudgedDetections(dataset, found, "voc")
    thresholds = judged.best_thresholds()
    assert thresholds.tolist() == pytest.approx([0.4, 0.5])
    tally = judged.tally(thresholds)
    # One too few in a scene and one too many in the other: the total is right, and the counts are not.
    expected = {"objects": 4, "detected": 4, "precision": 75, "recall": 75, "F1": 75, "count_error": 50}
    assert tally.as_json() == {"a": {"threshold": pytest.approx(0.4), **expected}}
    hits, misses, false_alarms = judged.mistakes(0, thresholds)
    assert (hits[:, 0, 0].tolist(), misses[:, 0, 0].tolist(), len(false_alarms)) == ([0, 100], [200], 0)
    assert judged.tally(np.array([0.0, 0.0])).worst_scenes(1) == [0]


@given(st.lists(st.tuples(st.integers(1, 9), st.booleans()), min_size=1, max_size=12), st.integers(1, 3))
def test_no_threshold_has_a_better_f1(sightings, unseen):
    scores, real = np.array([score / 10 for score, _ in sightings]), np.array([is_real for _, is_real in sightings])
    truth = labels(row(*np.flatnonzero(real), *range(50, 50 + unseen)))
    judged = JudgedDetections(one_scene(truth), {"scene": detections(row(*range(len(real))), scores)}, "voc")

    def f1(threshold):
        return f1_score([*real, *[True] * unseen], [*(scores >= threshold), *[False] * unseen])

    assert f1(judged.best_thresholds()[0]) == pytest.approx(max(map(f1, scores)))


@pytest.mark.parametrize(("split", "chosen"), [("val", {"a": 0.15}), ("test", None)])
def test_a_test_split_never_chooses(split, chosen):
    dataset = replace(one_scene(labels(row(0))), split=split)
    evaluator = SceneEvaluator(dataset)
    evaluator.process(
        [{"image_id": dataset.scenes[0].image_id}], [{"instances": as_instances(detections(row(0), 0.3), 99, 99)}]
    )
    assert evaluator.evaluate().get("thresholds") == chosen


def test_a_run_stores_its_thresholds_and_prediction_uses_them(trained_run, exported, synthetic):
    (report,) = trained_run.glob("eval/*")
    at_thresholds = json.loads((report / "scores.json").read_text())["at_thresholds"]
    classes = Detector(trained_run).classes
    chosen = [at_thresholds[name]["threshold"] for name in classes]
    assert len(set(chosen)) == len(classes) and Image.open(report / "worst_scenes.jpg").width > 400
    assert chosen == load_config(trained_run / "config.yaml").EFPN.TEST.THRESHOLDS
    for model in (trained_run, trained_run / "model.safetensors", trained_run / "model_best.pth", exported):
        assert Detector(model).thresholds.tolist() == chosen

    found = list(Detector(trained_run).predict(synthetic / "val/images"))
    counts = [sum(own.counts().get(name, 0) for own in found) for name in classes]
    assert counts == [at_thresholds[name]["detected"] for name in classes]


def test_each_class_has_its_own_threshold_unless_a_score_is_given(trained_run, synthetic):
    classes = Detector(trained_run).classes
    only_the_first = ["EFPN.TEST.THRESHOLDS", [0.1] + [1] * (len(classes) - 1)]
    assert set(Detector(trained_run, overrides=only_the_first)(synthetic / IMAGE).names) == {classes[0]}
    assert len(set(Detector(trained_run, score=0.1, overrides=only_the_first)(synthetic / IMAGE).names)) > 1
    with pytest.raises(UserError, match="needs a score for each of"):
        Detector(trained_run, overrides=["EFPN.TEST.THRESHOLDS", [0.1]])


def test_evaluating_later_reports_at_the_stored_thresholds(trained_run, synthetic, efpn):
    options = "MODEL.WEIGHTS", trained_run, "OUTPUT_DIR", "out", "DATASETS.TEST", synthetic, "EFPN.TEST.SCALES", [0.8]
    assert efpn("train", "--config-file", "demo.yaml", "--eval-only", *options)[0] == 0
    (scores,) = Path("out").glob("eval/*/scores.json")
    reported = [own["threshold"] for own in json.loads(scores.read_text())["at_thresholds"].values()]
    assert reported == Detector(trained_run).thresholds.tolist()


def test_new_weights_never_keep_the_thresholds_of_others(synthetic):
    Trainer(tiny_config(synthetic, settings={"EFPN.TEST.THRESHOLDS": [0.9] * 4, "DATASETS.TEST": []})).train()
    assert set(Detector("run").thresholds) == {0.5}
