"""What planners and the loader need of a store, wherever its tokens lie."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Protocol

import numpy as np
from msgspec import Meta, Struct

from batchwright._engine.core.contents import Contents
from batchwright._engine.core.derived import PlanFolder
from batchwright._engine.core.ragged import Array, Ragged
from batchwright._engine.core.traffic import Traffic

Count = Annotated[int, Meta(ge=0, le=2**62)]
# Documents by number. A range lets a store read them in one go.
Selection = Array | range


def numbers_of(documents: Selection) -> Array:
    return np.arange(documents.start, documents.stop) if isinstance(documents, range) else documents


def numbers_at(documents: Selection, indices: Array) -> Array:
    numbers: Array = documents.start + indices if isinstance(documents, range) else documents[indices]
    return numbers


class TokenizerEntry(Struct, frozen=True):
    name: str
    vocabulary_size: Count
    vocabulary_hash: str
    eos_id: Count | None
    bos_id: Count | None
    mask_id: Count | None = None


@dataclass(frozen=True, slots=True)
class Origin:
    """Where a document came from. `record` counts from 1: the line in line-based files, else the row."""

    file: str
    record: int


@dataclass(frozen=True, slots=True)
class Pieces:
    """Places in one track: piece `i` is `lengths[i]` tokens of document `documents[i]`, from its token `starts[i]`."""

    documents: Array
    starts: Array
    lengths: Array

    def __len__(self) -> int:
        return len(self.documents)

    def __getitem__(self, chosen: Array | slice) -> "Pieces":
        return Pieces(self.documents[chosen], self.starts[chosen], self.lengths[chosen])


@dataclass(frozen=True, slots=True)
class Fetched:
    """Pieces in memory: in each column, piece `i` begins at `buffers[column][numbers[i]][starts[i]]`."""

    buffers: Mapping[str, Sequence[Array]]
    numbers: Array
    starts: Array


class Documents(Protocol):
    """`store/base.py` implements most of this, for any kind of store."""

    @property
    def contents(self) -> Contents: ...

    @property
    def pad_id(self) -> int: ...

    @property
    def tokenizer(self) -> TokenizerEntry | None: ...

    @property
    def tokenizer_file(self) -> Path | None: ...

    @property
    def fingerprint(self) -> str: ...

    def __len__(self) -> int: ...

    def lengths(self, documents: Selection, track: str) -> Array:
        """A new array of token counts."""

    def fetch(self, pieces: Pieces, track: str, columns: Collection[str], *, scattered: bool) -> Fetched:
        """Bring pieces into memory. `scattered` says that their neighbours will not be wanted soon."""

    def values(self, documents: Selection, name: str) -> Ragged:
        """One of `contents.values`, as `core.fields` encodes it."""

    def tokens_before(self, documents: Array, track: str) -> Array:
        """Where each document begins when all are joined. The number `len(self)` gives their end."""

    def documents_at(self, tokens: Array, track: str) -> Array:
        """The document that holds each of these tokens, when all documents are joined."""

    def origin(self, document: int) -> Origin: ...

    def plan_folders(self) -> Sequence[PlanFolder]:
        """Where what is derived from these documents may be saved, best first. Without any, it stays in memory."""

    def traffic(self) -> Sequence[Traffic]:
        """The counts of each streamed store that these documents lie in. If there is any, a loader reads ahead."""
