"""Clouds and undeclared fill must not decide how a deep image looks."""

import numpy as np
import pytest
from PIL import Image
from support import put_raster

from benchmarks.stretch import ENCODINGS, SPOILERS, count_found
from efpn_d2 import Detector
from efpn_d2.formats import nwpu
from efpn_d2.formats.catalog import open_dataset
from efpn_d2.formats.synthetic import synthetic_scene
from efpn_d2.images.bands import Rendering
from efpn_d2.images.opening import open_image
from efpn_d2.images.stretch import Stretch

GROUND = np.asarray(synthetic_scene(600, 400, np.random.default_rng(0))[0])


@pytest.mark.parametrize("shape", [(2, 2, 3), (301, 250, 4), (3, 20_000, 3)])
def test_each_band_is_stretched_by_its_own_range(shape):
    pixels, low = np.random.default_rng(0).integers(2000, size=shape).astype(np.float32), 100.0 * np.arange(shape[2])
    expected = (pixels - low).clip(0, 1020) / 4
    pixels[-1, -1, :3], expected[-1, -1, :3] = (np.nan, np.inf, -np.inf), (0, 255, 0)
    assert np.abs(Stretch(low, low + 1020).apply(pixels) - expected).max() <= 0.5


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("spoiler", SPOILERS)
def test_the_ground_looks_the_same_beside_a_cloud_or_fill(encoding, spoiler):
    clear = ENCODINGS[encoding].encode(GROUND)
    spoilt = SPOILERS[spoiler](clear, ENCODINGS[encoding], np.random.default_rng(0))
    seen = [open_image(put_raster("a.tif", pixels)).read((0, 0, 600, 400), (600, 400)) for pixels in (clear, spoilt)]
    assert np.abs(seen[0].astype(int) - seen[1]).mean() < 5  # of 255


def test_fill_is_told_from_deep_shadow_that_is_as_common():
    clear = GROUND.astype(np.float32)
    clear[:60, :, 0] = 0
    filled = np.vstack([clear, np.full((40, 600, 3), -9999, np.float32)])
    np.testing.assert_allclose(open_image(filled).stretch.low, open_image(clear).stretch.low, atol=2)


def test_bright_objects_on_dark_water_are_not_taken_for_cloud():
    random = np.random.default_rng(0)
    pixels = random.normal(300, 15, (400, 600, 3))
    pixels[100:160, 100:400] = random.uniform(900, 2500, (30, 150, 1)).repeat(2, axis=0).repeat(2, axis=1)
    assert open_image(pixels).stretch.high.min() > 2000


def test_with_a_given_range_a_chip_looks_exactly_as_it_does_in_its_scene(trained_run, efpn):
    scene, rendering = GROUND.astype(np.uint16) * 4 + 100, Rendering(value_range=(100, 1120))
    chip = put_raster("chip.tif", scene[:90, :90])
    assert (open_image(chip, rendering).overview(999) == GROUND[:90, :90]).all()
    assert (open_image(GROUND, rendering).overview(999) == GROUND).all()
    status, output = efpn("predict", chip, "--model", trained_run, "--out", "o", "--range", 100, 1120)
    assert status == 0 and "values from 100 to 1120" in output
    assert (Detector(trained_run, value_range=(100, 1120))(scene).boxes == Detector(trained_run)(GROUND).boxes).all()


@pytest.fixture(scope="module")
def detector():
    labelled = [name for name in nwpu.CLASSES if name != "vehicle"]  # the cars in these scenes are not
    return Detector(resolution=0, classes=labelled)


def test_real_objects_are_found_beside_a_cloud_or_fill(real_data, detector):
    clear, cloud, fill = (detector(real_data / f"cases/stretch/{name}.tif") for name in ("clear", "cloud", "fill"))
    assert clear.counts() == cloud.counts() == fill.counts()
    assert clear.counts().items() >= {"baseball-diamond": 1, "ground-track-field": 1, "tennis-court": 6}.items()


@pytest.mark.slow
def test_as_many_are_found_in_many_real_scenes(real_data, detector):
    encoding, found = ENCODINGS["16-bit"], dict.fromkeys(["clear", "soft clouds", "low fill"], 0)
    for scene in open_dataset("nwpu_val").sample(15):
        clear = encoding.encode(np.asarray(Image.open(scene.image)))
        for name in found:
            pixels = clear if name == "clear" else SPOILERS[name](clear, encoding, np.random.default_rng(0))
            found[name] += count_found(scene.labels, detector(pixels))
    assert min(found.values()) >= 0.97 * found["clear"] > 40
