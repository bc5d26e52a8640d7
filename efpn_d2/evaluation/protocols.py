"""The rules that benchmarks score by."""

from typing import NamedTuple


class Protocol(NamedTuple):
    counts_difficult: bool
    # DOTA's server scores against the labels as published, even where they leave the image.
    published_labels: bool = False
    coco: bool = False


PROTOCOLS = {
    "dota-v1.0": Protocol(counts_difficult=False, published_labels=True),
    "dota-v1.5": Protocol(counts_difficult=True, published_labels=True),
    "voc": Protocol(counts_difficult=False),
    "coco": Protocol(counts_difficult=True, coco=True),
}

# The EFPN paper's bands, on the square root of a box's area.
SIZE_BANDS = {"AP_S": (0.0, 50.0), "AP_M": (50.0, 300.0), "AP_L": (300.0, float("inf"))}
