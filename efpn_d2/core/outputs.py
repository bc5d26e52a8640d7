"""Saving results without ever replacing someone's work.

Each file that we save gets a receipt in the hidden folder `.efpn` beside it. The receipt holds the file's hash,
and a hash of each of its sources: the images, run or dataset that it tells of. A file is replaced only if it
still has that hash, and the new file answers for all those sources.
"""

import hashlib
import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from efpn_d2.core.errors import UserError
from efpn_d2.core.files import atomic_path, json_text, text_digest, write_text

RECEIPTS, RECEIPT_SUFFIX = ".efpn", ".receipt"
_RECEIPT_VERSION = 1
Sources = Collection[str]


def why_protected(path: Path, sources: Sources = ()) -> str | None:
    """Why a result of `sources` must not replace `path`; None if it may."""
    if not path.exists() or (path.is_file() and path.stat().st_size == 0):
        return None
    versions = _read_receipt(path) if path.is_file() else {}
    if not versions:
        return "efpn_d2 has no record of writing it"
    recorded = versions.get(_hash_file(path))
    if recorded is None:
        return "it was edited since efpn_d2 wrote it"
    return None if set(recorded) <= set(_hash_sources(sources)) else "it holds the results of other images or runs"


def refuse_if_protected(path: Path, sources: Sources = ()) -> None:
    if reason := why_protected(path, sources):
        raise UserError(f"{path} will not be replaced: {reason}. Move or delete it, or write somewhere else.")


def numbered(name: str) -> Iterator[str]:
    """name, name_2, name_3, …"""
    yield name
    yield from (f"{name}_{number}" for number in count(2))


def spare_path(path: Path, sources: Sources = ()) -> Path:
    """`path`, or else the first numbered name beside it that may be written."""
    candidates = (path.with_stem(stem) for stem in numbered(path.stem))
    return next(candidate for candidate in candidates if not why_protected(candidate, sources))


@contextmanager
def saving(path: Path, sources: Sources = (), *, to_come: Sources = (), durable: bool = False) -> Iterator[Path]:
    """Yield a path to write, which then takes the place of `path`, unless that is protected.

    Args:
        sources: what the new file tells of.
        to_come: further sources, which the job in hand will add to the file later.
        durable: wait for the disk, so that the file survives a power cut.
    """
    refuse_if_protected(path, [*sources, *to_come])
    with atomic_path(path, durable=durable) as partial:
        yield partial
        # The receipt goes first and keeps the old hash, so that a kill in between leaves the file ours.
        versions = {_hash_file(partial): _hash_sources(sources)}
        if path.exists():
            old_hash = _hash_file(path)
            versions.setdefault(old_hash, _read_receipt(path).get(old_hash, []))
        _write_receipt(path, versions)


def save_text(path: Path, text: str, sources: Sources = (), *, to_come: Sources = ()) -> None:
    with saving(path, sources, to_come=to_come) as partial:
        partial.write_text(text, encoding="utf-8")


def written_for(path: Path, sources: Sequence[str]) -> list[bool]:
    """Whether we last wrote `path` for each of these sources, however it has been edited since."""
    recorded = set(next(iter(_read_receipt(path).values()), []))
    return [source in recorded for source in _hash_sources(sources)]


def adopt(path: Path) -> None:
    """Give a receipt to a file that is known to be ours."""
    _write_receipt(path, {_hash_file(path): []})


def _receipt_path(path: Path) -> Path:
    return path.parent / RECEIPTS / f"{path.name}{RECEIPT_SUFFIX}"


def _read_receipt(path: Path) -> dict[str, list[str]]:
    """The sources of each version of the file, by its hash, the newest first. Empty if no receipt can be read."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        receipt = json.loads(_receipt_path(path).read_bytes())
        if receipt["format_version"] == _RECEIPT_VERSION:
            return dict(receipt["sha256"])
    return {}


def _write_receipt(path: Path, versions: dict[str, list[str]]) -> None:
    write_text(_receipt_path(path), json_text({"format_version": _RECEIPT_VERSION, "sha256": versions}))


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hash_sources(sources: Sources) -> list[str]:
    """Hashed, so that a shared folder of results holds no paths."""
    return [text_digest(source, 16) for source in sources]
