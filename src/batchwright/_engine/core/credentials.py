"""Keeping the credentials of URLs out of names and messages, which end up in stores and logs."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from batchwright._engine.core.errors import printable
from batchwright._engine.core.hashing import hash_json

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


def scrubbed(message: str, url: str, storage_options: Mapping[str, Any]) -> str:
    """A file system's message about `url`, with every credential masked."""
    logins = [login.rstrip("@").split(":", 1)[-1] for login in _LOGIN.findall(url)]
    logins += [piece for login in logins for piece in login.split("/")]  # A file system may cut a URL there.
    values = [pair.partition("=")[2] for query in _QUERY.findall(url) for pair in query.split("&")]
    secrets = {form for text in (*logins, *values, *_secrets(storage_options)) for form in (text, unquote(text))}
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
