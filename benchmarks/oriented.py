"""A trained oriented model against an upright one from the same data."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.lite import predict_each_image
from benchmarks.measuring import Row, Setting, measure
from efpn_d2 import load_config


def rows(setting: Setting) -> Iterator[Row]:
    if setting.oriented_runs:
        (val,) = load_config(setting.oriented_runs[0] / "config.yaml").DATASETS.TEST
        ours, theirs = (measure(predict_each_image, run, setting.device, val) for run in setting.oriented_runs)
        yield Row(f"Oriented lite model, the images of {Path(val).name}", "an upright one", ours, theirs)
