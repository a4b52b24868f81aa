"""Tokenised splits, kept in the cache folder. An entry's name is a hash of all that it was made from."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import datasets
import pyarrow
import tokenizers

import batchwright
from batchwright._engine.core.errors import warn
from batchwright._engine.core.hashing import checksum_file, hash_json, new_checksum
from batchwright._engine.io.files import atomic_file, cache_folder
from batchwright.glue._encoding import Warn, pad_id_of

_WARNINGS = b"batchwright.warnings"
_SETTINGS = ("padding_side", "truncation_side", "pad_token_type_id", "model_input_names", "split_special_tokens")


def entry_for(data_version: str | None, tokenizer: Any, *arguments: Any) -> Path | None:
    """None where a change to the data or the tokenizer might go unnoticed."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if data_version is None or backend is None or getattr(backend.model, "dropout", None):
        return None
    rules = new_checksum()
    rules.update(backend.to_str().encode())
    settings = [type(tokenizer).__name__, pad_id_of(tokenizer), *(getattr(tokenizer, name) for name in _SETTINGS)]
    key = hash_json([data_version, rules.hexdigest(), settings, arguments, _code_version()])
    return cache_folder() / "glue" / f"{key[:32]}.arrow"


def cached(entry: Path | None, make: Callable[[Warn], Any]) -> Any:
    """The table that `make` returns, as a `datasets.Dataset`. Its warnings are kept too, and given every time."""
    found = None if entry is None else _read(entry)
    if found is None:
        warnings: list[str] = []
        table = make(warnings.append)
        if entry is not None:
            _write(entry, table, warnings)
    else:
        table, warnings = found
    for message in warnings:
        warn(message)
    return datasets.Dataset(table, fingerprint=None if entry is None else entry.stem)


@cache
def _code_version() -> list[str]:
    import transformers

    own_code = [checksum_file(path) for path in sorted(Path(__file__).parent.glob("*.py"))]
    return [batchwright.__version__, transformers.__version__, tokenizers.__version__, *own_code]


def _read(entry: Path) -> tuple[Any, list[str]] | None:
    """The table is mapped, not read. An entry that was cut short is made again."""
    with suppress(OSError, pyarrow.ArrowException):
        table = pyarrow.ipc.open_file(pyarrow.memory_map(str(entry))).read_all()
        return table, json.loads(table.schema.metadata[_WARNINGS])
    return None


def _write(entry: Path, table: Any, warnings: list[str]) -> None:
    """A cache that cannot be written only costs time."""
    schema = table.schema.with_metadata(table.schema.metadata | {_WARNINGS: json.dumps(warnings)})
    with suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(entry) as file, pyarrow.ipc.new_file(file, schema) as writer:
            writer.write_table(table)
