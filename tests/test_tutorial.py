"""The tutorial's commands, as they are written. Only the schedule is shortened, and int8 left out."""

import re
import shlex
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import shapely
from pyogrio import raw
from support import ROOT, UTM

from efpn_d2 import Detector
from efpn_d2.formats.catalog import open_dataset

BLOCKS = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)


def correct(path):
    """Delete every feature but three, and draw one of a new class."""
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("DELETE FROM detections WHERE fid > 3")
    drawn = shapely.to_wkb([shapely.box(501_100, 5_399_900, 501_120, 5_399_910)])
    layout = {"layer": "detections", "crs": UTM, "geometry_type": "Polygon", "append": True}
    raw.write(path, drawn, [np.array(["barn"], object)], ["class"], **layout)


def test_predict_correct_fine_tune_and_predict_again(efpn, monkeypatch):
    monkeypatch.setattr("efpn_d2.engine.preparation.steps_for", lambda *arguments: 8)
    monkeypatch.setattr("efpn_d2.engine.run_files.graphs_for_run", lambda *arguments: {})
    printed = []
    for number, block in enumerate(BLOCKS):
        if number == len(BLOCKS) - 1:
            correct("found/detections.gpkg")
            corrected = Path("found/detections.gpkg").read_bytes()
        for command in block.replace("\\\n", "").splitlines():
            program, *arguments = shlex.split(command)
            status, output = efpn(*arguments)
            assert program == "efpn" and status == 0, output
            printed.append(" ".join(output.split()))

    _, _, first, _, second, _ = printed
    assert "box_predictor for storage-tank, tennis-court, vehicle" in first
    assert "found (results of efpn predict): 2 scenes, 4 objects" in second and "Starting fresh: nothing" in second
    assert all("val split" in run and "flatters" not in run for run in (first, second))
    west = next(scene for scene in open_dataset("found").scenes if scene.name == "west")
    assert [200, 180, 240, 200] in west.labels.boxes.tolist()
    assert Detector("output/second").classes == (*Detector("output/first").classes, "barn")
    assert Path("found/review/index.html").exists() and Path("found/detections.gpkg").read_bytes() == corrected
    assert set(raw.read("found_again/detections.gpkg", layer="counts")[3][0]) == {"east", "west"}
