"""Where the model that comes with the package is."""

from pathlib import Path

BUILT_IN = "builtin"
SHIPPED_MODEL = Path(__file__).parent.parent / "shipped" / "nwpu.safetensors"
