"""Several datasets as one, with one list of classes. Each scene remembers which classes were labelled in it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

from efpn_d2.core.dataset import Dataset, class_key, concatenate
from efpn_d2.core.errors import UserError
from efpn_d2.core.scene import Labels, Scene, Source
from efpn_d2.formats.holdout import hold_out
from efpn_d2.formats.mix_file import MixFile, MixPart

BUILT_IN_MIX = Path(__file__).parent.parent / "shipped" / "data.yaml"
OpenDataset = Callable[[str, str], Dataset]  # from a name or path, and the split to take if it names none


def read_mix(mix: MixFile, open_dataset: OpenDataset, split: str | None) -> Dataset:
    """One split, or all of them. A scene is named after its entry, as in `train2-DIOR/00090`."""
    datasets = []
    for own_split in [split] if split else mix.parts:
        for number, part in enumerate(mix.parts[own_split], 1):
            try:
                dataset = _chosen_scenes(open_dataset(part.dataset, own_split), part)
                source = Source(f"{own_split}{number}-{_short_name(part.dataset)}", part.weight, part.zoom)
                datasets.append(_as_part_of(mix, part, source, dataset))
            except UserError as error:
                raise UserError(f"{part.where}: {error}") from None
    return replace(concatenate(datasets, ""), format="mix", protocol="voc", categories={}, sought=())


def _short_name(spec: str) -> str:
    return Path(spec.partition("#")[0]).stem.replace(":", "-").replace(" ", "-")


def _chosen_scenes(dataset: Dataset, part: MixPart) -> Dataset:
    def named_by(patterns: tuple[str, ...]) -> set[str]:
        names: set[str] = set()
        for pattern in patterns:
            own = {scene.name for scene in dataset.scenes if fnmatchcase(scene.name.casefold(), pattern.casefold())}
            if not own:
                raise UserError(f"{part.dataset} has no scene like {pattern}. One is called {dataset.scenes[0].name}.")
            names |= own
        return names

    names = named_by(part.scenes or ("*",)) - named_by(part.excepted)
    if not names:
        raise UserError("`except` leaves no scene.")
    dataset = replace(dataset, scenes=[scene for scene in dataset.scenes if scene.name in names])
    return hold_out(dataset, part.hold_out) if part.hold_out else dataset


def _as_part_of(mix: MixFile, part: MixPart, source: Source, dataset: Dataset) -> Dataset:
    dataset = dataset.with_renamed_classes(mix.renamed)
    everywhere, where_present = _labelled_everywhere(mix, part, dataset), set(map(class_key, part.labels_where_present))
    keys = np.array([class_key(name) for name in dataset.classes], str)
    all_classes = set(map(class_key, mix.classes))
    scenes = []
    for scene in dataset.scenes:
        labelled = (everywhere - where_present) | (where_present & set(keys[scene.labels.classes].tolist()))
        is_kept = np.isin(keys, list(labelled))
        scenes.append(
            replace(
                scene,
                name=f"{source.name}/{scene.name}",
                coco_id=None,
                labels=_moved(scene.labels[is_kept[scene.labels.classes]], part.shift, scene),
                published=_moved(scene.published[is_kept[scene.published.classes]], part.shift, scene),
                labelled_classes=None if labelled == all_classes else frozenset(labelled),
                source=source,
            )
        )
    left_out = sum(len(old.labels) - len(new.labels) for old, new in zip(dataset.scenes, scenes))
    notes = dataset.notes + Counter({"objects of other classes left out": left_out})
    return replace(dataset, scenes=scenes, labelled=True, notes=notes).with_classes(mix.classes)


def _labelled_everywhere(mix: MixFile, part: MixPart, dataset: Dataset) -> set[str]:
    """Unless the entry says which classes to take, none of its objects may be lost without a word."""
    if part.labels is not None:
        return set(map(class_key, part.labels))
    if not dataset.labelled:
        raise UserError(f"{part.dataset} has no labels. If it shows empty ground, add `labels: all`.")
    wanted = set(map(class_key, mix.classes))
    present = [dataset.classes[label] for label in np.unique(dataset.all_labels()[1].classes)]
    if unknown := [name for name in present if class_key(name) not in wanted]:
        raise UserError(
            f"{part.dataset} has objects of {', '.join(unknown)}. Add them to `classes` or to `rename`, or list the "
            "classes to take in `labels`."
        )
    return wanted & set(map(class_key, (*dataset.classes, *dataset.sought)))


def _moved(labels: Labels, shift: tuple[float, float], scene: Scene) -> Labels:
    if not any(shift):
        return labels
    limits = (labels.boxes + np.tile(shift, 2)).clip(0, [scene.width or np.inf, scene.height or np.inf] * 2)
    return replace(labels, polygons=labels.polygons + shift, limits=limits)
