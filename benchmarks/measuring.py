"""Timing one contender in a process of its own, so that none inherits another's caches or memory."""

import multiprocessing
import os
import statistics
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

Work = Callable[[], Any]


@dataclass(frozen=True)
class Setting:
    scratch: Path
    device: str
    model: Path | None
    guided_model: Path | None
    oriented_run: Path | None


class Cost(NamedTuple):
    """`note` is what the work returned, if that was a number or text."""

    seconds: float
    peak_mb: float
    note: Any


class Row(NamedTuple):
    work: str
    against: str
    ours: Cost
    theirs: Cost | None = None


def measure(prepare: Callable[..., Work], *arguments: Any, repeats: int = 3, warm_ups: int = 1) -> Cost:
    """The median time of the work that `prepare(*arguments)` returns, and the process's peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_measure, prepare, arguments, repeats, warm_ups).result()


def _measure(prepare: Callable[..., Work], arguments: tuple[Any, ...], repeats: int, warm_ups: int) -> Cost:
    warnings.simplefilter("ignore")
    silence = os.open(os.devnull, os.O_WRONLY)
    os.dup2(silence, 1), os.dup2(silence, 2)
    work, times = prepare(*arguments), []
    for _ in range(warm_ups + repeats):
        started = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - started)
    note = result if isinstance(result, int | float | str) else None
    return Cost(statistics.median(times[warm_ups:]), _peak_mb(), note)


def _peak_mb() -> float:
    """Linux's own high-water mark, since getrusage would count the memory of the process that started this one."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) / 1024
