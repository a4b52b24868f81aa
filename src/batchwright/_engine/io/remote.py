"""Reading from URLs. A listing or a file is whole, or there is an error that names its cause."""

import io
import os
import re
import secrets
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import IO, Any, TypeVar
from urllib.parse import unquote, urlsplit
from weakref import WeakValueDictionary

from batchwright._engine.core.errors import (
    BatchwrightError,
    InputError,
    is_url,
    is_web,
    printable,
    public_name,
    scrubbed,
    without_secrets,
)
from batchwright._engine.core.hashing import new_checksum
from batchwright._engine.io.http import (
    CutShortError,
    WebResponse,
    WrongAnswerError,
    is_transient,
    retried,
    spelled,
    status_of,
    timeout,
    web_info,
)

T = TypeVar("T")
Listing = dict[str, dict[str, Any]]  # What a file system says about each path.

WILDCARD = re.compile(r"[*?\[]")
# Object stores would otherwise fetch 50 MB for a look at a file's start.
_BLOCK_BYTES = 1 << 22
_BUFFER_BYTES = 1 << 16
_REQUESTS_AT_ONCE = 16
_ON_WEB = re.compile(r"(?:\A|::)(https?)://")

_REPOSITORY = re.compile(
    r"hf://(?!buckets/)(?P<kind>datasets/|spaces/|models/)?(?P<name>[^/@]+/[^/@*?\[]+)"
    r"(?:@(?P<revision>refs/convert/[\w.-]+|refs/pr/\d+|[^/]+))?(?=/|\Z)"
)
# Options that say where a store lies or how to reach it. Any other one may be a credential.
_HARMLESS = {
    *("anon", "profile", "region_name", "requester_pays", "use_ssl", "verify", "signature_version", "addressing_style"),
    *("account_name", "endpoint", "endpoint_url", "host", "port", "project", "trust_env"),
}
_NESTED = ("client_kwargs", "config_kwargs", "s3")


def _forget_fsspecs_loop() -> None:
    """The loop's thread does not survive a fork, and older releases of fsspec would wait on it for ever."""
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
        options = _options_in_chain(url, storage_options)
        self.system, self.path = self.attempt(lambda: url_to_fs(_spelled_in_chain(url), **_web_options(url, options)))

    @contextmanager
    def explained(self, verb: str = "read") -> Iterator[None]:
        try:
            yield
        except (BatchwrightError, MemoryError):
            raise
        except Exception as error:  # Each file system's client has errors of its own.
            raise self.failure(error, verb) from None

    def failure(self, error: Exception, verb: str) -> BatchwrightError:
        if isinstance(error, WrongAnswerError):
            return self._failure(f"{public_name(self.url)} cannot be {verb}: {error.args[0]}. {error.args[1]}")
        cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
        reason = scrubbed(f"{type(cause).__name__}: {cause}", self.url, self._options)
        return self._failure(
            f"{public_name(self.url)} cannot be {verb} ({printable(reason[:400], keep='')}). "
            "Check the URL and storage_options, and try again."
        )

    def attempt(self, action: Callable[[], T], verb: str = "read", *, patient: bool = False) -> T:
        """Run `action`, again after a passing failure, and explain a lasting one."""
        with self.explained(verb):
            return retried(action, patient=patient)

    def each(self, action: Callable[[str], T], names: Iterable[str]) -> list[T]:
        """Map `action` over the names: many at once for an asynchronous client, since others may not be shared."""
        pool = ThreadPoolExecutor(_REQUESTS_AT_ONCE if self.system.async_impl else 1)
        try:
            return list(pool.map(action, names))
        finally:
            pool.shutdown(cancel_futures=True)

    def below(self, name: str) -> str:
        """The path of a file in this folder. The query of a web address, such as a signature, goes with every file."""
        folder, mark, query = self.path.partition("?") if is_web(self.url) else (self.path, "", "")
        return f"{folder.rstrip('/')}/{name}{mark}{query}"

    def info(self, path: str) -> dict[str, Any]:
        """Ask the service about a file, past any cache. This is one try, whose errors are the client's."""
        self.system.invalidate_cache()
        return web_info(self.system, path) if is_web(self.url) else dict(self.system.info(path))

    def details(self, path: str) -> dict[str, Any] | None:
        """Ask about a file or a folder, with retries. Returns None if nothing is there."""
        with self.explained():
            try:
                return retried(partial(self.info if is_web(self.url) else self.system.info, path))
            except FileNotFoundError as error:
                cause = error.__cause__
                if cause and (status_of(cause) not in (None, 404) or is_transient(cause)):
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
            found = {
                name: entry for listing in listings for name, entry in listing.items() if fits(name.rpartition("/")[2])
            }
        return found

    def open(self, path: str, size: int, *, in_order: bool, version: str = "", is_checked: bool = False) -> IO[bytes]:
        """Open a file that must hold `size` bytes, unless that is 0. `in_order` promises to read from the start.

        `version` is the `etag` of a web server's `info`. `is_checked` says that the reader would notice a cut file.
        """
        if is_web(self.url):
            return io.BufferedReader(_WebFile(self, path, size, in_order, version, is_checked), _BUFFER_BYTES)
        return io.BufferedReader(_RemoteFile(self, path, size), _BUFFER_BYTES)

    def serves_ranges(self, size: int) -> bool:
        if not is_web(self.url):
            return "::" not in self.url  # A file in an archive is unpacked from its start.
        ask = partial(WebResponse, self.system, self.path, headers={"Range": f"bytes={size - 1}-{size - 1}"})
        with suppress(BatchwrightError), closing(self.attempt(ask)) as response:
            return bool(response.status == 206 and not response.encoding)
        return False

    def create(self, path: str, content: bytes) -> bool:
        """Write a file unless another job has been first, and return whether it now holds `content`."""
        with self.explained("written to"):
            try:
                retried(partial(self.system.pipe_file, path, content, mode="create"))
                return True
            except Exception as error:
                if is_transient(error):
                    raise
            self.system.invalidate_cache()
            with suppress(FileNotFoundError):
                return bool(retried(partial(self.system.cat_file, path)) == content)
            # Not every service and client knows conditional writes. Any other failure comes again.
            retried(partial(self.system.pipe_file, path, content))
        return True

    def copy(self, source: str, path: str) -> None:
        """Copy a file within the service. Azure only begins a copy, whose target is empty until it is done."""

        def check_done() -> None:
            if (copied := self.info(path)["size"]) != size:
                raise CutShortError(f"{copied:,} of {size:,} bytes were copied")

        size = self.attempt(partial(self.info, source))["size"]
        self.attempt(partial(self.system.cp_file, source, path), "written to")
        self.attempt(check_done, "written to", patient=True)

    def remove(self, path: str) -> None:
        """Remove a file or a folder, file by file, since s3fs's bulk delete passes over a refusal."""

        def delete(file: str) -> None:
            with suppress(FileNotFoundError):
                retried(partial(self.system.rm_file, file))

        with self.explained("tidied"):
            self.system.invalidate_cache()
            found = retried(partial(self.system.find, path, withdirs=True, detail=True))
            self.each(delete, [name for name, entry in found.items() if not is_folder(entry)])
            for folder in sorted((name for name, entry in found.items() if is_folder(entry)), reverse=True):
                with suppress(OSError):  # An object store has none.
                    self.system.rmdir(folder)

    @property
    def _lists_trees(self) -> bool:
        """Whether the file system has a listing of whole trees that is its own, as object stores do."""
        owners = (kind for kind in type(self.system).__mro__ if {"find", "_find"} & vars(kind).keys())
        return not next(owners).__module__.startswith("fsspec.")


class _RemoteFile(io.RawIOBase):
    """A file that goes on where it was after a failure, and ends only at the size that it was given."""

    def __init__(self, remote: Remote, path: str, size: int) -> None:
        self._remote, self._path, self._size = remote, path, size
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
            self._move_body(position)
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
        # Given the size, the hub's client need not ask for it.
        known = {"size": self._size} if self._size and self._remote.url.startswith("hf://") else {}
        self._body = self._remote.system.open(self._path, "rb", block_size=_BLOCK_BYTES, **known)
        if self._position:
            self._move_body(self._position)

    def _move_body(self, position: int) -> None:
        self._body.seek(position)

    def _hang_up(self) -> None:
        body, self._body, self._body_end = self._body, None, None
        if body is not None:
            with suppress(Exception):
                body.close()


class _WebFile(_RemoteFile):
    """A file on the web, all of one version: the server vouches for that, or the start is read again and compared."""

    def __init__(self, remote: Remote, path: str, size: int, in_order: bool, version: str, is_checked: bool) -> None:
        super().__init__(remote, path, size)
        self._in_order, self._version, self._is_checked = in_order, version.partition("\n")[0], is_checked
        self._is_encoded = False
        self._start, self._start_bytes = new_checksum(), 0  # Of what has been read from the start without a gap.

    def _read(self, count: int) -> bytes:
        content = super()._read(count)
        if content and self._position == 0:
            self._body.check_is_no_page(content)
        if self._position == self._start_bytes:
            self._start.update(content)
            self._start_bytes += len(content)
        return content

    def _connect(self) -> None:
        start, headers = self._position, {}
        stop = None if self._in_order or not self._size else min(start + _BLOCK_BYTES, self._size)
        is_vouched = bool(self._version) and not self._version.startswith("W/")
        if (start or stop) and not self._is_encoded and (is_vouched or not self._in_order):
            headers = {"Range": f"bytes={start}-{stop - 1 if stop else ''}"}
            headers |= {"If-Range": self._version} if is_vouched else {}
        self._body = response = WebResponse(self._remote.system, self._path, headers=headers)
        self._check_version(response)
        self._is_encoded = bool(response.encoding)
        if not self._size and not self._is_checked:
            response.check_end_shows()
        if response.status != 206:
            self._pass_over(start)
        elif self._is_encoded or not response.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
            raise ValueError(f"asked for the bytes from {start:,} on, the server sent others")
        else:
            self._body_end = stop

    def _check_version(self, response: WebResponse) -> None:
        self._version = self._version or response.version
        told = response.headers.get("Last-Modified" if self._version.endswith("GMT") else "ETag", self._version)
        if told.removeprefix("W/") != self._version.removeprefix("W/"):
            raise _changed()
        if response.status == 206 and self._size and response.size not in (None, self._size):
            raise _changed()

    def _pass_over(self, count: int) -> None:
        """Skip what was read before, where the server sends the whole file again."""
        passed, left = new_checksum(), count
        while left:
            if not (content := self._body.read(min(left, _BLOCK_BYTES))):
                raise CutShortError(f"it ended before byte {count:,}")
            passed.update(content)
            left -= len(content)
        if count == self._start_bytes and passed.digest() != self._start.digest():
            raise _changed()

    def _move_body(self, position: int) -> None:
        self._hang_up()


def _changed() -> WrongAnswerError:
    return WrongAnswerError("it changed while it was being read", "Run the same command again.")


def is_folder(entry: Mapping[str, Any]) -> bool:
    return bool(entry["type"] == "directory")


def _options_in_chain(url: str, storage_options: Mapping[str, Any]) -> Mapping[str, Any]:
    """Give plain options, such as a bucket's keys, to the last link of `zip://a::s3://b.zip`, and not the first."""
    protocols = [link.partition("://")[0] for link in url.split("::") if "://" in link]
    is_plain = storage_options and storage_options.keys().isdisjoint([*protocols, "target_options"])
    is_chain = url.startswith(("zip://", "tar://")) and len(protocols) > 1
    return {protocols[-1]: storage_options} if is_chain and is_plain else storage_options


def _spelled_in_chain(url: str) -> str:
    """An archive on the web is read by fsspec itself, which is told not to respell its URL."""
    web = _ON_WEB.search(url)
    return url[: web.start(1)] + str(spelled(url[web.start(1) :])) if web and web.start() else url


def _web_options(url: str, storage_options: Mapping[str, Any]) -> dict[str, Any]:
    options = dict(storage_options)
    if (web := _ON_WEB.search(url)) is None:
        return options
    http = dict(options.get(web[1], {}) if web.start() else options)
    session = {"timeout": timeout(), "requote_redirect_url": False, **http.get("client_kwargs", {})}
    # A login goes with each request, and not with the session, so that it can stay behind at a redirect.
    http["headers"] = {**(session.pop("headers", None) or {}), **(http.get("headers") or {})}
    http = {**{name: session.pop(name) for name in session.keys() & {"auth"}}, **http}
    http |= {"client_kwargs": session, "encoded": True}
    return options | {web[1]: http} if web.start() else http


def is_in_repository(url: str) -> bool:
    return _REPOSITORY.match(url) is not None


def file_location(url: str, storage_options: Mapping[str, Any]) -> tuple[str, dict[str, str]]:
    """Where the hub serves a file, and the headers to send there. The hub rations requests; its storage does not."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import EntryNotFoundError
    from huggingface_hub.utils import build_hf_headers

    found, token = _REPOSITORY.match(url), storage_options.get("token")
    assert found
    address = hf_hub_url(
        found["name"],
        url[found.end() :].lstrip("/"),
        repo_type=(found["kind"] or "")[:-2] or None,
        revision=found["revision"],
        endpoint=storage_options.get("endpoint"),
    )
    try:
        # Left alone, the client asks for a description of a file on Xet storage, and then gets no redirect to it.
        location = get_hf_file_metadata(address, token=token, headers={"Accept": "*/*"}).location
    except EntryNotFoundError:
        raise FileNotFoundError("404 Not Found") from None
    is_on_hub = urlsplit(location).netloc == urlsplit(address).netloc
    return location, build_hf_headers(token=token) if is_on_hub else {}


class Commits:
    """Pins `hf://` URLs to a commit, so that what was listed is what is read. It asks once for each revision."""

    def __init__(self) -> None:
        self._known: dict[str, str | None] = {}

    def pinned(self, url: str, storage_options: Mapping[str, Any]) -> str:
        """Put the commit into a URL of the hub. Any other URL stays as it is."""
        found = _REPOSITORY.match(url)
        if found is None:
            return url
        kind = found["kind"] or ""
        if found[0] not in self._known:
            from huggingface_hub import HfApi

            hub = HfApi(endpoint=storage_options.get("endpoint"), token=storage_options.get("token"))
            revision = found["revision"] and unquote(found["revision"])
            ask = partial(hub.repo_info, found["name"], revision=revision, repo_type=kind[:-2] or None)
            self._known[found[0]] = Remote(url, storage_options).attempt(ask).sha
        return f"hf://{kind}{found['name']}@{self._known[found[0]]}{url[found.end() :]}"


class Address:
    """A URL and its `storage_options`, which pickle without their credentials.

    In this process and its forks, a pickle finds them again for as long as the original lives. Elsewhere
    it has only those of the environment, and `lost_credentials` says whether there were others.
    """

    def __init__(self, url: str, storage_options: Mapping[str, Any], lost_credentials: bool = False) -> None:
        self.url, self.storage_options, self.lost_credentials = url, dict(storage_options), lost_credentials
        self._name = secrets.token_hex(8)
        _alive[self._name] = self

    def __repr__(self) -> str:
        return without_secrets(self.url)

    def __reduce__(self) -> tuple[Any, ...]:
        url, options = without_secrets(self.url), _harmless(self.storage_options)
        is_lost = self.lost_credentials or (url, options) != (self.url, self.storage_options)
        return _restore, (self._name, url, options, is_lost)


_alive: WeakValueDictionary[str, Address] = WeakValueDictionary()


def _restore(name: str, url: str, storage_options: Mapping[str, Any], lost_credentials: bool) -> Address:
    return _alive.get(name) or Address(url, storage_options, lost_credentials)


def _harmless(options: Mapping[str, Any]) -> dict[str, Any]:
    kept: dict[str, Any] = {}
    for name, value in options.items():
        if name in _NESTED and isinstance(value, Mapping):
            kept[name] = _harmless(value)
        elif name in _HARMLESS or (name, value) == ("token", "anon"):
            kept[name] = without_secrets(value) if isinstance(value, str) and is_url(value) else value
    return kept
