"""Where a YOLO dataset keeps its images and class names: as its data.yaml says, or else by convention."""

from pathlib import Path
from typing import Any, NamedTuple

from efpn_d2.core.errors import UserError
from efpn_d2.core.files import read_lines, read_yaml
from efpn_d2.formats.entries import class_name
from efpn_d2.formats.folders import Tree, child, files_in, split_of
from efpn_d2.formats.listed_images import find_listed
from efpn_d2.images.finding import is_image

MAX_CLASSES = 10_000
NAME_FILES = ("classes.txt", "obj.names")


class Description(NamedTuple):
    """A data.yaml, and for each split the folders of images or lists of them that it names."""

    path: Path
    content: dict[str, Any]
    places: dict[str, list[str]]


def describe(root: Path) -> Description | None:
    """From `root` if it is a YAML file, or the one in it; or from Darknet's lists, such as train.txt."""
    if root.is_file() and root.suffix.lower() not in (".yaml", ".yml"):
        return None
    path = root if root.is_file() else _find_yaml(root)
    content = read_yaml(path) if path else {}
    places: dict[str, list[str]] = {}
    for key, value in content.items():
        if value and (split := split_of(str(key))):
            places[split] = [str(place) for place in (value if isinstance(value, list) else [value])]
    if path and (places or root.is_file()):
        return Description(path, content, places)
    if lists := _image_lists(root):
        return Description(path or root / "data.yaml", content, lists)
    return None


def listed_images(description: Description, split: str) -> list[Path | None] | None:
    """The images of a split, with None for each that is missing; None if the whole split is."""
    images: list[Path | None] = []
    for place in description.places[split]:
        source = _locate(description, place)
        if source is None:
            return None
        if source.is_dir():
            images += Tree(source).images().values()
        else:
            lines = [line for _, line in read_lines(source)]
            # Ultralytics reads ./ from the list's folder, and any other relative line from the working one.
            folders = [source.parent, description.path.parent]
            folders = folders if all(line.startswith("./") for line in lines) else [Path(), *folders]
            images += find_listed(lines, folders)
    return images


def class_names(image_folder: Path) -> list[str]:
    """From the data.yaml of the dataset that the folder is part of, or else from a list such as classes.txt."""
    image_folder = image_folder.absolute()
    nearby = [label_folder(image_folder), image_folder]
    for inner in (image_folder, image_folder.parent):
        # Go no higher than the dataset's own folder: names above it belong to something else.
        if not (split_of(inner.name) or "images" in (inner.name.lower(), inner.parent.name.lower())):
            break
        nearby += [child(inner.parent, "labels"), inner.parent]
    if path := next(filter(None, map(_find_yaml, nearby)), None):
        return names_in_yaml(path, read_yaml(path))
    if path := next(filter(None, (child(folder, *NAME_FILES) for folder in nearby)), None):
        return names_in_list(path)
    return []


def names_in_list(path: Path) -> list[str]:
    return [class_name(line, f"{path}, line {number}") for number, line in read_lines(path)]


def names_in_yaml(path: Path, content: dict[str, Any]) -> list[str]:
    names, count = content.get("names"), content.get("nc")
    if names is None and str(count).isdecimal() and int(str(count)) <= MAX_CLASSES:
        return [f"class_{i}" for i in range(int(str(count)))]
    if isinstance(names, dict):
        by_number = {str(key): name for key, name in names.items()}
        names = [by_number.get(str(i)) for i in range(len(names))]
    if not isinstance(names, list) or None in names:
        raise UserError(f"{path} needs `names`: a list of classes, or a name for each number from 0.")
    if count is not None and str(count) != str(len(names)):
        raise UserError(f"{path}: `nc` is {count}, but `names` has {len(names)}.")
    return [class_name(name, str(path)) for name in names]


def label_folder(image_folder: Path) -> Path | None:
    """The folder whose path has `labels` for the last `images`."""
    image_folder = image_folder.absolute()
    for folder in (image_folder, *image_folder.parents):
        if folder.name.lower() == "images":
            mirrored = child(folder.parent, "labels")
            for part in image_folder.relative_to(folder).parts:
                mirrored = child(mirrored, part)
            return mirrored
    return None


def _find_yaml(folder: Path | None) -> Path | None:
    if usual := child(folder, "data.yaml", "dataset.yaml"):
        return usual
    files = [*files_in(folder, ".yaml").values(), *files_in(folder, ".yml").values()]
    described = [path for path in files if _names_classes(path)]
    if len(described) > 1:
        raise UserError(f"{folder} holds several YOLO descriptions. Name one: {', '.join(map(str, described))}.")
    return described[0] if described else None


def _names_classes(path: Path) -> bool:
    try:
        return bool(read_yaml(path).keys() & {"names", "nc"})
    except UserError:
        return False  # some other program's file


def _image_lists(root: Path) -> dict[str, list[str]]:
    """Only beside YOLO's class names or labels: other formats have lists of these names too."""
    if not child(root, *NAME_FILES, "labels"):
        return {}
    lists = {split: path for name, path in files_in(root, ".txt").items() if (split := split_of(name))}
    return {split: [path.name] for split, path in lists.items() if any(is_image(line) for _, line in read_lines(path))}


def _locate(description: Description, place: str) -> Path | None:
    home, stated = description.path.parent, Path(str(description.content.get("path") or ".")).expanduser()
    # Ultralytics takes `path` from the working folder. CVAT writes "." for the file's own.
    bases = [home] if stated == Path() else [stated, home / stated]
    parts = Path(place.replace("\\", "/")).parts
    candidates = [base.joinpath(*parts) for base in bases]
    # Roboflow writes ../train/images for a folder beside the file, and others a path on their own machine.
    moved = [home.joinpath(*parts[dropped:]) for dropped in range(len(parts))]
    candidates += [path for path in moved if path.name != "images" or parts[-1:] == parts or path.parent != home]
    return next((candidate for candidate in candidates if candidate.exists()), None)
