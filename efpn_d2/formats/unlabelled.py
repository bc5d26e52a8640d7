"""A folder of images and nothing else, such as DOTA's test set."""

from dataclasses import replace

from efpn_d2.core.dataset import Dataset
from efpn_d2.formats.builder import DatasetBuilder
from efpn_d2.formats.folders import Tree, split_of, splits_among


def matches(tree: Tree) -> bool:
    return bool(tree.scene_images())


def splits(tree: Tree) -> list[str]:
    return splits_among(tree.scene_images())


def read(tree: Tree, split: str | None) -> Dataset:
    builder = DatasetBuilder("images")
    for name, image in tree.scene_images().items():
        if split in (None, split_of(name.partition("/")[0])):
            builder.add(name, image, [])
    return replace(builder.build(), labelled=False)
