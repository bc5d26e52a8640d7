"""Merging the detections of overlapping tiles into one box for each object.

This is not NMS over the scene: boxes around slanted neighbours overlap heavily, and two boxes that one
tile kept apart are two objects. Only boxes from different tiles are compared. A box is "cut" if it reaches
a seam: an edge of its tile that is not an edge of the scene.

A box here is upright or turned, as the detections are. `Shapes` knows the difference.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from efpn_d2.core.detections import Detections
from efpn_d2.core.geometry import best_in_groups, intersection, separate_groups, sides, touching_pairs
from efpn_d2.core.groups import linked_groups
from efpn_d2.core.shapes import Shapes
from efpn_d2.tiling.grid import Tile
from efpn_d2.tiling.suppression import survivors

_SAME_OBJECT_IOU = 0.5
_SAME_ORIENTED_OBJECT_IOU = 0.3  # neighbours do not overlap, and two sightings of a thin object agree less
_SAME_CUT_OBJECT_IOU = 0.2  # pieces of a slanted object agree less
_FRAGMENT_COVER = 0.7
_SEAM_PIXELS, _SEAM_SHARE = 3, 0.05  # how far short of a seam a cut box may stop


def merge(tiles: Sequence[Tile], found: Sequence[Detections], width: int, height: int) -> Detections:
    """One scene's detections, best first, from those of each tile in scene coordinates."""
    everything = Detections.join(found)
    if len(tiles) == 1 or len(everything) == 0:
        return everything[np.argsort(-everything.scores, kind="stable")]
    tile_of = np.repeat(np.arange(len(tiles)), [len(part) for part in found])
    return _Merger(tiles, tile_of, everything, width, height).run()


class _Merger:
    def __init__(self, tiles: Sequence[Tile], tile_of: np.ndarray, found: Detections, width: int, height: int) -> None:
        self.found, self.boxes, self.tile_of = found, found.boxes, tile_of
        self.windows = np.array([tile.window for tile in tiles], float)
        self.scales = np.array([tile.scale for tile in tiles])
        self.pixel = sides(self.windows) / [tile.size for tile in tiles]  # (tiles, 2), in the scene's pixels
        on_border = self.windows == [0, 0, width, height]
        self.seams = np.where(on_border, [-np.inf, -np.inf, np.inf, np.inf], self.windows)
        self.spacing = 4 * max(width, height)
        self.cut = self._reaches_seam(self.boxes, tile_of)

    def run(self) -> Detections:
        first, second = self._neighbours()
        sighting, twin = self._twins(first, second)
        scores = self.found.scores.copy()

        # Of two sightings, a whole one beats a cut one, and then the higher score wins.
        rank = np.argsort(np.lexsort((-scores, self.cut)))
        beats = ~self.cut[sighting] & (rank[sighting] < rank[twin])
        winner, loser = sighting[beats], twin[beats]
        keep = survivors(len(scores), winner, loser)
        # A piece may agree with several boxes, but is one object: only the likeliest of them takes its score.
        heir = best_in_groups(loser, np.where(keep[winner], self.found.scores[winner], -1))
        np.maximum.at(scores, winner[heir], self.found.scores[loser[heir]])

        pieces = keep & self.cut
        joined = pieces[sighting] & pieces[twin]
        members, heads = _chains(sighting[joined], twin[joined], len(scores))
        np.maximum.at(scores, heads, scores[members])
        keep[members[members != heads]] = False
        pieces[members] = False
        keep[self._seen_better_elsewhere(np.flatnonzero(pieces))] = False

        shapes = self.found.shapes.with_unions(members, heads)
        covered = self.cut[first] & keep[first] & keep[second]
        keep[self._fragments(shapes, first[covered], second[covered])] = False
        best_first = np.flatnonzero(keep)[np.argsort(-scores[keep], kind="stable")]
        merged = replace(self.found, scores=scores)[best_first]
        grown = np.flatnonzero(np.isin(best_first, heads))
        merged.polygons[grown] = shapes[best_first[grown]].polygons
        return merged

    def _fragments(self, shapes: Shapes, piece: np.ndarray, other: np.ndarray) -> np.ndarray:
        """The pieces that lie mostly in their other: a whole detection, or a larger piece."""
        pieces, others = shapes[piece], shapes[other]
        inside = pieces.shared_area(others) > _FRAGMENT_COVER * pieces.areas
        return piece[inside & (~self.cut[other] | (others.areas > pieces.areas))]

    def _reaches_seam(self, boxes: np.ndarray, tile: np.ndarray) -> np.ndarray:
        margin = np.maximum(_SEAM_PIXELS * self.pixel[tile], _SEAM_SHARE * sides(boxes))
        seams = self.seams[tile]
        return ((boxes[:, :2] - margin <= seams[:, :2]) | (boxes[:, 2:] + margin >= seams[:, 2:])).any(axis=1)

    def _neighbours(self) -> tuple[np.ndarray, np.ndarray]:
        """Boxes of one class and different tiles that touch, each pair in both orders."""
        apart = separate_groups(self.boxes, self.found.classes, self.spacing)
        first, second = touching_pairs(apart, apart)
        other_tile = self.tile_of[first] != self.tile_of[second]
        return first[other_tile], second[other_tile]

    def _twins(self, first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each box and each other tile, the one box there that is the same object, if there is one.

        Boxes are compared inside the region that both tiles see, where a piece equals its whole.
        """
        once = first < second
        first, second = pair = first[once], second[once]
        common = intersection(*(self.windows.take(self.tile_of[index], axis=0) for index in pair))
        agreement = self.found.shapes[first].iou(self.found.shapes[second], within=common)
        same_object = _SAME_ORIENTED_OBJECT_IOU if self.found.oriented else _SAME_OBJECT_IOU
        alike = agreement > np.where(self.cut[first] & self.cut[second], _SAME_CUT_OBJECT_IOU, same_object)
        first, second = np.concatenate([first[alike], second[alike]]), np.concatenate([second[alike], first[alike]])
        agreement = np.tile(agreement[alike], 2)
        # The score breaks near ties, so that a faint echo does not stand in for the real double.
        affinity = agreement + 0.2 * self.found.scores[second]
        best = best_in_groups(first * len(self.windows) + self.tile_of[second], affinity)
        first, second = first[best], second[best]
        mutual = np.isin(first * len(self.boxes) + second, second * len(self.boxes) + first, assume_unique=True)
        sure = mutual | ~self.cut[first]
        return first[sure], second[sure]

    def _seen_better_elsewhere(self, pieces: np.ndarray) -> np.ndarray:
        """The cut boxes that lie clear of the seams of another tile at their scale, whose verdict stands."""
        index, tile = touching_pairs(self.boxes[pieces], self.windows)
        piece = pieces[index]
        same_scale = self.scales[tile] == self.scales[self.tile_of[piece]]
        return piece[same_scale & ~self._reaches_seam(self.boxes[piece], tile)]


def _chains(first: np.ndarray, second: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The detections that have a link, and for each of them the one that stands for its whole chain of links."""
    chain = linked_groups(count, first, second)
    members = np.unique(np.concatenate([first, second]))
    head_of_chain = np.zeros(count, int)
    head_of_chain[chain[members]] = members
    return members, head_of_chain[chain[members]]
