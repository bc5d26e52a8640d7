"""Which column of a set of vector layers holds the class."""

from collections.abc import Collection, Sequence
from typing import Any

from efpn_d2.core.dataset import class_key
from efpn_d2.core.errors import UserError, suggestion
from efpn_d2.formats.vector_files import VectorLayer

NO_COLUMN = "none"
_USUAL_NAMES = ("class", "class-name", "classname", "label", "category", "class-id")
_NEVER_CLASSES = ("image", "difficult", "score")
_FILLED_SHARE = 0.5
_TAG_VALUE = "yes"  # as in OpenStreetMap's building=yes, where the column is the class


def choose_column(layers: Sequence[VectorLayer], asked: str | None) -> str | None:
    """None if there is no such column. All the files decide together, since one may hold a single class."""
    pooled: dict[str, list[Any]] = {}
    for layer in layers:
        for name, values in layer.columns.items():
            pooled.setdefault(class_key(name), []).extend(value for value in values if value is not None)
    if asked:
        if class_key(asked) not in (*pooled, NO_COLUMN):
            raise UserError(
                f"{layers[0]} has no column {asked}.{suggestion(asked, pooled)} It has: {', '.join(pooled)}."
            )
        return class_key(asked) if class_key(asked) in pooled else None
    if usual := next((name for name in _USUAL_NAMES if pooled.get(name)), None):
        return usual

    features = sum(len(layer.ids) for layer in layers)
    filled = {name: values for name, values in pooled.items() if len(values) > _FILLED_SHARE * features}
    filled = {name: values for name, values in filled.items() if name not in _NEVER_CLASSES}
    texts = [name for name, values in filled.items() if all(isinstance(value, str) for value in values)]
    # An id, or a measurement, has nearly as many values as there are features.
    whole = [name for name, values in filled.items() if name in texts or all(type(value) is int for value in values)]
    varied = [name for name in whole if 1 < len(set(filled[name])) < len(filled[name])]
    tags = [name for name in texts if set(filled[name]) == {_TAG_VALUE}]
    likely = [name for name in varied if name in texts] or tags or varied or texts
    if len(likely) > 1 or (likely and likely[0] not in texts):
        shown = "; ".join(
            f"{name} ({', '.join(map(_brief, list(dict.fromkeys(filled[name]))[:3]))})" for name in likely
        )
        raise UserError(
            f"Which column of {layers[0].path} holds the class? It could be {shown}. Add it to the dataset's path, "
            f"as in PATH#{likely[0]}, or add #{NO_COLUMN} if all objects are of one class."
        )
    return likely[0] if likely else None


def classes_of(layer: VectorLayer, column: str | None, image_names: Collection[str]) -> list[Any]:
    """Each feature's. A layer without the column is one class, called after it unless it is called after an image."""
    values = layer.column(column) if column else None
    if values is None:
        return ["object" if layer.name.casefold() in image_names else layer.name] * len(layer.ids)
    return [column if value == _TAG_VALUE else value for value in values]


def _brief(value: Any) -> str:
    return str(value) if len(str(value)) <= 20 else f"{str(value)[:19]}…"
