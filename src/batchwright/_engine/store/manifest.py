"""The manifest, which makes a folder a store and lists its shards' files. `docs/store-format.md` describes it."""

import re
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import force_setattr

from batchwright._engine.core.columns import COLUMN_NAME, DTYPES
from batchwright._engine.core.counters import Summary
from batchwright._engine.core.documents import HASH_BYTES, Digest, Natural, Origin, TokenizerEntry
from batchwright._engine.core.errors import StoreError, brief
from batchwright._engine.core.features import FIRST_LENGTH, IDS, LABEL, LOSS_MASK, Chunk, Features
from batchwright._engine.core.hashing import hash_json
from batchwright._engine.core.ragged import Array, Ragged
from batchwright._engine.io.arrays import SUM_TYPE, count_blocks
from batchwright._engine.io.layouts import MANIFEST, FileEntry, Name

FORMAT = "batchwright-store"
VERSION = 3
TOKENIZER_FILE = "tokenizer.json"
REPLACED_FILE = "replaced.jsonl"
PLANS = "plans"
RECORD_BITS = 40

# The suffixes of a shard's files, beside those of its `Series`.
RECORDS, SKIPPED, HASHES, SUMS = "records", "skipped.jsonl", "hashes", "sums"
PACK_BYTES, PACK_INDEX = "bin", "index"  # Those of a pack of media, which has `SUMS` too.
INDEX_ENTRY = np.dtype([("key", "S32"), ("start", "<i8"), ("stop", "<i8")])
LINES = "lines"  # The only column of a field.

Role = Literal["track", "value", "metadata"]

# Keys that are written only where they hold something.
_OPTIONAL_KEYS = ("added", "pad_values", "target_columns", "column", "processor", "packs")
_TYPES = {IDS: ("uint16", "int32"), LOSS_MASK: ("bool",)}
_OTHER_TYPE = re.compile(rf"(\(([1-9]\d{{0,8}},?){{1,8}}\))?({'|'.join(DTYPES)})")
_TYPES_OF_FORMAT_2 = {"uint16", "int32", "bool", "float32"}


class FileRun(Struct, frozen=True):
    """Consecutive documents of a shard that came from one file. Their record numbers count from `base`."""

    file: str
    documents: Natural
    base: Natural = 0


class ShardEntry(Struct, frozen=True, dict=True):
    """A shard's files, and where its documents came from.

    In an `interleaved` shard the runs' documents lie in any order, and each record has its run above `RECORD_BITS`.
    """

    name: Name
    documents: Natural
    digest: Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]
    runs: list[FileRun]
    files: dict[Name, FileEntry]  # By suffix: the file is `<name>.<suffix>`.
    interleaved: bool = False
    added: list[tuple[Natural, Natural]] = []

    @property
    def additions(self) -> list[tuple[int, int]]:
        """Counts of consecutive documents, each with the time of the update that added them, or else 0."""
        return self.added or [(self.documents, 0)]

    @property
    def summed_suffixes(self) -> list[str]:
        """The files whose block checksums the `sums` file holds, in its order."""
        return sorted(self.files.keys() - {SKIPPED, SUMS})

    def origin(self, index: int, record: int) -> Origin:
        """The origin of the document `index`, whose entry in the records file is `record`."""
        if self.interleaved:
            number, record = divmod(record, 1 << RECORD_BITS)
        else:
            number = bisect_right(self._run_ends, index)
        if not 0 <= number < len(self.runs):
            raise StoreError(f"The records of the shard {self.name} are damaged. Restore its store, or copy it again.")
        return Origin(self.runs[number].file, self.runs[number].base + record)

    @cached_property
    def _run_ends(self) -> list[int]:
        return list(accumulate(run.documents for run in self.runs))


class PackEntry(Struct, frozen=True):
    """Pictures or clips, back to back, with an index of their keys."""

    name: Name
    files: dict[Name, FileEntry]

    @property
    def summed_suffixes(self) -> list[str]:
        return [PACK_BYTES, PACK_INDEX]


class Manifest(Struct, frozen=True, kw_only=True, dict=True):
    format: str = FORMAT
    version: int = 0  # By default, the least that holds the features.
    fingerprint: str
    folder: Name
    features: Features = msgspec.field(name="contents")
    pad_id: Annotated[int, Meta(ge=0, lt=2**31)]
    tokenizer: TokenizerEntry | None
    files: dict[Name, FileEntry] = {}
    shards: list[ShardEntry]
    packs: list[PackEntry] = []
    stats: dict[str, Any]
    job: dict[str, Any] = {}

    def __post_init__(self) -> None:
        force_setattr(self, "version", self.version or _least_version(self.features))

    @cached_property
    def summary(self) -> Summary:
        return Summary.from_stats(self.stats)

    def all_files(self) -> dict[str, FileEntry]:
        """Every data file, by its path relative to the store."""
        parts: list[ShardEntry | PackEntry] = [*self.shards, *self.packs]
        of_shards = {f"{part.name}.{suffix}": entry for part in parts for suffix, entry in part.files.items()}
        return {f"{self.folder}/{name}": entry for name, entry in (self.files | of_shards).items()}

    def has(self, suffix: str) -> bool:
        """Whether every shard has such a file."""
        return all(suffix in shard.files for shard in self.shards)

    def encode(self) -> bytes:
        tree = msgspec.to_builtins(self)
        for entry in (tree, *tree["shards"], *(part for parts in tree["contents"].values() for part in parts)):
            for key in _OPTIONAL_KEYS:
                if not entry.get(key, True):
                    del entry[key]
        return msgspec.json.encode({**tree, "checksum": hash_json(tree)})


def looks_like_manifest(content: bytes) -> bool:
    """Whether a manifest is ours, even if it is damaged."""
    return FORMAT.encode() in content[:200]


def stored_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(name).newbyteorder("<")


def fingerprint_of(shards: list[ShardEntry], features: Features) -> str:
    digests = (Digest(shard.documents, int(shard.digest, 16)) for shard in shards)
    return sum(digests, Digest()).fingerprint(features)


def additions_of(times: Array) -> list[tuple[int, int]]:
    """`ShardEntry.added` for documents that were added at these times."""
    starts = np.flatnonzero(np.diff(times, prepend=-1))
    return list(zip(np.diff(starts, append=len(times)).tolist(), times[starts].tolist(), strict=True))


def damaged(place: object, problem: str) -> StoreError:
    return StoreError(f"The store at {place} is damaged: {problem}. Restore it, or prepare it again with overwrite.")


def decode_manifest(content: bytes, place: object) -> Manifest:
    """Decode and check a manifest of any format so far. `place` is the store's, for messages."""
    from batchwright._engine.store.legacy import from_format_1  # It builds on this module.

    try:
        tree = msgspec.json.decode(content)
        if not isinstance(tree, dict) or tree.get("format") != FORMAT:
            raise StoreError(f"No store at {place}: its {MANIFEST} is not Batchwright's. Give another folder.")
        if tree.get("version") not in (1, 2, VERSION):
            raise StoreError(
                f"The store at {place} has format version {brief(tree.get('version'))}, "
                f"and this release reads up to version {VERSION}. Upgrade Batchwright."
            )
        checksum = tree.pop("checksum", None)
        manifest = msgspec.convert(from_format_1(tree) if tree["version"] == 1 else tree, Manifest)
        if checksum != hash_json(tree):
            raise damaged(place, f"{MANIFEST} does not match its checksum")
        _check_features(manifest.features)
        problem = _inconsistency(manifest)
    except (ValueError, TypeError, RecursionError, msgspec.MsgspecError) as error:
        raise damaged(place, f"{MANIFEST} cannot be read ({error})") from None
    if problem:
        raise damaged(place, problem)
    return manifest


@dataclass(frozen=True)
class Series:
    """Arrays that share one file of offsets: the columns of a track, or the lines of a field.

    `columns` gives each one's suffix and NumPy type. The offsets count the items of `leading`.
    """

    offsets: str
    columns: dict[str, tuple[str, str]]
    leading: str


def series_of(features: Features) -> dict[tuple[Role, str], Series]:
    """The files in which a shard keeps these features, by the role and name of each track or field."""
    series: dict[tuple[Role, str], Series] = {}
    for track in features.tracks:
        columns = {column: (f"{track.key(column)}.bin", kind) for column, kind in track.columns.items()}
        series["track", track.name] = Series(track.key("offsets"), columns, IDS)
    fields: dict[Role, list[str]] = {
        "value": [field.name for field in features.values],
        "metadata": [field.name for field in features.metadata],
    }
    for role, names in fields.items():
        # By number, since a field's name may be any text.
        for number, name in enumerate(names):
            stem = f"{role}-{number}"
            series[role, name] = Series(f"{stem}.offsets", {LINES: (f"{stem}.jsonl", "uint8")}, LINES)
    return series


def columns_in(chunk: Chunk, role: Role, name: str) -> Mapping[str, Ragged]:
    """A chunk's arrays of one series."""
    if role == "track":
        return chunk.tracks[name]
    return {LINES: (chunk.values if role == "value" else chunk.metadata)[name]}


def _least_version(features: Features) -> int:
    """A store that needs nothing of format 3 is written as format 2, which earlier releases read."""
    has_new_columns = any(
        track.pad_values or track.target_columns or set(track.columns.values()) - _TYPES_OF_FORMAT_2
        for track in features.tracks
    )
    return VERSION if has_new_columns or {field.name for field in features.values} - {LABEL, FIRST_LENGTH} else 2


def _check_features(features: Features) -> None:
    """Refuse names and types that could not be parts of files' names, or keys and arrays of batches."""
    keys = [field.name for field in features.values]
    for track in features.tracks:
        has_names = all(map(COLUMN_NAME.fullmatch, [*track.columns, *filter(None, [track.name])]))
        has_types = all(
            kind in _TYPES[column] if column in _TYPES else _OTHER_TYPE.fullmatch(kind)
            for column, kind in track.columns.items()
        )
        if IDS not in track.columns or not has_names or not has_types:
            raise ValueError(f"the track {brief(track.name)} has the columns {brief(track.columns)}")
        keys += map(track.key, track.columns)
    metadata = [field.name for field in features.metadata]
    if not features.tracks or len(set(keys)) < len(keys) or len(set(metadata)) < len(metadata):
        raise ValueError(f"its contents are {brief([*keys, *metadata])}")


def _inconsistency(manifest: Manifest) -> str | None:
    """Say which of the manifest's sizes and counts contradict each other, if any do."""
    all_series = series_of(manifest.features).values()
    for shard in manifest.shards:
        sizes = {suffix: entry.size for suffix, entry in shard.files.items() if suffix != SKIPPED}
        expected = {RECORDS: 8 * shard.documents}
        for series in all_series:
            leading_suffix, leading_type = series.columns[series.leading]
            items = sizes.get(leading_suffix, 0) // np.dtype(leading_type).itemsize
            expected[series.offsets] = 8 * (shard.documents + 1)
            expected |= {suffix: items * np.dtype(kind).itemsize for suffix, kind in series.columns.values()}
        if HASHES in sizes:
            expected[HASHES] = HASH_BYTES * shard.documents
        if SUMS in sizes:
            expected[SUMS] = SUM_TYPE.itemsize * sum(map(count_blocks, expected.values()))
        listed = {sum(run.documents for run in shard.runs), sum(count for count, _ in shard.additions)}
        if sizes != expected or listed != {shard.documents}:
            return f"the sizes that {MANIFEST} gives for shard {shard.name} do not fit together"
    for pack in manifest.packs:
        sizes = {suffix: entry.size for suffix, entry in pack.files.items()}
        summed = {suffix: sizes.get(suffix, 0) for suffix in pack.summed_suffixes}
        expected = summed | {SUMS: SUM_TYPE.itemsize * sum(map(count_blocks, summed.values()))}
        if sizes != expected or not sizes[PACK_INDEX] or sizes[PACK_INDEX] % INDEX_ENTRY.itemsize:
            return f"the sizes that {MANIFEST} gives for the pack {pack.name} do not fit together"
    if manifest.fingerprint != fingerprint_of(manifest.shards, manifest.features):
        return f"the fingerprint in {MANIFEST} does not match its shards"
    documents = sum(shard.documents for shard in manifest.shards)
    if documents == 0 or manifest.summary.documents != documents:
        return f"the counts in {MANIFEST} do not match its shards"
    return None
