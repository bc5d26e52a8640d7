"""Dividing a dataset that has no splits into train and val, so that no ground is on both sides.

A block is a whole scene, several scenes that show the same ground, or one square of a large mosaic.
"""

import hashlib
import math
import re
from collections import defaultdict
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np
import shapely

from efpn_d2.core.areas import Area, area_of, holds_centres, only_polygons, within
from efpn_d2.core.dataset import Dataset
from efpn_d2.core.errors import UserError
from efpn_d2.core.geometry import sides
from efpn_d2.core.groups import linked_groups
from efpn_d2.core.scene import Scene
from efpn_d2.formats.splits import identical_files
from efpn_d2.images.geography import Georeference, outline_on_earth, reproject
from efpn_d2.images.opening import georeference_of

SIDES = ("train", "val")
VAL_SHARE = 0.2  # of the objects
_LARGEST_BLOCK = 0.3  # of the objects: ground with more is cut into squares
_SQUARES, _LEAST_SQUARE = 25, 4  # the second in lengths of a large object
_TILE_NAME = re.compile(r"(.+)__[\d.]+__\d+___\d+")  # DOTA's, for the overlapping tiles of one scene


class _Block(NamedTuple):
    """`parts` has the area of it in each scene, by the scene's index; None for the whole scene."""

    name: str
    parts: dict[int, Area]


def hold_out(dataset: Dataset, side: str) -> Dataset:
    """One of SIDES: the same on every machine, and mostly the same after some labels have changed."""
    places = [georeference_of(scene.image) if scene.image else None for scene in dataset.scenes]
    everything = sum(len(scene.labels) for scene in dataset.scenes)
    blocks = []
    for group in _same_ground(dataset.scenes, places):
        is_large = sum(len(dataset.scenes[index].labels) for index in group) > _LARGEST_BLOCK * everything
        whole = [_Block(min(dataset.scenes[index].name for index in group), dict.fromkeys(group))]
        blocks += (is_large and _squares(dataset.scenes, places, group)) or whole

    held: dict[int, list[Area]] = defaultdict(list)
    for block in _val_blocks(dataset, blocks):
        for index, area in block.parts.items():
            held[index].append(area_of(dataset.scenes[index]) if area is None else area)
    scenes = []
    for index, scene in enumerate(dataset.scenes):
        val = shapely.union_all(held[index], grid_size=0.01)
        own = val if side == "val" else shapely.difference(area_of(scene), val, grid_size=0.01)
        if not scene.width:  # a bare folder of labels has no ground to cut
            scenes += [scene] if bool(held[index]) == (side == "val") else []
        elif own.buffer(-1).area:
            scenes.append(within(scene, own))
    return replace(dataset, scenes=scenes, split=side)


def _same_ground(scenes: list[Scene], places: list[Georeference | None]) -> list[list[int]]:
    """Groups of scenes that overlap on the ground, are copies of one file, or are tiles of one scene."""
    copies = identical_files({str(index): scene.image for index, scene in enumerate(scenes) if scene.image})
    links = [(int(index), int(group[0])) for index, group in copies.items()]
    first_of: dict[object, int] = {}
    for index, (scene, place) in enumerate(zip(scenes, places)):
        if tile := _TILE_NAME.fullmatch(scene.name):
            links.append((index, first_of.setdefault(tile[1], index)))
        elif place and not place.on_earth:
            links.append((index, first_of.setdefault(place.crs.to_wkt(), index)))
    on_earth = np.array([index for index, place in enumerate(places) if place and place.on_earth], int)
    outlines = [outline_on_earth(place, scenes[i].width, scenes[i].height) for i in on_earth if (place := places[i])]
    links += map(tuple, on_earth[shapely.STRtree(outlines).query(np.array(outlines, object), "intersects").T].tolist())

    first, second = np.array(links, int).reshape(-1, 2).T
    groups = defaultdict(list)
    for index, group in enumerate(linked_groups(len(scenes), first, second).tolist()):
        groups[group].append(index)
    return list(groups.values())


def _squares(scenes: list[Scene], places: list[Georeference | None], group: list[int]) -> list[_Block]:
    """A grid in the pixels of the group's first scene. There is none if the others cannot be placed beside that."""
    first, own_place = scenes[group[0]], places[group[0]]
    if own_place:
        can_be_placed = all(places[index] for index in group)
    else:
        can_be_placed = len(group) == 1 or not any(_TILE_NAME.fullmatch(scenes[index].name) for index in group)
    if not (can_be_placed and first.width):
        return []
    ground = {index: _moved(area_of(scenes[index]), places[index], own_place) for index in group}
    covered = shapely.union_all(list(ground.values()))
    lengths = np.concatenate([sides(scenes[index].labels.boxes).max(axis=1) for index in group])
    side = math.ceil(max(math.sqrt(covered.area / _SQUARES), _LEAST_SQUARE * np.percentile(lengths, 90)))
    indices, tree = np.array(group), shapely.STRtree(list(ground.values()))
    cells = set()
    for left, top, right, bottom in (shapely.bounds(shapely.get_parts(covered)) / side).tolist():
        cells |= set(product(range(math.floor(left), math.ceil(right)), range(math.floor(top), math.ceil(bottom))))
    blocks = []
    for x, y in sorted(cells):
        square = shapely.box(x * side, y * side, (x + 1) * side, (y + 1) * side)
        if touched := indices[tree.query(square, "intersects")].tolist():
            blocks.append(_Block(f"{first.name} {x} {y}", {i: _moved(square, own_place, places[i]) for i in touched}))
    return blocks


def _moved(area: Area, source: Georeference | None, target: Georeference | None) -> Area:
    """From one image's pixels to another's."""
    if source is None or target is None or source is target:
        return area

    def across(points: np.ndarray) -> np.ndarray:
        return target.transform.inverse()(reproject(source.transform(points), source.crs, target.crs))

    return only_polygons(shapely.make_valid(shapely.transform(area, across)))


def _val_blocks(dataset: Dataset, blocks: list[_Block]) -> list[_Block]:
    """In a seeded order, until there are enough. At least half of each class stays in training."""
    counts = {block.name: _class_counts(dataset, block) for block in blocks}
    total = np.sum(list(counts.values()), axis=0)
    chosen, taken = [], np.zeros_like(total)
    for block in sorted(blocks, key=lambda block: hashlib.sha256(block.name.encode()).digest()):
        if taken.sum() >= VAL_SHARE * total.sum():
            break
        if (taken + counts[block.name] <= total / 2).all():
            chosen.append(block)
            taken += counts[block.name]
    if not taken.any():
        raise UserError(
            f"{dataset.name} has no splits, and too few objects far enough apart to hold some out for val. "
            "Label more, or leave DATASETS.TEST empty."
        )
    return chosen


def _class_counts(dataset: Dataset, block: _Block) -> np.ndarray:
    counts = np.zeros(len(dataset.classes), int)
    for index, area in block.parts.items():
        labels = dataset.scenes[index].labels.whole
        inside = labels if area is None else labels[holds_centres(area, labels.polygons)]
        counts += np.bincount(inside.classes, minlength=len(counts))
    return counts
