"""Finding a user's files below a folder."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from efpn_d2.core.errors import UserError
from efpn_d2.core.outputs import RECEIPT_SUFFIX, RECEIPTS

IMAGE_SUFFIXES = (".bmp", ".img", ".jp2", ".jpeg", ".jpg", ".nitf", ".ntf", ".png", ".tif", ".tiff", ".vrt", ".webp")
PREVIEW_SUFFIX = ".preview.jpg"
OUR_FOLDER_MARK = Path(RECEIPTS, "review")  # in a folder that holds only our own pictures
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")


@dataclass(frozen=True)
class Url:
    """An image on a web server. As text it has no password or query, which may be secret."""

    address: str

    def __str__(self) -> str:
        parts = urlsplit(self.address)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


Place = Path | Url


def as_place(name: str | os.PathLike[str] | Url) -> Place:
    if not (isinstance(name, str) and name.lower().startswith(("http://", "https://"))):
        return name if isinstance(name, Url) else Path(name).expanduser()
    try:
        urlsplit(name).port  # noqa: B018
    except ValueError as error:
        raise UserError(f"A URL cannot be read: {error}.") from None
    return Url(name)


def naming_path(place: Place) -> Path:
    """Whose name and folder an image's results are called after."""
    return place.absolute() if isinstance(place, Path) else Path(unquote(urlsplit(place.address).path) or "/image")


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def walk(folder: Path, deep: bool = True) -> Iterator[str]:
    """The path of each file, from `folder` and with forward slashes, in order. Links to folders are followed.

    Hidden files and folders are left out, and so are the previews and other results that we wrote.
    """
    ancestors = {str(folder): {os.path.realpath(folder)}}
    for parent, folders, files in os.walk(folder, onerror=_refuse_unreadable, followlinks=True):
        if RECEIPTS in folders and (parent / OUR_FOLDER_MARK).exists():
            folders.clear()
            continue
        ours = set(os.listdir(Path(parent, RECEIPTS))) if RECEIPTS in folders else set()  # noqa: PTH208
        prefix = "".join(f"{part}/" for part in Path(parent).relative_to(folder).parts)
        for name in sorted(files):
            if not (name.startswith(".") or name.endswith(PREVIEW_SUFFIX) or name + RECEIPT_SUFFIX in ours):
                yield prefix + name
        inner = [name for name in sorted(folders) if deep and not name.startswith(".") and name not in _SYSTEM_FOLDERS]
        folders.clear()
        above = ancestors.pop(parent)
        for name in inner:
            path = os.path.join(parent, name)  # noqa: PTH118
            if (target := os.path.realpath(path)) not in above:  # a link may lead back up
                ancestors[path] = above | {target}
                folders.append(name)


def _refuse_unreadable(error: OSError) -> None:
    raise UserError(f"Cannot read {error.filename}: {error.strerror}.")


def find_images(files_or_folders: Iterable[str | Path | Url]) -> list[Place]:
    """Each file and URL, and the images below each folder; none twice."""
    found: dict[Url | str, Place] = {}
    for given in map(as_place, files_or_folders):
        if isinstance(given, Url):
            found[given] = given
            continue
        paths = [given]
        if given.is_dir():
            paths = [given / name for name in walk(given) if is_image(name)]
            if not paths:
                raise UserError(f"{given} holds no images ({', '.join(IMAGE_SUFFIXES)}).")
        for path in paths:
            found.setdefault(full_path(path), path)
    return list(found.values())


def full_path(path: Path | str) -> str:
    """Equal for two spellings of one path. Unlike `resolve`, it does not touch the disk."""
    return os.path.abspath(path)  # noqa: PTH100
