import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import detections, labels, one_scene, put, random_boxes

from efpn_d2.core.scene import CROWD, PLAIN
from efpn_d2.evaluation.confusion import confusion_matrix
from efpn_d2.evaluation.protocols import PROTOCOLS
from efpn_d2.evaluation.recall import proposal_recall
from efpn_d2.evaluation.scoring import score
from efpn_d2.formats.dota_results import task_texts

A, B, FAR = [0, 0, 20, 20], [100, 100, 200, 200], [500, 500, 520, 520]


@pytest.mark.parametrize("protocol", ["dota-v1.0", "dota-v1.5"])
def test_scores_equal_dota_devkits(real_data, efpn, protocol):
    folder = real_data / "dota-scoring"
    assert efpn("score", folder / "detections", folder / "labelTxt", "--protocol", protocol, "--json", "s.json")[0] == 0
    ours, devkit = json.loads(Path("s.json").read_text()), json.loads((folder / "expected.json").read_text())[protocol]
    for suffix, kind in (("", "11-point"), ("_all_point", "all-point")):
        assert ours[f"AP{suffix}"] == pytest.approx(devkit[kind]["AP"], abs=1e-4)
        assert ours[f"mAP{suffix}"] == pytest.approx(devkit[kind]["mAP"], abs=1e-4)


def test_ap_by_hand():
    # Hit, miss, double, hit: precision 1 up to recall 0.5, and then 0.5.
    scores = score(one_scene(labels([A, B])), {"scene": detections([A, FAR, A, B], [0.9, 0.8, 0.7, 0.6])})
    assert scores.ap["a"] == pytest.approx(100 * (6 + 5 * 0.5) / 11)
    assert scores.ap_all_point["a"] == pytest.approx(75)
    assert scores.extra == {"AP_S": 100, "AP_M": 100, "AP_L": None}


@given(st.integers(0, 9999))
def test_matching_equals_a_loop_over_detections(seed):
    random = np.random.default_rng(seed)
    truth, difficult = random_boxes(25, 80, 5, 30, seed).round(), np.arange(25) % 4 == 0
    boxes = (truth[random.integers(25, size=70)] + random.uniform(-2, 2, (70, 4))).round()
    taken, hits = set(), []
    for box in boxes:
        shared = (np.minimum(truth[:, 2:], box[2:]) - np.maximum(truth[:, :2], box[:2]) + 1).clip(0).prod(axis=1)
        overlaps = shared / ((truth[:, 2:] - truth[:, :2] + 1).prod(axis=1) + (box[2:] - box[:2] + 1).prod() - shared)
        best = overlaps.argmax()
        if overlaps[best] <= 0.5:
            hits.append(False)
        elif not difficult[best]:
            hits.append(best not in taken)
            taken.add(best)
    scores = score(one_scene(labels(truth, difficulty=difficult)), {"scene": detections(boxes, np.linspace(1, 0, 70))})
    np.testing.assert_allclose(scores.curves["a"].recall, np.cumsum(hits) / 18)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_500_true_boxes_score_100(protocol):
    boxes = random_boxes(500, 5000, 8, 100)
    assert score(one_scene(labels(boxes)), {"scene": detections(boxes)}, protocol).ap == {"a": pytest.approx(100)}


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_class_with_no_detections_scores_0_and_one_with_no_objects_is_left_out(protocol):
    dataset = one_scene(labels([A, B], [0, 1]), ("found", "missed", "absent"))
    scores = score(dataset, {"scene": detections([A, FAR], classes=[0, 2])}, protocol)
    assert scores.ap == pytest.approx({"found": 100, "missed": 0}) and scores.summary()["mAP"] == pytest.approx(50)
    assert score(dataset, {}, protocol).summary()["mAP"] == 0


def test_coco_averages_over_overlaps():
    scores = score(one_scene(labels([[0, 0, 100, 100]])), {"scene": detections([0, 0, 100, 72])}, "coco")
    assert (scores.ap["a"], scores.extra["AP50"], scores.extra["AP75"]) == pytest.approx((50, 100, 0))


def test_proposal_recall_by_hand():
    truth = np.array([[0, 0, 100, 100], [0, 0, 100, 92], [300, 300, 400, 400]], float)
    proposals = np.array([[0, 0, 100, 100], *[FAR] * 150, [300, 300, 400, 372]], float)
    assert proposal_recall(truth, [proposals]).tolist() == [[1, 1, 1], [0, 0, 0], [0, 0.5, 0.5]]


def test_confusion_by_hand():
    found = {"scene": detections([A, FAR, B], [0.9, 0.9, 0.1], [1, 0, 1])}
    assert confusion_matrix(one_scene(labels([A, B], [0, 1]), ("a", "b")), found, "voc", 0.5).tolist() == [
        [0, 1, 0],
        [0, 0, 1],
        [1, 0, 0],
    ]


@pytest.fixture
def two_objects():
    put("labels/é a__1.txt", "0 0 20 0 20 20 0 20 ship 0\n100 100 200 100 200 200 100 200 storage-tank 0\n")


def test_task2_files_as_people_save_them(two_objects, efpn):
    (
        put("d/Task2_ship.txt", "\ufeff\r\né a__1.png\t0.9  0 0 20 20 \r\n"),
        put("d/task2_Storage Tank.TXT", "é a__1 1 100 100 200 200"),
    )
    for path in ("d", shutil.make_archive("d", "zip", ".", "d")):
        assert efpn("score", path, "labels", "--json", "s.json", "--plot", "pr.png")[0] == 0
        assert json.loads(Path("s.json").read_text())["mAP"] == 100


@pytest.mark.parametrize(
    "line",
    ["é a__1 0.9 0 0 20", "0.9 0 0 20 20", "other 0.9 0 0 20 20", "é a__1 nan 0 0 20 20", "é a__1 .9 50 50 20 20"],
)
def test_a_wrong_detection_is_named(two_objects, efpn, line):
    put("d/Task2_ship.txt", f"é a__1 0.9 0 0 20 20\n\n{line}\n")
    status, output = efpn("score", "d", "labels")
    assert status == 1 and "Task2_ship.txt, line 3" in output


def test_coco_category_ids_are_never_guessed(two_objects, efpn):
    put("r.json", json.dumps([{"image_id": "é a__1", "category_id": 1, "bbox": [0, 0, 20, 20], "score": 1}]))
    assert "--first-category-id" in efpn("score", "r.json", "labels")[1]
    efpn("score", "r.json", "labels", "--first-category-id", 1, "--json", "s.json")
    assert json.loads(Path("s.json").read_text())["AP"] == {"ship": 100, "storage-tank": 0}


def test_a_real_coco_file_scores_100_against_itself(real_data, efpn):
    path = real_data / "coco" / "nwpu_instances.json"
    put("r.json", json.dumps([item | {"score": 1} for item in json.loads(path.read_text())["annotations"]]))
    assert efpn("score", "r.json", path, "--protocol", "coco", "--json", "s.json")[0] == 0
    assert json.loads(Path("s.json").read_text())["mAP"] == pytest.approx(100)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_detections_inside_a_crowd_are_neither_right_nor_wrong(protocol):
    inside = [[110 + 30 * i, 110, 130 + 30 * i, 130] for i in range(3)]
    dataset = one_scene(labels([A, B], difficulty=[PLAIN, CROWD]))
    assert score(dataset, {"scene": detections([*inside, A], [0.9, 0.9, 0.9, 0.6])}, protocol).ap["a"] == pytest.approx(
        100
    )
    assert score(dataset, {"scene": detections([FAR, A], [0.9, 0.6])}, protocol).ap["a"] == pytest.approx(50)


def test_a_crowd_excuses_only_its_own_class():
    dataset = one_scene(labels([A, B], [0, 1], [PLAIN, CROWD]), ("a", "b"))
    assert score(dataset, {"scene": detections([[110, 110, 130, 130], A], [0.9, 0.6])}).ap["a"] == pytest.approx(50)


def test_two_sets_of_results_in_one_folder_are_not_chosen_between(two_objects, efpn):
    put("d/Task2_ship.txt", "é a__1 0.9 0 0 20 20"), put("d/Task2_storage-tank.txt", ""), put("d/detections.json", "[]")
    status, output = efpn("score", "d", "labels")
    assert status == 1 and "Which is to be scored: d/detections.json or d/Task2_*.txt?" in output
    assert "50.00" in efpn("score", *Path("d").glob("Task2_*.txt"), "labels")[1]


def test_scenes_outside_val_name_the_split_and_all_takes_every_one(efpn):
    for split in ("train", "val"):
        put(f"d/{split}/{split}1.txt", "0 0 20 0 20 20 0 20 ship 0")
    put("r/Task2_ship.txt", "train1 1 0 0 20 20\nval1 1 0 0 20 20")
    status, output = efpn("score", "r", "d")
    assert status == 1 and "the val split of d has no scene train1" in output and "d:all" in output
    assert "100.00" in efpn("score", "r", "d:all")[1]


def test_task2_files_have_the_names_that_dotas_server_opens():
    assert list(task_texts(2, ["storage tank"], {})) == ["Task2_storage-tank.txt"]
