"""What earlier releases wrote still opens whole. Each release's own code, from git, writes the files."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ROOT, TINY, pairs, tiny_config

from efpn_d2 import Detector, Trainer
from efpn_d2.formats.synthetic import write_synthetic_dataset
from efpn_d2.weights.reading import read_weights

# Each one's commit, and the module that it exports with.
RELEASES = {
    "0.2.0": ("1f46e05", "efpn_d2.inference.export"),
    "0.3.0": ("54f993c", "efpn_d2.engine.export"),
    "0.4.0": ("4ff3391", "efpn_d2.engine.export"),
    "0.6.0": ("6f4e2a8", "efpn_d2.engine.exporting.agreement"),
}
IMAGE, CHECKPOINT = "data/val/images/synthetic_val_0.jpg", "model_0000037.pth"
SETTINGS = {key: value for key, value in TINY.items() if key not in ("EFPN.ORIENTED", "EFPN.TEST.INT8")} | {
    "DATASETS.TRAIN": "data",
    "DATASETS.TEST": "data",
    "OUTPUT_DIR": "run",
    "SOLVER.MAX_ITER": 40,
    "SOLVER.CHECKPOINT_PERIOD": 38,
    "EFPN.CLUSTER_ANCHORS": True,
    "EFPN.PRECISION": "fp32",
    "EFPN.AUGMENT.ROTATION": 0,  # 0.2 turned the labels of round objects in another way
}
MODELS = ("run/model.safetensors", "model.onnx")
WRITER = f"""
import json, pathlib, sys
from unittest.mock import patch
import efpn_d2
from efpn_d2.cli import main

assert "code" in pathlib.Path(efpn_d2.__file__).parts
# The run would delete its periodic checkpoint as it ends, and draw far more crops than its few boxes need.
with patch("pathlib.Path.unlink"), patch("efpn_d2.anchors.fit._CROPS_SAMPLED", 300):
    assert main(["train", "--config-file", "demo.yaml", *sys.argv[2:]]) == 0
with patch(sys.argv[1] + "._MUST_AGREE", 0):  # so young a model's scores nearly tie
    assert main(["export", "--model", "run/model.safetensors", "--out", "model.onnx"]) == 0
for name in {MODELS}:
    found = efpn_d2.Detector(name, score=None, overrides=["EFPN.PRECISION", "fp32"])({IMAGE!r})[:10]
    content = dict(names=found.names, boxes=found.boxes.tolist(), scores=found.scores.tolist())
    pathlib.Path(name + ".json").write_text(json.dumps(content))
"""


def check_out(commit, folder, *paths):
    archive = ["git", "-C", ROOT, "archive", "-o", folder.with_suffix(".tar").absolute(), commit, *paths]
    if not shutil.which("git") or subprocess.run(archive, capture_output=True, check=False).returncode:
        pytest.skip(f"needs a git clone that has commit {commit}")
    shutil.unpack_archive(folder.with_suffix(".tar"), folder, filter="data")


@pytest.fixture(scope="module", params=RELEASES)
def stored(request, tmp_path_factory):
    """A folder in which that release has trained a tiny model, exported it, and predicted with it."""
    folder, (commit, exporter) = tmp_path_factory.mktemp(request.param, numbered=False), RELEASES[request.param]
    check_out(commit, folder / "code", "efpn_d2", "configs")
    write_synthetic_dataset(folder / "data", {"train": 6, "val": 1}, (400, 300))
    environment = os.environ | {"PYTHONPATH": str(folder / "code")}
    subprocess.run([sys.executable, "-c", WRITER, exporter, *pairs(SETTINGS)], cwd=folder, env=environment, check=True)
    return folder


def copy_as_if_stopped(stored):
    shutil.copytree(stored / "data", "data")
    shutil.copytree(stored / "run", "run", ignore=shutil.ignore_patterns("model*", "eval"))
    shutil.copy(stored / "run" / CHECKPOINT, "run")
    Path("run/last_checkpoint").write_text(CHECKPOINT)


@pytest.mark.parametrize("name", MODELS)
def test_a_stored_model_finds_what_it_found(stored, name):
    final_limits = [] if name.endswith("onnx") else ["MODEL.AERIAL_HEADS.CROWD_OBJECTNESS", 1]  # as 0.2 had them
    limits = [] if "CROWD_OBJECTNESS" in (stored / "run/config.yaml").read_text() else final_limits
    found = Detector(stored / name, score=None, overrides=["EFPN.PRECISION", "fp32", *limits])(stored / IMAGE)[:10]
    expected = json.loads((stored / f"{name}.json").read_text())
    assert len(found) == 10 and found.names == expected["names"]
    assert found.oriented == ("ORIENTED: true" in (stored / "run/config.yaml").read_text())
    np.testing.assert_allclose(found.boxes, expected["boxes"], atol=0.05)
    np.testing.assert_allclose(found.scores, expected["scores"], atol=1e-3)


def test_a_stored_run_resumes_with_its_weights_and_its_momentum(stored, efpn):
    """Releases draw other anchors and RoIs, so the last steps are alike only through the optimizer's state."""
    copy_as_if_stopped(stored)
    status, output = efpn("train", "--config-file", "run/config.yaml", "--resume", "EFPN.TEST.INT8", False)
    assert status == 0 and "at step 38" in output, output
    ours, theirs = (read_weights(folder / "run/model.safetensors").tensors for folder in (Path(), stored))
    statistics = [name for name in ours if "running_" in name]  # which are now averaged as the weights are
    torch.testing.assert_close(*({n: own.pop(n) for n in statistics} for own in (ours, theirs)), rtol=0.3, atol=0.3)
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)

    start = live_weights(stored / "run" / CHECKPOINT)
    our_move, their_move = (live_weights(folder / "run/model_final.pth") - start for folder in (Path(), stored))
    assert (our_move - their_move).norm() < 0.4 * their_move.norm()


def live_weights(checkpoint):
    """Those that the optimizer moves, before any averaging, as one vector."""
    live = read_weights(checkpoint).extras["efpn_trainer"]["average"]["live"]
    return torch.cat([live[name].flatten() for name in sorted(live) if "running_" not in name])


def test_under_todays_recipe_a_stored_run_is_scored_as_it_was(stored, efpn):
    shutil.copytree(stored / "data", "data"), shutil.copytree(stored / "run", "run")
    command = "train", "--config-file", "demo.yaml"
    on_the_same_data = {"DATASETS.TEST": "data", "EFPN.PRECISION": "fp32"}
    status, output = efpn(
        *command, "--eval-only", "OUTPUT_DIR", "run", "MODEL.WEIGHTS", MODELS[0], *pairs(on_the_same_data)
    )
    then, now = (json.loads((folder / "run/eval/data/scores.json").read_text()) for folder in (stored, Path()))
    assert (
        status == 0
        and now.keys() >= then.keys()
        and ("oriented" in now) == ("oriented" in then)
        and now["mAP"] == pytest.approx(then["mAP"], abs=0.5)
    ), output


def test_a_stored_run_is_not_resumed_under_another_recipe(stored, efpn):
    copy_as_if_stopped(stored)
    change = {"MODEL.EFPN.NORM": "GN"} if stored.name == "0.6.0" else {}  # whose recipe is still today's
    status, output = efpn("train", "--config-file", "demo.yaml", "--resume", *pairs(SETTINGS | change))
    assert status == 1 and "Resume with its config.yaml" in " ".join(output.split())


def test_a_stored_model_keeps_its_pyramid_when_it_is_fine_tuned(stored):
    weights = stored / "run/model.safetensors"
    trainer = Trainer(tiny_config(stored / "data", settings={"MODEL.WEIGHTS": weights}))
    trainer.resume_or_load(resume=False)
    then = {name: value for name, value in read_weights(weights).tensors.items() if name.startswith("backbone.lat")}
    assert then and all(torch.equal(trainer.network.state_dict()[name], value) for name, value in then.items())


def test_a_stored_run_is_not_resumed_on_other_data(stored, efpn):
    copy_as_if_stopped(stored)
    status, output = efpn("train", "--config-file", "run/config.yaml", "--resume", "DATASETS.TRAIN", "data:val")
    assert status == 1 and "cannot be resumed with other settings: DATASETS.TRAIN" in output


@pytest.mark.parametrize(("commit", "has_int8"), [("1f46e05", False), ("6f4e2a8", True)])
def test_an_earlier_built_in_model_still_finds_a_crowd_of_real_tanks(real_data, commit, has_int8):
    check_out(commit, Path("release"), "efpn_d2/shipped")
    detector = Detector("release/efpn_d2/shipped/nwpu.safetensors", device="cpu")
    found = detector(real_data / "cases/crowded/crowd.png")
    assert ("int8" in detector.runs_on) == has_int8
    assert not found.oriented and found.counts() == {"storage-tank": 676}
