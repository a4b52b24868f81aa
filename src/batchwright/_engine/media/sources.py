"""From a cell to the bytes of its picture or clip, and the limits on where a record may point.

Faults are raised as a ValueError whose text follows the name of the picture or clip.
"""

import base64
import binascii
import os
import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, unquote_to_bytes

from batchwright._engine.core.errors import InputError, as_url, brief, is_url, is_web, without_secrets
from batchwright._engine.io.http import retried, silence_seconds
from batchwright._engine.io.remote import Remote
from batchwright._engine.media.decode import encode_audio, encode_image

# Where an object holds its content, or else its place: in datasets' columns and in the makers' messages.
_INNER_KEYS = (
    "bytes", "base64", "data", "image", "image_url", "source", "inlineData", "inline_data", "fileData", "file_data",
    "path", "url", "fileUri", "file_uri", "src",
)  # fmt: skip
_BASE64_IMAGE = re.compile(r"/9j/[\w+/]{64}|iVBORw0KGgo|R0lGOD[dl]h|UklGR[\w+/]{64}")
_REMOTE_FOLDERS = 16


@dataclass(frozen=True)
class Medium:
    """A picture or clip that is in the store. `size` is a picture's height and width."""

    key: str
    size: tuple[int, ...]


Load = Callable[[Any], Medium]


def pretend_to_load(cell: Any) -> Medium:
    """Stand in for loading while a schema is tried on the first records, so that no file is read."""
    return Medium("0", (64, 64))


def content_or_place(cell: Any) -> bytes | str:
    """The bytes that a cell holds, or the path or URL that it names."""
    if isinstance(cell, Mapping):
        if cell.get("array") is not None:
            return encode_audio(cell["array"], cell.get("sampling_rate"))
        key = inner_key(cell)
        if key in ("bytes", "base64", "data") and isinstance(text := cell[key], str) and not text.startswith("data:"):
            return _from_base64(text)
        return content_or_place(cell[key] if key else None)
    if isinstance(cell, bytes | bytearray | memoryview):
        return bytes(cell)
    if hasattr(cell, "getexif"):
        return encode_image(cell)
    if not isinstance(cell, str | os.PathLike) or not (text := (as_url(cell) or str(cell)).strip()):
        raise ValueError("is missing" if cell is None or isinstance(cell, str) else "is no path, URL or file's bytes")
    if text.startswith("data:"):
        header, _, data = text.partition(",")
        return _from_base64(unquote(data)) if header.endswith(";base64") else unquote_to_bytes(data)
    return _from_base64(text) if _BASE64_IMAGE.match(text) else text


def inner_key(cell: Mapping[Any, Any]) -> str | None:
    return next((key for key in _INNER_KEYS if cell.get(key) is not None), None)


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()).rstrip("=") + "==", b"-_")
    except (binascii.Error, ValueError):
        raise ValueError("is damaged base64") from None


class Sources:
    """Reads what records name. Beyond their own file's folder they reach only `roots`: folders, and starts of URLs."""

    def __init__(self, roots: Sequence[str], storage_options: Mapping[str, Any], max_bytes: int) -> None:
        self._folders = [os.path.realpath(Path(root).expanduser()) for root in roots if not is_url(root)]
        self._prefixes = tuple(root if root.endswith("/") else f"{root}/" for root in roots if is_url(root))
        self._remote = lru_cache(_REMOTE_FOLDERS)(lambda url: Remote(url, storage_options))
        self._max_bytes = max_bytes

    def locate(self, place: str, folder: str | None) -> str:
        """Resolve a place to a real path or a URL. `folder` is the data's, or None for a program's own records."""
        if place.startswith("file://"):
            place = unquote(place.removeprefix("file://"))
        if is_url(place):
            return self._allowed_url(place)
        if "\0" in place:
            raise ValueError("is no path")
        if "\\" in place and not os.path.lexists(Path(folder or "", place)):  # It was written on Windows.
            place = place.replace("\\", "/")
        is_remote = folder is not None and is_url(folder)
        if folder and is_remote and not place.startswith("/"):
            return self._beside_url(place, folder)
        folders = self._folders if is_remote else [os.path.realpath(folder or "."), *self._folders]
        place = place if folder else os.path.expanduser(place)  # noqa: PTH111 (this one never raises)
        paths = [os.path.realpath(Path(base, place)) for base in folders]
        allowed = [path for path in paths if folder is None or any(map(Path(path).is_relative_to, folders))]
        if not allowed:
            root = Path(paths[0] if paths else place).parent
            raise ValueError(f"lies outside the data's folder. To allow that, give media_roots={[str(root)]}")
        return next(filter(os.path.lexists, allowed), allowed[0])

    def read(self, location: str) -> bytes:
        try:
            if is_web(location):
                content = retried(lambda: self._download(location))
            elif is_url(location):
                content = self._read_remote(location)
            elif Path(location).exists() and not Path(location).is_file():
                raise ValueError("is no regular file")
            else:
                with Path(location).open("rb") as file:
                    content = file.read(min(os.fstat(file.fileno()).st_size, self._max_bytes) + 1)
        except FileNotFoundError:
            raise ValueError(
                f"is missing: there is no {brief(location, 300)}. Name the folder that its path starts from in "
                "media_roots"
            ) from None
        except (OSError, InputError) as error:
            raise ValueError(f"cannot be read ({getattr(error, 'strerror', None) or error})") from None
        if len(content) > self._max_bytes:
            raise ValueError(f"is larger than max_record_bytes ({self._max_bytes:,})")
        return content

    def _beside_url(self, place: str, folder: str) -> str:
        """Resolve a relative path in data at a URL. All of an archive counts as the data's folder."""
        start, chained, archive = folder.partition("::")
        scheme, mark, path = start.partition("://")
        joined = posixpath.normpath(path + (quote(place) if is_web(start) else place))
        if "::" in place or (chained and joined.startswith("../")):
            raise ValueError("leads out of the data's archive or service. Put the file beside the data")
        url = f"{scheme}{mark}{joined}{chained}{archive}"
        return url if chained or url.startswith(start) else self._allowed_url(url)

    def _allowed_url(self, url: str) -> str:
        is_plain = "::" not in url.rpartition("]")[2] and ".." not in re.split(r"[/\\]", unquote(url).partition("?")[0])
        if is_plain and url.startswith(self._prefixes):
            return url
        if not is_plain:
            raise ValueError("is a URL that holds '..' or '::', so there is no telling where it leads")
        root = "/".join(without_secrets(url).split("/")[:3]) + "/"
        raise ValueError(f"needs a request to {brief(root)}. To allow that, give media_roots={[root]}")

    def _read_remote(self, url: str) -> bytes:
        start, chained, archive = url.partition("::")
        folder, _, name = start.rpartition("/")
        remote = self._remote(f"{folder}/{chained}{archive}")

        def read() -> bytes:
            with remote.system.open(remote.below(name).removeprefix("" if remote.path else "/"), "rb") as file:
                return bytes(file.read(self._max_bytes + 1))

        return remote.attempt(read)

    def _download(self, url: str) -> bytes:
        """Fetch a web address. A redirect must stay in the folder of that URL, or lead to one of the roots."""
        from http.client import HTTPException
        from urllib.request import HTTPRedirectHandler, build_opener

        allowed_url, folder = self._allowed_url, url.partition("?")[0].rpartition("/")[0] + "/"

        class Redirects(HTTPRedirectHandler):
            def redirect_request(self, *args: Any) -> Any:
                if not args[-1].startswith(folder) or ".." in unquote(args[-1]):
                    allowed_url(args[-1])
                return super().redirect_request(*args)

        try:
            with build_opener(Redirects).open(quote(url, "%/:=&?~#+!$,;'@()*[]"), timeout=silence_seconds()) as answer:
                return bytes(answer.read(self._max_bytes + 1))
        except HTTPException as error:
            raise OSError(type(error).__name__) from error


def folder_of(location: str, levels: int = 1) -> str:
    """The folder of a path or URL, with a slash at its end. A web address loses its query."""
    start, chained, archive = location.partition("::") if is_url(location) else (location, "", "")
    scheme, mark, path = (start.partition("?")[0] if is_web(start) else start).rpartition("://")
    return f"{scheme}{mark}{''.join(f'{name}/' for name in path.split('/')[:-levels])}{chained}{archive}"
