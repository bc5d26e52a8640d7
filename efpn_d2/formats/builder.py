"""What every reader does once it has parsed its files."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from efpn_d2.core.affine import Affine, Size
from efpn_d2.core.dataset import Dataset, class_key
from efpn_d2.core.errors import UserError, suggestion
from efpn_d2.core.scene import Labels, Scene
from efpn_d2.formats.entries import Entry
from efpn_d2.formats.folders import last_part, pairing_key, split_of
from efpn_d2.formats.outlines import as_polygons
from efpn_d2.formats.repair import repair
from efpn_d2.images.finding import full_path
from efpn_d2.images.opening import image_header

NOT_SHAPES = "points, lines and other marks with no area left out"


class _Added(NamedTuple):
    """A scene whose objects wait, with all the others', to be made into arrays in one go."""

    name: str
    image: Path | None
    size: Size
    coco_id: int | str | None
    objects: int


class DatasetBuilder:
    """Collects scenes into a Dataset.

    Args:
        format: its name, for the summary.
        classes: all that may appear. If there are none, they are those that turn up, in alphabetical order.
        class_hint: what to suggest when another one appears.
    """

    def __init__(self, format: str, classes: Sequence[str] = (), class_hint: str = "") -> None:
        self.format, self.class_hint = format, class_hint
        self.classes = list(classes)
        self.notes: Counter[str] = Counter()
        self._fixed = bool(classes)
        self._index = {class_key(name): i for i, name in enumerate(classes)}
        if len(self._index) < len(classes):
            raise UserError(f"The {format} class list names a class twice: {', '.join(classes)}.")
        self._spellings: dict[str, int] = {}
        self._added: list[_Added] = []
        self._coordinates: list[Sequence[float]] = []
        self._classes: list[int] = []
        self._difficulty: list[int] = []
        self._known_files: set[str] = set()

    def account_for(self, *paths: Path) -> None:
        """These were read or counted, so the catalog need not report them as overlooked."""
        self._known_files.update(map(full_path, paths))

    def pair(
        self, images: Mapping[str, Path], labels: Mapping[str, Path], split: str | None = None
    ) -> Iterator[tuple[str, Path | None, Path]]:
        """(name, image, label file) for the scenes that have both; for every label file, if there are no images.

        Files pair by their path, or else by a name that is theirs alone. `split` keeps those in its folder.
        """
        self.account_for(*images.values(), *labels.values())
        if not images:
            yield from ((name, None, path) for name, path in labels.items() if _in_split(name, split))
            return
        by_path = {pairing_key(name): path for name, path in labels.items()}
        by_name = {last_part(key): path for key, path in by_path.items()}
        label_names = Counter(map(last_part, by_path))
        image_names = Counter(last_part(name).casefold() for name in images)
        paired = 0
        for name, image in images.items():
            short = last_part(name).casefold()
            unique = label_names[short] == image_names[short] == 1
            label_file = by_path.get(name.casefold()) or (by_name[short] if unique else None)
            paired += label_file is not None
            if not _in_split(name, split):
                self.notes["images in no split left out"] += not split_of(name.partition("/")[0])
            elif label_file:
                yield name, image, label_file
            else:
                self.notes["images with no label file left out"] += 1
        self.notes["label files with no image left out"] += max(0, len(labels) - paired)

    def add(
        self,
        name: str,
        image: Path | None,
        entries: Sequence[Entry],
        stated_size: Size | None = None,
        *,
        coco_id: int | str | None = None,
        in_shares: bool = False,
        ignores_exif: bool = False,
    ) -> None:
        """Add a scene.

        Args:
            stated_size: of the image that the labels were drawn on, where their file says.
            in_shares: the coordinates are shares of the image's size.
            ignores_exif: the tool that drew them shows a photo as it is stored.
        """
        coordinates = [entry.coordinates for entry in entries]
        size = stated_size or (0, 0)
        if image:
            self.account_for(image)
            header = image_header(image)
            size = header.size
            if entries and stated_size and stated_size not in (size, header.stored_size):
                raise UserError(
                    f"{entries[0].where}: labelled on a {stated_size[0]}×{stated_size[1]} image, but "
                    f"{image} is {size[0]}×{size[1]}. Was it resized?"
                )
            if header.flips and (ignores_exif or stated_size not in (None, size)):
                coordinates = _mapped(coordinates, header.flips.of_points(header.stored_size))
                self.notes["photos whose labels were turned with their EXIF orientation"] += 1
        if in_shares:  # finer digits are only the file's own rounding
            coordinates = [[round(v * size[i % 2], 2) for i, v in enumerate(values)] for values in coordinates]
        self._coordinates += coordinates
        self._classes += map(self._class_index, entries)
        self._difficulty += (entry.difficulty for entry in entries)
        self._added.append(_Added(name, image, size, coco_id, len(entries)))

    def add_listed(
        self,
        listed: str,
        image: Path | None,
        entries: Sequence[Entry],
        stated_size: Size | None,
        *,
        have_images: bool,
        coco_id: int | str | None = None,
    ) -> None:
        """Add a scene that a label file lists by path, unless its image is missing while others are there."""
        if have_images and image is None:
            self.notes["listed images that are missing left out"] += 1
            return
        path = Path(listed.replace("\\", "/"))
        name = (path.parent / (image or path).stem).as_posix()
        self.add(name, image, entries, stated_size, coco_id=coco_id)

    def build(self) -> Dataset:
        polygons, boxes, oriented = as_polygons(self._coordinates)
        published = Labels(polygons, np.array(self._classes, int), np.array(self._difficulty, int), boxes)
        counts = [added.objects for added in self._added]
        scene_of = np.repeat(np.arange(len(counts)), counts)
        sizes = np.array([added.size for added in self._added], float).reshape(-1, 2)
        repaired, kept = repair(published, sizes[scene_of], self.notes)

        scene_numbers = np.arange(len(counts) + 1)
        starts, kept_starts = (np.searchsorted(owner, scene_numbers).tolist() for owner in (scene_of, scene_of[kept]))
        scenes = [
            Scene(
                name,
                added.image,
                *added.size,
                labels=repaired[kept_starts[i] : kept_starts[i + 1]],
                published=published[starts[i] : starts[i + 1]],
                coco_id=added.coco_id,
                oriented=oriented,
            )
            for i, (name, added) in enumerate(zip(self._scene_names(), self._added))
        ]
        known_files = frozenset(self._known_files)
        dataset = Dataset("", self.format, tuple(self.classes), scenes, notes=self.notes, known_files=known_files)
        return dataset if self._fixed else dataset.with_classes(sorted(self.classes, key=class_key))

    def _scene_names(self) -> list[str]:
        """Without their folders, unless those tell two scenes apart."""
        names = [added.name for added in self._added]
        short = [last_part(name) for name in names]
        if len(set(short)) == len(short):
            return short
        if len(set(names)) == len(names):
            return names
        return [added.name + (added.image.suffix if added.image else f"_{i}") for i, added in enumerate(self._added)]

    def _class_index(self, entry: Entry) -> int:
        if entry.name not in self._spellings:
            key = class_key(entry.name)
            if key not in self._index:
                if self._fixed:
                    hint = self.class_hint or suggestion(entry.name, self.classes)
                    raise UserError(f"{entry.where}: {entry.name} is not a class of this dataset.{hint}")
                self._index[key] = len(self.classes)
                self.classes.append(entry.name)
            self._spellings[entry.name] = self._index[key]
        return self._spellings[entry.name]


def _in_split(name: str, split: str | None) -> bool:
    return split is None or ("/" in name and split_of(name.partition("/")[0]) == split)


def _mapped(coordinates: list[Sequence[float]], affine: Affine) -> list[Sequence[float]]:
    return [affine(np.reshape(values, (-1, 2))).ravel().tolist() for values in coordinates]
