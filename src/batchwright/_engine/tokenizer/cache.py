"""Keeps a loaded tokenizer and its tables for the next job, since making them takes longer than most jobs.

An entry's name is a hash of all that loading depends on, so a stale one is never found.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib import metadata
from pathlib import Path

import msgspec
import numpy as np
import xxhash

from batchwright._engine.core.hashing import checksum_file, hash_json
from batchwright._engine.core.kernels import kernels
from batchwright._engine.core.ragged import Array
from batchwright._engine.io.local import atomic_file, cache_folder
from batchwright._engine.tokenizer.reference import Reference, steps_alone
from batchwright._engine.tokenizer.spec import TokenizerSpec, Tree, tree_of
from batchwright._engine.tokenizer.tables import RULES, TOKEN, Tables, build_tables
from batchwright._engine.tokenizer.verify import copy_is_enough

# Every tokenizer that transformers can load has one of these.
_SIGNS = ("tokenizer_config.json", "config.json")

_LIBRARIES = ("transformers", "tokenizers", "sentencepiece", "tiktoken", "mistral-common", "protobuf")
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".msgpack")
_MOST_ENTRIES = 64  # In each folder. The oldest go.
_LARGEST_HASHED = 1 << 27
_CHECKSUM_BYTES, _SIZES_BYTES = 16, 32

Files = dict[str, str]


def cached_spec(
    name: str, revision: str | None, eos_token: str | None, load: Callable[[], TokenizerSpec]
) -> TokenizerSpec:
    """What `load` gives for a hub name or a folder, without calling it if the same files were loaded before."""
    before = _files_of(name, revision)
    if before and (spec := _read_spec(_entry(name, eos_token, before))):
        return spec
    spec = load()
    # Loading fetches more of a hub's files. Those that were there must not have changed meanwhile.
    if before and copy_is_enough(spec) and before.items() <= (after := _files_of(name, revision)).items():
        _write_spec(_entry(name, eos_token, after), replace(spec, loaded=None))
    return spec


def cached_reading(serialised: bytes, options: object, read: Callable[[], TokenizerSpec]) -> TokenizerSpec:
    """What `read` makes of a `tokenizer.json` and some options. For a large vocabulary, that takes a second."""
    entry = _entry_for_content("tokenizers", serialised, repr(options))
    if (spec := _read_spec(entry)) is None:
        _write_spec(entry, spec := read())
    return spec


def cached_tables(pipeline: bytes) -> Tables | None:
    """The C tokenizer's tables. They are mapped from their file, so all workers share one copy."""
    entry = _entry_for_content("tables", pipeline, checksum_file(Path(kernels.__file__)))
    # The file holds four sizes and four arrays. The rules go last, as their size would put others out of alignment.
    if (body := _read(entry)) is not None:
        sizes = body[:_SIZES_BYTES].view("<i8")
        tokens, trie, merges, rules = np.split(body[_SIZES_BYTES:], sizes.cumsum()[:-1])
        return Tables(rules.view(RULES), tokens.view(TOKEN), trie.view("<u4"), merges.view("<u4"))
    if (tables := build_tables(tree_of(pipeline))) is not None:
        arrays = [tables.tokens, tables.trie, tables.merges, tables.rules]
        sizes = np.array([array.nbytes for array in arrays], "<i8")
        _write(entry, b"".join(array.tobytes() for array in [sizes, *arrays]))
    return tables


def _read_spec(entry: Path) -> TokenizerSpec | None:
    with suppress(msgspec.MsgspecError):
        if (body := _read(entry)) is not None:
            return msgspec.msgpack.decode(body.data, type=TokenizerSpec)
    return None


def _write_spec(entry: Path, spec: TokenizerSpec) -> None:
    """Unless it holds something that would come back changed."""
    with suppress(TypeError, msgspec.MsgspecError):
        body = msgspec.msgpack.encode(spec)
        if msgspec.msgpack.decode(body, type=TokenizerSpec) == spec:
            _write(entry, body)


def _read(entry: Path) -> Array | None:
    """The mapped bytes of an entry, unless it is missing or damaged."""
    with suppress(OSError, ValueError):
        content = np.asarray(np.memmap(entry, np.uint8, "r"))
        checksum, body = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        if checksum.tobytes() == xxhash.xxh3_128_digest(body.data):
            return body
    return None


def _write(entry: Path, body: bytes) -> None:
    with suppress(OSError):  # A cache that cannot be written only costs time.
        entry.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(entry, durable=False) as file:
            file.writelines([xxhash.xxh3_128_digest(body), body])
        for old in sorted(entry.parent.iterdir(), key=lambda path: path.stat().st_mtime)[:-_MOST_ENTRIES]:
            old.unlink()


def _entry(name: str, eos_token: str | None, files: Files) -> Path:
    libraries = [_library_version(library) for library in _LIBRARIES]
    return cache_folder() / "tokenizers" / hash_json([name, eos_token, files, libraries, _source_checksums()])[:32]


def _entry_for_content(folder: str, content: bytes, more: str) -> Path:
    key = [xxhash.xxh3_128_hexdigest(content), more, _library_version("tokenizers"), _source_checksums()]
    return cache_folder() / folder / hash_json(key)[:32]


def _files_of(name: str, revision: str | None) -> Files:
    """By path, which for a hub's files holds their commit. Empty if they cannot be told."""
    folder = _find_folder(name, revision, ask_hub=True)
    if folder is None:
        return {}
    try:
        paths = [*folder.iterdir(), *folder.glob("additional_chat_templates/*")]
        return {str(path): _version_of(path) for path in paths if path.is_file() and path.suffix not in _WEIGHTS}
    except OSError:
        return {}


def _version_of(path: Path) -> str:
    status = path.stat()
    return checksum_file(path) if status.st_size <= _LARGEST_HASHED else f"{status.st_size} {status.st_ctime_ns}"


@cache
def _source_checksums() -> list[str]:
    return [checksum_file(path) for path in sorted(Path(__file__).parent.glob("*.py"))]


def _library_version(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None


def _find_folder(name: str, revision: str | None, *, ask_hub: bool) -> Path | None:
    """The folder itself, or the hub cache's folder for the newest commit. Offline, that is the last one seen."""
    if Path(name).is_dir():
        return Path(name).absolute()
    from huggingface_hub import hf_hub_download

    for sign in _SIGNS:
        with suppress(Exception):  # Loading the tokenizer meets the same trouble, and explains it.
            return Path(hf_hub_download(name, sign, revision=revision, local_files_only=not ask_hub)).parent
    return None


def steps_if_they_differ(name: str, revision: str | None, pipeline: bytes | None) -> str | None:
    """The published normalizer and pre-tokenizer as JSON, if transformers built others into `pipeline`."""
    if not name or not pipeline or (folder := _find_folder(name, revision, ask_hub=False)) is None:
        return None
    with suppress(Exception):  # There is no such file, or none that this version of the library reads.
        published = _first_steps(msgspec.to_builtins(_read_steps((folder / "tokenizer.json").read_bytes())))
        is_same = published == _first_steps(Reference(pipeline).steps)
        return None if is_same else msgspec.json.encode(published).decode()
    return None


class _Steps(msgspec.Struct):
    normalizer: Tree | None = None
    pre_tokenizer: Tree | None = None


_read_steps = msgspec.json.Decoder(_Steps).decode


def _first_steps(steps: Tree) -> _Steps:
    """With the defaults that older files leave out."""
    return _read_steps(steps_alone(steps).to_str())
