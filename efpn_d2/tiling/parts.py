"""Doubting a detection that lies inside a much larger one of its class.

One pier of a harbor looks like a small harbor, and overlaps the whole too little for suppression to take it.
But a row of tennis courts looks like a large court, and there it is the whole that is wrong.
"""

from dataclasses import replace

import numpy as np

from efpn_d2.core.detections import Detections
from efpn_d2.core.geometry import separate_groups, touching_pairs

_LEAST_SCORE_OF_A_WHOLE = 0.3
_AREA_RATIO, _COVER = 3, 0.8
_MOST_DISCOUNT = 0.5  # so that an object which truly lies inside another's box is still reported, if it is a sure one

_FILL_OF_A_ROW = 0.5  # the share of a whole that likelier parts must fill


def discount_parts(found: Detections) -> Detections:
    """Best first. A part's score falls with the square of the likeliest whole's. A row is discounted instead."""
    shapes, areas = found.shapes, found.shapes.areas
    large_enough = areas > _AREA_RATIO * areas.min(initial=np.inf)
    wholes = np.flatnonzero(large_enough & (found.scores > _LEAST_SCORE_OF_A_WHOLE))
    if len(wholes) == 0:
        return found
    apart = separate_groups(found.boxes, found.classes)
    whole, part = touching_pairs(apart[wholes], apart)
    whole = wholes[whole]
    smaller = areas[whole] > _AREA_RATIO * areas[part]
    whole, part = whole[smaller], part[smaller]
    inside = shapes[part].shared_area(shapes[whole]) > _COVER * areas[part]
    whole, part = whole[inside], part[inside]

    likelier = found.scores[part] > found.scores[whole]
    filled = np.bincount(whole[likelier], areas[part[likelier]], minlength=len(found))
    is_row = filled > _FILL_OF_A_ROW * areas
    whole, part = whole[~is_row[whole]], part[~is_row[whole]]

    doubt = is_row.astype(float)
    np.maximum.at(doubt, part, found.scores[whole] ** 2)
    scores = found.scores * (1 - _MOST_DISCOUNT * doubt)
    return replace(found, scores=scores)[np.argsort(-scores, kind="stable")]
