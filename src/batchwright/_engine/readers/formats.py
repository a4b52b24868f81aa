"""What a file's name says about it."""

import re
from functools import lru_cache

from batchwright._engine.core.urls import is_url, without_secrets
from batchwright._engine.io.store_names import LOCK
from batchwright._engine.readers.compression import EXTENSIONS
from batchwright._engine.readers.model import InputFormat

_DATA: dict[str, InputFormat] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".jsonlines": "jsonl",
    ".json": "json",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".txt": "text",
    ".array_record": "arrayrecord",
    ".arrayrecord": "arrayrecord",
    ".arecord": "arrayrecord",
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), "arrow"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "excel"),
    **dict.fromkeys((".tar", ".tgz"), "webdataset"),
}
# Beside other data files, these are more often a copy, a cache or a key to them than further data.
SECONDARY: tuple[InputFormat, ...] = ("arrow", "excel", "webdataset")
# These are text when asked for, but in a folder they usually describe the data.
_OTHER_TEXT = {".md", ".rst", ".py", ".text"}
_SHARD = re.compile(r"-\d+-of-\d+$")
# What a desktop or a job leaves in every folder is not worth a warning.
_LITTER = re.compile(rf"\.DS_Store|\._.*|\..*\.crc|{re.escape(LOCK)}|_SUCCESS|Thumbs\.db|desktop\.ini")
_DESCRIPTION = re.compile(r"(readme|licen[cs]e|copying|notice)(\.\w+)?|dataset_(infos?|dict)\.json", re.I)


def file_name(location: str) -> str:
    path = without_secrets(location).partition("::")[0] if is_url(location) else location
    return path.rstrip("/").rpartition("/")[2]


def extensions(location: str) -> tuple[str, str | None]:
    """The format's extension, and the compression that follows it."""
    name = file_name(location).strip()
    return _extensions("name" + name[dot:]) if (dot := name.find(".", 1)) > 0 else ("", None)


@lru_cache(maxsize=256)
def _extensions(name: str) -> tuple[str, str | None]:
    name = _SHARD.sub("", name.lower())
    stem, dot, last = name.rpartition(".")
    compression = EXTENSIONS.get(dot + last)
    if compression:
        stem, dot, last = _SHARD.sub("", stem).rpartition(".")
    return dot + last if stem and last else "", compression


def named_format(location: str, *, in_folder: bool = False) -> InputFormat | None:
    extension = extensions(location)[0]
    return _DATA.get(extension) or ("text" if extension in _OTHER_TEXT and not in_folder else None)


def is_litter(name: str) -> bool:
    return _LITTER.fullmatch(name) is not None


def describes_data(location: str) -> bool:
    return _DESCRIPTION.fullmatch(file_name(location)) is not None
