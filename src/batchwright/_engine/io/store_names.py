"""The names in a store's folder. Readers need them too, to keep stores out of their inputs."""

import re
import secrets
from typing import Annotated

from msgspec import Meta, Struct

from batchwright._engine.core.documents import Count
from batchwright._engine.io.files import TEMPORARY_SUFFIX
from batchwright._engine.io.locks import HELD_SUFFIX

MANIFEST = "manifest.json"
BUILD_PREFIX = "build-"
BUILD_NAME = re.compile(rf"{BUILD_PREFIX}[0-9a-f]{{16}}")
LOCK = ".batchwright.lock"

# One path component that does not start with a dot: a list of files cannot name one outside its folder.
_NAME = r"\A[A-Za-z0-9][A-Za-z0-9_.-]{0,191}\Z"
Name = Annotated[str, Meta(pattern=_NAME)]


class FileEntry(Struct, frozen=True):
    size: Count
    checksum: str


def is_name(text: str) -> bool:
    return re.match(_NAME, text) is not None


def new_build_name() -> str:
    return f"{BUILD_PREFIX}{secrets.token_hex(8)}"


def is_by_product(name: str) -> bool:
    """Whether an entry of a folder is one that writing a store leaves there, or that the system puts anywhere."""
    is_temporary = name.startswith(f".{MANIFEST}.") and name.endswith(TEMPORARY_SUFFIX)
    return (
        is_temporary
        or name in (LOCK, LOCK + HELD_SUFFIX, ".DS_Store", "lost+found")
        or bool(BUILD_NAME.fullmatch(name))
    )
