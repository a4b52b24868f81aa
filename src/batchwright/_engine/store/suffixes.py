"""The files of one shard, by what follows its name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from batchwright._engine.core.contents import IDS, Chunk, Contents
from batchwright._engine.core.ragged import Ragged

RECORDS = "records"
SKIPPED = "skipped.jsonl"
# A shard of format 1 has neither of these.
HASHES = "hashes"
SUMS = "sums"

LINES = "lines"  # The only column of a field.

Role = Literal["track", "value", "metadata"]


@dataclass(frozen=True)
class Series:
    """Arrays that share one file of offsets: the columns of a track, or the lines of a field.

    `columns` gives each one's suffix and NumPy type. The offsets count the items of `leading`.
    """

    offsets: str
    columns: dict[str, tuple[str, str]]
    leading: str


def series_of(contents: Contents) -> dict[tuple[Role, str], Series]:
    series: dict[tuple[Role, str], Series] = {}
    for track in contents.tracks:
        columns = {column: (f"{track.key(column)}.bin", kind) for column, kind in track.columns.items()}
        series["track", track.name] = Series(track.key("offsets"), columns, IDS)
    fields: dict[Role, list[str]] = {
        "value": [field.name for field in contents.values],
        "metadata": [field.name for field in contents.metadata],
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


def chunk_of(columns: Mapping[tuple[Role, str], Mapping[str, Ragged]]) -> Chunk:
    return Chunk(
        tracks={name: own for (role, name), own in columns.items() if role == "track"},
        values={name: own[LINES] for (role, name), own in columns.items() if role == "value"},
        metadata={name: own[LINES] for (role, name), own in columns.items() if role == "metadata"},
    )
