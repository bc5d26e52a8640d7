"""Reading users' files with errors that name them, and writing ours whole or not at all."""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import yaml

from efpn_d2.core.errors import UserError, WriteError

_FINGERPRINT_BYTES = 1 << 16


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Each line that is not blank, stripped, with its number."""
    lines = enumerate(map(str.strip, read_text(path).split("\n")), start=1)
    return [(number, line) for number, line in lines if line]


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None


def read_xml(path: Path) -> ElementTree.Element:
    """The root element, with every tag in lower case and without its namespace."""
    try:
        root = ElementTree.parse(path).getroot()
    except ElementTree.ParseError as error:
        raise UserError(f"{path}, line {error.position[0]}: not valid XML ({error.msg}).") from None
    except (LookupError, ValueError) as error:
        raise UserError(f"{path}, line 1: {error}. Save the file as UTF-8.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root


def xml_root_tag(path: Path) -> str | None:
    """Without reading the rest. None if the file does not even begin as XML."""
    with suppress(ElementTree.ParseError, LookupError, ValueError), path.open("rb") as file:
        for _, element in ElementTree.iterparse(file, ["start"]):
            return element.tag.rpartition("}")[2].lower()
    return None


def mentions(path: Path, key: str) -> bool:
    """Whether a JSON file has this key anywhere. It tells a format far sooner than parsing would."""
    return f'"{key}"'.encode() in path.read_bytes()


def read_yaml(path: Path) -> dict[str, Any]:
    return parse_yaml(read_text(path), str(path))


def parse_yaml(text: str, source: str) -> dict[str, Any]:
    try:
        content = yaml.safe_load(text) or {}
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{source}, line {line}: not plain YAML ({error.problem}).") from None
    except yaml.YAMLError:
        raise UserError(f"{source} is not a YAML file.") from None
    if not isinstance(content, dict):
        raise UserError(f"{source} must hold `key: value` lines.")
    return content


def safe_name(text: str) -> str:
    """`text` as part of a file name, with nothing that a file system would act on."""
    return re.sub(r'[\x00-\x1f/\\:*?"<>|%]', lambda found: f"%{ord(found[0]):02X}", text)


def make_folder(folder: Path, remedy: str = "Choose another folder.") -> None:
    """Create `folder` if need be, and prove that it can be written to."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise WriteError(f"Cannot write to {folder}: {error.strerror}. {remedy}".rstrip()) from None


@contextmanager
def atomic_path(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """Yield a path to write, which replaces `path` only if the block succeeds.

    `durable` also waits for the disk, so that the file survives a power cut.
    """
    make_folder(path.parent)
    partial = path.with_name(f".partial-{os.getpid()}-{path.name}")
    try:
        yield partial
        if durable:
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise WriteError(f"Cannot write {path}: {error.strerror or error}.") from None
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(folder: Path) -> None:
    """Delete what a killed process left of its atomic writes."""
    for path in folder.glob(".partial-*"):
        path.unlink()


def write_text(path: Path, text: str) -> None:
    """For a file that is surely ours. Where a user's file could be in the way, use `outputs.save_text`."""
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8")


def json_text(content: Any, indent: int | None = None) -> str:
    return json.dumps(content, indent=indent, allow_nan=False) + "\n"


def text_digest(text: str, length: int = 24) -> str:
    """A short name that stands for `text` and does not give it away."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:length]


def fingerprint(path: Path) -> str:
    """Tells files apart by their size and by their start, middle and end, so that a huge one is as quick as any."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for start in (0, size // 2, max(0, size - _FINGERPRINT_BYTES)):
            file.seek(start)
            digest.update(file.read(_FINGERPRINT_BYTES))
    return digest.hexdigest()[:24]
