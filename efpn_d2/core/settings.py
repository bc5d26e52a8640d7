"""Config values as plain data, by dotted key, so that a model's settings can be read without Detectron2."""

import ast
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from efpn_d2.core.errors import UserError, suggestion
from efpn_d2.core.files import parse_yaml
from efpn_d2.core.migrations import revisions_of

CONFIG_VERSION = 1
# Every weight file of ours, ONNX exports included, holds its format's version and its config under these names.
WEIGHTS_VERSION = 1
VERSION_KEY, CONFIG_KEY = "efpn_format_version", "efpn_config"

AUTO = "auto"
_SWITCHES = ("EFPN.ORIENTED",)  # True, False or AUTO

Settings = Mapping[str, Any]


def flatten(node: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one, with dotted keys."""
    return dict(_leaves(node, prefix))


def _leaves(node: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in node.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def stored_settings(metadata: Mapping[str, Any], source: str) -> dict[str, Any] | None:
    """The config in a weight file's metadata; None if the file is not ours."""
    if CONFIG_KEY not in metadata:
        return None
    if str(metadata.get(VERSION_KEY)) != str(WEIGHTS_VERSION):
        raise UserError(f"{source} was written by a newer efpn_d2. Upgrade to open it.")
    settings = deepcopy(_parsed(metadata[CONFIG_KEY], source))
    refuse_newer_config(settings, source)
    return settings


@lru_cache(maxsize=1)  # opening a model asks more than once
def _parsed(text: str, source: str) -> dict[str, Any]:
    return flatten(parse_yaml(text, source)) | revisions_of(text)


def refuse_newer_config(settings: Settings, source: str) -> None:
    if settings.get("EFPN.VERSION", CONFIG_VERSION) != CONFIG_VERSION:
        raise UserError(f"{source} was written by a newer efpn_d2. Upgrade to open it.")


def from_pairs(overrides: Sequence[Any]) -> dict[str, Any]:
    """`KEY, VALUE, ...` as a mapping."""
    if len(overrides) % 2:
        raise UserError(f"Config overrides come in KEY VALUE pairs, and {overrides[-1]} has no partner.")
    return dict(zip(overrides[::2], overrides[1::2]))


def typed(values: Settings, known: Settings, source: str) -> dict[str, Any]:
    """`values`, each with the type of the `known` value that it replaces. An unknown key is refused.

    yacs's own merging would evaluate text, so that a folder called 7 fails, and reports a mistake as an assertion.
    """
    for key in values:
        if key not in known:
            raise UserError(f"{source}: there is no config key {key}.{suggestion(str(key), known)}")
    return {
        key: _switch(value, f"{source}: {key}") if key in _SWITCHES else _convert(value, known[key], f"{source}: {key}")
        for key, value in values.items()
    }


def same(first: Any, second: Any) -> bool:
    """Equality, with lists and tuples alike: YAML does not keep them apart."""
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(same, first, second))
    return bool(first == second)


def _switch(value: Any, where: str) -> bool | str:
    choices: dict[str, bool | str] = {"true": True, "false": False, "none": False, AUTO: AUTO}
    if str(value).lower() not in choices:
        raise UserError(f"{where} must be True, False or {AUTO}, not {value!r}.")
    return choices[str(value).lower()]


def _convert(value: Any, current: Any, where: str) -> Any:
    if isinstance(value, Path):
        value = str(value)
    if isinstance(value, str) and not isinstance(current, str):
        value = _parse(value)
    if isinstance(current, list | tuple):
        return type(current)(value if isinstance(value, list | tuple) else [value])
    if current is None or type(value) is type(current):
        return value
    if isinstance(current, float) and type(value) is int:
        return float(value)
    if type(current) is int and isinstance(value, float) and value.is_integer():
        return int(value)
    kind = {bool: "True or False", int: "a whole number", float: "a number", str: "text"}[type(current)]
    raise UserError(f"{where} must be {kind}, not {value!r}.")


def _parse(text: str) -> Any:
    """A Python literal, as Detectron2 takes; or true, false, or [a, b] with the quotes left out."""
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text.lower(), text))
    except (ValueError, SyntaxError):
        if text[:1] + text[-1:] in ("[]", "()"):
            return [item.strip() for item in text[1:-1].split(",") if item.strip()]
        return text


class Rule(NamedTuple):
    """What a value must be, in words and as a test."""

    expected: str
    accepts: Callable[[Any], bool]


def one_of(choices: Iterable[Any]) -> Rule:
    allowed = list(choices)
    return Rule(f"one of {', '.join(map(repr, allowed))}", allowed.__contains__)


def between(low: float, high: float) -> Rule:
    return Rule(f"from {low} to {high}", lambda value: low <= value <= high)


def at_least(low: float) -> Rule:
    return Rule(f"at least {low}", lambda value: value >= low)


def all_numbers(values: Any, above: float = 0) -> bool:
    return isinstance(values, list | tuple) and all(isinstance(v, int | float) and v > above for v in values)


def check(settings: Settings, rules: Mapping[str, Rule]) -> None:
    for key, rule in rules.items():
        if not rule.accepts(settings[key]):
            raise UserError(f"{key} is {settings[key]!r}, but must be {rule.expected}.")
