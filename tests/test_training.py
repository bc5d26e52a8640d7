import json
import shutil
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.engine import hooks
from detectron2.modeling import build_model
from PIL import Image, ImageDraw
from support import put, random_boxes, tiny_config, tiny_options

from efpn_d2 import Trainer, UserError, load_config
from efpn_d2.engine.eval_only import with_trained_settings
from efpn_d2.engine.solver import WeightAverage
from efpn_d2.weights.reading import Weights, read_weights

TRAIN = "train", "--config-file", "demo.yaml"


def scores_in(folder):
    (path,) = Path(folder).glob("eval/*/scores.json")
    return json.loads(path.read_text())


def test_a_run_learns_and_leaves_its_reports(trained_run):
    assert scores_in(trained_run)["mAP"] > 88 and scores_in(trained_run)["AR@100"] > 45
    assert min(scores_in(trained_run)["AP"].values()) > 70  # the mean can hide a class that is never found
    names = {path.name for path in trained_run.rglob("*")}
    assert names >= {"model.safetensors", "model_final.pth", "model_best.pth", "config.yaml", "losses.png"}
    assert names >= {"precision_recall.png", "confusion.png", "detections.jpg"}
    assert any(name.startswith("events.out.tfevents") for name in names)
    records = [json.loads(line) for line in (trained_run / "metrics.json").read_text().splitlines()]
    assert len({record["iteration"] for record in records}) == len(records)
    assert records[-1]["bbox/mAP"] == scores_in(trained_run)["mAP"]


@pytest.mark.parametrize("name", ["", "model_final.pth", "model.safetensors"])
def test_eval_only_repeats_the_score_with_the_runs_own_anchors(trained_run, synthetic, efpn, name):
    assert efpn(*TRAIN, "--eval-only", *tiny_options(synthetic, "out", {"MODEL.WEIGHTS": trained_run / name}))[0] == 0
    assert scores_in("out") == scores_in(trained_run)


def test_detectron2s_own_checkpointer_reads_our_checkpoint(trained_run):
    model = build_model(load_config(trained_run / "config.yaml"))
    DetectionCheckpointer(model).load(str(trained_run / "model_final.pth"))
    torch.testing.assert_close(dict(model.state_dict()), read_weights(trained_run / "model.safetensors").tensors)


def test_an_unlabelled_test_folder_gives_the_servers_zip(trained_run, synthetic, efpn):
    shutil.copytree(synthetic / "val/images", "test/images")
    assert efpn(*TRAIN, "--eval-only", *tiny_options("test", "out", {"MODEL.WEIGHTS": trained_run}))[0] == 0
    assert len(ZipFile("out/eval/test/Task2.zip").namelist()) == 4
    efpn("score", "out/eval/test/Task2.zip", synthetic, "--json", "s.json")
    assert json.loads(Path("s.json").read_text())["mAP"] == pytest.approx(scores_in(trained_run)["mAP"], abs=0.01)


def other_classes(synthetic):
    shutil.copytree(synthetic, "other")
    for path in Path("other").rglob("*.txt"):
        path.write_text(path.read_text().replace("plane", "glider"))
    return "other"


def test_evaluation_refuses_other_classes_anchors_or_no_training(trained_run, synthetic, efpn):
    trained = {"MODEL.WEIGHTS": trained_run}
    for data, settings, message in [
        (other_classes(synthetic), trained, "has objects of glider"),
        (synthetic, trained | {"MODEL.ANCHOR_GENERATOR.SIZES": [[8]]}, "was trained with MODEL.ANCHOR_GENERATOR.SIZES"),
        (synthetic, trained | {"MODEL.EFPN.ATTENTION": False}, "was trained with MODEL.EFPN.ATTENTION True"),
        (synthetic, {}, "no trained weights"),
    ]:
        status, output = efpn(*TRAIN, "--eval-only", *tiny_options(data, "out", settings))
        assert status == 1 and message in output


def test_fine_tuning_says_what_starts_fresh(trained_run, synthetic, caplog):
    cfg = tiny_config(other_classes(synthetic), settings={"MODEL.WEIGHTS": trained_run / "model.safetensors"})
    Trainer(cfg).resume_or_load(resume=False)
    assert "class_logits for storage-tank, tennis-court, vehicle" in caplog.text and "fresh: nothing" in caplog.text
    cfg.MODEL.ANCHOR_GENERATOR.SIZES = [[9, 20], [30, 40], [50, 60]]
    Trainer(cfg).resume_or_load(resume=False)
    assert "Starting fresh: proposal_generator." in caplog.text


def test_mistakes_are_one_line_before_the_first_step(trained_run, synthetic, efpn):
    for settings, message in [
        ({"SOLVER.MAX_ITR": 1}, "Did you mean SOLVER.MAX_ITER"),
        ({"DATASETS.TEST": "absent"}, "absent is neither a path nor a dataset name"),
        ({"DATASETS.TEST": other_classes(synthetic)}, "has objects of glider"),
        ({"OUTPUT_DIR": put("file", "") / "run"}, "Cannot write to file/run"),
        ({"OUTPUT_DIR": trained_run}, "already holds a run"),
        ({"MODEL.RESNETS.NORM": "FrozenBN"}, "frozen at random"),
        ({"MODEL.WEIGHTS": "absent.pth"}, "no weights file"),
    ]:
        status, output = efpn(*TRAIN, *tiny_options(synthetic, "out", settings))
        assert status == 1 and message in output.splitlines()[-1]
        assert not Path("out/metrics.json").exists()


def test_the_console_is_quiet_and_the_log_is_full(synthetic, efpn):
    status, output = efpn(*TRAIN, *tiny_options(synthetic, "out"))
    assert status == 0 and len(output.splitlines()) < 27
    assert all(text in Path("out/log.txt").read_text() and text not in output for text in ("MBDB(", "PIXEL_MEAN"))


def test_a_non_finite_loss_stops_the_run_and_names_the_images(synthetic):
    trainer = Trainer(tiny_config(synthetic, settings={"SOLVER.CHECKPOINT_PERIOD": 1}))

    def poison(trainer):
        if trainer.iter == 2:
            trainer.model.roi_heads.box_predictor.cls_score.bias.data[0] = torch.nan

    trainer.register_hooks([hooks.CallbackHook(after_step=poison)])
    with pytest.raises(UserError, match=r"step 3: non-finite loss on .*synthetic_train_\d+\.jpg"):
        trainer.train()
    assert all(value.isfinite().all() for value in read_weights("run/model_0000002.pth").tensors.values())


@pytest.mark.slow
def test_10_by_20_px_objects_are_learnt():
    for index in range(10):
        image, lines = Image.new("RGB", (96, 96), "gray"), []
        for x, y in random_boxes(3, 28, 1, 1, index)[:, :2].astype(int) * [0.7, 2.5] // 1 + [[0, 0], [32, 0], [64, 0]]:
            ImageDraw.Draw(image).rectangle((x, y, x + 9, y + 19), "white")
            lines.append(f"{x} {y} {x + 10} {y} {x + 10} {y + 20} {x} {y + 20} car")
        split = "val" if index < 2 else "train"
        image.save(put(f"d/{split}/images/{index}.png")), put(f"d/{split}/labelTxt/{index}.txt", "\n".join(lines))
    assert Trainer(tiny_config("d", settings={"SOLVER.MAX_ITER": 120})).train()["bbox"]["mAP"] > 90


def test_the_average_of_the_weights_by_hand():
    layer = torch.nn.Linear(1, 1, bias=False)
    average = WeightAverage(layer, 0.5)
    for step, value in ((0, 10), (1, 20), (100, 1)):
        layer.weight.data.fill_(value)
        average.update(step)
    assert average.averages["weight"].item() == pytest.approx(((0.1 * 10 + 0.9 * 20) + 1) / 2)


def test_the_average_includes_batch_norms_statistics():
    norm = torch.nn.BatchNorm2d(1)
    average = WeightAverage(torch.nn.Sequential(norm), 0.5)
    for step, value in ((0, 10), (100, 20)):
        norm.running_mean.fill_(value)
        average.update(step)
    assert average.averages["0.running_mean"].item() == 15 and "0.num_batches_tracked" not in average.averages


def test_more_ranks_scale_batch_rate_and_schedule():
    solver = Trainer.auto_scale_workers(load_config("DOTA/efpn_X_101_32x8d.yaml"), 4).SOLVER
    assert (solver.IMS_PER_BATCH, solver.BASE_LR, solver.MAX_ITER, solver.STEPS) == (4, 0.004, 45000, (35000, 40000))


@pytest.mark.parametrize(
    ("folder", "sampling"), [("DOTA", {"EFPN.CROPS.SIZE": 0, "EFPN.TILES.SIZE": 256}), ("RSOD", {})]
)
def test_real_datasets_train_by_path(real_data, folder, sampling):
    trainer = Trainer(tiny_config(real_data / folder, settings=sampling | {"DATASETS.TEST": []}))
    trainer.train()
    assert trainer.cfg.MODEL.ROI_HEADS.NUM_CLASSES == 4
    assert np.isfinite(trainer.storage.history("total_loss").latest())


def test_a_class_that_only_the_val_split_has_is_still_a_class(synthetic):
    shutil.copytree(synthetic, "d")
    put("d/val/labelTxt/synthetic_val_0.txt", "0 0 9 0 9 9 0 9 crane")
    assert Trainer(tiny_config("d")).cfg.EFPN.CLASSES == ["plane", "storage-tank", "tennis-court", "vehicle", "crane"]


def test_evaluation_takes_from_the_run_what_shapes_cannot_reveal():
    settings = {"EFPN.BANDS": [3, 2, 1], "MODEL.EFPN.DILATIONS": [4, 2, 1], "MODEL.AERIAL_HEADS.ROI_CANONICAL_SIZE": 50}
    cfg, trained = tiny_config(), tiny_config(settings=settings)
    assert with_trained_settings(cfg, Weights("run", {}, trained)) == trained


def test_a_program_that_abandons_the_loader_still_exits(synthetic):
    options = tiny_options(synthetic, "run", {"DATALOADER.NUM_WORKERS": 1})
    put(
        "program.py",
        f"""if __name__ == "__main__":
    from efpn_d2 import Trainer, load_config
    batches = iter(Trainer.build_train_loader(load_config("demo.yaml", {options})))
    print(len(next(batches)))
    """,
    )
    assert subprocess.check_output([sys.executable, "program.py"], timeout=120).strip() == b"2"


def test_eval_only_with_a_base_config_takes_the_runs_own_model_and_test_set(trained_run, efpn):
    shutil.copytree(trained_run, "run")
    next(Path("run").glob("eval/*/scores.json")).unlink()
    status, output = efpn(
        "train", "--config-file", "Base-EFPN.yaml", "--eval-only", "OUTPUT_DIR", "run", "MODEL.DEVICE", "cpu"
    )
    assert status == 0 and scores_in("run") == scores_in(trained_run) and "INPUT.MIN_SIZE_TEST 0" in output


def test_eval_only_follows_what_the_users_own_config_says_of_testing(trained_run, efpn):
    config = put("mine.yaml", "_BASE_: Base-EFPN.yaml\nEFPN: {TEST: {PROTOCOL: coco}}")
    efpn("train", "--config-file", config, "--eval-only", "MODEL.WEIGHTS", trained_run, "OUTPUT_DIR", "out")
    assert scores_in("out")["protocol"] == "coco"
