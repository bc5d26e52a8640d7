"""Drawing, at random, the anchors or RoIs of a batch that a loss is taken at.

N: images.  A: candidates in each.
"""

import torch
from torch import Tensor


def draw_examples(
    labels: Tensor, count: int, object_share: float, favoured: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The image and position of up to `count` candidates of each image, from (N, A) labels as `match` gives them.

    At most `object_share` of `count` are objects. Up to half of the rest come from those that `favoured` marks.
    """
    drawn = _at_random(labels == 1, int(count * object_share))
    background = labels == 0
    if favoured is not None:
        drawn |= _at_random(background & favoured, (count - _number(drawn)) // 2)
    drawn |= _at_random(background & ~drawn, count - _number(drawn))
    image, position = drawn.nonzero().unbind(1)
    return image, position


def _at_random(mask: Tensor, count: Tensor | int) -> Tensor:
    """`mask` with only `count` of the places that it marks in each row, or all if there are fewer."""
    order = torch.randperm(mask.shape[1], device=mask.device).expand_as(mask)
    shuffled = mask.gather(1, order)
    first = shuffled & (shuffled.cumsum(dim=1, dtype=torch.int32) <= count)
    return torch.empty_like(first).scatter_(1, order, first)


def _number(mask: Tensor) -> Tensor:
    return mask.count_nonzero(dim=1)[:, None]
