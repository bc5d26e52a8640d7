from pathlib import Path

import numpy as np
import pytest
from support import GUIDED, ONE_BOX_HEAD, bare_ground, tiny_config

from efpn_d2 import Detector, Trainer
from efpn_d2.engine.exporting.tracing import TileGraph, trace
from efpn_d2.engine.exporting.weightless import with_constants_folded
from efpn_d2.formats.synthetic import synthetic_scene
from efpn_d2.modeling.build import build_fast_model


def test_the_export_detects_as_pytorch_does(trained_run, exported):
    image = synthetic_scene(733, 391, np.random.default_rng(3))[0]
    expected, found = Detector(trained_run, overrides=["EFPN.PRECISION", "fp32"])(image), Detector(exported)(image)
    assert len(expected) > 5 and found.names == expected.names
    np.testing.assert_allclose(found.boxes, expected.boxes, atol=0.05)


@pytest.mark.parametrize(
    "nothing",
    [
        GUIDED | ONE_BOX_HEAD | {"MODEL.GUIDED_ANCHORING.LOCATION_THRESHOLD": 0.99},
        {"MODEL.AERIAL_HEADS.MIN_OBJECTNESS": 1},
    ],
)
def test_both_generators_export_and_survive_having_no_proposals(synthetic, efpn, nothing):
    Trainer(tiny_config(synthetic, settings=nothing | {"DATASETS.TEST": [], "SOLVER.MAX_ITER": 30})).train()
    status, output = efpn("export", "--model", "run", "--out", "m.onnx")
    assert status == 0, output
    assert len(Detector("m.onnx", score=0)(bare_ground(50, 70))) == 0


def test_a_graph_that_disagrees_is_not_kept(trained_run, efpn, monkeypatch):
    forward = TileGraph.forward
    monkeypatch.setattr(TileGraph, "forward", lambda self, image, least: forward(self, image.flip(2), least))
    status, output = efpn("export", "--model", trained_run, "--out", "m.onnx")
    assert status == 1 and "not kept" in output and not list(Path().glob("*.onnx"))


def test_the_part_that_cannot_be_exported_is_named(synthetic, efpn):
    Trainer(tiny_config(synthetic, settings={"MODEL.PROPOSAL_GENERATOR.NAME": "RPN", "DATASETS.TEST": []})).train()
    status, output = efpn("export", "--model", "run", "--out", "m.onnx")
    assert status == 1 and "MODEL.PROPOSAL_GENERATOR.NAME RPN cannot be exported" in output


def test_a_compact_model_file_detects_as_the_original_does(trained_run, efpn):
    assert efpn("export", "--model", trained_run / "model_best.pth", "--out", "m.safetensors")[0] == 0
    assert Path("m.safetensors").stat().st_size < 0.6 * (trained_run / "model.safetensors").stat().st_size
    image = synthetic_scene(400, 300, np.random.default_rng(3))[0]
    expected, found = (Detector(m, overrides=["EFPN.PRECISION", "fp32"])(image) for m in (trained_run, "m.safetensors"))
    np.testing.assert_allclose(np.sort(found.boxes, axis=0), np.sort(expected.boxes, axis=0), atol=0.5)


def test_a_network_with_equal_tensors_folds():
    cfg = tiny_config(settings={"MODEL.RESNETS.NORM": "FrozenBN", "MODEL.EFPN.NORM": "GN", "MODEL.EFPN.MBDB": False})
    folded = with_constants_folded(trace(cfg, build_fast_model(cfg).eval(), for_int8=True)).graph
    known = {tensor.name for tensor in folded.initializer}
    assert all(node.input[1] in known for node in folded.node if node.op_type == "Conv")
