import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from detectron2.engine import hooks
from support import GUIDED, tiny_config

from efpn_d2 import Trainer, UserError
from efpn_d2.weights.reading import read_weights

SGD_ON_TILES = {
    "EFPN.SOLVER.OPTIMIZER": "SGD",
    "EFPN.SOLVER.AVERAGE_DECAY": 0,
    "SOLVER.LR_SCHEDULER_NAME": "WarmupMultiStepLR",
    "SOLVER.STEPS": [5],
    "EFPN.CROPS.SIZE": 0,
    "EFPN.TILES.SIZE": 128,
    "EFPN.TILES.OVERLAP": 64,
}


def run(cfg, after_step=None, resume=True):
    trainer = Trainer(cfg)
    trainer.resume_or_load(resume)
    if after_step:
        trainer.register_hooks([hooks.CallbackHook(after_step=after_step)])
    trainer.train()
    return trainer


def stop_at(step, number=signal.SIGTERM):
    return lambda trainer: os.kill(os.getpid(), number) if trainer.iter == step else None


@pytest.mark.parametrize(
    ("settings", "number"),
    [
        ({}, signal.SIGTERM),
        (GUIDED, signal.SIGINT),
        (SGD_ON_TILES, signal.SIGTERM),
        ({"EFPN.PRECISION": "fp16"}, signal.SIGTERM),
    ],
    ids=["adamw", "guided", "sgd", "scaler"],
)
def test_a_stopped_run_ends_with_the_same_weights(synthetic, settings, number):
    settings = settings | {
        "SOLVER.MAX_ITER": 8,
        "SOLVER.WARMUP_ITERS": 2,
        "DATALOADER.NUM_WORKERS": 2,
        "DATASETS.TEST": [],
    }
    straight = run(tiny_config(synthetic, "straight", settings))
    with pytest.raises(SystemExit) as stop:
        run(tiny_config(synthetic, "stopped", settings), stop_at(3, number))
    assert stop.value.code == 128 + number
    resumed = run(tiny_config(synthetic, "stopped", settings | {"DATALOADER.NUM_WORKERS": 1, "SEED": -1}))
    assert resumed.start_iter == 4
    torch.testing.assert_close(resumed.model.state_dict(), straight.model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(
        *(read_weights(f"{name}/model.safetensors").tensors for name in ("straight", "stopped")), rtol=0, atol=0
    )


def test_old_checkpoints_are_pruned_and_the_best_survives_a_resume(synthetic):
    figures = iter([10, 30, 20, 25, 5])

    class Scripted(Trainer):
        @classmethod
        def test(cls, cfg, model):
            return {"bbox": {"mAP": next(figures)}}

    cfg = tiny_config(synthetic, settings={"SOLVER.MAX_ITER": 5, "SOLVER.CHECKPOINT_PERIOD": 1, "TEST.EVAL_PERIOD": 1})
    first = Scripted(cfg)
    first.register_hooks([hooks.CallbackHook(after_step=stop_at(2))])
    with pytest.raises(SystemExit):
        first.train()
    assert sorted(path.name for path in Path("run").glob("*.pth")) == [
        "model_0000001.pth",
        "model_0000002.pth",
        "model_best.pth",
    ]
    second = Scripted(cfg)
    second.resume_or_load()
    second.train()
    assert read_weights("run/model_best.pth").extras["iteration"] == 1
    assert Path("run/last_checkpoint").read_text() == "model_final.pth"


def test_a_failed_save_leaves_the_previous_checkpoint_usable(synthetic):
    cfg = tiny_config(synthetic, settings={"SOLVER.CHECKPOINT_PERIOD": 1, "DATASETS.TEST": []})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk(trainer):  # writes now fail part-way, as on a full disk
        if trainer.iter == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))

    try:
        with pytest.raises(UserError, match=r"Cannot write run/model_0000001\.pth"):
            run(cfg, fill_the_disk)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(Path("run").glob(".partial*"))
    assert run(cfg).start_iter == 1


def test_a_resume_never_clusters_again_and_may_run_longer(synthetic, monkeypatch):
    settings = {"EFPN.CLUSTER_ANCHORS": True, "DATASETS.TEST": []}
    first = run(tiny_config(synthetic, settings=settings))
    assert first.cfg.MODEL.ANCHOR_GENERATOR.SIZES != tiny_config().MODEL.ANCHOR_GENERATOR.SIZES
    monkeypatch.delattr("efpn_d2.anchors.fit.fit_anchors")
    assert run(tiny_config(synthetic, settings=settings)).start_iter == 4
    longer = run(tiny_config(synthetic, settings=settings | {"SOLVER.MAX_ITER": 6}))
    assert (longer.start_iter, longer.cfg.MODEL.ANCHOR_GENERATOR) == (4, first.cfg.MODEL.ANCHOR_GENERATOR)
    assert json.loads(Path("run/metrics.json").read_text().splitlines()[-1])["iteration"] == 5


def test_every_file_of_a_finished_run_follows_a_changed_config(synthetic):
    run(tiny_config(synthetic, settings={"DATASETS.TEST": []}))
    run(tiny_config(synthetic, settings={"DATASETS.TEST": [], "EFPN.TEST.SCALES": [0.5]}))
    for name in ("model_final.pth", "model.safetensors"):
        assert read_weights(f"run/{name}").config.EFPN.TEST.SCALES == [0.5]
    with pytest.raises(UserError, match="already taken 4 steps"):
        run(tiny_config(synthetic, settings={"SOLVER.MAX_ITER": 2}))


def test_a_used_folder_is_refused_and_an_empty_one_is_announced(synthetic, caplog):
    cfg = tiny_config(synthetic, settings={"DATASETS.TEST": []})
    run(cfg)
    assert "no checkpoint, so training starts at step 0" in caplog.text
    with pytest.raises(UserError, match="already holds a run"):
        Trainer(cfg).train()
    with pytest.raises(UserError, match="IMS_PER_BATCH was 2 and is now 4"):
        run(tiny_config(synthetic, settings={"SOLVER.IMS_PER_BATCH": 4}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"SOLVER.BASE_LR": 0.01, "EFPN.BANDS": [3, 2, 1]}, r"BASE_LR was 0.002 and is now 0.01; EFPN.BANDS was \[\]"),
        ({"EFPN.SOLVER.OPTIMIZER": "SGD"}, "OPTIMIZER was AdamW and is now SGD"),
        ({"MODEL.ANCHOR_GENERATOR.SIZES": [[9, 99]]}, "ANCHOR_GENERATOR.SIZES was"),
        ({"DATASETS.TRAIN": "d:val"}, "DATASETS.TRAIN is other data: 3 of its scenes are new"),
        ({"DATASETS.TRAIN": "relabelled"}, "DATASETS.TRAIN is other data.*EFPN.CLASSES was"),
    ],
)
def test_a_resume_with_other_settings_is_refused_with_the_list(synthetic, change, message):
    shutil.copytree(synthetic, "d"), shutil.copytree(synthetic, "relabelled")
    Path("relabelled/train/labelTxt/synthetic_train_0.txt").write_text("0 0 9 0 9 9 0 9 crane")
    settings = {"DATASETS.TEST": [], "SOLVER.MAX_ITER": 1}
    run(tiny_config("d", settings=settings))
    saved = Path("run/model_final.pth").read_bytes()
    with pytest.raises(UserError, match=message):
        run(tiny_config("d", settings=settings | change))
    assert Path("run/model_final.pth").read_bytes() == saved


def test_a_resume_with_harmless_changes_passes(synthetic):
    run(tiny_config(synthetic, settings={"DATASETS.TEST": []}))
    harmless = {"SOLVER.MAX_ITER": 6, "SOLVER.STEPS": [5], "EFPN.PRECISION": "fp32", "EFPN.TILES.SIZE": 256}
    harmless |= {"TEST.EVAL_PERIOD": 5, "MODEL.RPN.POST_NMS_TOPK_TEST": 50, "SOLVER.CHECKPOINT_PERIOD": 1}
    assert run(tiny_config(shutil.copytree(synthetic, "moved"), settings=harmless)).start_iter == 4


@pytest.mark.slow
def test_sigkill_at_random_moments(synthetic):
    context = multiprocessing.get_context("forkserver")  # forks with PyTorch imported but no threads started
    context.set_forkserver_preload(["efpn_d2.engine.trainer", "torch.utils.tensorboard", "torch._dynamo"])
    cfg = tiny_config(synthetic, Path("run").resolve(), {"SOLVER.MAX_ITER": 9999, "SOLVER.CHECKPOINT_PERIOD": 1})
    folder, chance, steps, interrupted_saves = Path("run"), random.Random(0), [], 0

    def newest():
        return max(folder.glob("model_0*.pth"), default=None)

    def wait_for(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert process.is_alive() and time.monotonic() < deadline
            time.sleep(0.0005)

    for attempt in range(20):
        before, process = newest(), context.Process(target=run, args=(cfg,))
        process.start()
        try:
            wait_for(lambda: newest() != before)  # noqa: B023
            if attempt % 2:
                wait_for(lambda: any(folder.glob(".partial*.pth")))
            else:
                time.sleep(chance.uniform(0, 0.2))
        finally:
            process.kill()
            process.join()
        interrupted_saves += any(folder.glob(".partial*.pth"))
        steps.append(read_weights(newest()).extras["iteration"])
    assert steps == sorted(set(steps)) and interrupted_saves > 0
