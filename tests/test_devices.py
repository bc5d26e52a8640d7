import os
import subprocess

import pytest
import torch
from support import ROOT, put, tiny_config, tiny_options

from efpn_d2 import Trainer, UserError, load_config
from efpn_d2.engine.step import DivergedError
from efpn_d2.modeling.hardware import pick_dtype


@pytest.fixture
def gpu_without_cuda(monkeypatch, tmp_path):
    put("bin/nvidia-smi", "#!/bin/sh\necho 'GPU 0: Some card'\n").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_a_gpu_that_cannot_be_used_is_an_error_unless_the_cpu_is_asked_for(gpu_without_cuda, efpn, monkeypatch):
    with pytest.raises(UserError, match="make env BUILD=cuda"):
        load_config("demo.yaml")
    assert "make env BUILD=cuda" in efpn("predict", put("a.png"), "--out", "o")[1]
    assert efpn("predict", "a.png", "--out", "o", "--device", "cpu")[0] == 0
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert load_config("demo.yaml").MODEL.DEVICE == "cpu"


def test_device_and_precision_are_always_printed(efpn, synthetic, exported):
    options = "--config-file", "demo.yaml", *tiny_options(synthetic, "run", {"EFPN.PRECISION": "fp32"})
    predict = "predict", put("a.png"), "--out", "o", "--device", "cpu", "--set", "EFPN.PRECISION", "fp32"
    for command in (("train", *options), ("train", "--eval-only", *options), predict):
        assert "on cpu in fp32" in efpn(*command)[1]
    assert "on cpu in fp32, with ONNX Runtime" in efpn(*predict, "--model", exported)[1]


@pytest.mark.parametrize(
    ("name", "capability", "dtype"),
    [
        ("NVIDIA GeForce GTX 1080 Ti", (6, 1), torch.float32),
        ("NVIDIA GeForce GTX 1660 SUPER", (7, 5), torch.float32),
        ("NVIDIA T600 Laptop GPU", (7, 5), torch.float32),
        ("Quadro T2000", (7, 5), torch.float32),
        ("Tesla T4", (7, 5), torch.float16),
        ("Tesla V100-SXM2-16GB", (7, 0), torch.float16),
        ("NVIDIA GeForce RTX 3060", (8, 6), torch.bfloat16),
    ],
)
def test_auto_precision_suits_the_card(monkeypatch, name, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    assert pick_dtype("auto", torch.device("cuda")) == dtype


def test_divergence_in_half_precision_suggests_fp32(synthetic):
    trainer = Trainer(tiny_config(synthetic, settings={"EFPN.PRECISION": "bf16"}))
    trainer.resume_or_load()
    trainer.model.roi_heads.box_predictor.cls_score.bias.data[0] = torch.nan
    with pytest.raises(DivergedError, match=r"EFPN\.PRECISION fp32"):
        trainer.train()


def test_make_rebuilds_the_environment_for_another_build_and_only_then():
    def would_rebuild(*variables):
        command = ["make", "--dry-run", "--file", ROOT / "Makefile", "env", *variables]
        return "env create" in subprocess.check_output(command, text=True, env={"PATH": os.environ["PATH"]})

    put("environment.yml", ""), put("setup.cfg", ""), put(".venv/.ready-cpu", "")
    assert would_rebuild("BUILD=cuda") and not would_rebuild("BUILD=cpu") and not would_rebuild()
