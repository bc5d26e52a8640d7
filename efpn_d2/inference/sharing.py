"""How the ranks of a job share its images, and the tiles of a large one."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Any, NamedTuple, Self

from efpn_d2.core.errors import UserError
from efpn_d2.images.finding import Place
from efpn_d2.images.opening import image_header

_PIXELS_FOR_A_RANK = 8e6  # several tiles, which repay opening the image once more


class Ranks(NamedTuple):
    """This process among those that share a job. `all_gather` gives every one of them the value of each."""

    own: int = 0
    total: int = 1
    all_gather: Callable[[Any], list[Any]] = lambda value: [value]


def divide(images: Sequence[Place], ranks: Ranks) -> tuple[list[Place], list[Place]]:
    """The images that all the ranks work on together, and those that this one has to itself."""
    if ranks.total == 1:
        return [], list(images)
    own_large = [index for index in range(ranks.own, len(images), ranks.total) if _is_large(images[index], ranks)]
    large = {index for share in ranks.all_gather(own_large) for index in share}
    small = [place for index, place in enumerate(images) if index not in large]
    return [images[index] for index in sorted(large)], small[ranks.own :: ranks.total]


def _is_large(place: Place, ranks: Ranks) -> bool:
    if not isinstance(place, Path):  # on a server, where many readers gain the most
        return True
    with suppress(UserError):  # the rank that gets it will report that
        width, height = image_header(place).size
        return width * height >= _PIXELS_FOR_A_RANK * min(ranks.total, 8)
    return False


class SharedScene:
    """The ranks' work on one image. Each meets the others exactly once, even if it fails first."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self._has_met = ranks, False

    def own_part(self, tiles: list[Any]) -> list[Any]:
        return tiles[self.ranks.own :: self.ranks.total]

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`. If one of them has failed, all raise its error."""
        self._has_met = True
        values = self.ranks.all_gather(value)
        if errors := [each for each in values if isinstance(each, UserError)]:
            raise errors[0]
        return values

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if not self._has_met and (error is None or isinstance(error, UserError)):  # any other ends every rank
            self.gather(error)
