"""Reading over HTTP.

fsspec's own calls take any failure for a missing file, and a whole file for the range that was asked for. So only its
session is used.
"""

import asyncio
import errno
import re
import tempfile
import threading
import weakref
from typing import IO, Any, NoReturn

import aiohttp
from fsspec.asyn import sync

from safeckpt.storage.common.interface import Fence, Info, replaced, unfenced
from safeckpt.storage.remote.secrets import Parts, Secrets
from safeckpt.storage.remote.store import Store
from safeckpt.storage.remote.url import Url

_PIECE = 1 << 20
_USUAL_NAMES = ("model.safetensors", "model.safetensors.index.json")
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=60)


def _version_of(response: aiohttp.ClientResponse) -> str:
    return response.headers.get("ETag") or response.headers.get("Last-Modified") or ""


class WebStore(Store):
    checks_versions = True

    def __init__(self, filesystem: Any, secrets: Secrets, url: Parts) -> None:
        super().__init__(filesystem, secrets)
        self._url = url
        self._without_ranges: set[str] = set()
        self._copies: dict[tuple[str, str], IO[bytes]] = {}
        self._copying = threading.Lock()
        weakref.finalize(self, lambda copies: [file.close() for file in copies.values()], self._copies)

    def _explained(self, error: Exception) -> tuple[int, str]:
        if isinstance(error, aiohttp.ClientResponseError):
            code, _ = super()._explained(error)
            advice = ". Pass headers in storage_options, or a signed URL that has not expired" * (code == errno.EACCES)
            return code, f"The server answered {error.status} {error.message}{advice}"
        is_lost = isinstance(error, (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError, asyncio.TimeoutError))
        if is_lost and not isinstance(error, aiohttp.ClientSSLError):
            return errno.ECONNRESET, f"{type(error).__name__}: {error}"
        return super()._explained(error)

    async def _get(self, url: Url, first: int | None = None, last: int = 0) -> Any:
        # Not HEAD, for which a signed URL is not valid.
        options = {"timeout": _TIMEOUT} | self._fs.kwargs
        headers = {**options.pop("headers", {}), "Accept-Encoding": "identity"}
        headers |= {} if first is None else {"Range": f"bytes={first}-{last}"}
        address = self._fs.encode_url(f"{self._url.scheme}://{self._url.user}{url.key}{self._url.query}")
        return await (await self._fs.set_session()).get(address, headers=headers, **options)

    def info(self, url: Url) -> Info | None:
        async def ask() -> Info | None:
            async with await self._get(url, 0) as response:
                # A bucket that may not be listed denies what it lacks, and some names are only tried.
                is_tried = url.key != self._url.rest.rstrip("/")
                if response.status in (404, 410, 416) or (response.status == 403 and is_tried):
                    return Info(0) if response.status == 416 else None
                response.raise_for_status()
                if response.url.path.endswith("/"):
                    return Info(0, is_folder=True)
                total = re.search(r"/(\d+)$", response.headers.get("Content-Range", ""))
                if response.status != 206 or total is None:
                    self._without_ranges.add(url.key)
                return Info(int(total[1]) if total else -1, version=_version_of(response))

        info: Info | None = (
            Info(0, is_folder=True) if url.endswith("/") else self._call(url, lambda: sync(self._fs.loop, ask))
        )
        if info is not None and info.size < 0:
            with self._copying:
                return info._replace(size=self._copy_of(url, info).seek(0, 2))
        return info

    def _copy_of(self, url: Url, info: Info) -> IO[bytes]:
        """A server that has no ranges gives the file once, whole."""

        async def download(file: IO[bytes]) -> None:
            file.seek(file.truncate(0))
            async with await self._get(url) as response:
                response.raise_for_status()
                async for piece in response.content.iter_chunked(_PIECE):
                    file.write(piece)

        if (url.key, info.version) not in self._copies:
            file = tempfile.TemporaryFile()  # noqa: SIM115
            self._call(url, lambda: sync(self._fs.loop, download, file))
            self._copies[url.key, info.version] = file
        return self._copies[url.key, info.version]

    def read_into(self, url: Url, info: Info, out: memoryview, offset: int) -> None:
        if url.key in self._without_ranges:
            with self._copying:
                (file := self._copy_of(url, info)).seek(offset)
                out[:] = file.read(len(out))
            return
        done = 0

        async def fetch() -> bool:
            nonlocal done
            async with await self._get(url, offset + done, offset + len(out) - 1) as response:
                if response.status not in (404, 416):
                    response.raise_for_status()
                span = f"bytes {offset + done}-{offset + len(out) - 1}/{info.size}"
                if response.headers.get("Content-Range") != span or _version_of(response) != info.version:
                    return False
                async for piece in response.content.iter_chunked(_PIECE):
                    out[done : done + len(piece)] = piece
                    done += len(piece)
            return done == len(out)

        if out and not self._call(url, lambda: sync(self._fs.loop, fetch)):
            raise replaced(url)

    def names_in(self, url: Url, *, deep: bool = False) -> list[str]:
        """A web server lists no folders, so this only looks for weights under their usual names."""
        found = [] if deep else [name for name in _USUAL_NAMES if self.info(url.child(name))]
        if not found and not deep:
            raise OSError(errno.ENOTSUP, "It has no readable weights under a standard name. Name the file", str(url))
        return found

    def upload(self, url: Url, size: int, fence: Fence = unfenced, *, only_new: bool = False) -> NoReturn:
        raise OSError(errno.EROFS, "A web address can only be read. Save to a store's own URL, such as s3://", str(url))

    def _put_if_absent(self, url: Url, content: bytes) -> NoReturn:
        self.upload(url, len(content))
