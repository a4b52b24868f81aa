"""Telling a store's folder, ours or another tool's, by the names in it."""

import re
import secrets
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from batchwright._engine.core.documents import Natural
from batchwright._engine.core.errors import InputError, public_name
from batchwright._engine.core.hashing import checksum_file, new_checksum
from batchwright._engine.io.files import HELD_SUFFIX, TEMPORARY_SUFFIX

# Readers need these names too, to keep stores out of their inputs.
MANIFEST = "manifest.json"
BUILD_PREFIX = "build-"
BUILD_NAME = re.compile(rf"{BUILD_PREFIX}[0-9a-f]{{16}}")
LOCK = ".batchwright.lock"

# One path component that does not start with a dot: a list of files cannot name one outside its folder.
_NAME = r"\A[A-Za-z0-9][A-Za-z0-9_.-]{0,191}\Z"
Name = Annotated[str, Meta(pattern=_NAME)]

# Folders that hold the log of a table's commits.
TABLE_LOGS = ("_delta_log", ".hoodie")
# Iceberg keeps its log beside the folder "data".
ICEBERG_LOG = "metadata/*.metadata.json"

_STALE = "whose data files also hold deleted and uncommitted rows"
# What it is, and the step, by the end of the path that gives it away.
_LAYOUTS = {
    "_delta_log": f"a Delta table, {_STALE}. Give prepare deltalake.DeltaTable(path).to_pyarrow_dataset()",
    r"\.hoodie": f"a Hudi table, {_STALE}. Export its current rows to Parquet, and prepare those",
    r"metadata/[^/]+\.metadata\.json": f"an Iceberg table, {_STALE}. Give prepare pyiceberg's table.scan().to_arrow()",
    r"chunk-\d+-\d+(?:\.\w+)?\.bin": "a LitData dataset, whose chunks have headers among their data. Give prepare "
    "the records that litdata.StreamingDataset reads from it",
    r"shard\.\d+\.(?:mds|\w+\.meta)(?:\.\w+)?": "a dataset of MDS shards, from MosaicML Streaming. Give prepare "
    "the records that streaming.StreamingDataset reads from it",
}
_MARK = re.compile("/(?:" + "|".join(f"({mark})" for mark in _LAYOUTS) + r")(?=\Z|::)")


class FileEntry(Struct, frozen=True):
    """What a manifest or an index says of a file."""

    size: Natural
    checksum: str

    @classmethod
    def of(cls, content: bytes) -> "FileEntry":
        checksum = new_checksum()
        checksum.update(content)
        return cls(len(content), checksum.hexdigest())

    @classmethod
    def of_file(cls, path: Path) -> "FileEntry":
        return cls(path.stat().st_size, checksum_file(path))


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


def refuse_foreign_layout(locations: Collection[str]) -> None:
    """Raise if these whole paths show a folder that only its writer can read: file by file, it gives wrong data."""
    for location in locations:
        if not (mark := _MARK.search(location)):
            continue
        folder, chain = location[: mark.start()], location[mark.end() :]
        # Anybody may call a file of bare ids "chunk-0-0.bin".
        if not mark[0].startswith("/chunk") or f"{folder}/index.json{chain}" in locations:
            layout = next(words for words, found in zip(_LAYOUTS.values(), mark.groups(), strict=True) if found)
            raise InputError(f"{public_name(folder + chain)} is {layout}.")


def refuse_foreign_layout_at(path: Path) -> None:
    """Refuse a local folder that only its writer can read, or one file of it."""
    with suppress(OSError):
        entries = path.iterdir() if path.is_dir() else [path, *path.parent.glob("index.json")]
        refuse_foreign_layout({str(entry.absolute()) for entry in entries})
