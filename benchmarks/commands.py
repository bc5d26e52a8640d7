"""The `efpn` command as a user types it, start-up included."""

import shutil
import subprocess
import sys
import venv
from collections.abc import Iterator
from pathlib import Path

import torch
from PIL import Image

from benchmarks.inputs import mosaic, write_geotiff
from benchmarks.measuring import Cost, Row, Setting, Work, in_turns, measure
from efpn_d2.core.files import make_folder, write_text
from efpn_d2.modeling.hardware import pick_dtype, precision_name

EFPN = shutil.which("efpn", path=Path(sys.executable).parent) or "efpn"
_CHECKOUT = Path(__file__).parent.parent
_SCENES, _SIDE = 8, 6000
_GEOTIFFS = (1000, 0.5), (6000, 0.3)  # pixels, and metres: the first is enlarged, and the second is not
_SMALL_TILES = "--set", "EFPN.TILES.SIZE", "1024", "--set", "EFPN.TILES.OVERLAP", "200"


def rows(setting: Setting) -> Iterator[Row]:
    data, out = _write_scenes(setting.scratch / "scenes"), setting.scratch / "tiles"
    ours = _time([EFPN, "tile", str(data), "--out", str(out), "--image-format", "jpg"], out)
    code = f"from ultralytics.data.split_dota import split_images_and_labels as cut; cut({str(data)!r}, {str(out)!r})"
    yield Row(
        f"efpn tile, {_SCENES} PNGs of {_SIDE:,}² to JPEG",
        "Ultralytics' split_dota",
        ours,
        _time([sys.executable, "-c", code], out),
    )
    yield Row("efpn --help", "", _time([EFPN, "--help"], out))

    plain, megabytes = _install_plain(setting.scratch)
    Image.fromarray(mosaic(1000)[0]).save(setting.scratch / "small.jpg")
    geotiffs = (write_geotiff(setting.scratch / f"{side}px_{metres}m.tif", side, metres) for side, metres in _GEOTIFFS)
    in_pytorch = "--device", "cpu", "--set", "EFPN.PRECISION", precision_name(pick_dtype("auto", torch.device("cpu")))
    for image in (setting.scratch / "small.jpg", *geotiffs):
        arguments = "predict", str(image), "--out", str(out)
        commands = [plain, *arguments], [EFPN, *arguments, *in_pytorch], [plain, *arguments, *_SMALL_TILES]
        costs = in_turns(*((_run, command, out) for command in commands), rounds=5)
        ours, with_pytorch, small_tiles = (cost._replace(peak_mb=0) for cost in costs)
        yield Row(f"efpn predict {image.name}, plain install of {megabytes:.0f} MB", "with PyTorch", ours, with_pytorch)
        yield Row("", "with DOTA's usual tiles", ours, small_tiles)


def _install_plain(scratch: Path) -> tuple[str, float]:
    """Its command, and the megabytes that its whole environment takes on disk."""
    folder = scratch / "plain"
    venv.create(folder, with_pip=True, symlinks=True)
    subprocess.run([folder / "bin/python", "-I", "-m", "pip", "install", "--quiet", f"{_CHECKOUT}[onnx]"], check=True)
    return str(folder / "bin/efpn"), sum(path.lstat().st_blocks for path in folder.rglob("*")) * 512 / 1e6


def _write_scenes(folder: Path) -> Path:
    """In YOLO's oriented format, which both tools read."""
    pixels, labels = mosaic(_SIDE)
    first = folder / "images/train/0.png"
    make_folder(first.parent)
    Image.fromarray(pixels).save(first, compress_level=3)
    shapes = (labels.polygons / _SIDE).reshape(-1, 8)
    text = "".join(f"{label} {' '.join(map(str, shape))}\n" for label, shape in zip(labels.classes, shapes))
    for index in range(_SCENES):
        write_text(folder / f"labels/train/{index}.txt", text)
        if index:
            shutil.copy(first, first.with_stem(str(index)))
    return folder


def _time(command: list[str], out: Path) -> Cost:
    return measure(_run, command, out)._replace(peak_mb=0)


def _run(command: list[str], out: Path) -> Work:
    def run() -> None:
        shutil.rmtree(out, ignore_errors=True)
        subprocess.run(command, check=True)

    return run
