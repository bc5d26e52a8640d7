"""int8 graphs: making them, checking them, and choosing when to run them."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from support import BrightSpots, bare_ground, iou, labels, one_scene, painted, put, put_raster, tiny_config

from efpn_d2 import Detector, UserError
from efpn_d2.cli import main
from efpn_d2.engine.exporting import files, traced_model
from efpn_d2.engine.exporting.int8_check import Verdict, calibration_tiles, judge
from efpn_d2.engine.exporting.quantizing import quantized
from efpn_d2.formats.catalog import open_dataset
from efpn_d2.formats.synthetic import synthetic_scene
from efpn_d2.inference.graphs import GRAPHS_KEY, Graph
from efpn_d2.inference.onnx_model import INPUTS
from efpn_d2.inference.onnx_session import open_session
from efpn_d2.inference.settings import ModelSettings
from efpn_d2.tiling.grid import Tiling
from efpn_d2.weights.built_in import SHIPPED_MODEL

IMAGE = synthetic_scene(733, 391, np.random.default_rng(3))[0]
INT8, FP32 = "cpu in int8, with ONNX Runtime", ["EFPN.PRECISION", "fp32"]
SPOTS = [[20 + 30 * i, 20 + 40 * j, 35 + 30 * i, 40 + 40 * j] for i in range(6) for j in range(4)]


@pytest.fixture(scope="module")
def int8_run(trained_run, tmp_path_factory):
    """The trained run, ended once more with int8. Its three val scenes are too few to judge by half a point."""
    folder = shutil.copytree(trained_run, tmp_path_factory.mktemp("int8") / "run")
    with pytest.MonkeyPatch.context() as patching:
        patching.setattr("efpn_d2.engine.exporting.int8_check.MOST_LOSS", 10)
        patching.setattr("efpn_d2.engine.exporting.int8_check._LEAST_OBJECTS", 5)
        options = "--resume", "OUTPUT_DIR", str(folder), "EFPN.TEST.INT8", "True"
        assert main(["train", "--config-file", str(folder / "config.yaml"), *options]) == 0
    return folder


def assert_nearly_the_same(found, expected):
    assert len(expected) > 5 and abs(len(found) - len(expected)) <= 2
    matched = [
        (iou(found.boxes, box[None]) * (found.classes == label)).max()
        for box, label in zip(expected.boxes, expected.classes)
    ]
    assert np.median(matched) > 0.93 and np.sum(np.less(matched, 0.7)) <= 1


def only_once(slow):
    results = []

    def remembering(*arguments, **options):
        results.append(results[0] if results else slow(*arguments, **options))
        return results[0]

    return remembering


def with_graphs(source, path, **changes):
    with safe_open(source, "np") as file:
        metadata = file.metadata()
    save_file(load_file(source), path, metadata | {GRAPHS_KEY: json.dumps(json.loads(metadata[GRAPHS_KEY]) | changes)})
    return path


def test_a_run_ends_with_int8_that_detects_as_pytorch_does(trained_run, int8_run):
    expected = Detector(trained_run, score=0.5, overrides=FP32)(IMAGE)
    for model in (int8_run, int8_run / "model.safetensors"):
        detector = Detector(model, score=0.5, device="cpu")
        assert detector.runs_on == INT8
        assert_nearly_the_same(detector(IMAGE), expected)
    plain, with_int8 = ((run / "model.safetensors").stat().st_size for run in (trained_run, int8_run))
    assert with_int8 - plain < 0.1 * plain  # no second copy of the weights


def test_without_pytorch_the_fp32_graph_in_a_model_file_is_exact(trained_run, int8_run, monkeypatch):
    expected = Detector(trained_run, overrides=FP32)(IMAGE)
    monkeypatch.setattr("efpn_d2.api.runtimes.has_detectron2", lambda: False)
    detector = Detector(int8_run, overrides=FP32)
    assert detector.runs_on.endswith("fp32, with ONNX Runtime")
    np.testing.assert_allclose(detector(IMAGE).boxes, expected.boxes, atol=0.05)
    with pytest.raises(UserError, match="needs PyTorch and Detectron2"):
        Detector(trained_run)


def test_a_run_whose_checkpoint_has_changed_does_not_use_the_older_graph(trained_run, int8_run):
    run = shutil.copytree(int8_run, "run")
    shutil.copy(int8_run / "model_best.pth", "run/model_final.pth")
    assert "ONNX" not in Detector(run).runs_on


def test_a_compact_export_keeps_int8(trained_run, int8_run, efpn):
    assert efpn("export", "--model", int8_run, "--out", "m.safetensors")[0] == 0
    detector = Detector("m.safetensors", score=0.5, device="cpu")
    assert detector.runs_on == INT8
    assert_nearly_the_same(detector(IMAGE), Detector(trained_run, score=0.5)(IMAGE))


@pytest.mark.slow
def test_an_int8_onnx_file_stands_alone_and_is_kept_only_if_it_passes(trained_run, synthetic, efpn, monkeypatch):
    verdicts = iter([Verdict(False, "it is worse"), Verdict(True, "it is as good")])
    monkeypatch.setattr(traced_model, "judge", lambda *arguments: next(verdicts))
    monkeypatch.setattr(files, "_traced", only_once(files._traced))
    monkeypatch.setattr(traced_model.TracedModel, "_quantized", only_once(traced_model.TracedModel._quantized))
    command = "export", "--model", trained_run / "model.safetensors", "--out", "m.onnx", "--int8"
    assert "Give --int8 a folder" in efpn(*command)[1]
    status, output = efpn(*command, f"{synthetic}:val")
    assert status == 1 and "it is worse" in output and not Path("m.onnx").exists()
    assert efpn(*command, f"{synthetic}:val")[0] == 0
    detector = Detector("m.onnx", score=0.5)
    assert detector.runs_on == INT8
    assert Path("m.onnx").stat().st_size < 0.4 * (trained_run / "model.safetensors").stat().st_size
    assert_nearly_the_same(detector(IMAGE), Detector(trained_run, score=0.5)(IMAGE))


def test_int8_that_failed_its_check_runs_only_when_asked_for(monkeypatch):
    failed = with_graphs(SHIPPED_MODEL, "failed.safetensors", default="fp32")
    assert "ONNX" not in Detector(failed).runs_on
    assert Detector(failed, overrides=["EFPN.PRECISION", "int8"]).runs_on == INT8
    monkeypatch.setattr("efpn_d2.api.runtimes.has_detectron2", lambda: False)
    assert Detector(failed, device="cpu").runs_on == "cpu in fp32, with ONNX Runtime"


@pytest.mark.parametrize(
    ("overrides", "in_int8"),
    [
        (["EFPN.PRECISION", "auto", "EFPN.TILES.SIZE", 512, "MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.3], True),
        (["MODEL.RPN.POST_NMS_TOPK_TEST", 7], False),
        (FP32, False),
    ],
)
def test_pytorch_does_what_the_graph_cannot(overrides, in_int8):
    assert (Detector(device="cpu", overrides=overrides).runs_on == INT8) == in_int8


def test_a_gpu_is_never_passed_over_for_int8(monkeypatch):
    monkeypatch.setattr("efpn_d2.modeling.hardware.pick_device", lambda: "cuda")
    monkeypatch.setattr("efpn_d2.engine.models.open_tile_model", lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        Detector()


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"format_version": 2}, "newer efpn_d2"), ({"graphs": {"int8": {"onnx": "AAAA", "weights": []}}}, "damaged")],
)
def test_graphs_that_cannot_be_read_get_a_message(changes, message):
    with pytest.raises(UserError, match=message):
        Detector(with_graphs(SHIPPED_MODEL, "m.safetensors", **changes), device="cpu")


def test_tiles_side_by_side_give_what_they_give_one_at_a_time(monkeypatch):
    monkeypatch.setattr("efpn_d2.inference.onnx_model._TILES_WORTH_A_SESSION", 0)
    found = []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        found.append(
            Detector(score=None, device="cpu", overrides=["EFPN.TILES.SIZE", 192, "EFPN.TILES.OVERLAP", 32])(IMAGE)
        )
    assert len(found[0]) > 5
    np.testing.assert_allclose(found[0].boxes, found[1].boxes, atol=1e-3)


class Misses(BrightSpots):
    def boxes(self, bright):
        return super().boxes(bright)[1:]


@pytest.mark.parametrize("labelled", [True, False])
def test_the_check_fails_int8_that_loses_an_object(labelled):
    image = put_raster("scene.tif", painted(SPOTS, 220, 200))
    dataset = replace(one_scene(labels(SPOTS), size=(220, 200), image=image), labelled=labelled)
    cfg = tiny_config(settings={"EFPN.CLASSES": ["a"], "EFPN.TEST.DISCOUNT_PARTS": False})
    assert judge(cfg, BrightSpots(), BrightSpots(), dataset).passed
    assert not judge(cfg, BrightSpots(), Misses(), dataset).passed
    few = one_scene(labels(SPOTS[:5]), size=(220, 200), image=image)
    assert not any(judge(cfg, BrightSpots(), BrightSpots(), data).passed for data in (few, None))


def test_calibration_prefers_tiles_with_objects():
    box = [1520, 1520, 1540, 1540]
    image = put_raster("scene.tif", painted([box], 2000, 2000) | bare_ground(2000, 2000)[..., 0])
    dataset = one_scene(labels([box]), size=(2000, 2000), image=image)
    tiles = list(calibration_tiles(dataset, ModelSettings(("a",), Tiling(128, 0))))
    assert len(tiles) == 24 and tiles[0].max() == 255


def test_a_test_split_never_decides(synthetic):
    val = open_dataset(f"{synthetic}:val")
    cfg = tiny_config(synthetic, settings={"EFPN.CLASSES": list(val.classes)})
    assert files._fit_to_judge(val, cfg).labelled and not files._fit_to_judge(replace(val, split="test"), cfg).labelled


def test_a_model_that_cannot_be_traced_still_ends_its_run(synthetic, efpn):
    put(
        "c.yaml",
        tiny_config(synthetic, settings={"MODEL.PROPOSAL_GENERATOR.NAME": "RPN", "EFPN.TEST.INT8": True}).dump(),
    )
    status, output = efpn("train", "--config-file", "c.yaml")
    assert status == 0 and "only with PyTorch" in output
    with pytest.raises(UserError, match="no int8 form"):
        Detector("run", overrides=["EFPN.PRECISION", "int8"])


@pytest.mark.parametrize("both_rectified", [True, False])
def test_joined_maps_keep_their_relus(both_rectified):
    class Joined(torch.nn.ModuleList):
        def forward(self, image, min_score):
            first, second = (conv(image.float().permute(2, 0, 1)[None] - 128) for conv in self)
            return torch.cat([first.relu(), second.relu() if both_rectified else second], dim=1).float() + min_score

    torch.manual_seed(0)
    network, tile = Joined(torch.nn.Conv2d(3, 4, 1) for _ in range(2)), np.array(IMAGE)[:64, :64].copy()
    inputs = torch.tensor(tile), torch.tensor(0.0)
    torch.onnx.export(network, inputs, "m.onnx", input_names=INPUTS, dynamo=False)
    graph = Graph(quantized(onnx.load("m.onnx"), [tile], 0.0, keep_floats=False).SerializeToString())
    (found,) = open_session(graph, "cpu").run(None, {name: value.numpy() for name, value in zip(INPUTS, inputs)})
    expected = network(*inputs).detach().numpy()
    np.testing.assert_allclose(found, expected, atol=0.03 * np.abs(expected).max())
