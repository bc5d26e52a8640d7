"""The model that comes with the package."""

from pathlib import Path

from efpn_d2.core.settings import Settings

BUILT_IN = "builtin"
SHIPPED_MODEL = Path(__file__).parent.parent / "shipped" / "aerial.safetensors"
# Where configs/builtin.yaml is newer than that file, which is too large to commit again for a setting.
_NEWER_SETTINGS = {"EFPN.TILES.SIZE": 1536}


def local_path(model: str | Path | None) -> Path:
    """Of a model as users name it. With none, the built-in one's."""
    return SHIPPED_MODEL if model is None or model == BUILT_IN else Path(model).expanduser()


def with_newer_settings(model: str | Path | None, changes: Settings) -> Settings:
    """The user's `changes` to a model's stored config, over ours if it is the built-in one."""
    return {**_NEWER_SETTINGS, **changes} if local_path(model) == SHIPPED_MODEL else changes
