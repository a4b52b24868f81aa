"""All reading from URLs. A listing or a file is whole, or there is an error that names its cause and no secret."""

import io
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO, Any, TypeVar

from batchwright._engine.core.errors import BatchwrightError, InputError, printable
from batchwright._engine.core.urls import is_web, public_name, scrubbed
from batchwright._engine.io.retries import CutShortError, retried, silence_seconds

T = TypeVar("T")
Listing = dict[str, dict[str, Any]]  # What a file system says about each path.

WILDCARD = re.compile(r"[*?\[]")
# Object stores would otherwise fetch 50 MB for a look at a file's start.
_BLOCK_BYTES = 1 << 22
_BUFFER_BYTES = 1 << 16


def _forget_fsspecs_loop() -> None:
    """Its thread does not survive a fork, and older releases of fsspec would wait on it for ever."""
    if asynchronous := sys.modules.get("fsspec.asyn"):
        asynchronous.reset_lock()


os.register_at_fork(after_in_child=_forget_fsspecs_loop)


class Remote:
    """The fsspec file system of a URL. `path` is the URL's place in it, and `failure` the class of its errors."""

    def __init__(
        self, url: str, storage_options: Mapping[str, Any], failure: type[BatchwrightError] = InputError
    ) -> None:
        from fsspec.core import url_to_fs

        self.url, self._options, self._failure = url, storage_options, failure
        self.system, self.path = self.attempt(lambda: url_to_fs(url, **_with_timeout(url, storage_options)))

    @contextmanager
    def explained(self, verb: str = "read") -> Iterator[None]:
        try:
            yield
        except (BatchwrightError, MemoryError):
            raise
        except Exception as error:  # Each file system's client has errors of its own.
            raise self.failure(error, verb) from None

    def failure(self, error: Exception, verb: str) -> BatchwrightError:
        cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
        reason = scrubbed(f"{type(cause).__name__}: {cause}", self.url, self._options)
        return self._failure(
            f"{public_name(self.url)} cannot be {verb} ({printable(reason[:400], keep='')}). "
            "Check the URL and storage_options, and try again."
        )

    def attempt(self, action: Callable[[], T], verb: str = "read") -> T:
        """Run `action`, again after a passing failure, and explain a lasting one."""
        with self.explained(verb):
            return retried(action)

    def below(self, name: str) -> str:
        """The path of a file in this folder. The query of a web address, such as a signature, goes with every file."""
        folder, mark, query = self.path.partition("?") if is_web(self.url) else (self.path, "", "")
        return f"{folder.rstrip('/')}/{name}{mark}{query}"

    def details(self, path: str) -> dict[str, Any] | None:
        """None if nothing is there."""
        with self.explained():
            try:
                return dict(retried(partial(self.system.info, path)))
            except FileNotFoundError as error:
                if getattr(error.__cause__, "status", None) not in (None, 404) or _is_outage(error):
                    raise
        return None

    def entries(self, folder: str) -> Listing:
        """What lies directly in a folder; nothing if there is no such folder."""
        with self.explained("listed"), suppress(FileNotFoundError):
            listed = retried(partial(self.system.ls, folder, detail=True))
            named = {entry["name"].rstrip("/"): entry for entry in listed}
            # Consoles mark a folder with an empty object of its name.
            return {
                name: entry
                for name, entry in named.items()
                if name != folder.rstrip("/") or (entry["size"] and not is_folder(entry))
            }
        return {}

    def tree(self, folder: str) -> Listing:
        """All files and folders below a folder. fsspec's own walk would pass over a folder that it cannot list."""
        if self._lists_trees:
            found: Listing = self.attempt(partial(self.system.find, folder, withdirs=True, detail=True), "listed")
            return found
        found = self.entries(folder)
        for name in [name for name, entry in found.items() if is_folder(entry)]:
            found |= self.tree(name)
        return found

    def matches(self, root: str, pattern: str) -> Listing:
        """The files and folders below `root` whose whole path fits a glob."""
        from fsspec.utils import glob_translate

        if "**" in pattern or self.url.startswith("hf://"):  # The hub rations requests, and a tree is one.
            fits = re.compile(glob_translate(pattern)).match
            return {name: entry for name, entry in self.tree(root).items() if fits(name.rstrip("/"))}
        found: Listing = {root: {"type": "directory"}}
        for part in pattern.removeprefix(root).split("/"):
            fits = re.compile(glob_translate(part)).match
            listings = [self.entries(name) for name, entry in found.items() if is_folder(entry)]
            found = {name: entry for own in listings for name, entry in own.items() if fits(name.rpartition("/")[2])}
        return found

    def open(self, path: str, size: int, *, in_order: bool) -> IO[bytes]:
        """`size` is what the file must hold, or 0 if that is not known. `in_order` promises to read from the start."""
        return io.BufferedReader(_RemoteFile(self, path, size, in_order), _BUFFER_BYTES)

    def serves_ranges(self, size: int) -> bool:
        if not is_web(self.url):
            return "::" not in self.url  # A file in an archive is unpacked from its start.
        with suppress(BatchwrightError), self.attempt(partial(_request, self, self.path, size - 1, size)) as body:
            return bool(body.r.status == 206)
        return False

    @property
    def _lists_trees(self) -> bool:
        """Whether the file system has a listing of whole trees that is its own, as object stores do."""
        owners = (kind for kind in type(self.system).__mro__ if {"find", "_find"} & vars(kind).keys())
        return not next(owners).__module__.startswith("fsspec.")


class _RemoteFile(io.RawIOBase):
    """After a failure it goes on where it was, and it ends only at the size that it was given."""

    def __init__(self, remote: Remote, path: str, size: int, in_order: bool) -> None:
        self._remote, self._path, self._size, self._in_order = remote, path, size, in_order
        self._position = 0
        self._body: Any = None
        self._body_end: int | None = None  # Where a body that is one range of the file ends.

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position != self._position and self._body is not None:
            if is_web(self._remote.url):
                self._hang_up()
            else:
                self._body.seek(position)
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        content = self._remote.attempt(partial(self._read, len(buffer)))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)

    def close(self) -> None:
        self._hang_up()
        super().close()

    def _read(self, count: int) -> bytes:
        if self._position == self._body_end:
            self._hang_up()
        if self._body is None and 0 < self._size <= self._position:
            return b""
        try:
            if self._body is None:
                self._connect()
            content: bytes = self._body.read(count)
            if not content and self._position < self._size:
                raise CutShortError(f"it ended after {self._position:,} of its {self._size:,} bytes")
        except BaseException:
            self._hang_up()
            raise
        if content and 0 < self._size < self._position + len(content):
            raise ValueError(f"it holds more than the {self._size:,} bytes that were listed")
        return content

    def _connect(self) -> None:
        start, system = self._position, self._remote.system
        if not is_web(self._remote.url):
            # Given the size, the hub's client need not ask for it.
            known = {"size": self._size} if self._size and self._remote.url.startswith("hf://") else {}
            self._body = system.open(self._path, "rb", block_size=_BLOCK_BYTES, **known)
            if start:
                self._body.seek(start)
            return
        stop = None if self._in_order or not self._size else min(start + _BLOCK_BYTES, self._size)
        self._body = _request(self._remote, self._path, start, stop)
        response = self._body.r
        if response.status == 206:
            if not response.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
                raise ValueError(f"asked for the bytes from {start:,} on, the server sent others")
            self._body_end = stop
            return
        # The server ignores ranges, and sends the whole file again.
        while start:
            if not (passed := len(self._body.read(min(start, _BLOCK_BYTES)))):
                raise CutShortError(f"it ended before byte {self._position:,}")
            start -= passed

    def _hang_up(self) -> None:
        body, self._body, self._body_end = self._body, None, None
        if body is not None:
            with suppress(Exception):
                body.close()


def is_folder(entry: Mapping[str, Any]) -> bool:
    return bool(entry["type"] == "directory")


def _is_outage(error: FileNotFoundError) -> bool:
    """fsspec calls a file missing when its web server cannot be reached."""
    return isinstance(error.__cause__, OSError) and not isinstance(error.__cause__, FileNotFoundError)


def _request(remote: Remote, url: str, start: int, stop: int | None) -> Any:
    """The body of one GET, as a stream. Its `r` is the response."""
    headers = dict(remote.system.kwargs.get("headers") or {})
    if start or stop:
        headers |= {"Range": f"bytes={start}-{stop - 1 if stop else ''}", "Accept-Encoding": "identity"}
    # Any size spares a HEAD request, and a stream makes no use of it.
    return remote.system.open(url, "rb", block_size=0, size=1, headers=headers)


def _with_timeout(url: str, storage_options: Mapping[str, Any]) -> dict[str, Any]:
    """aiohttp's own limit of five minutes is on a whole download, however steady it is."""
    options = dict(storage_options)
    web = re.search(r"(?:\A|::)(https?)://", url)
    if web is None:
        return options
    from aiohttp import ClientTimeout

    own = options if web.start() == 0 else options.setdefault(web[1], {})
    silence = ClientTimeout(total=None, sock_connect=silence_seconds(), sock_read=silence_seconds())
    timed = {**own, "client_kwargs": {"timeout": silence, **own.get("client_kwargs", {})}}
    return timed if own is options else options | {web[1]: timed}
