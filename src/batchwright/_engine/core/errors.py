"""Errors and warnings, checks of arguments, and quoting users' values without their secrets."""

import importlib.util
import numbers
import os
import re
import sys
import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from types import FrameType
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from batchwright._engine.core.hashing import hash_json

_URL = re.compile(r"(?:[A-Za-z][\w+.-]*::)*[A-Za-z][\w+.-]+://")
_SCHEME = re.compile(r"[A-Za-z][\w+.-]+://")
_WEB = re.compile(r"https?://", re.I)
# A password may hold anything, even a slash. A colon that digits follow is a port's.
_USER_AND_PASSWORD = re.compile(r"[^/:@\[]*:(?!\d+[/?])[^@]*(?:@[^/@?]*)*@", re.S)
# On the web a lone user name is a token; elsewhere it may be a container's name.
_WEB_USER = re.compile(r"[^/?]+@")
# Off the web, a question mark is a wildcard unless a parameter follows it.
_PARAMETER = re.compile(r"\?(?=[^/?]*=)")
_SIGNATURE = re.compile(r"(sig|signature|x-amz-signature|x-goog-signature)=", re.I)
_SIGNER = re.compile(r"(x-amz-[\w-]+|x-goog-[\w-]+|awsaccesskeyid|key-pair-id|signature|sig)=", re.I)
# Only beside a signature do these say how long it holds. Alone, `st=CA` may pick a state's file.
_VALIDITY = re.compile(r"(se|st|expires|policy)=", re.I)
_URL_IN_TEXT = re.compile(r"[A-Za-z][\w+.-]+://\S+")
_PUBLIC_OPTIONS = {"endpoint_url", "region_name", "host", "account_name", "project", "profile"}
_SHORTEST_SECRET = 4
# `Path` turns a URL's two slashes into one.
_URL_AS_PATH = re.compile(r"\A((?:[A-Za-z][\w+.-]*::)*[A-Za-z][\w+.-]+):/(?!/)")


class BatchwrightError(Exception):
    """Base of the engine's own errors. The message names the place, the value and the fix."""

    def __str__(self) -> str:
        return printable(super().__str__())


class ArgumentError(BatchwrightError, ValueError):
    """An argument that cannot work."""


class InputError(BatchwrightError):
    """An input file or record that cannot be read."""


class StoreError(BatchwrightError):
    """A store that is missing, unfinished or damaged, or an output folder that cannot be used."""


class BatchIndexError(BatchwrightError, IndexError):
    """A document or batch number outside the data."""


class MissingExtraError(BatchwrightError, ImportError):
    """An optional dependency that is not installed."""


class BatchwrightWarning(UserWarning):
    """Data was dropped, cut or repaired, or a setting deserves a second look."""


def warn(message: str) -> None:
    """Issue a warning that points at the user's own line."""
    warnings.warn(printable(message), BatchwrightWarning, stacklevel=caller()[1])


def caller() -> tuple[str, int]:
    """The module that called into this package, and its stack level as seen from the function that asks."""
    level = 0
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] == "batchwright":
        frame, level = frame.f_back, level + 1
    return frame.f_globals.get("__name__", "") if frame else "", level


def brief(value: object, limit: int = 80) -> str:
    """Quote a user's value for a message: escaped, so that it stays text, short, and without a URL's secrets."""
    value = _masked(value, limit)
    try:
        shown = repr(value[: limit + 1] if isinstance(value, str | bytes) else value)
    except RecursionError:
        shown = f"a {type(value).__name__} that is nested too deeply"
    return shown if len(shown) <= limit else shown[: limit - 3] + "..."


def as_url(value: object) -> str | None:
    """The URL that a string is, or that a `Path` was made from."""
    text = _URL_AS_PATH.sub(r"\1://", str(value)) if isinstance(value, PurePath) else value
    return text if isinstance(text, str) and is_url(text) else None


def _masked(value: object, limit: int, depth: int = 2) -> object:
    if depth and type(value) in (list, tuple) and isinstance(value, list | tuple):
        return type(value)(_masked(item, limit, depth - 1) for item in value[: limit + 1])
    if depth and type(value) is dict:
        return {key: _masked(item, limit, depth - 1) for key, item in value.items()}
    return without_secrets(url) if (url := as_url(value)) else value


def printable(text: str, keep: str = "\n\t") -> str:
    """Spell out escape codes and other characters that a terminal would obey or hide."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else c.encode("unicode_escape").decode() for c in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise ArgumentError(f"{name} is {brief(value)}; use one of {', '.join(map(repr, choices))}.")


def check_integer(name: str, value: object, minimum: int | None = 1, maximum: int | None = None) -> int:
    """Return `value` as a Python int, so that NumPy's integers never reach JSON. Whole floats, such as 1e9, will do."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ArgumentError(f"{name} is {brief(value)}; use a whole number.")
    number = int(value)
    if minimum is not None and number < minimum:
        raise ArgumentError(f"{name} is {number}; use {minimum} or more.")
    if maximum is not None and number > maximum:
        raise ArgumentError(f"{name} is {number}; use {maximum} or less.")
    return number


def require(feature: str, extra: str, *modules: str) -> None:
    """Raise, with the install command, unless the top-level `modules` are installed."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise MissingExtraError(f"{feature} needs {module}. Install it with: pip install 'batchwright[{extra}]'")


# URLs are taken apart to keep their credentials out of names and messages, which end up in stores and logs.


@dataclass(frozen=True, slots=True)
class _Link:
    """One link of a chain such as `zip://a.txt::https://user:password@host/b.zip?query`."""

    scheme: str
    login: str
    place: str
    query: str


def is_url(location: str) -> bool:
    return ":" in location and _URL.match(location) is not None


def is_web(location: str) -> bool:
    return _WEB.match(location) is not None


def without_secrets(url: str) -> str:
    """The URL without its logins and queries."""
    return "::".join(link.scheme + link.place for link in _links(url))


def public_name(location: str) -> str:
    """A name that is safe to save and print. A hash stands for a query, and stays when a URL is signed anew."""
    if not is_url(location):
        return os.fsencode(location).decode(errors="backslashreplace")
    return "::".join(link.scheme + link.place + _stand_in(link.query) for link in _links(location))


def scrubbed(message: str, url: str, storage_options: Mapping[str, Any]) -> str:
    """A file system's message about `url`, with every credential masked."""
    message = message.replace(url, without_secrets(url))
    secrets = [*_secrets_in_url(url), *_secrets_in_options(storage_options)]
    spellings = {spell(secret) for secret in secrets for spell in (str, unquote, quote, quote_plus)}
    for secret in sorted(spellings, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            message = message.replace(secret, "***")
    # A redirect leads to a URL with a signature of its own.
    return _URL_IN_TEXT.sub(lambda found: without_secrets(found[0]), message)


def _links(url: str) -> Iterator[_Link]:
    rest = url
    while rest:
        scheme = found[0] if (found := _SCHEME.match(rest)) else ""
        on_web = is_web(scheme)
        # A chain ends on the web, where "::" may be part of an address or a query.
        text, rest = (rest, "") if on_web else rest.partition("::")[::2]
        text = text.removeprefix(scheme)
        login = scheme and (_USER_AND_PASSWORD.match(text) or (on_web and _WEB_USER.match(text)))
        place, query = text[login.end() :] if login else text, ""
        if on_web:
            place, _, query = place.partition("?")
        elif scheme and (mark := _PARAMETER.search(place)):
            place, query = place[: mark.start()], place[mark.end() :]
        yield _Link(scheme, login[0].removesuffix("@") if login else "", place, query)


def _stand_in(query: str) -> str:
    pairs = query.split("&") if query else []
    is_signed = any(map(_SIGNATURE.match, pairs))
    kept = [pair for pair in pairs if not _SIGNER.match(pair) and not (is_signed and _VALIDITY.match(pair))]
    return f"?{hash_json(kept)[:8]}" if kept else ""


def _secrets_in_url(url: str) -> Iterator[str]:
    for link in _links(url):
        password = link.login.split(":", 1)[-1]
        values = [pair.split("=", 1)[-1] for pair in link.query.split("&")]
        for secret in (password, *values):
            # A client may cut a URL at any of these, or spell them in its own way.
            yield from (secret, *re.split(r"""[/?#@'"\s]""", secret))


def _secrets_in_options(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield from (value, *value.split()[1:])  # "Bearer <token>"
    elif isinstance(value, Mapping):
        yield from _secrets_in_options([item for name, item in value.items() if name not in _PUBLIC_OPTIONS])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets_in_options(item)
