"""The model that comes with the package."""

from pathlib import Path

BUILT_IN = "builtin"
SHIPPED_MODEL = Path(__file__).parent.parent / "shipped" / "aerial.safetensors"


def local_path(model: str | Path | None) -> Path:
    """Of a model as users name it. With none, the built-in one's."""
    return SHIPPED_MODEL if model is None or model == BUILT_IN else Path(model).expanduser()
