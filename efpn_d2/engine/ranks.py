"""Work that ranks share, done so that one rank's mistake is every rank's, and a slow rank is waited for."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from detectron2.utils import comm

from efpn_d2.core.errors import UserError

logger = logging.getLogger(__name__)

_MINUTES_BETWEEN_NOTICES = 10.0


class SharedError(UserError):
    """One that every rank raises at the same place, so that they can still wait for each other."""


def on_main_rank[T](work: Callable[[], T]) -> T:
    """Do `work` once, and give every rank its result or its UserError."""
    box: list[Any] = [_attempt(work) if comm.is_main_process() else None]
    if comm.get_world_size() > 1:
        with _telling_of_the_wait():
            dist.broadcast_object_list(box)
    (outcome,) = box
    if isinstance(outcome, UserError):
        raise outcome
    return outcome


def on_every_rank[T](work: Callable[[], T]) -> T:
    """Each rank does its own `work`. If any meets a UserError, all raise it."""
    outcome = _attempt(work)
    for error in comm.all_gather(outcome if isinstance(outcome, UserError) else None):
        if error:
            raise SharedError(*error.args)
    assert not isinstance(outcome, UserError)
    return outcome


def wait_for_ranks() -> None:
    """For as long as `launch` allows. Detectron2 gathers in a group of its own, which gives up after 30 minutes."""
    if comm.get_world_size() > 1:
        with _telling_of_the_wait():
            comm.synchronize()


def all_gather[T](value: T) -> list[T]:
    wait_for_ranks()
    return comm.all_gather(value)


def _attempt[T](work: Callable[[], T]) -> T | UserError:
    try:
        return work()
    except UserError as error:
        return error


@contextmanager
def _telling_of_the_wait() -> Iterator[None]:
    done, rank = threading.Event(), comm.get_rank()

    def tell() -> None:
        while not done.wait(60 * _MINUTES_BETWEEN_NOTICES):
            logger.error("Rank %d is still waiting for the others.", rank)  # the only level that every rank shows

    threading.Thread(target=tell, daemon=True).start()
    try:
        yield
    finally:
        done.set()
