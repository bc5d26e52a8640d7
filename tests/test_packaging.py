import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
from PIL import Image
from support import ROOT, put_geotiff, tiny_options


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    for name in ("efpn_d2", "configs", "setup.cfg", "pyproject.toml", "README.md"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / "source" / name)
    pip("wheel", "--no-build-isolation", "--wheel-dir", folder, folder / "source")
    return next(folder.glob("*.whl"))


def pip(command, *arguments):
    subprocess.run([sys.executable, "-m", "pip", command, "--quiet", "--no-deps", "--no-index", *arguments], check=True)


def test_the_wheel_is_whole_and_never_asks_pypi_for_detectron2(wheel):
    archive = ZipFile(wheel)
    expected = {str(path.relative_to(ROOT)) for path in (ROOT / "efpn_d2").rglob("*.py")} | {"efpn_d2/py.typed"}
    expected |= {"efpn_d2/shipped/aerial.safetensors", "efpn_d2/shipped/data.yaml", "efpn_d2/shipped/README.md"}
    expected |= {"efpn_d2/reports/page/index.html", "efpn_d2/reports/page/review.js"}
    expected |= {f"efpn_d2/{path.relative_to(ROOT)}" for path in (ROOT / "configs").rglob("*.yaml")}
    assert expected <= set(archive.namelist())
    metadata = archive.read(next(name for name in archive.namelist() if name.endswith("METADATA"))).decode()
    required = [line.lower() for line in metadata.splitlines() if line.startswith("Requires-Dist")]
    assert required and not any("detectron2" in line for line in required)


def test_the_installed_command_trains_and_predicts(wheel, synthetic, tmp_path):
    pip("install", "--target", "site", wheel)

    def efpn(*arguments):
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), os.environ.get("PYTHONPATH", "")])
        }
        return subprocess.run(
            ["site/bin/efpn", *arguments], env=environment, check=True, capture_output=True, text=True
        )

    Path("site/efpn_d2/configs/demo.yaml").rename("site/efpn_d2/configs/only_installed.yaml")
    assert efpn("train", "--config-file", "only_installed.yaml", *tiny_options(synthetic, "run")).stderr == ""
    efpn("predict", synthetic / "val", "--model", "run", "--out", "out")
    assert len(list(Path("out").glob("*.csv"))) == 3


def as_efpn(prelude, *arguments):
    code = f"import sys; {prelude}; from efpn_d2.cli import main; sys.exit(main({list(arguments)}))"
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)


@pytest.mark.parametrize(("flag", "text"), [("--help", "predict"), ("--version", "efpn 0.")])
def test_help_and_version_need_no_heavy_imports(flag, text):
    assert text in as_efpn("sys.modules.update(torch=None, numpy=None)", flag).stdout


def test_without_detectron2_one_message_says_how_to_get_it():
    result = as_efpn("sys.modules['detectron2'] = None", "train", "--config-file", "demo.yaml")
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and "conda-forge" in result.stderr


def test_the_plain_install_works_with_no_pytorch_and_tells_nobody(wheel, synthetic, trained_run, exported, tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "ORT_", "XDG_"))}
    # The one that analysts are told to use, which is newer than Detectron2's. pyenv chooses by the folder.
    python = shutil.which("python" + (ROOT / ".python-version").read_text().strip()) or sys.executable
    subprocess.run([python, "-m", "venv", "--without-pip", tmp_path / "plain"], cwd=ROOT, env=environment, check=True)
    install = [sys.executable, "-m", "pip", "--python", "plain", "install", "--no-compile", f"{wheel}[onnx]"]
    result = subprocess.run(install, env=environment, capture_output=True, text=True)
    if result.returncode and "Retrying" in result.stderr:
        pytest.skip("needs a package index")
    assert result.returncode == 0, result.stderr
    installed = {path.name for path in Path("plain").glob("lib/*/site-packages/*")}
    assert "onnxruntime" in installed and not installed & {"torch", "scipy", "sklearn", "matplotlib", "onnx"}

    def efpn(*arguments, status=0):
        at_home = environment | {"HOME": str(tmp_path / "home")}
        result = subprocess.run(["plain/bin/efpn", *arguments], env=at_home, capture_output=True, text=True)
        assert result.returncode == status and "Traceback" not in result.stderr, result.stderr
        return result.stdout + result.stderr

    Path("home").mkdir()
    deep = 40 * np.array(Image.open(next(synthetic.glob("val/images/*"))), np.uint16)
    assert "in int8" in efpn("predict", put_geotiff("map.tif", deep), "--out", "map", "--format", "gpkg", "--review")
    efpn("inspect", synthetic)
    efpn("tile", f"{synthetic}:val", "--out", "tiles")
    efpn("convert", f"{synthetic}:val", "--format", "yolo", "--out", "converted")
    efpn("predict", f"{synthetic}:val", "--model", exported, "--out", "found", "--format", "dota")
    efpn("score", "found", synthetic, "--json", "scores.json")
    assert "efpn_d2[train]" in efpn("score", "found", synthetic, "--plot", "curves.png", status=1)
    (report,) = trained_run.glob("eval/*/scores.json")
    scores, in_pytorch = (json.loads(path.read_text())["mAP"] for path in (Path("scores.json"), report))
    assert scores == pytest.approx(in_pytorch, abs=3)
    assert not list(Path("home").iterdir())  # where ONNX Runtime's telemetry would keep its identifier
