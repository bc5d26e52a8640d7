"""Detectron2's DefaultTrainer, for aerial scenes and for runs that get interrupted."""

import logging
import weakref
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from inspect import getattr_static
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer, HookBase, TrainerBase, hooks
from detectron2.evaluation import DatasetEvaluator, DatasetEvaluators
from detectron2.utils import comm
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from efpn_d2.config.checks import ignored_keys
from efpn_d2.core.errors import UserError
from efpn_d2.core.files import make_folder
from efpn_d2.core.settings import flatten
from efpn_d2.data.datasets import AlreadyRead, evaluation_dataset, reading_once, training_data, training_parts
from efpn_d2.data.identity import DIGEST_VERSION, scene_digests
from efpn_d2.data.loader import TrainLoader
from efpn_d2.data.registry import in_catalog
from efpn_d2.data.samples import Mapper
from efpn_d2.engine import run_files
from efpn_d2.engine.checkpointer import RunCheckpointer
from efpn_d2.engine.evaluator import THRESHOLDS_TASK, SceneEvaluator, report_folder
from efpn_d2.engine.hooks import Evaluate, KeepBest, SaveAndStop, ShowProgress, WriteMetrics
from efpn_d2.engine.preparation import complete_config, complete_for_testing
from efpn_d2.engine.ranks import SharedError, on_main_rank, wait_for_ranks
from efpn_d2.engine.resuming import read_latest_checkpoint, refuse_another_experiment, restore_at_step
from efpn_d2.engine.solver import WeightAverage, batch_statistics, build_optimizer
from efpn_d2.engine.step import DivergedError, TrainStep
from efpn_d2.engine.testing import SceneModel, evaluate_scenes, scene_batches
from efpn_d2.engine.torch_model import TorchTileModel
from efpn_d2.images.bands import Rendering
from efpn_d2.modeling.build import build_fast_model
from efpn_d2.modeling.compat import quiet_iopath
from efpn_d2.modeling.fast.fusion import copy_sharing_weights
from efpn_d2.modeling.hardware import describe_hardware
from efpn_d2.weights.run_folder import RunFolder

logger = logging.getLogger(__name__)


class Trainer(DefaultTrainer):
    """Trains the model that `cfg` describes into cfg.OUTPUT_DIR, and evaluates it on whole scenes.

    Extend it as any DefaultTrainer, by overriding a `build_*` method. `build_augmentations`, `build_mapper` and
    `add_config_keys` are ours.

    Args:
        cfg: from `load_config`. `self.cfg` is a copy, completed with the classes, scales and anchors.

    Example:
        >>> trainer = Trainer(load_config("NWPU/efpn_R_18_lite.yaml"))
        >>> trainer.resume_or_load(resume=True)
        >>> trainer.train()["bbox"]["mAP"]
    """

    iter: int
    start_iter: int

    def __init__(self, cfg: CfgNode) -> None:
        self.folder = RunFolder(cfg.OUTPUT_DIR)
        make_folder(self.folder.path)
        on_main_rank(self.folder.refuse_if_busy)
        self._checkpoint = on_main_rank(lambda: read_latest_checkpoint(self.folder))
        self._datasets: AlreadyRead = {}
        with reading_once(self._datasets):
            cfg = complete_config(cfg, self._checkpoint.config if self._checkpoint else None, self._makes_own_samples())
            cfg = self.auto_scale_workers(cfg, comm.get_world_size())
            self._scene_digests = scene_digests(training_data(cfg))
            torch.manual_seed(cfg.SEED)
            with in_catalog(training_parts(cfg)), quiet_iopath():
                self._build_parts(cfg)
        self.network = self.checkpointer.model
        self.average = WeightAverage(self.network, cfg.EFPN.SOLVER.AVERAGE_DECAY)
        self.steps_taken = self._steps_saved = 0
        self._best_of_users_hooks: list[Any] = []
        self._last_eval_results: dict[str, Any] = {}
        self._loaded = False
        with reading_once(self._datasets):
            self.register_hooks(self.build_hooks())
        if ignored := ignored_keys(cfg, our_loader=isinstance(self.data_loader, TrainLoader)):
            logger.warning("These settings have no effect here: %s.", ", ".join(ignored))

    @classmethod
    def _makes_own_samples(cls) -> bool:
        """Whether a subclass overrides how training samples are made."""
        names = ("build_train_loader", "build_mapper")
        return any(getattr_static(cls, name) is not getattr_static(Trainer, name) for name in names)

    def _build_parts(self, cfg: CfgNode) -> None:
        """Detectron2's constructor, and then our step and checkpointer in place of its own."""
        if comm.get_world_size() > 1 and cfg.MODEL.DEVICE == "cpu":
            # It would hand DDP a GPU.
            TrainerBase.__init__(self)
            model = self.build_model(cfg)
            optimizer, loader = self.build_optimizer(cfg, model), self.build_train_loader(cfg)
            model = DistributedDataParallel(model, broadcast_buffers=False)
            self.scheduler = self.build_lr_scheduler(cfg, optimizer)
            self.cfg, self.max_iter = cfg, cfg.SOLVER.MAX_ITER
        else:
            self.__dict__["build_hooks"] = list  # they must wait for the checkpointer that they will use
            super().__init__(cfg)
            del self.__dict__["build_hooks"]
            model, optimizer, loader = self.model, self.optimizer, self.data_loader
        self._trainer = TrainStep(cfg, model, loader, optimizer)
        self.checkpointer = RunCheckpointer(model, weakref.proxy(self))

    def resume_or_load(self, resume: bool = True) -> None:
        """Continue from the folder's last checkpoint, or else start from MODEL.WEIGHTS."""
        checkpoint, self._checkpoint = self._checkpoint, None
        self._set_thresholds([])  # any in the config are those of other weights
        if resume and checkpoint:
            refuse_another_experiment(checkpoint, self.cfg, self._scene_digests)
            self.checkpointer.restore(checkpoint)
            if checkpoint.config and self.start_iter == self.max_iter:
                self._set_thresholds(checkpoint.config.EFPN.TEST.THRESHOLDS)
            logger.info("Resuming from %s at step %d.", checkpoint.source, self.start_iter)
        elif not self.steps_taken:
            on_main_rank(self.folder.refuse_if_used)
            if resume:
                logger.info("%s has no checkpoint, so training starts at step 0.", self.folder.path)
            self._load_initial_weights()
        self._loaded = True

    def train(self) -> dict[str, Any]:
        """Train to SOLVER.MAX_ITER, write the model file, and return its scores on DATASETS.TEST."""
        if not self._loaded:
            self.resume_or_load(resume=False)
        logger.info("Running on %s.", describe_hardware(self._trainer.device, self._trainer.dtype))
        if isinstance(self.data_loader, TrainLoader):
            self.data_loader.first_step = self.start_iter
        for hook, best in zip(self.hooks_of_type(hooks.BestCheckpointer), self._best_of_users_hooks):
            hook.best_metric, hook.best_iter = best
        with ExitStack() as stack:
            on_main_rank(lambda: stack.enter_context(self.folder.training()))
            on_main_rank(lambda: run_files.begin(self.folder, self.cfg, self.start_iter))
            stack.enter_context(reading_once(self._datasets))
            stack.enter_context(quiet_iopath())
            stack.callback(self._trainer.close)
            stack.callback(self.release_signals)
            try:
                super().train()
            except Exception as error:
                self._save_after(error)
                if isinstance(error, SharedError):
                    wait_for_ranks()  # torchrun kills the rank that is saving as soon as another exits
                raise
            if comm.is_main_process():
                run_files.save_loss_plot(self.folder)
                # The thresholds date from the final evaluation, and so may the best of a BestCheckpointer.
                if self.cfg.DATASETS.TEST:
                    self.save_checkpoint()
                    run_files.save_config(self.folder, self.cfg)
                if self.cfg.EFPN.TEST.INT8:
                    run_files.add_graphs(self.folder, self.cfg, self.weights())
                logger.info("The trained model is %s", run_files.model_path(self.folder))
        return self._last_eval_results

    def run_step(self) -> None:
        super().run_step()
        self.average.update(self.iter)
        self.steps_taken = self.iter + 1

    def after_train(self) -> None:
        self.iter = min(self.iter, self.max_iter)  # it overshoots if no step was left to take
        super().after_train()

    def weights(self) -> dict[str, Tensor]:
        """The weights that are evaluated and saved: the moving average, if there is one."""
        return self.network.state_dict() | self.average.averages

    def evaluate(self) -> dict[str, Any]:
        """Score the current weights on DATASETS.TEST, and choose their score thresholds there."""
        if self.cfg.DATASETS.TEST:
            self._set_thresholds([])
            model = copy_sharing_weights(self.network)
            weights = self.weights()
            # Each rank has statistics of its own, and it is the main one's that are saved.
            shared = on_main_rank(lambda: {name: weights[name].cpu() for name in batch_statistics(self.network)})
            model.load_state_dict(weights | {name: shared[name].to(weights[name]) for name in shared}, assign=True)
            with reading_once(self._datasets):
                self._last_eval_results = self.test(self.cfg, model)
            self._set_thresholds(_chosen_thresholds(self.cfg, self._last_eval_results))
        return self._last_eval_results

    def save_checkpoint(self) -> None:
        """On the main rank. After the last step it also writes the model file."""
        finished, step = self.steps_taken == self.max_iter, self.steps_taken - 1
        self.checkpointer.save("model_final" if finished else f"model_{step:07d}", iteration=step)
        self._steps_saved = self.steps_taken
        if finished:
            run_files.finish(self.folder, self.cfg, self.weights())

    def register_hooks(self, hooks: list[HookBase | None]) -> None:
        super().register_hooks(hooks)
        # Saving comes last, so that a checkpoint has every hook's state as it is after the step.
        self._hooks.sort(key=lambda hook: isinstance(hook, SaveAndStop))

    def hooks_of_type[Hook: HookBase](self, kind: type[Hook]) -> list[Hook]:
        return [hook for hook in self._hooks if isinstance(hook, kind)]

    def release_signals(self) -> None:
        """Give SIGTERM and Ctrl-C back to their earlier handlers."""
        for hook in self.hooks_of_type(SaveAndStop):
            hook.restore_signals()

    def state_dict(self) -> dict[str, Any]:
        return TrainerBase.state_dict(self) | {
            "iteration": self.steps_taken - 1,
            "step": self._trainer.state_dict(),
            "average": self.average.state_dict(),
            "scenes": self._scene_digests,
            "scenes_version": DIGEST_VERSION,
            "best": [(hook.best_metric, hook.best_iter) for hook in self.hooks_of_type(hooks.BestCheckpointer)],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        hook_states = {name: value for name, value in state.get("hooks", {}).items() if name != "LRScheduler"}
        TrainerBase.load_state_dict(self, state | {"hooks": hook_states})
        self.start_iter = self.steps_taken = self._steps_saved = self.iter + 1
        restore_at_step(
            self.optimizer, self.scheduler, self.start_iter, lambda: self._trainer.load_state_dict(state["step"])
        )
        self.average.load_state_dict(state["average"])
        self._best_of_users_hooks = state.get("best", [])
        self._loaded = True

    def build_hooks(self) -> list[HookBase]:
        trainer = weakref.proxy(self)
        on_main = comm.is_main_process()
        listed = [
            hooks.IterationTimer(),
            hooks.LRScheduler(),
            ShowProgress() if on_main else None,
            Evaluate(self.cfg.TEST.EVAL_PERIOD, lambda: trainer.evaluate()),
            KeepBest() if on_main else None,
            SaveAndStop(self.checkpointer, self.cfg.SOLVER.CHECKPOINT_PERIOD),
            WriteMetrics(lambda: trainer.build_writers()) if on_main else None,
        ]
        return [hook for hook in listed if hook]

    @classmethod
    def add_config_keys(cls, cfg: CfgNode) -> None:
        """Add keys of your own, with their defaults, before `train_net.py` reads the config file."""

    @classmethod
    def build_model(cls, cfg: CfgNode) -> nn.Module:
        model = build_fast_model(cfg)
        logger.debug("Model:\n%s", model)
        return model

    @classmethod
    def build_optimizer(cls, cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
        return build_optimizer(cfg, model)

    @classmethod
    def build_augmentations(cls, cfg: CfgNode) -> Sequence[Any]:
        """Detectron2 augmentations for each training crop or tile, after ours."""
        return []

    @classmethod
    def build_mapper(cls, cfg: CfgNode) -> Mapper | None:
        """A function from each finished training sample, with "image" and "instances", to the one to use."""
        return None

    @classmethod
    def build_train_loader(cls, cfg: CfgNode) -> Iterable[Any]:
        with reading_once():
            return TrainLoader(cfg, training_data(cfg), cls.build_augmentations(cfg), cls.build_mapper(cfg))

    @classmethod
    def build_test_loader(cls, cfg: CfgNode, dataset_name: str) -> Iterable[Any]:
        """Batches of Detectron2's dicts. One with an "image" is detected in that, and one without in its file."""
        return scene_batches(evaluation_dataset(cfg, dataset_name))

    @classmethod
    def build_evaluator(cls, cfg: CfgNode, dataset_name: str) -> DatasetEvaluator:
        dataset = evaluation_dataset(complete_for_testing(cfg), dataset_name)
        rendering = Rendering.from_config(flatten(cfg))
        folder, test = report_folder(cfg, dataset), cfg.EFPN.TEST
        return SceneEvaluator(dataset, folder, test.PROTOCOL, rendering, test.THRESHOLDS)

    @classmethod
    def test(
        cls, cfg: CfgNode, model: nn.Module, evaluators: DatasetEvaluator | Sequence[DatasetEvaluator] | None = None
    ) -> dict[str, Any]:
        """Results by dataset name; or the results themselves, if there is one dataset."""
        if isinstance(evaluators, DatasetEvaluator):
            evaluators = [evaluators]
        results = {}
        with reading_once(), quiet_iopath():
            cfg = complete_for_testing(cfg)
            scene_model = SceneModel(cfg, TorchTileModel(cfg, model))
            for index, name in enumerate(cfg.DATASETS.TEST):
                logger.info("Detecting in %s on %s.", name, scene_model.tile_model.runs_on)
                with in_catalog([evaluation_dataset(cfg, name)]):
                    evaluator = evaluators[index] if evaluators else cls.build_evaluator(cfg, name)
                    evaluator = DatasetEvaluators(evaluator) if isinstance(evaluator, list) else evaluator
                    results[name] = evaluate_scenes(scene_model, cls.build_test_loader(cfg, name), evaluator, name)
        return next(iter(results.values())) if len(results) == 1 else results

    def _set_thresholds(self, thresholds: list[float]) -> None:
        self.cfg.EFPN.TEST["THRESHOLDS"] = thresholds  # by key, which a frozen config allows

    def _load_initial_weights(self) -> None:
        model = self.cfg.MODEL
        if model.WEIGHTS:
            self.checkpointer.load(model.WEIGHTS, checkpointables=[])
        elif model.BACKBONE.FREEZE_AT or model.RESNETS.NORM == "FrozenBN":
            raise UserError(
                "MODEL.WEIGHTS is empty, so the trunk would be frozen at random. Name pretrained weights, or set "
                "MODEL.RESNETS.NORM GN and MODEL.BACKBONE.FREEZE_AT 0."
            )
        else:
            logger.info("MODEL.WEIGHTS is empty, so everything starts fresh.")

    def _save_after(self, error: Exception) -> None:
        """Keep the steps taken so far, unless it is the weights that went wrong."""
        if comm.is_main_process() and self.steps_taken > self._steps_saved and not isinstance(error, DivergedError):
            with suppress(UserError):  # the disk may be what failed
                self.save_checkpoint()
                logger.warning("Saved after step %d. Put the error right, and add --resume.", self.steps_taken)


def _chosen_thresholds(cfg: CfgNode, results: dict[str, Any]) -> list[float]:
    """Those of the first test set that chose any. `results` are as `Trainer.test` gives them."""
    by_dataset = [results] if len(cfg.DATASETS.TEST) == 1 else results.values()
    chosen = (own[THRESHOLDS_TASK] for own in by_dataset if THRESHOLDS_TASK in own)
    return list(next(chosen, {}).values())
