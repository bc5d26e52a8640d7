import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest
from support import ROOT, tiny_options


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
    expected |= {"efpn_d2/shipped/nwpu.safetensors", "efpn_d2/shipped/README.md"}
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


def test_scenes_need_neither_pytorch_nor_detectron2(synthetic, trained_run, exported):
    blocked, data = (
        "sys.modules.update(dict.fromkeys(['torch', 'torchvision', 'detectron2', 'fvcore']))",
        str(synthetic),
    )
    for command in (
        ["inspect", data],
        ["tile", f"{data}:val", "--out", "tiles"],
        ["convert", f"{data}:val", "--format", "yolo", "--out", "converted"],
        ["predict", f"{data}:val", "--model", str(exported), "--out", "found", "--format", "dota"],
        ["score", "found", data, "--plot", "curves.png", "--json", "scores.json"],
    ):
        result = as_efpn(blocked, *command)
        assert result.returncode == 0, result.stderr
    (report,) = trained_run.glob("eval/*/scores.json")
    scores, in_pytorch = (json.loads(path.read_text())["mAP"] for path in (Path("scores.json"), report))
    assert scores == pytest.approx(in_pytorch, abs=3)
