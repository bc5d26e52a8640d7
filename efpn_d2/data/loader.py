"""Batches of training samples, the same in a resumed run as in an unbroken one."""

import atexit
import multiprocessing
import signal
import weakref
from collections.abc import Generator, Iterator, Sequence
from itertools import count
from typing import Any

from detectron2.config import CfgNode
from detectron2.utils import comm
from torch.utils.data import DataLoader

from efpn_d2.core.dataset import Dataset
from efpn_d2.core.errors import UserError
from efpn_d2.data.samples import Mapper, Sample, TrainingSamples

Batch = list[Sample]


class TrainLoader:
    """This rank's share of each batch. Iteration begins at `first_step`."""

    def __init__(
        self, cfg: CfgNode, dataset: Dataset, augmentations: Sequence[Any] = (), mapper: Mapper | None = None
    ) -> None:
        self.samples = TrainingSamples(cfg, dataset, augmentations, mapper)
        self.batch_size = cfg.SOLVER.IMS_PER_BATCH
        self.workers = cfg.DATALOADER.NUM_WORKERS
        self.first_step = 0
        if self.batch_size % comm.get_world_size():
            raise UserError(
                f"SOLVER.IMS_PER_BATCH {self.batch_size} does not divide among {comm.get_world_size()} ranks. "
                "Change it, or set SOLVER.REFERENCE_WORLD_SIZE 1 to scale it."
            )

    def __iter__(self) -> Iterator[Batch]:
        batches = self._batches()
        # Workers ignore SIGTERM, so Python would wait for ever at exit on any that were not stopped.
        atexit.register(_close, weakref.ref(batches))
        return batches

    def _batches(self) -> Generator[Batch]:
        size, rank, ranks = self.batch_size, comm.get_rank(), comm.get_world_size()
        loader: DataLoader[Any] = DataLoader(
            self.samples,
            batch_sampler=(
                list(range(step * size + rank, (step + 1) * size, ranks)) for step in count(self.first_step)
            ),
            num_workers=self.workers,
            collate_fn=list,
            worker_init_fn=_leave_signals_to_the_trainer,
            multiprocessing_context=_start_method() if self.workers else None,
        )
        for batch in loader:
            for item in batch:
                if isinstance(item, UserError):
                    raise item
            yield batch


def _close(reference: "weakref.ref[Generator[Batch]]") -> None:
    if (batches := reference()) is not None:
        batches.close()


def _start_method() -> str:
    """Python 3.14's default on Linux would run the user's script again, and refuse a mapper that does not pickle."""
    method = multiprocessing.get_start_method()
    return "fork" if method == "forkserver" else method


def _leave_signals_to_the_trainer(worker: int) -> None:
    """Ctrl-C and a scheduler's SIGTERM reach every process, and the trainer needs one more batch to stop."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
