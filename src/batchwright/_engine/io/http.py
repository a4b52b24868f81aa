"""Requests to remote services: the one policy for retrying them, and plain HTTP.

fsspec's own HTTP requests respell signed URLs, and take any 2xx, page or version for the file.
"""

import errno
import gzip
import io
import os
import random
import re
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote, urljoin, urlsplit, urlunsplit

from batchwright._engine.core.errors import ArgumentError, brief
from batchwright._engine.core.hashing import hash_json

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE, _LONGEST_ASKED_PAUSE = 0.25, 15.0, 3600.0
# About 12 seconds, which is enough for a mistyped address; and about 10 minutes, for a run that is under way.
_RETRIES, _PATIENT_RETRIES = 6, 60
_LASTING_SERVER_ERRORS = {501, 505, 511, 525, 526}  # Not implemented, a login for the network, a bad certificate.
# s3fs gives EBUSY for a 503, and EREMOTEIO (121) for a 500.
_TRANSIENT_ERRNOS = {errno.EBUSY, errno.EIO, errno.ETIMEDOUT, errno.ECONNRESET, errno.EPIPE, 121}
# Each client has error classes of its own, and importing them all would be slow.
_TRANSIENT_KINDS = re.compile(
    r"Timeout|Connect|Disconnected|Payload|IncompleteRead|ProtocolError|NetworkError|Service(Request|Response)|CutShort"
)
_LASTING_KINDS = re.compile(r"SSL|Certificate")

CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+|\*)")
_REDIRECTS, _MOST_REDIRECTS = (301, 302, 303, 307, 308), 10
_HTML = re.compile(rb"(?:\xef\xbb\xbf)?\s*(?:<[!?][^>]*>\s*)*?<(?:!doctype\s+html|html|head|body)[\s>]", re.I)
_DOWNLOAD = "Download the file yourself, check it, and give its path."


class CutShortError(Exception):
    """A body that ended before the size that its server gave."""


class StatusError(Exception):
    def __init__(self, response: Any) -> None:
        self.status, self.headers = response.status, response.headers
        asked = f", Retry-After: {self.headers['Retry-After']}" if "Retry-After" in self.headers else ""
        super().__init__(f"{response.status} {response.reason or ''}".strip() + asked)


class WrongAnswerError(Exception):
    """An answer that is not the file, or cannot be shown to be. The arguments are the reason and the step to take."""


def retried(action: Callable[[], T], *, patient: bool = False) -> T:
    """Run `action` until it succeeds, fails for good, or has failed too often."""
    limit, retries = retry_limit(patient), 0
    while True:
        try:
            return action()
        except Exception as error:
            if retries >= limit or (pause := pause_after(error, retries)) is None:
                raise
        retries += 1
        time.sleep(pause)


def retry_limit(patient: bool) -> int:
    return int(_setting("BATCHWRIGHT_RETRIES", _PATIENT_RETRIES if patient else _RETRIES))


def pause_after(error: Exception, retries: int) -> float | None:
    """The seconds to wait before another try, or None if there is no point in one."""
    if not is_transient(error) or (asked := _asked_pause(error)) > _LONGEST_ASKED_PAUSE:
        return None
    # The jitter keeps many workers from coming back at once. It is not drawn from the user's generator.
    return asked + min(_FIRST_PAUSE * 2.0 ** min(retries, 32), _LONGEST_PAUSE) * random.SystemRandom().uniform(0.5, 1)


def is_transient(error: BaseException) -> bool:
    if (status := status_of(error)) is not None:
        return status in (408, 429) or (status >= 500 and status not in _LASTING_SERVER_ERRORS)
    kinds = " ".join(kind.__name__ for kind in type(error).__mro__)
    if _LASTING_KINDS.search(kinds):
        return False
    if _TRANSIENT_KINDS.search(kinds) or getattr(error, "errno", None) in _TRANSIENT_ERRNOS:
        return True
    # A file system may report any failure as a missing file, with the real one as its cause.
    return error.__cause__ is not None and is_transient(error.__cause__)


def status_of(error: BaseException) -> int | None:
    """The HTTP status of a failure, wherever aiohttp, gcsfs, Azure's client or the hub's keep it."""
    if isinstance(error, PermissionError) or (type(error) is OSError and str(error).startswith("Forbidden")):
        return 403
    places = (
        (error, "status"),
        (error, "status_code"),
        (getattr(error, "response", None), "status_code"),
        (error, "code"),
    )
    statuses = (str(getattr(owner, name, "")) for owner, name in places)
    return next((int(status) for status in statuses if re.fullmatch(r"[2-5]\d\d", status)), None)


def _asked_pause(error: BaseException | None) -> float:
    """The wait that a server asked for: `Retry-After` holds seconds or a date, and the hub's `RateLimit` a renewal."""
    while error is not None:
        headers = getattr(error, "headers", None) or getattr(getattr(error, "response", None), "headers", None) or {}
        asked = str(headers.get("Retry-After") or "").strip()
        if re.fullmatch(r"\d+(\.\d+)?", asked):
            return float(asked)
        with suppress(ValueError):
            return max(parsedate_to_datetime(asked).timestamp() - time.time(), 0)
        if renewal := re.search(r";\s*r=0\s*;\s*t=(\d+)", str(headers.get("RateLimit"))):
            return float(renewal[1])
        error = error.__cause__
    return 0


def timeout() -> Any:
    """aiohttp's limit on a server's silence. Its default limits a whole download, however steady that is."""
    from aiohttp import ClientTimeout

    return ClientTimeout(total=None, sock_connect=silence_seconds(), sock_read=silence_seconds())


def silence_seconds() -> float:
    """How long a web server may send nothing."""
    return _setting("BATCHWRIGHT_TIMEOUT", 60)


def _setting(name: str, default: float) -> float:
    given = os.environ.get(name) or str(default)
    if not re.fullmatch(r"\d+(\.\d+)?", given):
        raise ArgumentError(f"{name} is {brief(given)} in the environment; set it to a number such as {default}.")
    return float(given)


@dataclass(frozen=True, slots=True, repr=False)
class Link:
    """An address at which plain HTTP requests read a file. `options` are aiohttp's, for one request."""

    url: Any
    headers: Mapping[str, str] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    may_expire: bool = False

    @classmethod
    def on_web(cls, url: str, system: Any) -> "Link":
        """The link to a URL, with the options of fsspec's HTTP file system."""
        options = dict(system.kwargs)
        return cls(spelled(url), options.pop("headers", None) or {}, options)

    def redirected(self, location: str) -> "Link":
        """The link that a redirect leads to. A login stays with its own server."""
        url, options = spelled(urljoin(str(self.url), location)), dict(self.options)
        options.pop("params", None)
        if url.origin() == self.url.origin():
            url = spelled(f"{url.scheme}://{self.url.raw_authority}{url.raw_path_qs}")
            return replace(self, url=url, options=options, may_expire=True)
        headers = {
            name: value for name, value in self.headers.items() if name.lower() not in ("authorization", "cookie")
        }
        return Link(url, headers, {name: options[name] for name in options.keys() - {"auth", "cookies"}}, True)


def spelled(url: str) -> Any:
    """The URL as it was given, which a signature needs, with only what HTTP forbids escaped."""
    from yarl import URL

    parts = urlsplit(url)
    path, query = (
        quote(re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", part), safe="%/?:@!$&'()*+,;=[]", errors="surrogateescape")
        for part in (parts.path, parts.query)
    )
    return URL(urlunsplit((parts.scheme, URL(url).raw_authority, path, query, "")), encoded=True)


async def request(
    session: Any, link: Link, method: str, headers: Mapping[str, str], **options: Any
) -> tuple[Any, Link]:
    """Follow redirects to a response of 200 or 206, and return it with its link. 404 raises `FileNotFoundError`."""
    asked, headers = link, {"Accept-Encoding": "identity", **headers}
    for _ in range(_MOST_REDIRECTS):
        given = {**link.options, **options, "allow_redirects": False, "headers": {**link.headers, **headers}}
        response = await session.request(method, link.url, **given)
        if response.status not in _REDIRECTS or "Location" not in response.headers:
            break
        response.release()
        link = link.redirected(response.headers["Location"])
    if response.status not in (200, 206):
        response.release()
        raise FileNotFoundError("404 Not Found") if response.status == 404 else StatusError(response)
    if response.content_type == "text/html" and link.url.suffix != asked.url.suffix:
        response.close()
        raise _web_page()
    return response, link


class WebResponse:
    """A response that is read without `await`, through the session of fsspec's HTTP file system."""

    def __init__(self, system: Any, url: str, method: str = "GET", headers: Mapping[str, str] | None = None) -> None:
        from fsspec.asyn import sync

        self._loop, self._wait, self._asked = system.loop, partial(sync, system.loop), Link.on_web(url, system)
        session = self._wait(system.set_session)
        # aiohttp would unpack a body that was cut short without a word.
        self._response, link = self._wait(request, session, self._asked, method, headers or {}, auto_decompress=False)
        self.status, self.headers = self._response.status, self._response.headers
        self.target: str | None = None if link.url.path == self._asked.url.path else link.url.path
        self.encoding = self.headers.get("Content-Encoding", "").lower().removeprefix("x-").removeprefix("identity")
        self._unpacked: gzip.GzipFile | None = None
        if self.encoding == "gzip":
            self._unpacked = gzip.GzipFile(fileobj=io.BufferedReader(_Packed(self)))

    @property
    def version(self) -> str:
        return str(self.headers.get("ETag") or self.headers.get("Last-Modified") or "")

    @property
    def size(self) -> int | None:
        """The size of the whole file, if the server told it."""
        if self.status == 206:
            told = CONTENT_RANGE.fullmatch(self.headers.get("Content-Range", ""))
            return int(told[3]) if told and told[3] != "*" and not self.encoding else None
        return None if self.encoding else self._response.content_length

    def check_end_shows(self) -> None:
        """Raise if a body that was cut short would look like a whole one."""
        is_chunked = "chunked" in self.headers.get("Transfer-Encoding", "").lower()
        if not (is_chunked or self._unpacked or "Content-Length" in self.headers):
            raise WrongAnswerError("its server tells no length, so a download that ends early would pass", _DOWNLOAD)

    def check_is_no_page(self, start: bytes) -> None:
        """Raise if a file's first bytes are a web page's. Many servers call any text HTML, so that proves nothing."""
        kind = self._response.content_type
        is_page = (
            start.lstrip().startswith(b"<") if kind == "text/html" else kind != "text/plain" and _HTML.match(start)
        )
        if is_page and not self._asked.url.path.lower().endswith((".html", ".htm")):
            raise _web_page()

    def read(self, count: int) -> bytes:
        if self._unpacked is not None:
            try:
                return self._unpacked.read1(count)
            except EOFError:
                raise CutShortError("its compressed body ended early") from None
        if self.encoding:
            raise WrongAnswerError(f"its server sends it encoded as {self.encoding!r}, unasked", _DOWNLOAD)
        return self.read_raw(count)

    def read_raw(self, count: int) -> bytes:
        return bytes(self._wait(self._response.content.read, count))

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._response.close)


class _Packed(io.RawIOBase):
    """A response's body as it was sent."""

    def __init__(self, response: WebResponse) -> None:
        self._response = response

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = self._response.read_raw(len(buffer))
        buffer[: len(content)] = content
        return len(content)


def web_info(system: Any, url: str) -> dict[str, Any]:
    """Describe a file as fsspec's `info` does. The `etag` also changes when a redirect comes to lead elsewhere."""

    def ask(method: str, headers: Mapping[str, str] | None = None) -> WebResponse:
        with closing(WebResponse(system, url, method, headers)) as response:
            return response

    try:
        method, response = "HEAD", ask("HEAD")
    except Exception as error:
        if status_of(error) in (429, 503) or (status_of(error) is None and isinstance(error, TimeoutError)):
            raise
        method, response = "GET", ask("GET")  # A URL is signed for one method.
    size, version = response.size, response.version
    if size is None and not response.encoding:
        try:
            size = ask("GET", {"Range": "bytes=0-0"}).size
        except StatusError as error:
            if is_transient(error):
                raise
    # A target that differs each time is a ticket, and names no file.
    if version and response.target and ask(method).target == response.target:
        version += f"\n{hash_json(response.target)[:16]}"
    return {"name": url, "type": "file", "size": size, "etag": version}


def _web_page() -> WrongAnswerError:
    return WrongAnswerError(
        "its server sent a web page, such as one for signing in, in place of the file",
        "Give the file's direct URL, with any login as headers in storage_options.",
    )
