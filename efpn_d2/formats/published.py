"""The datasets that have names, such as nwpu_val, and are found under $DETECTRON2_DATASETS."""

import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from efpn_d2.core.dataset import Dataset
from efpn_d2.core.errors import UserError
from efpn_d2.formats import dota, nwpu, rsod, unlabelled
from efpn_d2.formats.folders import SPLITS, Tree, child
from efpn_d2.formats.overlooked import count_overlooked


class Published(NamedTuple):
    folder: str
    classes: tuple[str, ...]
    layout: str
    source: str


_DOTA = ("{train,val,test}/images/ and {train,val}/labelTxt/", "https://captain-whu.github.io/DOTA/dataset.html")
PUBLISHED = {
    "nwpu": Published(
        "NWPU VHR-10 dataset",
        nwpu.CLASSES,
        "'positive image set/' and 'ground truth/'",
        "https://gcheng-nwpu.github.io",
    ),
    "rsod": Published(
        "RSOD",
        rsod.CLASSES,
        "<class>/JPEGImages/ and <class>/Annotation/xml/",
        "https://github.com/RSIA-LIESMARS-WHU/RSOD-Dataset-",
    ),
    "dota_v1.0": Published("DOTA", dota.CLASSES["v1.0"], *_DOTA),
    "dota_v1.5": Published("DOTA", dota.CLASSES["v1.5"], *_DOTA),
}
PUBLISHED_NAMES = {f"{family}_{split}": (family, split) for family in PUBLISHED for split in SPLITS}


def datasets_home() -> Path:
    return Path(os.environ.get("DETECTRON2_DATASETS", "datasets")).expanduser()


def read_published(name: str) -> Dataset:
    family, split = PUBLISHED_NAMES[name]
    published = PUBLISHED[family]
    home = datasets_home()
    root = child(home, published.folder)
    if family.startswith("dota"):
        if folder := child(root, split):
            tree = Tree(folder)
            if split == "test" and not dota.matches(tree):
                return replace(unlabelled.read(tree, None), classes=published.classes)
            return count_overlooked(dota.read(tree, None, version=family.removeprefix("dota_")), tree)
    elif root:
        reader = nwpu if family == "nwpu" else rsod
        if reader.matches(Tree(root)):
            return reader.read(Tree(root), split)
    raise UserError(
        f"{name} needs {home / published.folder} with {published.layout}. Get it from {published.source}, "
        "and point DETECTRON2_DATASETS at the folder above it."
    )
