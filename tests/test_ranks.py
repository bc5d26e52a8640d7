"""Two CPU ranks over loopback."""

import json
import logging
import os
import signal
import subprocess
import sys
import time
from datetime import timedelta
from functools import partial
from itertools import chain, islice
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from detectron2.utils import comm
from PIL import Image
from support import GUIDED, ROOT, put, tiny_config, tiny_options

from efpn_d2 import Trainer, UserError
from efpn_d2.engine import ranks
from efpn_d2.engine.launch import Cluster, launch
from efpn_d2.weights.reading import read_weights

TRAIN_NET = [str(ROOT / "train_net.py"), "--config-file", "demo.yaml"]


class BlindSecondRank(Trainer):
    @classmethod
    def build_train_loader(cls, cfg):
        loader = super().build_train_loader(cfg)
        if comm.get_rank() == 1:
            loader.samples = Emptied(loader.samples)
        return loader


class Emptied:
    def __init__(self, samples):
        self.samples = samples

    def __getitem__(self, index):
        item = self.samples[index]
        return item | {"instances": item["instances"][:0], "image": item["image"] * 0}


def train_and_dump(configs):
    for cfg, trainer_class in configs:
        trainer = trainer_class(cfg)
        trainer.resume_or_load(resume=False)
        before = trainer.network.roi_heads.box_predictor.cls_score.weight.clone()
        trainer.train()
        state = {"weights": dict(trainer.network.named_parameters()), "before": before, "config": trainer.cfg.dump()}
        torch.save(state, f"{cfg.OUTPUT_DIR}/rank{comm.get_rank()}.pt")


def test_replicas_end_identical(synthetic):
    common = {"SOLVER.MAX_ITER": 8, "DATASETS.TEST": [], "SEED": -1}
    cases = [
        ({"EFPN.CLUSTER_ANCHORS": True}, Trainer),
        (GUIDED, Trainer),
        ({}, BlindSecondRank),
        (GUIDED, BlindSecondRank),
    ]
    configs = [(tiny_config(synthetic, f"run{i}", common | keys), kind) for i, (keys, kind) in enumerate(cases)]
    launch(partial(train_and_dump, configs), "cpu", Cluster(2))
    for cfg, _ in configs:
        first, second = (torch.load(f"{cfg.OUTPUT_DIR}/rank{rank}.pt") for rank in (0, 1))
        torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
        assert first["config"] == second["config"] and "IMS_PER_BATCH: 4" in first["config"]
        assert not first["before"].equal(first["weights"]["roi_heads.box_predictor.cls_score.weight"])


def test_two_ranks_under_torchrun_score_as_one_does(trained_run, synthetic, efpn):
    settings = {"MODEL.WEIGHTS": trained_run, "EFPN.PRECISION": "fp32"}
    efpn("train", *TRAIN_NET[1:], "--eval-only", *tiny_options(synthetic, "one", settings))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    subprocess.run([*torchrun, *TRAIN_NET, "--eval-only", *tiny_options(synthetic, "two", settings)], check=True)
    one, two = (json.loads(next(Path(name).glob("eval/*/scores.json")).read_text()) for name in ("one", "two"))
    assert one == two and one["mAP"] > 88


@pytest.mark.slow
def test_sigterm_to_the_launcher_saves_and_stops_both_ranks(synthetic):
    options = tiny_options(
        synthetic, "run", {"SOLVER.MAX_ITER": 99999, "SOLVER.CHECKPOINT_PERIOD": 0, "DATALOADER.NUM_WORKERS": 1}
    )
    process = subprocess.Popen([sys.executable, *TRAIN_NET, "--num-gpus", "2", *options])
    metrics, deadline = Path("run/metrics.json"), time.monotonic() + 120
    try:
        while not (metrics.exists() and metrics.stat().st_size):
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.1)
    finally:
        process.terminate()
    assert process.wait(60) == 128 + signal.SIGTERM
    assert read_weights(next(Path("run").glob("model_0*.pth"))).extras["iteration"] >= 19


def test_a_mistake_on_two_ranks_is_one_line(efpn):
    status, output = efpn("train", *TRAIN_NET[1:], "--num-gpus", 2, *tiny_options("absent", "run"))
    assert status == 1 and output.splitlines()[-1].startswith("Error: absent is neither")


def test_two_ranks_share_a_folder_of_images_and_the_tiles_of_a_large_one(trained_run, synthetic, efpn):
    scene = Image.open(next(synthetic.glob("val/images/*")))
    # In the ground's colour: on black, which it never saw, a small model may see thousands of objects.
    large = scene.resize((1, 1)).resize((5000, 3300))
    large.paste(scene, (2300, 1500))
    large.save("large.jpg")
    options = "--model", trained_run, "--format", "coco", "--device", "cpu", "--score", 0.5, "--no-preview"
    command = "predict", synthetic / "val/images", "large.jpg", *options, "--scales", 0.4
    assert efpn(*command, "--out", "one")[0] == efpn(*command, "--out", "two", "--num-gpus", 2)[0] == 0
    one, two = (json.loads(Path(name, "detections.json").read_text()) for name in ("one", "two"))
    assert len({item["image_id"] for item in two}) == 4
    assert list(chain(*(item["bbox"] for item in one))) == pytest.approx(
        list(chain(*(item["bbox"] for item in two))), abs=1
    )


def fail_on_rank_1(how):
    if comm.get_rank() == 1:
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise UserError("a bad image") if how == "mistake" else ZeroDivisionError("a bug")
    comm.synchronize()


@pytest.mark.parametrize(
    ("how", "message"),
    [("mistake", "^a bad image$"), ("bug", "(?s)Rank 1 failed.*a bug"), ("kill", "Rank 1 was killed by SIGKILL")],
)
def test_one_failing_rank_ends_all_with_its_own_message(how, message):
    with pytest.raises(UserError, match=message):
        launch(partial(fail_on_rank_1, how), "cpu", Cluster(2))


class DamagedOnRank1(Trainer):
    @classmethod
    def build_train_loader(cls, cfg):
        yield from islice(super().build_train_loader(cfg), 3 if comm.get_rank() == 1 else None)
        raise UserError("a bad image")


def test_a_rank_that_fails_under_torchrun_ends_all_with_the_message_and_a_checkpoint(synthetic):
    script = (
        (ROOT / "train_net.py").read_text().replace("from efpn_d2 import", "from test_ranks import DamagedOnRank1 as")
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [
        *torchrun,
        put("script.py", script),
        *TRAIN_NET[1:],
        *tiny_options(synthetic, "run", {"SOLVER.MAX_ITER": 99}),
    ]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])}
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment)
    assert result.returncode == 1 and "Error: a bad image" in result.stderr and Path("run/model_0000002.pth").exists()


def lag_behind():
    """As under NCCL, where Detectron2 gathers in a group of its own with a short timeout."""
    impatient = dist.new_group(backend="gloo", timeout=timedelta(seconds=1))
    comm._get_global_gloo_group = lambda: impatient
    ranks._MINUTES_BETWEEN_NOTICES = 0.01
    logging.basicConfig(filename=f"rank{comm.get_rank()}.log")
    time.sleep(2 * comm.get_rank())
    assert ranks.all_gather(comm.get_rank()) == [0, 1]
    assert ranks.on_main_rank(lambda: time.sleep(2) or "ready") == "ready"
    assert dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout > timedelta(days=1)


@pytest.mark.slow
def test_a_slow_rank_is_waited_for_and_the_wait_is_told():
    launch(lag_behind, "cpu", Cluster(2))
    assert all("still waiting" in Path(f"rank{rank}.log").read_text() for rank in (0, 1))
