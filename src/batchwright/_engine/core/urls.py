"""Taking URLs apart, to keep their credentials out of names and messages, which end up in stores and logs."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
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
