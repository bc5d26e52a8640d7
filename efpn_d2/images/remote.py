"""A GeoTIFF on a web server, read by range.

GDAL's own client would look for sidecars, follow redirects anywhere and send the passwords in ~/.netrc. So GDAL is
handed a file object instead, which asks one server for one address.
"""

import io
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import httpx
import numpy as np
import rasterio

from efpn_d2.core.errors import UserError
from efpn_d2.images.bands import AS_STORED, Rendering
from efpn_d2.images.finding import Url
from efpn_d2.images.raster import RasterImage, open_raster
from efpn_d2.images.references import refuse_overviews_elsewhere
from efpn_d2.images.stretch import Stretch

_NAME = "remote.tif"
_PATIENCE = 20.0  # seconds without a byte
_SLOWEST = 10_000  # bytes a second
_TRIES, _MOST_REDIRECTS = 3, 5
_PAUSE = 0.5  # seconds before the second try, and twice that before the third
_LEAST_REQUEST = 1 << 15  # bytes
_STRETCH_SIDE = 768


class _RangeReader(io.RawIOBase):
    """GDAL cannot carry an exception through, so a failed read gives no bytes, and leaves its reason in `failure`."""

    def __init__(self, url: Url) -> None:
        self.client = httpx.Client(timeout=_PATIENCE, headers={"Accept-Encoding": "identity"})
        self.address, self.position, self.failure = url.address, 0, ""
        self.size, self.version = -1, ""
        self.readinto(bytearray(1))  # whose answer tells the size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def readinto(self, buffer: Any) -> int:
        if self.failure or self.position >= self.size >= 0:
            return 0
        try:
            content = self._fetch(self.position, len(buffer))
        except httpx.TimeoutException:
            self.failure = f"the server sent nothing for {_PATIENCE:.0f} seconds"
        except (httpx.HTTPError, httpx.InvalidURL, UserError) as error:
            self.failure = str(error).rstrip(".") or type(error).__name__
        else:
            buffer[: len(content)] = content
            self.position += len(content)
            return len(content)
        return 0

    def close(self) -> None:
        """GDAL opens and closes a file several times, so it is the image that closes the client."""

    def _fetch(self, start: int, length: int) -> bytes:
        for wait in range(1, _TRIES):
            with suppress(httpx.NetworkError, httpx.RemoteProtocolError, _ServerFault):
                return self._request(start, length)
            time.sleep(wait * _PAUSE)
        return self._request(start, length)

    def _request(self, start: int, length: int) -> bytes:
        wanted = {"Range": f"bytes={start}-{start + length - 1}"}
        for _ in range(_MOST_REDIRECTS):
            with self.client.stream("GET", self.address, headers=wanted) as response:
                if response.next_request is None:
                    self._check(response, start)
                    return _body(response, min(length, self.size - start))
                here, there = response.url, response.next_request.url
                if (here.scheme, here.host, here.port) != (there.scheme, there.host, there.port):
                    raise UserError(f"it has moved to {Url(str(there))}. If you trust that server, give its address")
                self.address = str(there)
        raise UserError("it is redirected again and again")

    def _check(self, response: httpx.Response, start: int) -> None:
        if response.status_code == httpx.codes.OK:
            raise UserError("the server cannot send part of a file. Download it first")
        if response.status_code != httpx.codes.PARTIAL_CONTENT:
            kind = _ServerFault if response.is_server_error else UserError
            raise kind(
                f"the server answered {response.status_code} {httpx.codes.get_reason_phrase(response.status_code)}"
            )
        sent = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
        if not sent or int(sent[1]) != start:
            raise UserError("the server sent another part than was asked for")
        version = f"{sent[2]} {response.headers.get('ETag') or response.headers.get('Last-Modified')}"
        if self.version not in ("", version):
            raise UserError("the file changed while it was being read")
        self.size, self.version = int(sent[2]), version


class _ServerFault(UserError):
    """One that may pass."""


def _body(response: httpx.Response, length: int) -> bytes:
    deadline, content = time.monotonic() + _PATIENCE + length / _SLOWEST, bytearray()
    for chunk in response.iter_raw():
        content += chunk
        if len(content) > length:
            break
        if time.monotonic() > deadline:
            raise UserError("the server is sending almost nothing")
    if len(content) != length:
        raise _ServerFault("the server sent another length than was asked for")
    return bytes(content)


class RemoteImage(RasterImage):
    """Best for a Cloud-Optimized GeoTIFF, which has tiles and overviews. Other GeoTIFFs cost more bytes."""

    def __init__(self, url: Url, rendering: Rendering = AS_STORED) -> None:
        self.remote = _RangeReader(url)
        try:
            super().__init__(url, rendering)
        except UserError:
            self.remote.client.close()
            raise

    def close(self) -> None:
        super().close()
        self.remote.client.close()

    def _open(self) -> Any:
        def opener(name: str, mode: str = "rb") -> io.BufferedReader:
            if name != _NAME:
                raise FileNotFoundError(name)
            self.remote.seek(0)
            return io.BufferedReader(self.remote, _LEAST_REQUEST)

        file = open_raster(_NAME, driver="GTiff", opener=opener)
        refuse_overviews_elsewhere(file, self.path)
        return file

    @contextmanager
    def _reading(self, cache_bytes: int = 64 << 20) -> Iterator[None]:
        try:
            with super()._reading(cache_bytes), rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="EMPTY_DIR"):
                yield
        finally:
            if self.remote.failure:
                raise UserError(f"Cannot read {self.path}: {self.remote.failure}.") from None

    def _own_stretch(self) -> Stretch:
        return self._stretch_of_overview

    @cached_property
    def _stretch_of_overview(self) -> Stretch:
        """Samples from all over the image would each fetch a whole block of it."""
        zoom = _STRETCH_SIDE / max(self.width, self.height)
        if zoom > 0.25 or not self.has_overviews:
            return self._fit_stretch()
        size = max(1, round(self.width * zoom)), max(1, round(self.height * zoom))
        pixels, valid = self._read_raw((0, 0, self.width, self.height), size)
        return Stretch.fit(pixels, np.ones(pixels.shape[:2], bool) if valid is None else valid)
