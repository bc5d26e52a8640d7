"""The datasets that a config names, each read once in a run."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path

from detectron2.config import CfgNode

from efpn_d2.core.areas import resized
from efpn_d2.core.dataset import Dataset, class_key, class_union, concatenate
from efpn_d2.core.errors import UserError
from efpn_d2.core.scene import Scene
from efpn_d2.data.registry import is_registered, read_registered
from efpn_d2.formats.catalog import locate
from efpn_d2.images.finding import full_path
from efpn_d2.images.resolution import AS_IT_IS, resampling_into
from efpn_d2.images.survey import facts_of
from efpn_d2.modeling.compat import quiet_iopath

AlreadyRead = dict[Hashable, Dataset]
# A trainer's build_* methods are classmethods that get only the config, so what was read travels beside them.
_already_read: ContextVar[AlreadyRead | None] = ContextVar("already_read", default=None)


@contextmanager
def reading_once(already_read: AlreadyRead | None = None) -> Iterator[None]:
    """Within this block no dataset is parsed twice. Pass one dict to several blocks to join them."""
    if already_read is None:
        already_read = _already_read.get()
    token = _already_read.set({} if already_read is None else already_read)
    try:
        yield
    finally:
        _already_read.reset(token)


def read_dataset(spec: str, default_split: str, divide: bool = False) -> Dataset:
    """A name in Detectron2's catalog, or a path. With `divide`, a path that has no splits gets some."""
    already_read = _already_read.get()
    known = {} if already_read is None else already_read
    if (spec, default_split, divide) not in known:
        location = None if is_registered(spec) else locate(spec, default_split, divide)
        source = location.undivided if location else spec
        if source not in known:
            with quiet_iopath():
                known[source] = location.undivided.read(spec) if location else read_registered(spec)
        whole = replace(known[source], name=spec)
        known[spec, default_split, divide] = location.part_of(whole) if location else whole
    return known[spec, default_split, divide]


def _read_side(cfg: CfgNode, spec: str, side: str) -> Dataset:
    """A dataset that is both trained and tested on must be divided, or it would be scored on what it was taught."""
    others, other_side = (cfg.DATASETS.TEST, "val") if side == "train" else (cfg.DATASETS.TRAIN, "train")
    on_both_sides = any(_spelling(other.removesuffix(f":{other_side}")) == _spelling(spec) for other in others)
    return read_dataset(spec, side, cfg.EFPN.HOLD_OUT and on_both_sides)


def _spelling(spec: str) -> str:
    return full_path(Path(spec).expanduser())


def training_parts(cfg: CfgNode) -> list[Dataset]:
    """Each of DATASETS.TRAIN, numbered by the model's classes."""
    if not cfg.DATASETS.TRAIN:
        raise UserError("DATASETS.TRAIN is empty. Give it a dataset's name or path.")
    parts = [_read_side(cfg, spec, "train").with_images() for spec in cfg.DATASETS.TRAIN]
    for part in parts:
        if not part.labelled:
            raise UserError(f"There are no labels to train on in {part.summary()} docs/datasets.md shows the layouts.")
    classes = cfg.EFPN.CLASSES or classes_in_data(cfg)
    labelled_by_any = {class_key(name) for part in parts for name in part.classes}
    return [_with_labelled_classes(part, labelled_by_any).with_classes(classes) for part in parts]


def training_data(cfg: CfgNode) -> Dataset:
    """All of DATASETS.TRAIN, with its georeferenced scenes at EFPN.RESOLUTION."""
    dataset = concatenate(training_parts(cfg), " + ".join(cfg.DATASETS.TRAIN))
    if not any(cfg.EFPN.RESOLUTION):
        return dataset
    return replace(dataset, scenes=[_at_resolution(scene, cfg.EFPN.RESOLUTION) for scene in dataset.scenes])


def _at_resolution(scene: Scene, resolutions: list[float]) -> Scene:
    metres = facts_of(scene.image).metres if scene.image else None
    zoom = resampling_into(metres, resolutions) if metres else AS_IT_IS
    return scene if zoom == AS_IT_IS else resized(scene, zoom)


def classes_in_data(cfg: CfgNode) -> tuple[str, ...]:
    """A path that is both trained and tested on is one dataset, though a rare class may miss its train split."""
    trained = [_read_side(cfg, spec, "train").classes for spec in cfg.DATASETS.TRAIN]
    tested = [_read_side(cfg, spec, "val").classes for spec in cfg.DATASETS.TEST if spec in cfg.DATASETS.TRAIN]
    return class_union(*trained, *tested)


def _with_labelled_classes(part: Dataset, labelled_by_any: set[str]) -> Dataset:
    """A dataset says nothing about a class that only the others label."""
    own = frozenset(map(class_key, (*part.classes, *part.sought))) & labelled_by_any
    if own == labelled_by_any:
        return part
    scenes = [
        replace(scene, labelled_classes=own) if scene.labelled_classes is None else scene for scene in part.scenes
    ]
    return replace(part, scenes=scenes)


def evaluation_dataset(cfg: CfgNode, name: str) -> Dataset:
    """A test dataset, numbered by the model's classes."""
    dataset = _read_side(cfg, name, "val").with_images()
    return dataset.with_classes(cfg.EFPN.CLASSES or dataset.classes)


def evaluation_data(cfg: CfgNode) -> list[Dataset]:
    return [evaluation_dataset(cfg, name) for name in cfg.DATASETS.TEST]
