"""Local paths and fsspec URLs: opening them, and naming them without their credentials."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

from batchwright._engine.core.errors import BatchwrightError, InputError, printable
from batchwright._engine.core.hashing import hash_json
from batchwright._engine.readers.model import ReadOptions, Source

_URL = re.compile(r"(?:[A-Za-z][\w+.-]*::)*[A-Za-z][\w+.-]+://")
# A password may hold a slash. Over HTTP a lone user name is a token; elsewhere it may be a container's name.
_LOGIN = re.compile(
    r"(?<=://)[^/:@\s]*:(?!\d+/|:)(?:[^@\s:][^@\s]*)?(?:@[^/@\s]*)*@|(?:(?<=http://)|(?<=https://))[^/@\s]+@"
)
_QUERY = re.compile(r"\?((?:(?!::)[^\s'\"?/])*=(?:(?!::)[^\s'\"])*)")
_SIGNING = re.compile(
    r"(x-amz-[\w-]+|x-goog-[\w-]+|awsaccesskeyid|key-pair-id|signature|sig|se|st|expires|policy)=", re.I
)
_PUBLIC_OPTIONS = {"endpoint_url", "region_name", "host", "account_name", "project", "profile"}


def is_url(location: str) -> bool:
    return _URL.match(location) is not None


def is_http(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def without_query(url: str) -> str:
    return _QUERY.sub("", url)


def public_name(location: str) -> str:
    """A name that is safe to save and print. A hash stands for a query, and stays when a URL is signed anew."""
    if not is_url(location):
        return os.fsencode(location).decode(errors="backslashreplace")

    def stand_in(query: re.Match[str]) -> str:
        kept = [pair for pair in query[1].split("&") if not _SIGNING.match(pair)]
        return f"?{hash_json(kept)[:8]}" if kept else ""

    return _QUERY.sub(stand_in, _LOGIN.sub("", location))


def file_system(url: str, options: ReadOptions) -> tuple[Any, str]:
    """The URL's file system, and its path in there."""
    import fsspec

    system, path = fsspec.core.url_to_fs(url, **options.storage_options)
    return system, path


@contextmanager
def explained(location: str, options: ReadOptions) -> Iterator[None]:
    """Turn a file system's failure into an error that names the file and holds no credentials."""
    try:
        yield
    except (BatchwrightError, MemoryError):
        raise
    except Exception as error:
        if is_url(location):  # Every file system has errors of its own.
            cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
            reason = _scrubbed(f"{type(cause).__name__}: {cause}", location, options)
            fix = "Check the URL and storage_options"
        elif isinstance(error, OSError):
            reason, fix = error.strerror or str(error), "Check the file and its permissions"
        else:
            raise
        raise InputError(f"{public_name(location)} cannot be read ({reason}). {fix}.") from None


@contextmanager
def open_file(source: Source, options: ReadOptions, *, seekable: bool = True) -> Iterator[IO[bytes]]:
    """The file's bytes as they are stored."""
    location = source.location
    with explained(location, options):
        if is_url(location):
            system, path = file_system(location, options)
            # Not every web server serves ranges, and object stores would fetch 50 MB for a look at the start.
            file = system.open(path, "rb", block_size=0 if is_http(location) and not seekable else 1 << 22)
        else:
            file = Path(location).open("rb")  # noqa: SIM115
        with file:
            yield file


def _scrubbed(message: str, url: str, options: ReadOptions) -> str:
    logins = [login.rstrip("@").split(":", 1)[-1] for login in _LOGIN.findall(url)]
    logins += [piece for login in logins for piece in login.split("/")]  # A file system may cut a URL there.
    values = [pair.partition("=")[2] for query in _QUERY.findall(url) for pair in query.split("&")]
    secrets = {
        form for text in (*logins, *values, *_secrets(options.storage_options)) for form in (text, unquote(text))
    }
    message = _QUERY.sub("", _LOGIN.sub("", message))
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) > 3:
            message = message.replace(secret, "***")
    return printable(message[:400], keep="")


def _secrets(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield from (value, *value.split()[1:])  # "Bearer <token>"
    elif isinstance(value, Mapping):
        yield from _secrets([item for name, item in value.items() if name not in _PUBLIC_OPTIONS])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets(item)
