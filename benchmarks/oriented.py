"""A trained oriented model against upright ones with its very weights, and so the same proposals."""

from collections.abc import Iterator
from pathlib import Path

from detectron2.modeling import build_model

from benchmarks.lite import predict_each_image
from benchmarks.measuring import Row, Setting, measure
from efpn_d2.engine.models import load_network
from efpn_d2.weights.writing import write_model


def rows(setting: Setting) -> Iterator[Row]:
    if not (run := setting.oriented_run):
        return
    (val,) = load_network(run, {})[0].DATASETS.TEST
    ours = measure(predict_each_image, run, setting.device, val)
    for against, refine in (("upright, as the lite recipe is", True), ("upright, with one box head", False)):
        upright = _write_upright(run, refine, setting.scratch / f"upright_{refine}.safetensors")
        theirs = measure(predict_each_image, upright, setting.device, val)
        yield Row(f"Oriented lite model, the images of {Path(val).name}", against, ours, theirs)


def _write_upright(run: Path, refine: bool, path: Path) -> Path:
    cfg, oriented = load_network(run, {"MODEL.DEVICE": "cpu"})
    cfg.EFPN.ORIENTED, cfg.MODEL.AERIAL_HEADS.REFINE = False, refine
    weights = oriented.state_dict()
    write_model(path, cfg, {name: weights[name] for name in build_model(cfg).state_dict()})
    return path
