"""What the trainer does around its steps."""

import logging
import math
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from detectron2.engine import HookBase, hooks
from detectron2.utils import comm
from detectron2.utils.events import EventWriter

from efpn_d2.core.console import console, progress_bar
from efpn_d2.engine.ranks import on_main_rank
from efpn_d2.weights.reading import read_weights
from efpn_d2.weights.run_folder import BEST

logger = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_SECONDS_BETWEEN_LINES = 60


class Stopped(SystemExit):
    """Training was asked to stop, and saved first. The exit status is 128 plus the signal's number."""


class SaveAndStop(hooks.PeriodicCheckpointer):
    """Saves every `period` steps, at the end, and when SIGTERM or Ctrl-C arrives, which then ends the run."""

    def __init__(self, checkpointer: Any, period: int) -> None:
        super().__init__(checkpointer, period)
        self.received = 0
        self.previous_handlers: dict[int, Any] = {}

    def before_train(self) -> None:
        super().before_train()
        self.received = 0
        if threading.current_thread() is threading.main_thread():
            self.previous_handlers = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}
        if self.trainer.start_iter == self.max_iter:  # no step is left, but harmless settings may have changed
            on_main_rank(self.trainer.save_checkpoint)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.received = number

    def after_step(self) -> None:
        done = self.trainer.iter + 1
        received = max(comm.all_gather(self.received))  # every rank must stop at the same step
        if received or done == self.max_iter or (self.period > 0 and done % self.period == 0):
            on_main_rank(self.trainer.save_checkpoint)
        if received:
            logger.info("Stopped and saved after step %d. Add --resume to continue.", done)
            raise Stopped(128 + received)

    def after_train(self) -> None:
        self.restore_signals()

    def restore_signals(self) -> None:
        while self.previous_handlers:
            signal.signal(*self.previous_handlers.popitem())


class Evaluate(hooks.EvalHook):
    """Detectron2's own would also evaluate after an error in the last step, and on that rank alone."""

    def after_train(self) -> None:
        if self.trainer.iter == self.trainer.max_iter:
            self.trainer.release_signals()  # the final checkpoint is saved, so Ctrl-C may act at once
            super().after_train()


class KeepBest(HookBase):
    """Keeps the weights with the highest mAP on the first test set as model_best.pth, across resumes too.

    The oriented mAP counts where there is one. It stands aside for a BestCheckpointer of the user's.
    """

    def before_train(self) -> None:
        path = self.trainer.folder.path / BEST
        self.best = read_weights(path).extras.get("score", -math.inf) if path.exists() else -math.inf

    def after_step(self) -> None:
        latest = self.trainer.storage.latest()
        upright = next((name for name in latest if name.endswith("bbox/mAP")), "")
        oriented = upright.removesuffix("bbox/mAP") + "oriented/mAP"
        score, _ = latest.get(oriented) or latest.get(upright, (-math.inf, None))
        if score > self.best and not self.trainer.hooks_of_type(hooks.BestCheckpointer):
            self.best = score
            self.trainer.checkpointer.save(
                BEST.removesuffix(".pth"), iteration=self.trainer.steps_taken - 1, score=score
            )

    def after_train(self) -> None:
        if self.trainer.iter == self.trainer.max_iter:
            self.after_step()


class WriteMetrics(hooks.PeriodicWriter):
    """Opens its writers only when training starts, since that touches a folder which may yet be refused."""

    def __init__(self, build_writers: Callable[[], list[EventWriter]]) -> None:
        super().__init__([], period=20)
        self.build_writers = build_writers

    def before_train(self) -> None:
        super().__init__(self.build_writers(), period=20)


class ShowProgress(HookBase):
    """A bar with the loss and the time left; and a line a minute, which shows only where a bar cannot."""

    def __init__(self) -> None:
        self.bar = progress_bar()

    def before_train(self) -> None:
        self.task = self.bar.add_task("Training", total=self.trainer.max_iter, completed=self.trainer.start_iter)
        self.bar.start()
        self.started = self.last_line = time.monotonic()

    def after_step(self) -> None:
        done, total, now = self.trainer.iter + 1, self.trainer.max_iter, time.monotonic()
        loss = self.trainer.storage.history("total_loss").avg(50)
        self.bar.update(self.task, completed=done, description=f"Training, loss {loss:.3f}")
        if now - self.last_line > _SECONDS_BETWEEN_LINES or done == total:
            self.last_line = now
            left = (now - self.started) / (done - self.trainer.start_iter) * (total - done)
            level = logging.DEBUG if console.is_terminal else logging.INFO
            logger.log(level, "Step %d of %d, loss %.3f, %.1f min left", done, total, loss, left / 60)

    def after_train(self) -> None:
        if not self.bar.disable:
            self.bar.stop()
