"""Errors that the user can put right."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec


class UserError(Exception):
    """A mistake in a file, setting or argument. The command line prints it without a traceback."""


class WriteError(UserError):
    """A file or folder that cannot be written."""


class MissingDetectron2Error(UserError, ImportError):
    pass


def has_detectron2() -> bool:
    return find_spec("detectron2") is not None


def require_detectron2() -> None:
    if not has_detectron2():
        raise MissingDetectron2Error(
            "Detectron2 is not installed. Get it with `conda install -c conda-forge detectron2`, or build it "
            "from https://github.com/facebookresearch/detectron2. It is not on PyPI."
        )


def require_for_training(package: str) -> None:
    """One of those that the plain install leaves out."""
    if find_spec(package) is None:
        raise UserError(f"This needs {package}. Install it with `pip install 'efpn_d2[train]'`.")


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence naming the known name nearest to `name`, or nothing if none is near."""
    spellings = {candidate.casefold(): candidate for candidate in known}
    nearest = get_close_matches(name.casefold(), spellings, n=1)
    return f" Did you mean {spellings[nearest[0]]}?" if nearest else ""
