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


def require_detectron2() -> None:
    if find_spec("detectron2") is None:
        raise MissingDetectron2Error(
            "Detectron2 is not installed. Get it with `conda install -c conda-forge detectron2`, or build it "
            "from https://github.com/facebookresearch/detectron2. It is not on PyPI."
        )


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence naming the known name nearest to `name`, or nothing if none is near."""
    spellings = {candidate.casefold(): candidate for candidate in known}
    nearest = get_close_matches(name.casefold(), spellings, n=1)
    return f" Did you mean {spellings[nearest[0]]}?" if nearest else ""
