"""The work of a GIS: fine imagery, vector labels, GeoPackages and the review page."""

import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import rasterio.shutil
from PIL import Image

from benchmarks.inputs import car_parks, mosaic, utm_bytes, write_geotiff
from benchmarks.measuring import Cost, Row, Setting, Work, measure
from efpn_d2 import Detector, setup_process
from efpn_d2.core.detections import Detections
from efpn_d2.formats import geopackage
from efpn_d2.formats.catalog import open_dataset
from efpn_d2.images.opening import georeference_of, open_image
from efpn_d2.reports.review import ReviewPage

_SIDE, _OBJECTS, _CLASSES = 20_000, 100_000, ("a", "b", "c")
_BROWSER = "--headless --no-sandbox --disable-gpu --disable-background-networking --window-size=1920,1080"
_TIME_A_MOVE = """
const [move, done] = arguments, started = performance.now();
eval(move);
requestAnimationFrame(() => requestAnimationFrame(() => done((performance.now() - started) / 1000)));
"""


def rows(setting: Setting) -> Iterator[Row]:
    fine, coarse = (_ground_at(metres, setting.scratch / f"{metres}.tif") for metres in (0.1, 0.3))
    ours, theirs = (measure(_predict, path, setting.device) for path in (fine, coarse))
    yield Row("Built-in model, 1.2 km square at 0.1 m, with overviews", "The same ground at 0.3 m", ours, theirs)

    folder = setting.scratch / "mosaic"
    folder.mkdir()
    raster = write_geotiff(folder / "mosaic.tif", _SIDE)
    yield Row(f"Writing {_OBJECTS:,} rectangles to a GeoPackage", "", measure(_write_geopackage, raster))
    yield Row("Reading them as labels, and holding some out", "", measure(_read_labels, folder))
    page = setting.scratch / "review"
    yield Row(f"Making their review page, {_SIDE:,}² px", "", measure(_make_page, raster, page, repeats=1, warm_ups=0))
    if shutil.which("chromedriver"):
        yield from _in_browser(page)


def _ground_at(metres: float, path: Path) -> Path:
    """A Cloud-Optimized GeoTIFF of real pixels, which are taken to be 0.6 m."""
    side = round(2000 * 0.6 / metres)
    pixels = np.asarray(Image.fromarray(mosaic(2000)[0]).resize((side, side), Image.Resampling.BICUBIC))
    with rasterio.open("", "w+", "MEM", side, side, 3, **utm_bytes(metres)) as file:
        file.write(pixels.transpose(2, 0, 1))
        rasterio.shutil.copy(file, path, driver="COG", compress="deflate", level=1, predictor=2, resampling="average")
    return path


def _predict(path: Path, device: str) -> Work:
    setup_process()
    detector = Detector(device=device)
    return lambda: f"{len(detector(path))} objects"


def _write_geopackage(raster: Path) -> Work:
    labels, place, path = car_parks(_OBJECTS, _SIDE), georeference_of(raster), raster.with_name("labels.gpkg")
    assert place is not None

    def write() -> None:
        path.unlink(missing_ok=True)
        objects = geopackage.MappedObjects(raster.stem, place, labels.polygons, labels.classes, {})
        geopackage.write(path, "labels", _CLASSES, [objects])

    return write


def _read_labels(folder: Path) -> Work:
    return lambda: open_dataset(f"{folder}:train")


def _make_page(raster: Path, folder: Path) -> Work:
    labels, page = car_parks(_OBJECTS, _SIDE), ReviewPage(folder, np.zeros(len(_CLASSES)))
    found = Detections(labels.polygons, np.linspace(0.5, 1, _OBJECTS), labels.classes, _CLASSES)

    def make() -> None:
        page.begin()
        page.add("mosaic", open_image(raster), found, None, None)
        page.list_scenes()

    return make


def _in_browser(page: Path) -> Iterator[Row]:
    """From a move to the second frame after it, with no GPU. The slowest zoom counts."""
    from selenium import webdriver
    from selenium.webdriver.support.wait import WebDriverWait

    options = webdriver.ChromeOptions()
    for argument in _BROWSER.split():
        options.add_argument(argument)
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        browser.get((page / "index.html").absolute().as_uri())
        WebDriverWait(browser, 60).until(lambda _: browser.find_elements("css selector", ".count"))
        slides, pans = [], []
        for zoom in range(browser.execute_script("return scene.fullZoom") + 1):
            _time(browser, f"map.setZoom({zoom}, {{animate: false}})")
            slides.append(_time(browser, "element('score').oninput()"))
            pans.append(_time(browser, "map.panBy([100, 0], {animate: false})"))
    yield Row("That page in Chromium: moving the slider", "", Cost(max(slides), 0, None))
    yield Row("That page in Chromium: panning", "", Cost(max(pans), 0, None))


def _time(browser: Any, move: str) -> float:
    return float(statistics.median(browser.execute_async_script(_TIME_A_MOVE, move) for _ in range(5)))
