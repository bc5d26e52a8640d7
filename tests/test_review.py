"""The review page, in a real browser."""

import shutil
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import rasterio
import shapely
from PIL import Image, ImageColor
from support import labels, painted, put, random_rectangles

from efpn_d2 import UserError
from efpn_d2.core.detections import Detections
from efpn_d2.core.geometry import corners
from efpn_d2.images.finding import find_images
from efpn_d2.images.opening import open_image
from efpn_d2.reports.drawing import class_color
from efpn_d2.reports.review import ReviewPage

MARKUP = "<img src=x onerror=document.title='ran'></script>"
OFFLINE = "--headless --no-sandbox --disable-gpu --disable-quic --no-first-run --disable-background-networking"
OFFLINE += " --disable-component-update --disable-sync --disable-dev-shm-usage --window-size=1250,900"
NEXT_FRAME = "requestAnimationFrame(() => requestAnimationFrame(arguments[0]))"


@pytest.fixture(scope="module")
def browser():
    webdriver = pytest.importorskip("selenium.webdriver", reason="needs selenium, from the checks extra")
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("needs Debian's chromium and chromium-driver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for argument in OFFLINE.split():
        options.add_argument(argument)
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def wait_for(browser, script):
    from selenium.webdriver.support.wait import WebDriverWait

    WebDriverWait(browser, 60, 0.05).until(lambda _: browser.execute_script(f"return {script}"))
    browser.execute_async_script(NEXT_FRAME)


def open_page(browser, folder):
    browser.get(Path(folder, "index.html").absolute().as_uri())
    wait_for(browser, "document.querySelector('.count') && document.querySelector('img.leaflet-tile-loaded')")


def texts(browser, selector):
    return [element.text for element in browser.find_elements("css selector", selector)]


def slide_to(browser, score):
    browser.execute_script(f"const s = element('score'); s.value = {score}; s.dispatchEvent(new Event('input'))")
    browser.execute_async_script(NEXT_FRAME)


def look_at(browser, x, y):
    """The map at full resolution, as RGB, 100 px around that point of the image."""
    browser.execute_script(
        f"map.setView(map.unproject([{x}, {y}], scene.fullZoom), scene.fullZoom, {{animate: false}})"
    )
    wait_for(browser, "[...document.images].every((image) => image.complete)")
    browser.find_element("id", "map").screenshot("shot.png")
    shot = np.asarray(Image.open("shot.png").convert("RGB")).astype(int)
    middle_y, middle_x = shot.shape[0] // 2, shot.shape[1] // 2
    return shot[middle_y - 100 : middle_y + 100, middle_x - 100 : middle_x + 100]


def extent(mask):
    rows, columns = np.nonzero(mask)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] if mask.any() else None


def in_color(shot, index):
    return np.abs(shot - ImageColor.getrgb(class_color(index))).max(axis=2) < 90


def test_outlines_lie_on_their_objects_and_follow_the_controls(browser):
    boxes = np.array([[1480, 1010, 1560, 1050], [100, 100, 150, 150], [300, 100, 350, 150]])
    found = Detections(corners(boxes * 1.0), np.array([0.6, 0.9, 0.2]), np.array([0, 1, 1]), (MARKUP, "ship"))
    page = ReviewPage(Path("made"), np.array([0.5, 0.5]), ("Ship", "tank"))
    page.begin()
    image = open_image(painted([[1490, 1020, 1550, 1040]], 2100, 1300))
    page.add(MARKUP, image, found, None, labels(boxes[1:], [0, 1]))
    page.add("second", open_image(painted([], 90, 60)), found[:0], None, None)
    page.list_scenes()
    open_page(browser, shutil.move("made", "moved"))
    assert texts(browser, ".name") == [MARKUP, "ship", "tank"] and texts(browser, "option") == [MARKUP, "second"]
    assert texts(browser, ".count") == ["1 / 0", "1 / 1", "0 / 1"]

    shot = look_at(browser, 1520, 1030)
    assert extent(shot.min(axis=2) > 200) == pytest.approx([70, 90, 130, 110], abs=1)
    assert extent(in_color(shot, 0)) == pytest.approx([60, 80, 140, 120], abs=2)
    browser.find_element("id", "map").click()
    assert texts(browser, ".leaflet-popup-content") == [f"{MARKUP}: 0.60"]
    browser.execute_script("map.closePopup()")
    slide_to(browser, 0.7)
    assert not in_color(look_at(browser, 1520, 1030), 0).any()
    slide_to(browser, 0.1)
    assert texts(browser, ".count")[1] == "2 / 1"
    browser.find_elements("css selector", "#classes input")[0].click()
    assert not in_color(look_at(browser, 1520, 1030), 0).any()

    browser.find_elements("css selector", "option")[1].click()
    wait_for(browser, "!scene.labels")
    assert browser.title == "Review detections" and not browser.get_log("browser")


def test_a_hundred_thousand_detections_on_a_huge_scene_need_few_elements_and_few_tiles(browser):
    with rasterio.open("big.tif", "w", "GTiff", 20_000, 20_000, 1, dtype="uint8", tiled=True, sparse_ok=True) as file:
        file.write(painted([[40, 40, 41, 60]], 100, 100)[None], window=((19_000, 19_100), (19_000, 19_100)))
    polygons, scores = random_rectangles(100_000, 18_000, 10, 40), (np.arange(100_000) + 0.5) / 100_000
    found = Detections(polygons, scores, np.zeros(100_000, int), ("car",))
    page, diagonal = ReviewPage(Path("r"), np.array([0.0])), shapely.LineString([(0, 0), (20_000, 20_000)]).buffer(300)
    page.begin(), page.add("big", open_image("big.tif"), found, diagonal, None), page.list_scenes()
    open_page(browser, "r")
    assert texts(browser, ".count") == ["100,000"]
    slide_to(browser, 0.75)
    assert texts(browser, ".count") == ["25,000"]
    assert extent(look_at(browser, 19_050, 19_050).min(axis=2) > 180) == pytest.approx([90, 90, 91, 110], abs=1)
    assert browser.execute_script("return document.querySelectorAll('*').length") < 200


def test_predicting_makes_a_page_with_the_folders_labels_and_its_tiles_are_not_images(
    efpn, trained_run, synthetic, browser
):
    shutil.copytree(synthetic / "val", "d")
    assert efpn("predict", "d", "--model", trained_run, "--out", "d/found", "--review")[0] == 0
    assert len(find_images(["d"])) == 3
    open_page(browser, "d/found/review")
    found, labelled = np.array([text.split(" / ") for text in texts(browser, ".count")], int).sum(axis=0)
    assert found == len(Path("d/found/synthetic_val_0.csv").read_text().splitlines()) - 1
    assert labelled == len(Path("d/labelTxt/synthetic_val_0.txt").read_text().splitlines())


def test_a_users_folder_called_review_is_left_alone():
    put("review/index.html", "mine")
    with pytest.raises(UserError, match="not a review page of ours"):
        ReviewPage(Path("review"), np.zeros(1)).begin()


def test_twenty_classes_have_colours_that_differ():
    colors = [np.array(ImageColor.getrgb(class_color(index))) for index in range(20)]
    assert min(np.linalg.norm(first - second) for first, second in combinations(colors, 2)) > 50
