import logging
import os
from pathlib import Path
from unittest.mock import patch

import pytest
from filelock import FileLock
from hypothesis import settings
from support import LEARNING, tiny_config

from efpn_d2 import Trainer
from efpn_d2.cli import main
from efpn_d2.formats.synthetic import write_synthetic_dataset

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests go to processes by their file. One process trains the shared model while the others do without it."""

    def turn(item):
        return 0 if "oriented_run" in item.fixturenames else 2 if "trained_run" in item.fixturenames else 1

    items.sort(key=turn)
    for item in items:
        item.add_marker(pytest.mark.xdist_group(f"{item.path.stem}-{turn(item)}"))


def made_once(name, make, tmp_path_factory):
    """A folder that `make` fills in the first process to ask, and that the others then share."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / name
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            make(folder)
    return folder


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own cache and working folder, and sees the log however the last one left it."""
    monkeypatch.setenv("EFPN_CACHE", str(tmp_path / ".cache"))
    monkeypatch.chdir(tmp_path)
    for logger in map(logging.getLogger, ("efpn_d2", "detectron2", "fvcore")):
        logger.handlers, logger.propagate = [], True
        logger.setLevel(logging.INFO)


@pytest.fixture(autouse=True, scope="session")
def fewer_crops_clustered():
    """The tests' small datasets show all their boxes in far fewer, and drawing them is most of the time."""
    with patch("efpn_d2.anchors.fit._CROPS_SAMPLED", 300):
        yield


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("DETECTRON2_DATASETS")
    if not folder:
        pytest.skip("needs real aerial data: set DETECTRON2_DATASETS")
    os.environ["DETECTRON2_DATASETS"] = str(Path(folder).resolve())
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def synthetic(tmp_path_factory):
    def write(folder):
        write_synthetic_dataset(folder, {"train": 40, "val": 3}, (400, 300))

    return made_once("synthetic", write, tmp_path_factory)


@pytest.fixture(scope="session")
def trained_run(synthetic, tmp_path_factory):
    """The folder of a small model that has learnt to find the synthetic objects."""
    settings = LEARNING | {"MODEL.ANCHOR_GENERATOR.SIZES": [[16, 24], [36, 52], [72, 100]]}
    return made_once("run", lambda folder: Trainer(tiny_config(synthetic, folder, settings)).train(), tmp_path_factory)


@pytest.fixture(scope="session")
def exported(trained_run, tmp_path_factory):
    """That model as an ONNX file."""
    path = tmp_path_factory.mktemp("exported") / "model.onnx"
    assert main(["export", "--model", str(trained_run), "--out", str(path)]) == 0
    return path


@pytest.fixture
def efpn(capsys):
    """Run the command line in this process; returns its exit status and all that it printed."""

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, "".join(capsys.readouterr())

    return run
