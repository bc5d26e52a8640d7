"""Labels drawn in a GIS: GeoJSON, GeoPackage or Shapefile, beside the rasters or in one file for many."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import shapely

from efpn_d2.core.areas import ENOUGH_INSIDE, within
from efpn_d2.core.dataset import Dataset
from efpn_d2.core.errors import UserError
from efpn_d2.core.scene import CROWD, CUT, PLAIN
from efpn_d2.formats import label_files
from efpn_d2.formats.builder import NOT_SHAPES, DatasetBuilder
from efpn_d2.formats.entries import Entry, class_name
from efpn_d2.formats.folders import Tree, last_part, pairing_key, split_of, splits_among
from efpn_d2.formats.placing import Raster, RasterIndex, area_on, features_on, on_no_raster
from efpn_d2.formats.vector_classes import choose_column, classes_of
from efpn_d2.formats.vector_files import VECTOR_SUFFIXES, VectorLayer, read_layers
from efpn_d2.images.opening import open_image

IMAGE_COLUMN, DIFFICULTY_COLUMN = "image", "difficult"
# Grid north differs between coordinate systems, so a box that was drawn upright arrives a little tilted.
_GRID_TILT, _BOXES_SHARE = math.radians(4), 0.9


def matches(tree: Tree) -> bool:
    """Not where labels of another kind lie beside the vector files, which are then something else."""
    if tree.root.is_file():
        return tree.root.suffix.lower() in VECTOR_SUFFIXES
    return bool(_files(tree)) and not tree.likely_labels(".txt") and not label_files.matches(tree)


def labels_all_splits(tree: Tree) -> bool:
    """Whether a vector file lies outside the folders of the splits."""
    return any(not split_of(path.relative_to(tree.root).parts[0]) for path in _files(tree))


def splits(tree: Tree) -> list[str]:
    return splits_among(_images(tree))


def read(tree: Tree, split: str | None) -> Dataset:
    return read_files([tree.root] if tree.root.is_file() else _files(tree), _images(tree), tree.class_column, split)


def read_files(
    files: Sequence[Path],
    images: Mapping[str, Path],
    class_column: str | None = None,
    split: str | None = None,
    all_labelled: bool = False,
) -> Dataset:
    """`images` are by name. Unless `all_labelled`, one that nothing was drawn on is not taken for empty ground."""
    builder = DatasetBuilder("vector")
    builder.account_for(*files, *images.values())
    rasters = _rasters(images, files[0])
    builder.notes["images with no georeference left out"] = len(images) - len(rasters)
    layers = [layer for path in files for layer in read_layers(path)]
    areas = [layer for layer in layers if layer.marks_areas]
    drawn = [layer for layer in layers if not layer.marks_areas]
    column = choose_column(drawn, class_column) if drawn else None
    builder.format += f", classes from the column {column}" if column else ""

    placed = _Placed(rasters, column, builder)
    for layer in drawn:
        placed.add(layer)
    placed.make_boxes_upright()
    labelled_areas = {name: area_on(areas, raster) for name, raster in rasters.items()} if areas else {}
    has_areas = any(labelled_areas.values())
    if any(layer.has_area.any() for layer in areas) and not has_areas:
        raise on_no_raster(areas[0], list(rasters.values()))

    chosen = [name for name in rasters if split in (None, split_of(name.partition("/")[0]))]
    if has_areas:
        names = [name for name in chosen if labelled_areas[name]]
    else:
        names = [name for name in chosen if all_labelled or name in placed.entries]
    builder.notes["images with no labels or labelled area left out"] = len(chosen) - len(names)
    for name in names:
        builder.add(name, images[name], placed.entries.get(name, []))
    dataset = builder.build()
    if not has_areas:
        return dataset
    scenes = [within(scene, labelled_areas[name]) for name, scene in zip(names, dataset.scenes)]
    outside = sum(len(placed.entries.get(name, [])) for name in chosen) - sum(len(own.published) for own in scenes)
    dataset.notes["objects outside the labelled areas left out"] = outside
    return replace(dataset, scenes=scenes)


@dataclass
class _Placed:
    """The labels of each raster, by its name."""

    rasters: dict[str, Raster]
    column: str | None
    builder: DatasetBuilder
    entries: dict[str, list[Entry]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.index = RasterIndex(self.rasters)
        self.by_stem: dict[str, list[str]] = defaultdict(list)
        for name in self.rasters:
            self.by_stem[last_part(name).casefold()].append(name)

    def add(self, layer: VectorLayer) -> None:
        """A file that is called after a raster labels only that one, since another may show the same ground."""
        own = self.by_stem.get(pairing_key(layer.path.stem), [])
        for name in own if len(own) == 1 else []:
            self.entries.setdefault(name, [])
        found = {name: features_on(layer, self.rasters[name]) for name in own or self.index.near(layer)}
        on_any = {row for rows, _ in found.values() for row in rows.tolist()}
        if layer.has_area.any() and not on_any:
            raise on_no_raster(layer, [self.rasters[name] for name in own or self.rasters])
        self.builder.notes[NOT_SHAPES] += int((~layer.has_area).sum())
        self.builder.notes["labels that lie on no image left out"] += int(layer.has_area.sum()) - len(on_any)

        # So does a feature whose `image` column names a raster that it lies on.
        stated = [pairing_key(str(value)) for value in layer.column(IMAGE_COLUMN) or [None] * len(layer.ids)]
        home = {
            row: name for name, (rows, _) in found.items() for row in rows.tolist() if _is_called(name, stated[row])
        }
        classes = classes_of(layer, self.column, self.by_stem)
        difficulty = layer.column(DIFFICULTY_COLUMN) or [None] * len(layer.ids)
        for name, (rows, shapes) in found.items():
            for row, outline, is_cut in zip(rows.tolist(), _outlines(shapes), _are_cut(shapes, self.rasters[name])):
                if home.get(row, name) == name:
                    where = f"{layer}, feature {layer.ids[row]}"
                    if classes[row] is None:
                        raise UserError(f"{where}: its {self.column} is empty. Give it a class, or delete it.")
                    level = max(_difficulty(difficulty[row], where), CUT if is_cut else PLAIN)
                    self.entries.setdefault(name, []).append(
                        Entry(where, class_name(classes[row], where), outline, level)
                    )

    def make_boxes_upright(self) -> None:
        """If nearly all the labels are boxes that lie along some grid, none of them tells an object's angle."""
        everything = [entry for own in self.entries.values() for entry in own]
        quadrilaterals = np.reshape([own.coordinates for own in everything if len(own.coordinates) == 8], (-1, 4, 2))
        edges = np.sort(np.abs(quadrilaterals - np.roll(quadrilaterals, 1, axis=1)), axis=2)
        if (edges[..., 0] <= math.tan(_GRID_TILT) * edges[..., 1]).all(axis=1).sum() >= _BOXES_SHARE * len(everything):
            for own in self.entries.values():
                own[:] = [entry._replace(coordinates=_upright_box(entry.coordinates)) for entry in own]


def _files(tree: Tree) -> list[Path]:
    return [tree.root / name for name in tree.names if name.lower().endswith(VECTOR_SUFFIXES)]


def _images(tree: Tree) -> dict[str, Path]:
    """For a single file: those in its folder, or else in the one above, as for labels/ beside images/."""
    if tree.root.is_dir():
        return tree.scene_images()
    folder = tree.root.absolute().parent
    return Tree(folder).scene_images() or Tree(folder.parent).scene_images()


def _rasters(images: Mapping[str, Path], labels: Path) -> dict[str, Raster]:
    rasters = {}
    for name, path in images.items():
        with open_image(path) as image:
            if image.georeference:
                rasters[name] = Raster((image.width, image.height), image.georeference)
    if not rasters:
        raise UserError(f"There is no georeferenced image beside {labels} for its labels to lie on.")
    return rasters


def _is_called(name: str, stated: str) -> bool:
    return stated in (name.casefold(), last_part(name).casefold())


def _outlines(shapes: np.ndarray) -> list[list[float]]:
    """Each shape's x, y, x, y, …; a quadrilateral's without the point that closes its ring."""
    points = shapely.get_coordinates(shapes).round(2)  # finer digits are only the rounding of degrees
    rings = np.split(points, shapely.get_num_coordinates(shapes).cumsum())[:-1]
    return [(ring[:4] if len(ring) == 5 else ring).ravel().tolist() for ring in rings]


def _are_cut(shapes: np.ndarray, raster: Raster) -> list[bool]:
    """One file may label a whole mosaic, whose objects cross the edges of its rasters."""
    hulls = shapely.convex_hull(shapes)
    inside = shapely.area(shapely.clip_by_rect(hulls, 0, 0, *raster.size))
    return list(inside < ENOUGH_INSIDE * shapely.area(hulls))


def _difficulty(value: object, where: str) -> int:
    text = str(value).lower()
    level = {"none": "0", "false": "0", "no": "0", "true": "1", "yes": "1"}.get(text, text)
    if level not in map(str, range(CROWD + 1)):
        raise UserError(f"{where}: {DIFFICULTY_COLUMN} must be empty, true, false, or from 0 to {CROWD}, not {value}.")
    return int(level)


def _upright_box(coordinates: Sequence[float]) -> list[float]:
    """Through the middles of a quadrilateral's sides, since the box around its corners would be too large."""
    points = np.reshape(coordinates, (-1, 2))
    middles = (points + np.roll(points, 1, axis=0)) / 2
    is_box = len(points) == 4 and np.ptp(middles, axis=0).prod() > 0.8 * np.ptp(points, axis=0).prod()
    held = middles if is_box else points
    return [*held.min(axis=0).tolist(), *held.max(axis=0).tolist()]
