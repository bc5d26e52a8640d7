"""Trainer as Detectron2's users extend it."""

import json
import multiprocessing
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import CfgNode
from detectron2.data import DatasetMapper, build_detection_test_loader, build_detection_train_loader
from detectron2.data import transforms as T
from detectron2.engine import DefaultTrainer, HookBase, SimpleTrainer, hooks
from detectron2.evaluation import COCOEvaluator
from detectron2.utils.events import EventWriter
from support import put, tiny_config, tiny_options

from efpn_d2 import Detector, Trainer, load_config
from efpn_d2.engine.models import load_network
from efpn_d2.modeling.matching import TrueBoxes
from efpn_d2.weights.reading import read_weights


class StepCounter(HookBase):
    steps = np.int64(0)  # as hooks' own arithmetic tends to give

    def after_step(self):
        self.steps += 1

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


class Customised(Trainer):
    @classmethod
    def add_config_keys(cls, cfg):
        cfg.MINE = CfgNode({"NOISE": 0.0})

    @classmethod
    def build_augmentations(cls, cfg):
        return [T.RandomCrop("absolute", (64, 80))]

    @classmethod
    def build_mapper(cls, cfg):
        return lambda sample: sample | {"image": sample["image"] + cfg.MINE.NOISE * torch.randn(3, 64, 80)}

    def build_hooks(self):
        listed = super().build_hooks()
        listed.insert(-1, StepCounter())
        listed.insert(-1, hooks.BestCheckpointer(2, self.checkpointer, "bbox/AR@100", "min"))
        return listed


def customised(synthetic, folder, steps):
    settings = {"SOLVER.MAX_ITER": steps, "TEST.EVAL_PERIOD": 2, "SOLVER.LR_SCHEDULER_NAME": "WarmupMultiStepLR"}
    settings |= {"SOLVER.WARMUP_ITERS": 0, "SOLVER.STEPS": [1]}
    config = put("mine.yaml", "_BASE_: demo.yaml\nMINE:\n  NOISE: 2.0\n")
    trainer = Customised(load_config(config, tiny_options(synthetic, folder, settings), Customised.add_config_keys))
    trainer.resume_or_load()
    trainer.train()
    return trainer


def test_a_users_hook_augmentation_mapper_and_config_key_work_and_resume_exactly(synthetic):
    straight = customised(synthetic, "straight", 6)
    first = customised(synthetic, "stopped", 3)
    (first_best,) = first.hooks_of_type(hooks.BestCheckpointer)
    assert read_weights("stopped/model_best.pth").extras["iteration"] == first_best.best_iter
    assert Path("stopped/last_checkpoint").read_text() == "model_final.pth"
    stored = read_weights("stopped/model_final.pth").extras["efpn_trainer"]["best"]
    assert stored == [(first_best.best_metric, first_best.best_iter)]
    resumed = customised(synthetic, "stopped", 6)
    assert resumed.start_iter == 3 and resumed.hooks_of_type(StepCounter)[0].steps == 6
    assert resumed.hooks_of_type(hooks.BestCheckpointer)[0].best_metric <= first_best.best_metric
    torch.testing.assert_close(resumed.weights(), straight.weights(), rtol=0, atol=0)
    assert load_network("stopped/model.safetensors", {})[0].MINE.NOISE == 2.0
    assert len(Detector("stopped", score=1)(put("a.png"))) == 0


def test_it_is_a_default_trainer_with_the_usual_parts_and_metrics(synthetic, monkeypatch):
    calls, construct = [], DefaultTrainer.__init__
    monkeypatch.setattr(DefaultTrainer, "__init__", lambda *arguments: calls.append(construct(*arguments)))
    trainer = Trainer(tiny_config(synthetic, settings={"SOLVER.MAX_ITER": 6}))
    assert (
        calls
        and isinstance(trainer._trainer, SimpleTrainer)
        and isinstance(trainer.checkpointer, DetectionCheckpointer)
    )
    assert all(
        trainer.hooks_of_type(kind) for kind in (hooks.EvalHook, hooks.PeriodicCheckpointer, hooks.PeriodicWriter)
    )
    trainer.train()
    names = {name for line in Path("run/metrics.json").read_text().splitlines() for name in json.loads(line)}
    assert names >= {"total_loss", "lr", "time", "data_time", "eta_seconds", "rpn/num_pos_anchors", "bbox/mAP"}
    assert names >= {"roi_head/num_fg_samples", "fast_rcnn/cls_accuracy"}


def test_every_build_method_takes_effect(synthetic):
    seen = Counter()

    class Writer(EventWriter):
        def write(self):
            seen["writes"] += 1

    class Stock(Trainer):
        @classmethod
        def build_model(cls, cfg):
            model = DefaultTrainer.build_model(cfg)
            model.register_forward_pre_hook(
                lambda _, inputs: seen.update(["stock mapper"] * ("image_id" in inputs[0][0]))
            )
            return model

        @classmethod
        def build_optimizer(cls, cfg, model):
            return torch.optim.RMSprop(model.parameters(), 1e-4)

        @classmethod
        def build_lr_scheduler(cls, cfg, optimizer):
            return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

        @classmethod
        def build_train_loader(cls, cfg):
            return build_detection_train_loader(
                cfg, mapper=DatasetMapper(cfg, True, augmentations=[T.Resize((96, 128))])
            )

        def build_writers(self):
            return [Writer()]

    for steps in (2, 4):
        trainer = Stock(tiny_config(synthetic, settings={"DATASETS.TEST": [], "SOLVER.MAX_ITER": steps}))
        trainer.resume_or_load()
        trainer.train()
    assert seen["stock mapper"] == 4 and seen["writes"] > 0
    assert isinstance(trainer.optimizer, torch.optim.RMSprop) and trainer.optimizer.param_groups[0]["lr"] == 1e-4 / 16


@pytest.mark.slow
def test_a_users_test_loader_and_detectron2s_evaluator(trained_run):
    class Stock(Trainer):
        @classmethod
        def build_test_loader(cls, cfg, name):
            return build_detection_test_loader(
                cfg, name, mapper=DatasetMapper(cfg, False, augmentations=[T.Resize((330, 440))])
            )

        @classmethod
        def build_evaluator(cls, cfg, name):
            return COCOEvaluator(name, output_dir="coco", use_fast_impl=False)

    class Blind(Trainer):
        @classmethod
        def build_test_loader(cls, cfg, name):
            return [[item | {"image": torch.zeros(3, 300, 400)}] for (item,) in super().build_test_loader(cfg, name)]

    cfg, model = load_network(trained_run, {"OUTPUT_DIR": "out"})
    assert Stock.test(cfg, model)["bbox"]["AP50"] > 85
    assert Blind.test(cfg, model)["bbox"]["mAP"] < 5


def test_keys_that_have_no_effect_are_listed(synthetic, caplog):
    Trainer(tiny_config(synthetic, settings={"TEST.AUG.ENABLED": True, "DATALOADER.SAMPLER_TRAIN": "RepeatFactor"}))
    assert "no effect here: DATALOADER.SAMPLER_TRAIN, TEST.AUG.ENABLED." in caplog.text


@pytest.mark.parametrize("generator", ["RPN", "AerialRPN"])
def test_a_cut_object_makes_no_positive_anchor(generator):
    put("d/a.png", size=(100, 100)), put("d/a.txt", "4 4 36 4 36 36 4 36 ship 0\n60 60 92 60 92 92 60 92 ship 2")
    settings = {"MODEL.PROPOSAL_GENERATOR.NAME": generator, "EFPN.CROPS.SIZE": 0, "EFPN.AUGMENT.QUARTER_TURNS": False}
    cfg = tiny_config("d:all", settings=settings | {"INPUT.RANDOM_FLIP": "none"})
    truth = next(iter(Trainer.build_train_loader(cfg)))[0]["instances"]
    rpn, anchors = Trainer.build_model(cfg).proposal_generator, torch.tensor([[4.0, 4, 36, 36], [60, 60, 92, 92]])
    if generator == "RPN":
        positive = anchors[rpn.label_and_sample_anchors([type(truth.gt_boxes)(anchors)], [truth])[0][0] == 1]
    else:
        positive = rpn.sample(anchors[None], TrueBoxes.of([truth])).boxes
    assert positive.tolist() == [[4, 4, 36, 36]]


def test_workers_take_a_mapper_that_does_not_pickle_under_python_3_14s_start_method(synthetic):
    class Marking(Trainer):
        @classmethod
        def build_mapper(cls, cfg):
            return lambda item: item | {"marked": True}

    before = multiprocessing.get_start_method()
    multiprocessing.set_start_method("forkserver", force=True)
    try:
        loader = Marking.build_train_loader(tiny_config(synthetic, settings={"DATALOADER.NUM_WORKERS": 1}))
        assert next(iter(loader))[0]["marked"]
    finally:
        multiprocessing.set_start_method(before, force=True)
