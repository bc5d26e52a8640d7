"""Images by URL, and files that refer to others. The only server is one that these tests start."""

import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from pyogrio import raw
from support import HALF_METRE, UTM, BrightSpots, on_ground, painted, put, put_geotiff, put_vectors

from efpn_d2 import UserError
from efpn_d2.images.opening import open_image
from efpn_d2.inference.detector import ImageDetector
from efpn_d2.inference.settings import ModelSettings
from efpn_d2.tiling.grid import Tiling

NOISE = np.random.default_rng(0).integers(0, 100, (600, 700, 3), np.uint8)


class Handler(BaseHTTPRequestHandler):
    """Serves the working folder by range. `server.fault` may answer in its place."""

    def do_GET(self):
        server, path = self.server, Path(self.path[1:].partition("?")[0])
        server.requests.append((self.path, dict(self.headers)))
        if server.fault(self):
            return
        if not path.is_file():
            return self.send_error(404)
        size = path.stat().st_size
        start, end = map(int, re.findall(r"\d+", self.headers["Range"]))
        with path.open("rb") as file:
            file.seek(start)
            content = file.read(end + 1 - start)
        self.answer(206, {"Content-Range": f"bytes {start}-{start + len(content) - 1}/{size}"}, content)
        server.sent += len(content)

    def answer(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), "ETag": self.server.version, **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)
        return True

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr("efpn_d2.images.remote._PATIENCE", 1.0)
    monkeypatch.setattr("efpn_d2.images.remote._PAUSE", 0.0)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as own:
        own.requests, own.sent, own.version, own.fault = [], 0, "1", lambda handler: False
        own.url, own.over = f"http://127.0.0.1:{own.server_port}", threading.Event()
        threading.Thread(target=own.serve_forever, args=[0.01]).start()
        yield own
        own.over.set()
        own.shutdown()


def read_all(image):
    with open_image(image) as source:
        return source.overview(9999)


def test_only_the_named_address_is_asked_for_and_no_stored_password_is_sent(server, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path)), put(".netrc", "machine 127.0.0.1 login me password secret").chmod(0o600)
    put_geotiff("a.tif", NOISE, tiled=True)
    assert (read_all(f"{server.url}/a.tif?key=1") == NOISE).all()
    assert {path for path, _ in server.requests} == {"/a.tif?key=1"}
    assert not any("authorization" in map(str.lower, headers) for _, headers in server.requests)


def test_an_area_of_a_hundredth_fetches_under_a_twentieth(server):
    side, spots = 20_000, [[9100, 9100, 9130, 9120], [10_970, 10_000, 11_010, 10_020], [11_020, 9500, 11_040, 9520]]
    layout = {"tiled": True, "blockxsize": 512, "blockysize": 512, "crs": UTM, "transform": HALF_METRE}
    # Uncompressed, so that every block weighs the same; and sparse until it is closed, so that it is written quickly.
    with rasterio.open("big.tif", "w", "GTiff", side, side, 1, dtype="uint8", **layout) as file:
        file.write(painted(np.subtract(spots, 9000), 2100, 2100)[None], window=((9000, 11_100), (9000, 11_100)))
    aoi = put_vectors("aoi.geojson", on_ground([[9000, 9000, 11_000, 11_000]], "EPSG:4326"), "EPSG:4326")
    detector = ImageDetector(BrightSpots(), ModelSettings(("spot",), Tiling(), scales=(0.7,)), aoi=aoi)
    found = detector(f"{server.url}/big.tif")
    np.testing.assert_allclose(sorted(found.boxes.tolist()), spots[:2], atol=2)
    assert 0.01 < server.sent / Path("big.tif").stat().st_size < 0.05
    Path("big.tif").unlink()


def change_the_file(handler):
    handler.server.version = str(len(handler.server.requests))


FAULTS = {
    "answered 503": lambda handler: handler.answer(503, {}),
    "answered 403": lambda handler: handler.answer(403, {}),
    "sent nothing for 1 seconds": lambda handler: handler.server.over.wait() or True,
    "disconnected": lambda handler: True,
    "cannot send part of a file": lambda handler: handler.answer(200, {}, b"whole"),
    "another part": lambda handler: handler.answer(206, {"Content-Range": "bytes 7-9/10"}, b"abc"),
    "changed while it was being read": change_the_file,
    "has moved to http://127.0.0.1:1/b.tif": lambda handler: handler.answer(
        302, {"Location": "http://127.0.0.1:1/b.tif"}
    ),
}


@pytest.mark.parametrize("good_requests", [0, 4], ids=["at once", "midway"])
@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_one_line_without_the_secrets_of_the_address(server, message, good_requests, capfd):
    put_geotiff("a.tif", NOISE, tiled=True)
    server.fault = lambda handler: len(server.requests) > good_requests and FAULTS[message](handler)
    with pytest.raises(UserError, match=message) as raised:
        read_all(server.url.replace("//", "//me:secret@") + "/a.tif?key=secret")
    assert "\n" not in str(raised.value) and "secret" not in str(raised.value) and not capfd.readouterr().err


def test_a_passing_fault_and_a_move_within_the_server_are_borne(server):
    put_geotiff("a.tif", NOISE, tiled=True)
    moved, busy = {"Location": "/a.tif"}, lambda: len(server.requests) == 4
    server.fault = lambda own: own.answer(302, moved) if own.path == "/old.tif" else busy() and own.answer(502, {})
    assert (read_all(f"{server.url}/old.tif") == NOISE).all()


def test_a_failing_server_loses_no_finished_result_and_the_job_goes_on_later(server, efpn, trained_run):
    for name in "ab":
        put_geotiff(f"{name}.tif", NOISE[:200, :200].astype(np.uint16), tiled=True)
    job = (
        "predict",
        f"{server.url}/a.tif",
        f"{server.url}/b.tif?signature={300 * 'x'}",
        "--model",
        trained_run,
        "--format",
        "gpkg",
        "--out",
        "o",
    )
    server.fault = lambda handler: handler.path.startswith("/b.tif") and handler.answer(500, {})
    status, output = efpn(*job)
    assert status == 1 and "b.tif: the server answered 500" in output
    assert set(raw.read("o/detections.gpkg", layer="counts")[3][0]) == {"a"}
    server.fault = lambda handler: handler.path == "/a.tif" and handler.answer(500, {})
    assert efpn(*job, "--skip-done")[0] == 0 and set(raw.read("o/detections.gpkg", layer="counts")[3][0]) == {"a", "b"}


def vrt(source, relative=1, band=""):
    simple = f'<SimpleSource><SourceFilename relativeToVRT="{relative}">{source}</SourceFilename></SimpleSource>'
    bands = f'<VRTRasterBand band="1" {band}>{simple}</VRTRasterBand>'
    return f'<VRTDataset rasterXSize="700" rasterYSize="600">{bands}</VRTDataset>'


def test_a_mosaic_or_warp_of_files_beside_it_opens_and_one_of_files_elsewhere_must_be_trusted(monkeypatch, tmp_path):
    put_geotiff("d/tiles/a.tif", NOISE), put_geotiff("private/a.tif", NOISE)
    put("d/inner.vrt", vrt("tiles/a.tif")), put("d/outer.vrt", vrt(tmp_path / "d/inner.vrt", 0))
    assert (read_all("d/outer.vrt")[..., 0] == NOISE[..., 0]).all()
    with rasterio.open(tmp_path / "d/tiles/a.tif") as file, rasterio.vrt.WarpedVRT(file, crs="EPSG:3857") as warped:
        rasterio.shutil.copy(warped, "d/warped.vrt", driver="VRT")
    assert read_all("d/warped.vrt").any()
    with pytest.raises(UserError, match="outside its own folder"):
        read_all(put("d/far.vrt", vrt("../private/a.tif")))
    monkeypatch.setenv("EFPN_TRUSTED_FOLDERS", "private")
    assert read_all("d/far.vrt").any()


def test_no_file_leads_to_an_address_or_to_a_file_that_was_not_named(server):
    put_geotiff("a.tif", NOISE), put("d/notes.txt", "private")
    remote = f"/vsicurl/{server.url}/a.tif"
    web_map = f"<GDAL_WMTS><GetCapabilitiesUrl>{server.url}/c</GetCapabilitiesUrl></GDAL_WMTS>"
    item = f'<MDI key="OVERVIEW_FILE">{server.url}/a.tif</MDI>'
    elsewhere = f'<PAMDataset><Metadata domain="OVERVIEWS">{item}</Metadata></PAMDataset>'
    put("d/map.tif", web_map), put("d/masked.tif.msk", vrt(remote, 0)), put("d/overviews.tif.aux.xml", elsewhere)
    Path("d/link.tif").symlink_to("../a.tif")
    files = [
        put("d/url.vrt", vrt(f"{server.url}/a.tif", 0)),
        put("d/curl.vrt", vrt(remote, 0)),
        put("d/disguised.tif", vrt(remote, 0)),
        put("d/nested.vrt", vrt("disguised.tif")),
        put("d/itself.vrt", vrt("itself.vrt")),
        put("d/link.vrt", vrt("link.tif")),
        put("d/raw.vrt", vrt("notes.txt", band='subClass="VRTRawRasterBand"')),
        put("d/map.vrt", vrt("map.tif")),
        "d/map.tif",
        put_geotiff("d/masked.tif", NOISE),
        put_geotiff("d/overviews.tif", NOISE),
    ]
    for path in files:
        with pytest.raises(UserError):
            read_all(path)
    put("d/spelt.tif.Msk", web_map), put("d/spelt.tif.Ovr", web_map)
    with open_image(put_geotiff("d/spelt.tif", NOISE)) as image:
        assert image.overview(100).any()
    assert not server.requests
    with pytest.raises(UserError, match="Cannot read"):
        read_all(f"{server.url}/d/curl.vrt")
    assert {path for path, _ in server.requests} == {"/d/curl.vrt"}
