"""Shrinking a scene until every object has a tile that holds enough of it. For training only."""

import numpy as np

from efpn_d2.core.geometry import sides
from efpn_d2.core.scene import Labels
from efpn_d2.tiling.clipping import clip_labels, shows_enough
from efpn_d2.tiling.grid import Tile, Tiling


def worst_share(sizes: np.ndarray, tiling: Tiling) -> np.ndarray:
    """The share of each (w, h) box in its best tile, when the seams fall as badly as they can."""
    held = np.minimum((sizes + tiling.overlap) / 2, tiling.size)
    return np.minimum(1, held / sizes).prod(axis=1)


def adaptive_rates(sizes: np.ndarray, tiling: Tiling, min_visible: float) -> np.ndarray:
    """For each (w, h) box, the largest rate up to 1 at which its worst share is `min_visible`.

    This is the paper's equation 17 where both scaled sides exceed the overlap. That equation credits a
    thinner side with more than its whole length, and so under-shrinks bridges and harbors.
    """
    enough, too_large = np.zeros(len(sizes)), np.ones(len(sizes))
    for _ in range(40):
        rates = (enough + too_large) / 2
        fits = worst_share(sizes * rates[:, None], tiling) >= min_visible
        enough, too_large = np.where(fits, rates, enough), np.where(fits, too_large, rates)
    return np.where(too_large == 1, 1.0, enough)


def best_shares(labels: Labels, tiles: list[Tile]) -> np.ndarray:
    """The largest share of each object that any one tile holds."""
    pieces = clip_labels(labels, np.array([tile.window for tile in tiles]))
    best = np.zeros(len(labels))
    np.maximum.at(best, pieces.object, pieces.share)
    return best


def training_tiles(labels: Labels, width: int, height: int, tiling: Tiling, min_visible: float) -> list[Tile]:
    """The scene's own tiles, and those of the shrunken scene if some object calls for them."""
    native = tiling.tiles(width, height)
    if len(native) == 1 or len(labels) == 0:
        return native
    one_tile = tiling.size / max(width, height)
    rate = max(one_tile, float(adaptive_rates(sides(labels.boxes), tiling, min_visible).min()))
    # The rate is exact for boxes. A slanted polygon can lose one end to each seam, so check the real cuts.
    unheld = labels[~shows_enough(best_shares(labels, native), min_visible)]
    while True:
        shrunken = tiling.tiles(width, height, rate) if rate < 1 else []
        if rate == one_tile or shows_enough(best_shares(unheld, shrunken or native), min_visible).all():
            return native + shrunken
        rate = max(one_tile, rate * 0.95)
