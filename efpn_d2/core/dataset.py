"""A dataset of scenes, and the names of its classes."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from efpn_d2.core.errors import UserError
from efpn_d2.core.scene import Labels, Scene


@dataclass(frozen=True)
class Dataset:
    """Scenes whose labels index one list of classes.

    Attributes:
        name: what the user typed for it.
        split: the one that was taken, where the dataset has several.
        notes: counts of what was repaired or left out.
        categories: the class of each category id, for a COCO file.
        known_files: every path that its reader used, or counted in `notes`.
        sought: classes that were looked for in it, so that it teaches them even if it has none of them.
    """

    name: str
    format: str
    classes: tuple[str, ...]
    scenes: list[Scene]
    protocol: str = "voc"
    labelled: bool = True
    split: str | None = None
    notes: Counter[str] = field(default_factory=Counter)
    categories: dict[int, str] = field(default_factory=dict)
    known_files: frozenset[str] = frozenset()
    sought: tuple[str, ...] = ()

    @property
    def repeats_a_scene_name(self) -> bool:
        return len({scene.name for scene in self.scenes}) < len(self.scenes)

    @property
    def repeats_an_image(self) -> bool:
        """Whether two entries of a mix have the same one."""
        taken = {(scene.image, scene.source) for scene in self.scenes if scene.image}
        return len({image for image, _ in taken}) < len(taken)

    @property
    def partly_labelled(self) -> bool:
        """Whether some classes were not labelled in some scenes."""
        return any(scene.labelled_classes is not None for scene in self.scenes)

    @property
    def oriented(self) -> bool:
        return any(scene.oriented for scene in self.scenes)

    def summary(self) -> str:
        objects = sum(len(scene.labels) for scene in self.scenes)
        content = f"{objects:,} objects in {len(self.classes)} classes" if self.labelled else "no labels"
        kind = f"{self.format}, {self.split} split" if self.split else self.format
        notes = "".join(f"; {note}: {count:,}" for note, count in self.notes.items() if count)
        return f"{self.name} ({kind}): {len(self.scenes):,} scenes, {content}{notes}."

    def all_labels(self) -> tuple[np.ndarray, Labels]:
        """The index of each object's scene, and every object, scene by scene."""
        parts = [scene.labels for scene in self.scenes]
        return np.repeat(np.arange(len(parts)), [len(part) for part in parts]), Labels.join(parts)

    def sample(self, count: int) -> list[Scene]:
        """Up to `count` scenes that have images, spread through the dataset."""
        scenes = [scene for scene in self.scenes if scene.image]
        return scenes[:: max(1, len(scenes) // count)][:count]

    def with_images(self) -> "Dataset":
        if any(scene.image is None for scene in self.scenes):
            raise UserError(f"{self.name} has labels but no images. docs/datasets.md shows where they go.")
        return self

    def with_classes(self, classes: Sequence[str]) -> "Dataset":
        """Number the objects by `classes`, which must name every class that has any."""
        index = {class_key(name): i for i, name in enumerate(classes)}
        renumber = np.array([index.get(class_key(name), -1) for name in self.classes], int)
        if (renumber == np.arange(len(renumber))).all():
            return replace(self, classes=tuple(classes))
        used = np.unique(np.concatenate([scene.published.classes for scene in self.scenes]))
        if unknown := [self.classes[i] for i in used if renumber[i] < 0]:
            raise UserError(
                f"{self.name} has objects of {', '.join(unknown)}, but the model's classes are {', '.join(classes)}. "
                "Check DATASETS.TRAIN and DATASETS.TEST, or list every class in EFPN.CLASSES and train on that."
            )

        def renumbered(labels: Labels) -> Labels:
            return replace(labels, classes=renumber[labels.classes])

        scenes = [replace(s, labels=renumbered(s.labels), published=renumbered(s.published)) for s in self.scenes]
        return replace(self, classes=tuple(classes), scenes=scenes)

    def with_renamed_classes(self, renamed: Mapping[str, str]) -> "Dataset":
        """Classes that get one name become one."""
        new_names = {class_key(old): new for old, new in renamed.items()}
        names = tuple(new_names.get(class_key(name), name) for name in self.classes)
        categories = {number: new_names.get(class_key(name), name) for number, name in self.categories.items()}
        return replace(self, classes=names, categories=categories).with_classes(class_union(names))


def class_key(name: str) -> str:
    """Equal for spellings of one class, such as "Storage tank" and "storage-tank"."""
    plain = unicodedata.normalize("NFKC", name).strip().rstrip(".").casefold()
    return re.sub(r"[\s_-]+", "-", plain)


def class_union(*lists: Sequence[str]) -> tuple[str, ...]:
    """Each class once, in order of appearance, under its first spelling."""
    names: dict[str, str] = {}
    for name in (name for names_list in lists for name in names_list):
        names.setdefault(class_key(name), name)
    return tuple(names.values())


def concatenate(datasets: Sequence[Dataset], name: str) -> Dataset:
    if len(datasets) == 1:
        return replace(datasets[0], name=name)
    classes = class_union(*(dataset.classes for dataset in datasets))
    same_ids = all(dataset.categories == datasets[0].categories for dataset in datasets)
    return Dataset(
        name,
        " + ".join(dict.fromkeys(dataset.format for dataset in datasets)),
        classes,
        [scene for dataset in datasets for scene in dataset.with_classes(classes).scenes],
        protocol=datasets[0].protocol,
        labelled=any(dataset.labelled for dataset in datasets),
        notes=sum((dataset.notes for dataset in datasets), Counter()),
        categories=datasets[0].categories if same_ids else {},
        known_files=frozenset().union(*(dataset.known_files for dataset in datasets)),
    )
