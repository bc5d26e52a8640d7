"""What the scene path needs to know of a model. Every model file can give it, with or without Detectron2."""

import math
from dataclasses import dataclass, field

import numpy as np

from efpn_d2.core.detections import CONFIDENT
from efpn_d2.core.errors import UserError
from efpn_d2.core.settings import Rule, Settings, all_numbers, at_least, between, check
from efpn_d2.images.bands import MAX_BANDS, Rendering
from efpn_d2.tiling.grid import Tiling
from efpn_d2.tiling.size_ranges import SizeRange, size_ranges

# However crowded a tile is, our proposal generators keep no more than this many anchors of one level.
MOST_PROPOSALS = 30_000
_ANCHORS_PER_OBJECT, _PROPOSALS_PER_OBJECT = 20, 5  # before NMS, and after
_NEARLY_FULL = 0.8
_GROWING_GENERATORS = ("AerialRPN", "GuidedAnchoringRPN")


@dataclass(frozen=True)
class ModelSettings:
    """`capacity` is the number of objects in a tile at which the model's own limits may begin to lose some."""

    classes: tuple[str, ...]
    tiling: Tiling
    scales: tuple[float, ...] = (1.0,)
    flip: bool = False
    rendering: Rendering = Rendering()
    capacity: float = math.inf
    oriented: bool = False
    size_ranges: dict[float, SizeRange] = field(default_factory=dict)  # a scale that has none answers for every size
    thresholds: tuple[float, ...] = ()  # for each class, if any were chosen
    discount_parts: bool = False
    resolutions: tuple[float, ...] = ()  # EFPN.RESOLUTION
    enlarging: float = 1.0  # EFPN.TEST.ENLARGING

    @property
    def class_thresholds(self) -> np.ndarray:
        return np.array(self.thresholds or [CONFIDENT for _ in self.classes], float)

    @classmethod
    def from_config(cls, keys: Settings) -> "ModelSettings":
        """From a config's values by dotted key."""
        check_prediction_keys(keys)
        if not keys["EFPN.TEST.SCALES"]:
            raise UserError("EFPN.TEST.SCALES is empty. Give at least one scale, or leave the model's own.")
        if len(keys["EFPN.TEST.THRESHOLDS"]) not in (0, len(keys["EFPN.CLASSES"])):
            raise UserError(f"EFPN.TEST.THRESHOLDS needs a score for each of {', '.join(keys['EFPN.CLASSES'])}.")
        if (channels := len(keys["MODEL.PIXEL_MEAN"])) != Rendering.from_config(keys).channels:
            wanted = channels if channels > 3 else "up to 3"
            raise UserError(f"The model takes {wanted} bands, so it cannot read {list(keys['EFPN.BANDS'])}.")
        return cls(
            tuple(keys["EFPN.CLASSES"]),
            Tiling(
                keys["EFPN.TILES.SIZE"],
                keys["EFPN.TILES.OVERLAP"],
                keys["INPUT.MIN_SIZE_TEST"],
                keys["INPUT.MAX_SIZE_TEST"],
            ),
            tuple(keys["EFPN.TEST.SCALES"]),
            keys["EFPN.TEST.FLIP"],
            Rendering.from_config(keys),
            _capacity(keys),
            keys["EFPN.ORIENTED"] is True,
            configured_size_ranges(keys),
            tuple(keys["EFPN.TEST.THRESHOLDS"]),
            keys["EFPN.TEST.DISCOUNT_PARTS"],
            tuple(keys["EFPN.RESOLUTION"]),
            keys["EFPN.TEST.ENLARGING"],
        )


def configured_size_ranges(keys: Settings) -> dict[float, SizeRange]:
    """Only fitted scales share the sizes out. With the user's own, any scale may be the one that suits an object."""
    scales = keys["EFPN.TEST.SCALES"]
    fitted = set(scales) == set(keys["EFPN.TEST.FITTED_SCALES"])
    return size_ranges(scales, keys["EFPN.CROPS.SIZE"]) if fitted and keys["EFPN.CROPS.SIZE"] else {}


def check_prediction_keys(keys: Settings) -> None:
    rules = {
        "EFPN.BANDS": Rule(
            f"up to {MAX_BANDS} band numbers, from 1",
            lambda bands: len(bands) <= MAX_BANDS and all(isinstance(band, int) and band > 0 for band in bands),
        ),
        "EFPN.VALUE_RANGE": Rule(
            "[black, white], the first below the second, or empty",
            lambda ends: len(ends) == 0 or (len(ends) == 2 and all_numbers(ends, -math.inf) and ends[0] < ends[1]),
        ),
        "EFPN.RESOLUTION": Rule(
            "metres a pixel, or [finest, coarsest], or 0",
            lambda ends: list(ends) == [0] or (len(ends) <= 2 and all_numbers(ends) and max(ends, default=0) < 1e6),
        ),
        "EFPN.TILES.SIZE": between(32, 8192),
        "EFPN.TILES.OVERLAP": between(0, keys["EFPN.TILES.SIZE"] * 9 // 10),
        "EFPN.TEST.SCALES": Rule(
            "numbers above 0 and up to 16", lambda scales: all_numbers(scales) and max(scales, default=0) <= 16
        ),
        "EFPN.TEST.ENLARGING": between(1, 16),
        "EFPN.TEST.FITTED_SCALES": Rule("numbers above 0", all_numbers),
        "EFPN.TEST.THRESHOLDS": Rule(
            "scores from 0 to 1", lambda scores: all_numbers(scores, -math.inf) and all(0 <= s <= 1 for s in scores)
        ),
        "EFPN.TEST.BATCH": at_least(0),
        "INPUT.MIN_SIZE_TEST": between(0, 8192),
        "INPUT.MAX_SIZE_TEST": at_least(1),
    }
    check(keys, rules)


def _capacity(keys: Settings) -> float:
    if keys["MODEL.META_ARCHITECTURE"] == "RetinaNet":
        objects = keys["MODEL.RETINANET.TOPK_CANDIDATES_TEST"] / _ANCHORS_PER_OBJECT
    else:
        before_nms, after_nms = keys["MODEL.RPN.PRE_NMS_TOPK_TEST"], keys["MODEL.RPN.POST_NMS_TOPK_TEST"]
        limit = min(before_nms, after_nms)
        objects = min(before_nms / _ANCHORS_PER_OBJECT, after_nms / _PROPOSALS_PER_OBJECT)
        # An ONNX export of release 0.2 lacks the key, and has its limits fixed in the graph.
        grows = keys.get("MODEL.AERIAL_HEADS.CROWD_OBJECTNESS", 1) < 1
        if grows and keys["MODEL.PROPOSAL_GENERATOR.NAME"] in _GROWING_GENERATORS:
            # The limit now cuts only doubtful proposals, which matters once sure objects alone nearly fill it.
            objects = min(_NEARLY_FULL * limit, max(limit, MOST_PROPOSALS) / _PROPOSALS_PER_OBJECT)
    detections = keys["TEST.DETECTIONS_PER_IMAGE"]
    return min(objects, _NEARLY_FULL * detections) if detections > 0 else objects
