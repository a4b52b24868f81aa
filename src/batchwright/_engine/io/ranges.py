"""Many ranges of a store's files at once. Each arrives whole and from the expected file, or there is one error.

A `RangeClient` retries and checks. Its transport makes one request: by plain HTTP on a link, or else through fsspec.
"""

import asyncio
import atexit
import os
import selectors
import threading
import weakref
from collections.abc import Coroutine, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from batchwright._engine.core.documents import Traffic
from batchwright._engine.core.errors import BatchwrightError, StoreError, is_web, require, warn
from batchwright._engine.io import http
from batchwright._engine.io.http import Link, is_transient, status_of
from batchwright._engine.io.layouts import MANIFEST
from batchwright._engine.io.remote import Address, Commits, Remote, file_location, is_in_repository

T = TypeVar("T")

_CONNECTIONS = 192  # At 30 ms each, this many allow more requests a second than one core can make.
_BUFFER_BYTES = 1 << 22  # A reply is read whole, so pausing its connection on the way would only cost time.
_LINK_SECONDS = 3600
_MAY_BE_EXPIRED = (400, 401, 403, 410)
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "mtime", "LastModified", "last_modified", "created")
_S3 = ("s3://", "s3a://")

# By process id. A child keeps its parent's, because collecting it would close connections that the parent uses.
_networks: dict[int, "_Network"] = {}


class Request(NamedTuple):
    """The bytes `span` of the file `name`, which must have `size` bytes in all."""

    name: str
    span: range
    size: int


class Reply(NamedTuple):
    """Some bytes of a file, with its whole `size` and its `version` where the server told them."""

    content: bytes
    size: int | None = None
    version: str | None = None


class RangeIgnoredError(Exception):
    """A server sent other bytes than those asked for."""


class RangeClient:
    """Reads the store at an address, whose `manifest` is None if there is none. `versions` are the pinned files'."""

    def __init__(self, address: Address) -> None:
        self.address, self.traffic = address, Traffic()
        self.versions: dict[str, str | None] = {}
        if is_web(address.url) or is_in_repository(address.url):
            require(f"Streaming from {address}", "cloud", "aiohttp")
        self._url = Commits().pinned(address.url, address.storage_options)
        self._transports: dict[int, _Transport] = {}  # By process: no client survives a fork.
        self._uses_links = True
        self._retry_limit = http.retry_limit(patient=False)
        self.manifest = self._read_manifest()
        self._retry_limit = http.retry_limit(patient=True)

    def __str__(self) -> str:
        return str(self.address)

    def begin(self, requests: Sequence[Request], *, with_version: bool = False) -> Future[list[Reply]]:
        return _network().submit(self._get_all(self._transport(), requests, with_version))

    def pin(self, sizes: dict[str, int]) -> None:
        """Note the versions of these files. From now on, any other version is an error."""
        requests = [Request(name, range(1), size) for name, size in sizes.items() if size]
        replies = self.begin(requests, with_version=True).result()
        self.versions |= {request.name: reply.version for request, reply in zip(requests, replies, strict=True)}

    def whole(self, name: str, *, may_be_hidden: bool = False) -> bytes | None:
        """Read a small file, or None. A missing one `may_be_hidden` by a refusal, where we have no right to list."""
        try:
            return self._whole(name)
        except Exception as error:
            is_hidden = may_be_hidden and status_of(error) == 403
            if is_transient(error) or not (isinstance(error, FileNotFoundError) or is_hidden):
                raise self._failure(name, error) from None
        return None

    def replaced(self, sign: str) -> StoreError:
        return StoreError(
            f"The store at {self} was replaced or damaged while in use: {sign}. "
            "Open it again; if that does not help, copy it there again with overwrite."
        )

    def _read_manifest(self) -> bytes | None:
        """Try signed links first. Where credentials cannot sign or a bucket refuses, its own client reads."""
        if not isinstance(self._transport(), _LinkTransport) or is_web(self._url) or is_in_repository(self._url):
            return self.whole(MANIFEST)
        try:
            return self._whole(MANIFEST)
        except Exception as error:
            if is_transient(error):
                raise self._failure(MANIFEST, error) from None
        self._uses_links, self._transports = False, {}
        if (content := self.whole(MANIFEST)) is not None:
            warn(f"Signed links do not work for {self}, so it is streamed through its fsspec client, which is slower.")
        return content

    def _whole(self, name: str) -> bytes:
        return _network().submit(self._get(self._transport(), name)).result().content

    def _transport(self) -> "_Transport":
        if (known := self._transports.get(os.getpid())) is not None:
            return known
        given = self.address.storage_options
        remote = Remote(self._url, _signing_options(self._url, given) if self._uses_links else given, StoreError)
        has_links = self._uses_links and _has_links(remote, given)
        transport = _LinkTransport(remote, given) if has_links else _FsspecTransport(remote)
        return self._transports.setdefault(os.getpid(), transport)

    async def _get_all(self, transport: "_Transport", requests: Sequence[Request], with_version: bool) -> list[Reply]:
        replies, waiting = [Reply(b"")] * len(requests), enumerate(requests)

        async def work() -> None:
            for index, (name, span, size) in waiting:
                try:
                    reply = await self._get(transport, name, span, size, with_version or name in self.versions)
                except Exception as error:
                    raise self._failure(name, error) from None
                if reply.size not in (None, size):
                    raise self.replaced(f"{name} has {reply.size:,} bytes where {size:,} were written")
                if self.versions.get(name, reply.version) != reply.version:
                    raise self.replaced(f"{name} has changed")
                replies[index] = reply

        workers = [asyncio.create_task(work()) for _ in requests[: transport.at_once]]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
        return replies

    async def _get(
        self, transport: "_Transport", name: str, span: range | None = None, size: int = 0, with_version: bool = False
    ) -> Reply:
        """Make one request, with retries. Only the network's thread counts traffic, so no count is lost."""
        retries = 0
        while True:
            self.traffic.requests += 1
            try:
                reply = await transport.get(name, span, with_version)
                self.traffic.bytes += len(reply.content)
                if span is not None and reply.size in (None, size) and len(reply.content) != len(span):
                    raise http.CutShortError(f"{len(reply.content):,} of {len(span):,} bytes arrived")
                return reply
            except Exception as error:
                if retries >= self._retry_limit or (pause := http.pause_after(error, retries)) is None:
                    raise
            retries += 1
            self.traffic.retries += 1
            await asyncio.sleep(pause)

    def _failure(self, name: str, error: Exception) -> BatchwrightError:
        if isinstance(error, BatchwrightError):
            return error
        if isinstance(error, RangeIgnoredError):
            return StoreError(
                f"The server of {self} ignores Range headers: asked for a part of {name}, it sent other bytes. "
                "Use a server that serves ranges, or leave out stream=True to download the store."
            )
        if not is_transient(error) and (isinstance(error, FileNotFoundError) or status_of(error) == 416):
            return self.replaced(f"{name} is gone, or has been cut short")
        message = str(self._transport().remote.failure(error, f"read at {name}"))
        if self.address.lost_credentials:
            message += " This store came from a pickle, which holds no credentials: open it in this process."
        return StoreError(message)


class _LinkTransport:
    """Plain HTTP requests, which cost a fraction of those of a service's client. That only signs a link for each file.

    The link at which a file was found is kept, so a redirect is followed once, and not for each range.
    """

    at_once = _CONNECTIONS

    def __init__(self, remote: Remote, storage_options: Mapping[str, Any]) -> None:
        self.remote, self._storage_options = remote, storage_options
        self._links: dict[str, Link] = {}
        self._finding: dict[str, asyncio.Event] = {}
        self._session: Any = None

    async def get(self, name: str, span: range | None, with_version: bool) -> Reply:
        """Read the bytes `span` of a file, or all of it. A missing file raises `FileNotFoundError`."""
        if (link := await self._known_link(name)) is not None:
            try:
                return await self._request(name, link, span)
            except (http.StatusError, FileNotFoundError) as error:
                if not link.may_expire or (isinstance(error, http.StatusError) and error.status not in _MAY_BE_EXPIRED):
                    raise
            if self._links.get(name) is link:
                del self._links[name]
            if (link := await self._known_link(name)) is not None:
                return await self._request(name, link, span)
        found = self._finding.setdefault(name, asyncio.Event())
        try:
            link = await asyncio.get_running_loop().run_in_executor(None, self._make_link, name)
            if link.may_expire:  # It was made just now for this file, so other requests need not wait for its answer.
                self._links[name] = link
                found.set()
            return await self._request(name, link, span)
        finally:
            found.set()
            self._finding.pop(name, None)

    def _make_link(self, name: str) -> Link:
        remote, headers = self.remote, dict[str, str]()
        if is_web(remote.url):
            return Link.on_web(remote.below(name), remote.system)
        if is_in_repository(remote.url):
            url, headers = file_location(f"{remote.url.rstrip('/')}/{name}", self._storage_options)
        else:
            url = remote.system.sign(remote.below(name), expiration=_LINK_SECONDS)
        # The services' clients heed the environment's proxies. aiohttp can too, but looks them up for each request.
        proxy = getproxies().get(urlsplit(url).scheme)
        options = {"proxy": proxy} if proxy and not proxy_bypass(urlsplit(url).netloc) else {}
        return Link(http.spelled(url), headers, options, may_expire=True)

    async def _known_link(self, name: str) -> Link | None:
        """A file's link, if there is one once any request that is finding it has ended."""
        if name not in self._links and name in self._finding:
            await self._finding[name].wait()
        return self._links.get(name)

    async def _request(self, name: str, link: Link, span: range | None) -> Reply:
        headers = {} if span is None else {"Range": f"bytes={span.start}-{span.stop - 1}"}
        response, found_at = await http.request(self._session or self._open_session(), link, "GET", headers)
        if found_at is not link or name not in self._links:
            self._links[name] = found_at
        async with response:
            size = None if span is None else _size_told(response, span)
            version = response.headers.get("ETag") or response.headers.get("Last-Modified")
            return Reply(await response.read(), size, version)

    def _open_session(self) -> Any:
        from aiohttp import ClientSession, DummyCookieJar

        options = {"timeout": http.timeout(), "cookie_jar": DummyCookieJar(), "read_bufsize": _BUFFER_BYTES}
        options |= self.remote.system.client_kwargs if is_web(self.remote.url) else {}
        self._session = ClientSession(**options | {"connector": _network().connector(), "connector_owner": False})
        weakref.finalize(self, self._session.detach)
        return self._session


def _size_told(response: Any, span: range) -> int | None:
    """The file's size. For a wrong range this raises before the body is read, which may be all of a large file."""
    if response.status == 200:
        if span.start or response.content_length != span.stop:
            raise RangeIgnoredError
        return span.stop
    told = http.CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
    if told is None or int(told[1]) != span.start or int(told[2]) >= span.stop:
        raise RangeIgnoredError
    return None if told[3] == "*" else int(told[3])


def _has_links(remote: Remote, storage_options: Mapping[str, Any]) -> bool:
    """Whether plain HTTP requests can read the files of this file system."""
    from fsspec import AbstractFileSystem

    if is_web(remote.url):
        return "get_client" not in storage_options
    if is_in_repository(remote.url):
        return True
    can_sign = type(remote.system).sign is not AbstractFileSystem.sign
    # Asked to sign without credentials, s3fs gives the plain address, but others go looking for some.
    is_anonymous = storage_options.get("anon") or storage_options.get("token") == "anon"
    return can_sign and "::" not in remote.url and (not is_anonymous or remote.url.startswith(_S3))


def _signing_options(url: str, storage_options: Mapping[str, Any]) -> dict[str, Any]:
    """Left alone, s3fs signs in a way that most regions refuse, and for a region that may not be the bucket's."""
    if not url.startswith(_S3) or storage_options.get("anon"):
        return dict(storage_options)
    config = {"signature_version": "s3v4", **(storage_options.get("config_kwargs") or {})}
    given = {*storage_options, *(storage_options.get("client_kwargs") or {}), *os.environ}
    has_endpoint = bool(given & {"endpoint_url", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"})
    return {"cache_regions": not has_endpoint, **storage_options, "config_kwargs": config}


class _FsspecTransport:
    """Requests through the file system's own client, in threads."""

    def __init__(self, remote: Remote) -> None:
        self.remote, self._system = remote, remote.system
        # The clients of object stores are asynchronous. Others, such as FTP's, may not be shared among threads.
        self.at_once = 64 if self._system.async_impl else 1
        self._threads = ThreadPoolExecutor(self.at_once, "batchwright-fsspec")

    async def get(self, name: str, span: range | None, with_version: bool) -> Reply:
        return await asyncio.wrap_future(self._threads.submit(self._get, name, span, with_version))

    def _get(self, name: str, span: range | None, with_version: bool) -> Reply:
        path = self.remote.below(name)
        if span is None:
            return Reply(self._system.cat_file(path))
        content = self._system.cat_file(path, start=span.start, end=span.stop)
        if len(content) > len(span):
            raise RangeIgnoredError
        if not with_version and len(content) == len(span):
            return Reply(content)
        # Asked after the reading, so that a change during it is seen.
        details = self.remote.info(path)
        version = next((str(details[key]) for key in _VERSION_KEYS if details.get(key)), None)
        return Reply(content, details["size"], version)


_Transport = _LinkTransport | _FsspecTransport


def _network() -> "_Network":
    process = os.getpid()
    return _networks.get(process) or _networks.setdefault(process, _Network())


class _Network:
    """The thread on which a process makes its requests, and the connections that all its stores share."""

    def __init__(self) -> None:
        # A forked child would share an epoll with its parent, and could disturb it. poll keeps nothing in the kernel.
        self._loop = asyncio.SelectorEventLoop(selectors.PollSelector())
        self._connector: Any = None
        self._process = os.getpid()
        threading.Thread(target=self._loop.run_forever, name="batchwright-network", daemon=True).start()
        atexit.register(self._close)

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def connector(self) -> Any:
        """The pool of connections, for coroutines on this thread alone."""
        if self._connector is None:
            from aiohttp import TCPConnector

            self._connector = TCPConnector(limit=_CONNECTIONS)
        return self._connector

    def _close(self) -> None:
        async def close() -> None:
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()
            await self._connector.close()

        if self._connector is not None and self._process == os.getpid():
            with suppress(Exception):
                self.submit(close()).result(timeout=1)
