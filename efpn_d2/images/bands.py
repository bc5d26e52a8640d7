"""Which of an image's bands, and which of their values, become the three bands of 8 bits that a model sees."""

from collections.abc import Sequence
from typing import NamedTuple

from efpn_d2.core.errors import UserError
from efpn_d2.core.settings import Settings


class Rendering(NamedTuple):
    """How to read an image as RGB. An empty field follows from the image.

    Attributes:
        bands: the one or three bands to read, from 1.
        value_range: the values that become black and white, in an image of more than 8 bits.
    """

    bands: tuple[int, ...] = ()
    value_range: tuple[float, ...] = ()

    @staticmethod
    def from_config(keys: Settings) -> "Rendering":
        return Rendering(tuple(keys["EFPN.BANDS"]), tuple(keys["EFPN.VALUE_RANGE"]))


AS_STORED = Rendering()


def choose_bands(count: int, wanted: Sequence[int], colours: Sequence[str] = ()) -> list[int]:
    """The red, green and blue bands, numbered from 1. `colours` is what the file calls each band."""
    if wanted:
        if max(wanted) > count:
            raise UserError(f"Band {max(wanted)} was asked for, but the image has {count}.")
        return list(wanted) if len(wanted) == 3 else [wanted[0]] * 3
    if {"red", "green", "blue"} <= set(colours):
        return [colours.index(colour) + 1 for colour in ("red", "green", "blue")]
    return [1, 2, 3] if count >= 3 else [1, 1, 1]
