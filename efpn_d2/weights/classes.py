"""Keeping what a model knows of the classes that a new run has too."""

from collections.abc import Mapping
from typing import NamedTuple

from detectron2.config import CfgNode
from torch import Tensor

from efpn_d2.core.dataset import class_key

_SCORES, _BOXES = ("cls_score", "class_logits"), "bbox_pred"


class SharedClasses(NamedTuple):
    names: str
    tensors: dict[str, Tensor]


def rows_of_shared_classes(
    fresh: Mapping[str, Tensor], stored: Mapping[str, Tensor | None], source: CfgNode | None, cfg: CfgNode
) -> SharedClasses | None:
    """A box head's last layers: `fresh`, with the `stored` rows of the background and of each class of the same name.

    None for any other part, or where no class is shared.
    """
    if source is None or "EFPN" not in cfg:
        return None
    old_index = {class_key(name): index for index, name in enumerate(source.EFPN.CLASSES)}
    pairs = {
        new: old_index[class_key(name)] for new, name in enumerate(cfg.EFPN.CLASSES) if class_key(name) in old_index
    }
    tensors = {}
    for name, wanted in fresh.items():
        old, layer = stored[name], name.split(".")[-2]
        if not pairs or old is None or old.shape[1:] != wanted.shape[1:] or layer not in (*_SCORES, _BOXES):
            return None
        tensors[name], old = wanted.clone(), old.to(wanted)
        if layer in _SCORES:
            tensors[name][[*pairs, -1]] = old[[*pairs.values(), -1]]
        elif len(old) == len(wanted) == 4:  # one box for all classes
            tensors[name] = old
        elif (len(old), len(wanted)) == (4 * len(old_index), 4 * len(cfg.EFPN.CLASSES)):
            tensors[name].unflatten(0, (-1, 4))[list(pairs)] = old.unflatten(0, (-1, 4))[list(pairs.values())]
    return SharedClasses(", ".join(cfg.EFPN.CLASSES[index] for index in pairs), tensors)
