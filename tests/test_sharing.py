"""Ranks that share the tiles of a scene. Threads stand in for them; test_ranks.py has real ones."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest
from support import BrightSpots, bare_ground, painted, put, put_raster

from efpn_d2 import UserError
from efpn_d2.inference.detector import ImageDetector
from efpn_d2.inference.job import PredictionJob
from efpn_d2.inference.result_files import ResultFiles
from efpn_d2.inference.settings import ModelSettings
from efpn_d2.inference.sharing import Ranks
from efpn_d2.tiling.grid import Tiling

BOXES = [[10, 10, 30, 30], [90, 40, 330, 60], [200, 180, 230, 215]]  # the second crosses several tiles


@pytest.fixture
def images(monkeypatch):
    monkeypatch.setattr("efpn_d2.inference.sharing._PIXELS_FOR_A_RANK", 10_000)
    small = [put_raster(f"{name}.tif", painted(BOXES[:1], 60, 50)) for name in "abc"]
    return [*small, put_raster("large.tif", painted(BOXES, 400, 300) | bare_ground(400, 300)[..., 0])]


def run_job(images, out, models):
    """What each rank raised."""
    barrier, values = Barrier(len(models), timeout=20), [None for _ in models]

    def run(rank):
        def all_gather(value):
            values[rank] = value
            barrier.wait()
            gathered = list(values)
            barrier.wait()
            return gathered

        detector = ImageDetector(models[rank], ModelSettings(("spot",), Tiling(128, 32)))
        PredictionJob(
            detector, ResultFiles(Path(out), images, "csv", False), Ranks(rank, len(models), all_gather)
        ).run()

    with ThreadPoolExecutor(len(models)) as pool:
        return [future.exception() for future in [pool.submit(run, rank) for rank in range(len(models))]]


def rows(folder):
    return {path.name: sorted(path.read_text().splitlines()) for path in Path(folder).glob("*.csv")}


def test_three_ranks_do_a_third_each_and_find_what_one_does(images):
    alone, three = BrightSpots(), [BrightSpots() for _ in range(3)]
    assert run_job(images, "one", [alone]) == [None] and run_job(images, "three", three) == [None] * 3
    assert [3 * model.tiles for model in three] == [alone.tiles] * 3
    assert rows("three") == rows("one") and len(rows("one")["large.csv"]) == 1 + len(BOXES)


class FailsOnLargeTiles(BrightSpots):
    def __call__(self, tiles):
        if tiles[0].shape[0] > 60:
            raise UserError("a bad block")
        return super().__call__(tiles)


def test_a_scene_that_fails_on_one_rank_has_no_results_and_the_job_goes_on(images):
    errors = run_job([*images, put("junk.tif", "junk")], "out", [BrightSpots(), FailsOnLargeTiles()])
    assert all(isinstance(error, UserError) and "2 of 5 images failed" in str(error) for error in errors)
    assert rows("out").keys() == {"a.csv", "b.csv", "c.csv"}
