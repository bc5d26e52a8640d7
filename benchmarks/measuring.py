"""Timing one contender in a process of its own, so that none inherits another's caches or memory."""

import multiprocessing
import os
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

Work = Callable[[], Any]
_PAUSE = 0.25  # seconds, for the last contender's threads to stop spinning


@dataclass(frozen=True)
class Setting:
    scratch: Path
    device: str
    model: Path | None
    guided_model: Path | None
    oriented_run: Path | None
    baseline: Path | None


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
    return in_turns((prepare, *arguments), rounds=1, repeats=repeats, warm_ups=warm_ups)[0]


def in_turns(
    *contenders: tuple[Any, ...],
    rounds: int = 3,
    repeats: int = 1,
    warm_ups: int = 1,
    surroundings: Sequence[AbstractContextManager[Any]] = (),
) -> list[Cost]:
    """`measure` for each (prepare, *arguments). They take turns, so that a host whose speed drifts is fair to all.

    Each one's process is started within its entry of `surroundings`, if there are any.
    """
    with ExitStack() as stack:
        spawning = multiprocessing.get_context("spawn")
        processes = [stack.enter_context(ProcessPoolExecutor(1, spawning)) for _ in contenders]
        for index, (process, contender) in enumerate(zip(processes, contenders)):
            with surroundings[index] if surroundings else nullcontext():
                process.submit(_prepare, contender, warm_ups).result()
        turns = [[process.submit(_time, repeats).result() for process in processes] for _ in range(rounds)]
    by_contender = ([cost for turn in own for cost in turn] for own in zip(*turns))
    return [costs[-1]._replace(seconds=statistics.median(cost.seconds for cost in costs)) for costs in by_contender]


_prepared: list[Work] = []  # in a contender's own process


def _prepare(contender: tuple[Any, ...], warm_ups: int) -> None:
    warnings.simplefilter("ignore")
    silence = os.open(os.devnull, os.O_WRONLY)
    os.dup2(silence, 1), os.dup2(silence, 2)
    prepare, *arguments = contender
    _prepared.append(prepare(*arguments))
    _time(warm_ups)


def _time(repeats: int) -> list[Cost]:
    time.sleep(_PAUSE)
    costs = []
    for _ in range(repeats):
        started = time.perf_counter()
        result = _prepared[0]()
        seconds = time.perf_counter() - started
        costs.append(Cost(seconds, _peak_mb(), result if isinstance(result, int | float | str) else None))
    return costs


def _peak_mb() -> float:
    """Linux's own high-water mark, since getrusage would count the memory of the process that started this one."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) / 1024
