"""What a config that an earlier release stored is brought up to."""

from typing import Any

from efpn_d2.core.files import text_digest

# Older files lack these. A Detectron2 config has defaults to fill them in, but an ONNX graph is opened without one.
NEWER_KEYS: dict[str, Any] = {
    "EFPN.VALUE_RANGE": [],
    "EFPN.ORIENTED": False,
    "EFPN.RESOLUTION": [],
    "EFPN.TEST.DISCOUNT_PARTS": False,
    "EFPN.TEST.ENLARGING": 1.0,
    "EFPN.TEST.FITTED_SCALES": [],
    "EFPN.TEST.THRESHOLDS": [],
}

# The built-in model's file is too large to commit again for a setting. Here configs/builtin.yaml is newer than it.
_BUILT_IN_DIGEST = "8b3d3f40401048e6fbdf247b"
_BUILT_IN_REVISIONS = {"EFPN.TILES.SIZE": 1536, "EFPN.TILES.OVERLAP": 96, "EFPN.TEST.ENLARGING": 3.0}


def revisions_of(config_text: str) -> dict[str, Any]:
    """The values that replace those in a weight file's config."""
    return _BUILT_IN_REVISIONS if text_digest(config_text) == _BUILT_IN_DIGEST else {}
