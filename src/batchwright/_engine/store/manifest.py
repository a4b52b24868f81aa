"""The manifest: the one file that makes a folder a store. `docs/store-format.md` describes it."""

import stat
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

from batchwright._engine.core.errors import StoreError, brief
from batchwright._engine.core.hashing import DocumentsDigest, hash_json
from batchwright._engine.io.store_names import BUILD_PREFIX, MANIFEST

FORMAT = "batchwright-store"
VERSION = 1
TOKENIZER_FILE = "tokenizer.json"
PLANS = "plans"
RECORDS = "records"
SKIPPED = "skipped.jsonl"
PAIR_PREFIXES = ("chosen_", "rejected_")
COLUMN_PATTERN = r"\A[A-Za-z][A-Za-z0-9_]{0,63}\Z"

Count = Annotated[int, Meta(ge=0, le=2**62)]
# One path component that does not start with a dot: a manifest cannot name a file outside its folder.
Name = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9_.-]{0,127}\Z")]
ColumnName = Annotated[str, Meta(pattern=COLUMN_PATTERN)]
ColumnType = Literal["uint16", "int32", "bool", "float32"]


class FileEntry(Struct, frozen=True):
    size: Count
    checksum: str


class Run(Struct, frozen=True):
    """Consecutive documents of a shard that came from one file. Their record numbers count from `base`."""

    file: str
    documents: Count
    base: Count = 0


class ShardEntry(Struct, frozen=True):
    name: Name
    documents: Count
    digest: Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]
    runs: list[Run]
    files: dict[Name, FileEntry]  # By suffix: the file is `<name>.<suffix>`.


class TokenizerEntry(Struct, frozen=True):
    name: str
    vocabulary_size: Count
    vocabulary_hash: str
    eos_id: Count | None
    bos_id: Count | None


class Manifest(Struct, frozen=True, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    fingerprint: str
    folder: Name
    columns: dict[ColumnName, ColumnType]
    pad_id: Annotated[int, Meta(ge=0, lt=2**31)]
    tokenizer: TokenizerEntry | None
    files: dict[Name, FileEntry] = {}
    shards: list[ShardEntry]
    stats: dict[str, Any]
    job: dict[str, Any] = {}

    def all_files(self) -> dict[str, FileEntry]:
        """Every data file, by its path relative to the store."""
        of_shards = {f"{s.name}.{suffix}": entry for s in self.shards for suffix, entry in s.files.items()}
        return {f"{self.folder}/{name}": entry for name, entry in (self.files | of_shards).items()}

    def encode(self) -> bytes:
        tree = msgspec.to_builtins(self)
        return msgspec.json.encode({**tree, "checksum": hash_json(tree)})


def looks_like_manifest(content: bytes) -> bool:
    """Whether a manifest is ours, even if it is damaged."""
    return FORMAT.encode() in content[:200]


def prefixes_of(columns: dict[str, Any]) -> tuple[str, ...]:
    """Columns with one prefix are aligned token by token, and share their offsets."""
    return ("",) if "input_ids" in columns else PAIR_PREFIXES


def prefix_of(column: str, prefixes: tuple[str, ...]) -> str:
    return next(prefix for prefix in prefixes if column.startswith(prefix))


def stored_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(name).newbyteorder("<")


def fingerprint_of(shards: list[ShardEntry], columns: dict[str, Any]) -> str:
    digests = (DocumentsDigest(shard.documents, int(shard.digest, 16)) for shard in shards)
    return sum(digests, DocumentsDigest()).fingerprint(columns)


def damaged(place: object, problem: str) -> StoreError:
    return StoreError(f"The store at {place} is damaged: {problem}. Restore it, or prepare it again with overwrite.")


def read_manifest(folder: Path) -> Manifest:
    try:
        if not stat.S_ISREG((folder / MANIFEST).stat().st_mode):
            raise damaged(folder, f"{MANIFEST} is not a file")
        return decode_manifest((folder / MANIFEST).read_bytes(), folder)
    except (FileNotFoundError, NotADirectoryError):
        if any(folder.glob(f"{BUILD_PREFIX}*")):
            raise StoreError(f"The store at {folder} is unfinished. Run the same command again to resume.") from None
        reason = f"it has no {MANIFEST}" if folder.exists() else "it does not exist"
        raise StoreError(f"No store at {folder}: {reason}. Give the folder that prepare wrote.") from None
    except OSError as error:
        raise StoreError(f"Cannot read {folder / MANIFEST}: {error.strerror}.") from None


def decode_manifest(content: bytes, place: object) -> Manifest:
    try:
        tree = msgspec.json.decode(content)
        if not isinstance(tree, dict) or tree.get("format") != FORMAT:
            raise StoreError(f"No store at {place}: its {MANIFEST} is not Batchwright's. Give another folder.")
        if tree.get("version") != VERSION:
            raise StoreError(
                f"The store at {place} has format version {brief(tree.get('version'))}, "
                f"and this release reads version {VERSION}. Upgrade Batchwright."
            )
        checksum = tree.pop("checksum", None)
        manifest = msgspec.convert(tree, Manifest)
        if checksum != hash_json(tree):
            raise damaged(place, f"{MANIFEST} does not match its checksum")
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise damaged(place, f"{MANIFEST} cannot be read ({error})") from None
    if problem := _inconsistency(manifest):
        raise damaged(place, problem)
    return manifest


def _inconsistency(manifest: Manifest) -> str | None:
    columns, prefixes = manifest.columns, prefixes_of(manifest.columns)
    has_tokens = all(columns.get(f"{prefix}input_ids") in ("uint16", "int32") for prefix in prefixes)
    has_sound_masks = all(columns.get(f"{prefix}loss_mask", "bool") == "bool" for prefix in prefixes)
    if not has_tokens or not has_sound_masks or not all(column.startswith(prefixes) for column in columns):
        return f"{MANIFEST} has the columns {brief(columns)}"
    index_sizes = {RECORDS: 0} | {f"{prefix}offsets": 8 for prefix in prefixes}
    widths = {column: (prefix_of(column, prefixes), np.dtype(kind).itemsize) for column, kind in columns.items()}
    for shard in manifest.shards:
        sizes = {suffix: entry.size for suffix, entry in shard.files.items()}
        expected = {suffix: 8 * shard.documents + extra for suffix, extra in index_sizes.items()}
        for column, (prefix, width) in widths.items():
            tokens = sizes.get(f"{prefix}input_ids.bin", 0) // widths[f"{prefix}input_ids"][1]
            expected[f"{column}.bin"] = tokens * width
        sizes.pop(SKIPPED, None)
        if sizes != expected or sum(run.documents for run in shard.runs) != shard.documents:
            return f"the sizes that {MANIFEST} gives for shard {shard.name} do not fit together"
    if manifest.fingerprint != fingerprint_of(manifest.shards, columns):
        return f"the fingerprint in {MANIFEST} does not match its shards"
    documents = sum(shard.documents for shard in manifest.shards)
    if documents == 0 or manifest.stats.get("documents") != documents or type(manifest.stats.get("tokens")) is not int:
        return f"the counts in {MANIFEST} do not match its shards"
    return None
