"""Two ways to make one request: plain HTTP on links, which is fast, and any fsspec file system."""

import asyncio
import re
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

from batchwright._engine.core.urls import is_web
from batchwright._engine.io.ranged.links import Link
from batchwright._engine.io.ranged.loop import CONNECTIONS, network
from batchwright._engine.io.remote import Remote
from batchwright._engine.io.retries import CutShortError, silence_seconds

_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+|\*)")
_MAY_BE_EXPIRED = (400, 401, 403)
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "mtime", "LastModified", "last_modified", "created")


class Reply(NamedTuple):
    """`size` is that of the whole file, and `version` changes with the file. Either is None if it was not told."""

    content: bytes
    size: int | None = None
    version: str | None = None


class StatusError(Exception):
    def __init__(self, status: int, reason: str | None) -> None:
        super().__init__(f"{status} {reason or ''}".strip())
        self.status = status


class RangeIgnoredError(Exception):
    """A server sent other bytes than those asked for."""


class Transport(Protocol):
    at_once: int

    async def get(self, name: str, span: range | None, with_version: bool) -> Reply:
        """A file's bytes `span`, or all of it. A missing file raises `FileNotFoundError`."""


class LinkTransport:
    at_once = CONNECTIONS

    def __init__(self, remote: Remote, make_link: Callable[[str], Link]) -> None:
        self._make_link = make_link
        self._session_options = remote.system.client_kwargs if is_web(remote.url) else {}
        self._links: dict[str, asyncio.Future[tuple[Any, Link]]] = {}
        self._session: Any = None

    async def get(self, name: str, span: range | None, with_version: bool) -> Reply:
        for may_renew in (True, False):
            made = self._links.get(name) or self._begin_link(name)
            try:
                url, link = made.result() if made.done() else await asyncio.shield(made)
            except Exception:
                self._forget(name, made)
                raise
            try:
                return await self._request(url, link, span)
            except StatusError as error:
                if not (may_renew and link.is_signed and error.status in _MAY_BE_EXPIRED):
                    raise
                self._forget(name, made)
        raise AssertionError("the second try returns or raises")

    def _begin_link(self, name: str) -> "asyncio.Future[tuple[Any, Link]]":
        from yarl import URL

        def make() -> tuple[Any, Link]:
            link = self._make_link(name)
            return URL(link.url, encoded=link.is_signed), link

        made = self._links[name] = asyncio.get_running_loop().run_in_executor(None, make)
        return made

    def _forget(self, name: str, made: object) -> None:
        if self._links.get(name) is made:
            del self._links[name]

    async def _request(self, url: Any, link: Link, span: range | None) -> Reply:
        headers = {**link.headers, "Accept-Encoding": "identity"}
        if span is not None:
            headers["Range"] = f"bytes={span.start}-{span.stop - 1}"
        async with (self._session or self._open_session()).get(url, headers=headers, **link.options) as response:
            if response.status == 404:
                raise FileNotFoundError("404 Not Found")
            if response.status not in (200, 206):
                raise StatusError(response.status, response.reason)
            size = None if span is None else _size_told(response, span)
            version = response.headers.get("ETag") or response.headers.get("Last-Modified")
            return Reply(await response.read(), size, version)

    def _open_session(self) -> Any:
        from aiohttp import ClientSession, ClientTimeout, DummyCookieJar

        silence = ClientTimeout(total=None, sock_connect=silence_seconds(), sock_read=silence_seconds())
        options = {"timeout": silence, "cookie_jar": DummyCookieJar(), **self._session_options}
        self._session = ClientSession(**options | {"connector": network().connector(), "connector_owner": False})
        weakref.finalize(self, self._session.detach)
        return self._session


def _size_told(response: Any, span: range) -> int | None:
    """Raises before the body is read, which may be all of a large file."""
    if response.status == 200:
        if span.start or response.content_length != span.stop:
            raise RangeIgnoredError
        return span.stop
    told = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
    if told is None or int(told[1]) != span.start or int(told[2]) >= span.stop:
        raise RangeIgnoredError
    return None if told[3] == "*" else int(told[3])


class FileSystemTransport:
    def __init__(self, remote: Remote) -> None:
        self._remote, self._system = remote, remote.system
        # The clients of object stores are asynchronous. Others, such as FTP's, may not be shared among threads.
        self.at_once = 64 if self._system.async_impl else 1
        self._threads = ThreadPoolExecutor(self.at_once, "batchwright-fsspec")

    async def get(self, name: str, span: range | None, with_version: bool) -> Reply:
        return await asyncio.wrap_future(self._threads.submit(self._get, name, span, with_version))

    def _get(self, name: str, span: range | None, with_version: bool) -> Reply:
        path = self._remote.below(name)
        if span is None:
            return Reply(self._system.cat_file(path))
        content = self._system.cat_file(path, start=span.start, end=span.stop)
        if len(content) > len(span):
            raise RangeIgnoredError
        if not with_version and len(content) == len(span):
            return Reply(content)
        # Asked after the reading, so that a change during it is seen.
        self._system.invalidate_cache()
        details = self._system.info(path)
        version = next((str(details[key]) for key in _VERSION_KEYS if details.get(key)), None)
        return Reply(content, details["size"], version)


def check_length(reply: Reply, span: range | None) -> None:
    if span is not None and len(reply.content) != len(span):
        raise CutShortError(f"{len(reply.content):,} of {len(span):,} bytes arrived")
