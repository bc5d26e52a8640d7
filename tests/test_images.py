import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from support import put, put_raster

from efpn_d2 import UserError
from efpn_d2.images import cache
from efpn_d2.images.bands import Rendering
from efpn_d2.images.opening import open_image
from efpn_d2.images.source import is_blank

RGB = np.random.default_rng(0).integers(1, 256, (90, 120, 3), dtype=np.uint8)
RAMP = np.tile(np.linspace(0, 1, 120), (90, 1))


def whole(image, bands=()):
    with open_image(image, Rendering(bands)) as source:
        return source.overview(10_000)


@pytest.mark.parametrize("name", ["a.png", "a.TIF", "a.bmp", "really-png.jpg"])
def test_lossless_files_arrays_and_pil_images_agree(name):
    Image.fromarray(RGB).save(name, "PNG" if name.endswith("jpg") else None)
    for image in (name, RGB, Image.fromarray(RGB)):
        assert (open_image(image).read((10, 20, 70, 50), (60, 30)) == RGB[20:50, 10:70]).all()
        assert (open_image(image).overview(77) == open_image(RGB).overview(77)).all()


@pytest.mark.parametrize("mode", ["RGBA", "L", "LA", "P", "1"])
def test_other_modes_read_as_pillow_converts_them(mode):
    image = Image.fromarray(RGB).convert(mode)
    image.save("a.png")
    assert (whole("a.png") == np.asarray(image.convert("RGB"))).all()


@pytest.mark.parametrize(
    "pixels",
    [(RAMP * 3000 + 200).astype(np.uint16), (RAMP * 0.3).astype(np.float32), (RAMP * 900 - 500).astype(np.int16)],
)
def test_deep_pixels_get_one_stretch_for_the_whole_scene(pixels):
    for image in (put_raster("a.tif", pixels), pixels):
        assert np.abs(whole(image)[..., 1] - 255 * RAMP).max() <= 2
        assert (open_image(image).read((0, 0, 30, 30), (30, 30)) == whole(image)[:30, :30]).all()


def test_a_16_bit_colour_png_keeps_its_low_byte():
    path = put_raster("a.png", np.dstack([RAMP * 200] * 3).astype(np.uint16))
    assert np.abs(whole(path)[..., 0] - 255 * RAMP).max() <= 3


def test_bands_can_be_chosen_and_a_fourth_does_not_dim_the_rest():
    four = np.dstack([RGB, RGB[..., 0] // 2 + 1])
    path = put_raster("a.tif", four)
    assert (whole(path) == RGB).all()
    assert (whole(path, [4, 1, 2]) == four[..., [3, 0, 1]]).all()
    with pytest.raises(UserError, match=r"a\.tif: Band 5"):
        open_image(path, Rendering([5]))


@pytest.mark.parametrize(("dtype", "nodata"), [("uint16", 65535), ("float32", np.nan), ("float32", -3.4e38)])
def test_nodata_is_black_skipped_and_left_out_of_the_stretch(dtype, nodata):
    pixels = np.hstack([np.full((90, 100), nodata), RAMP * 1000]).astype(dtype)
    image = open_image(put_raster("a.tif", pixels, nodata=None if np.isnan(nodata) else pixels[0, 0].item()))
    assert is_blank(image.read((0, 0, 100, 90), (50, 45))) and not is_blank(image.read((0, 0, 102, 90), (102, 90)))
    assert np.abs(image.overview(999)[..., 0] - np.hstack([np.zeros((90, 100)), 255 * RAMP])).max() <= 3


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_damaged_file_is_named(name, kept):
    content = put(name).read_bytes()
    with pytest.raises(UserError, match=name):
        whole(put(name, content[: int(len(content) * kept)]))


def test_an_array_with_bands_first_is_refused():
    with pytest.raises(UserError, match="bands first"):
        open_image(RGB.transpose(2, 0, 1))


def test_a_large_png_is_decoded_once_and_again_only_when_it_changes(monkeypatch):
    monkeypatch.setattr(cache, "_WORTH_CACHING", 100)
    builds, write = [], cache._write_tiled
    monkeypatch.setattr(cache, "_write_tiled", lambda *arguments: (builds.append(1), write(*arguments)))
    path = put("a.png", size=(300, 520))

    def read(bands=()):
        with cache.open_for_random_access(path, Rendering(bands)) as image:
            assert not image.sequential
            return image.overview(999)

    with ThreadPoolExecutor(4) as ranks:
        assert all((pixels == whole(path)).all() for pixels in ranks.map(read, [()] * 4))
    assert len(builds) == 1
    Image.fromarray(RGB).save(path)
    os.utime(path, (1, 1))
    assert (read() == RGB).all() and len(list(cache.cache_folder().glob("*.tif"))) == 1
    assert (read([3, 2, 1]) == RGB[..., ::-1]).all()


def test_a_cache_that_cannot_be_written_names_its_variable(monkeypatch):
    monkeypatch.setattr(cache, "_WORTH_CACHING", 100)
    monkeypatch.setenv("EFPN_CACHE", str(put("file", "") / "cache"))
    with pytest.raises(UserError, match="Point EFPN_CACHE"):
        cache.open_for_random_access(put("a.png"))


def test_jpeg_2000_opens():
    assert (whole(put_raster("a.jp2", RGB, driver="JP2OpenJPEG", quality=100, reversible=True)) == RGB).all()


def test_a_georeferenced_image_is_not_turned_by_exif():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(RGB).save("a.jpg", exif=exif)
    assert whole("a.jpg").shape == (120, 90, 3)
    put("a.jpg.aux.xml", "<PAMDataset><SRS>EPSG:32631</SRS><GeoTransform>5e5,1,0,9,0,-1</GeoTransform></PAMDataset>")
    assert whole("a.jpg").shape == RGB.shape
