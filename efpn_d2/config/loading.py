"""Building a config from YAML and command-line pairs, without running code."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode, get_cfg
from safetensors import SafetensorError, safe_open

from efpn_d2.config.checks import check_config
from efpn_d2.config.defaults import add_efpn_config
from efpn_d2.core.errors import UserError, suggestion
from efpn_d2.core.files import read_yaml
from efpn_d2.core.settings import Settings, flatten, from_pairs, refuse_newer_config, stored_settings, typed
from efpn_d2.modeling.compat import MAIN_ONLY_KEYS
from efpn_d2.modeling.hardware import pick_device

_PACKAGE = Path(__file__).parent.parent
# A wheel holds the configs inside the package, a checkout beside it.
PACKAGED_CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_LAZY_CONFIG = "is a Detectron2 LazyConfig, which runs code as it loads. Give a YAML config of keys and values."
_WORKED_OUT_BY = {
    "EFPN.CLUSTER_ANCHORS": {"MODEL.ANCHOR_GENERATOR.SIZES", "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS"},
    "EFPN.AUGMENT.CHECK_RADAR": {"EFPN.AUGMENT.ROTATION", "EFPN.AUGMENT.QUARTER_TURNS"},
}


def load_config(
    config_file: str | Path, overrides: Sequence[Any] = (), add_keys: Callable[[CfgNode], None] | None = None
) -> CfgNode:
    """Read a config. The device is picked, unless `overrides` name it or the file says cpu.

    Args:
        config_file: a YAML file, the name of a packaged one, or a .safetensors model file of ours.
        overrides: `KEY, VALUE, ...` pairs, which win over the file.
        add_keys: adds keys of your own with their defaults, as `add_efpn_config` adds ours.

    Example:
        >>> cfg = load_config("NWPU/efpn_R_18_lite.yaml", ["SOLVER.MAX_ITER", 500])
    """
    cfg = _default_config()
    if add_keys:
        add_keys(cfg)
    if Path(config_file).suffix.lower() == ".safetensors":
        _merge_stored(cfg, _settings_in_model_file(Path(config_file)), str(config_file))
        cfg.MODEL.WEIGHTS, cfg.MODEL.DEVICE, cfg.EFPN.PRECISION = str(config_file), "cuda", "auto"
    else:
        for path, content in config_chain(find_config(config_file)):
            refuse_newer_config(content, str(path))
            merge(cfg, _keeping_what_is_given(content), str(path))
    changes = from_pairs(overrides)
    merge(cfg, _keeping_what_is_given(changes), "Command line")
    settle_device(cfg, insisted="MODEL.DEVICE" in changes)
    check_config(cfg)
    return cfg


def settle_device(cfg: CfgNode, insisted: bool) -> None:
    """Detectron2's default, cuda, means the best device there is, unless the user has just asked for it."""
    cfg.MODEL.DEVICE = pick_device(None if cfg.MODEL.DEVICE == "cuda" and not insisted else cfg.MODEL.DEVICE)


def stored_config(settings: Settings, source: str) -> CfgNode:
    """The config kept inside a checkpoint or model file."""
    cfg = _default_config()
    _merge_stored(cfg, settings, source)
    return cfg


def merge(cfg: CfgNode, values: Settings, source: str) -> None:
    """Set values by dotted key, each with the type that `cfg` has for it."""
    known = flatten(cfg)
    values = {key: value for key, value in values.items() if key in known or key not in MAIN_ONLY_KEYS}
    set_values(cfg, typed(values, known, source))


def set_values(cfg: CfgNode, values: Settings) -> None:
    for key, value in values.items():
        *parents, leaf = key.split(".")
        node = cfg
        for name in parents:
            node = node.setdefault(name, CfgNode())
        node[leaf] = value


def thawed(cfg: CfgNode) -> CfgNode:
    """A copy that may be changed."""
    cfg = cfg.clone()
    cfg.defrost()
    return cfg


def find_config(name: str | Path) -> Path:
    for path in (Path(name), PACKAGED_CONFIGS / name, PACKAGED_CONFIGS / str(name).removeprefix("configs/")):
        if path.is_file():
            return path
    packaged = [str(path.relative_to(PACKAGED_CONFIGS)) for path in PACKAGED_CONFIGS.rglob("*.yaml")]
    raise UserError(f"There is no config file {name}.{suggestion(str(name), packaged)}")


def config_chain(path: Path, heirs: tuple[Path, ...] = ()) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Each file that `path` inherits from, and then `path`, with its own settings by dotted key."""
    if path.resolve() in heirs:
        raise UserError(f"{path} inherits from itself through _BASE_.")
    if path.suffix.lower() == ".py":
        raise UserError(f"{path} {_LAZY_CONFIG}")
    content = read_yaml(path)
    bases = content.pop("_BASE_", [])
    settings = flatten(content)
    if any(key.endswith("_target_") for key in settings):
        raise UserError(f"{path} {_LAZY_CONFIG}")
    for base in bases if isinstance(bases, list) else [bases]:
        beside = path.parent / Path(str(base)).expanduser()
        try:
            base_path = beside if beside.is_file() else find_config(str(base))
        except UserError as error:
            raise UserError(f"{path}, _BASE_: {error}") from None
        yield from config_chain(base_path, (*heirs, path.resolve()))
    yield path, settings


def keys_chosen_in(config_file: str | Path) -> set[str]:
    """The keys that a config sets beyond the packaged base files, which only say how to start a run."""
    if Path(config_file).suffix.lower() == ".safetensors":
        return set()
    bases = {path.resolve() for path in PACKAGED_CONFIGS.glob("Base-*.yaml")}
    return {key for path, keys in config_chain(find_config(config_file)) if path.resolve() not in bases for key in keys}


def _keeping_what_is_given(values: Settings) -> Settings:
    """Whoever gives anchors or turns means them to be used, though a base file asks for those to be worked out."""
    switched_off = [switch for switch, keys in _WORKED_OUT_BY.items() if values.keys() & keys]
    return {**dict.fromkeys(switched_off, False), **values}


def _default_config() -> CfgNode:
    cfg = get_cfg()
    add_efpn_config(cfg)
    return cfg


def _merge_stored(cfg: CfgNode, settings: Settings, source: str) -> None:
    """Keys that we do not know are the user's own, and are kept."""
    known = flatten(cfg)
    cfg.EFPN.ORIENTED = False  # for files from before there was such a key
    merge(cfg, {key: value for key, value in settings.items() if key in known}, source)
    set_values(cfg, {key: value for key, value in settings.items() if key not in known and key not in MAIN_ONLY_KEYS})


def _settings_in_model_file(path: Path) -> Settings:
    try:
        with safe_open(path, "np") as file:
            settings = stored_settings(file.metadata() or {}, str(path))
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read {path}: {error}.") from None
    if settings is None:
        raise UserError(f"{path} has weights but no config, so efpn_d2 did not train it.")
    return settings
