"""Everything that belongs to the whole process: the allocator, warning filters and logging.

The command line sets these. A program that embeds the package keeps its own, unless it calls `setup_process`.
"""

import ctypes
import logging
import platform
import warnings
from pathlib import Path

from efpn_d2.core.console import console

_LOGGERS = ("efpn_d2", "detectron2", "fvcore")


def setup_process(level: int = logging.INFO) -> None:
    """Set this process up as the `efpn` command does: faster on a CPU, and with our news on the terminal.

    Args:
        level: the least severe of our log lines to show. Detectron2's are shown only in a run's log.txt.

    Example:
        >>> setup_process()
        >>> Detector()("harbor.tif")
    """
    _reuse_freed_memory()
    # Detectron2 0.6 calls PyTorch in dated ways, which no user can act on.
    warnings.filterwarnings("ignore", "torch.meshgrid: in an upcoming release")
    warnings.filterwarnings("ignore", "TypedStorage is deprecated", module="detectron2")
    warnings.filterwarnings("ignore", "`torch.jit.script` is ")
    warnings.filterwarnings("ignore", ".*GradScaler", module="detectron2|torch")
    warnings.filterwarnings("ignore", "Grad strides do not match")  # of 1×1 kernels, whose layouts are all the same
    for name in _LOGGERS:
        logger = logging.getLogger(name)
        logger.setLevel(logging.DEBUG)
        logger.propagate = False
        _replace_handler(logger, _ConsoleHandler(level if name == "efpn_d2" else logging.CRITICAL))


def log_to_file(path: Path) -> None:
    """Add everything, Detectron2's lines included, to the end of `path`."""
    file = logging.FileHandler(path, encoding="utf-8")
    file.setFormatter(logging.Formatter("%(asctime)s %(name)s %(levelname)s: %(message)s"))
    for name in _LOGGERS:
        _replace_handler(logging.getLogger(name), file)


class _ConsoleHandler(logging.Handler):
    """Prints through the shared console, so that lines appear above a running progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        style = "yellow" if record.levelno >= logging.WARNING else None
        console.print(record.getMessage(), style=style, soft_wrap=True)


def _replace_handler(logger: logging.Logger, new: logging.Handler) -> None:
    for old in [handler for handler in logger.handlers if type(handler) is type(new)]:
        logger.removeHandler(old)
        old.close()
    logger.addHandler(new)


def _reuse_freed_memory() -> None:
    """Stop glibc from handing each freed feature map back to the kernel, only to fault it in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        for option in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(option, 1 << 30)
