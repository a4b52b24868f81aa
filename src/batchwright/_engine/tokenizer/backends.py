"""Backends turn texts into ids: the C tokenizer, fastokens, the reference, a tokenizer in Python, or plain bytes."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from batchwright._engine.core.counters import Count, Counters
from batchwright._engine.core.hashing import checksum_file
from batchwright._engine.core.kernels import HAS_KERNELS, kernels
from batchwright._engine.core.ragged import Array, Ragged, Texts
from batchwright._engine.io.cache import read_entry, write_entry
from batchwright._engine.tokenizer.characters import Characters
from batchwright._engine.tokenizer.load import cache_entry
from batchwright._engine.tokenizer.reference import Backend, Reference, Sampler, any_of, outline_of
from batchwright._engine.tokenizer.spec import TokenizerSpec, tree_of
from batchwright._engine.tokenizer.tables import RULES, TOKEN, Splitter, Tables, build_tables, may_have_tables

_WORTH_BUILDING = 1 << 20  # Characters.
_SIZES_BYTES = 32


def fastest_backend(reference: Reference, *, cached: bool = True) -> Backend:
    """The fastest backend that is exact on the reference's pipeline. `cached` keeps its tables for later jobs."""
    if HAS_KERNELS and may_have_tables(reference.steps):
        tables = cached_tables(reference.pipeline) if cached else build_tables(reference.tree)
        if tables is not None:
            return FastBackend(CompiledTokenizer(tables, reference), reference)
    if reference.steps["model"]["type"] == "BPE":
        try:
            return FastBackend(Fastokens(reference.pipeline), reference)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException:  # It refuses steps such as Metaspace, and a panic in Rust is no Exception.
            pass
    return reference


def is_compiled(spec: TokenizerSpec | None) -> bool:
    """Whether the C tokenizer runs it. This also builds its tables, once for all that will need them."""
    if not HAS_KERNELS or spec is None or spec.pipeline is None:
        return False
    return may_have_tables(outline_of(spec.pipeline)) and cached_tables(spec.pipeline) is not None


def cached_tables(pipeline: bytes) -> Tables | None:
    """The C tokenizer's tables. They are mapped from their file, so all workers share one copy."""
    entry = cache_entry("tables", xxhash.xxh3_128_hexdigest(pipeline), checksum_file(Path(kernels.__file__)))
    # The file holds four sizes and four arrays. The rules go last, as their size would put others out of alignment.
    if (content := read_entry(entry)) is not None:
        body = np.frombuffer(content, np.uint8)
        sizes = body[:_SIZES_BYTES].view("<i8")
        tokens, trie, merges, rules = np.split(body[_SIZES_BYTES:], sizes.cumsum()[:-1])
        return Tables(rules.view(RULES), tokens.view(TOKEN), trie.view("<u4"), merges.view("<u4"))
    if (tables := build_tables(tree_of(pipeline))) is not None:
        arrays = [tables.tokens, tables.trie, tables.merges, tables.rules]
        sizes = np.array([array.nbytes for array in arrays], "<i8")
        write_entry(entry, b"".join(array.tobytes() for array in [sizes, *arrays]))
    return tables


class FastBackend:
    """A fast tokenizer, with the reference for any batch on which it fails."""

    def __init__(self, tokenizer: CompiledTokenizer | Fastokens, reference: Reference) -> None:
        self.name, self.tokenizer, self.reference = tokenizer.name, tokenizer, reference

    def encode(self, texts: Sequence[str], counters: Counters) -> Ragged:
        try:
            return self.tokenizer(texts)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException:  # A panic in Rust is no Exception.
            counters.count(Count.FALLBACK_BATCHES)
            return self.reference.encode(texts)


class DeferredBackend:
    """The reference, until it has spent about as long as building a fast backend takes."""

    def __init__(self, reference: Reference) -> None:
        self.name, self.reference = reference.name, reference
        self._characters = 0
        self._sampler = Sampler(reference)

    def encode(self, texts: Sequence[str], counters: Counters) -> Ragged:
        self._characters += sum(map(len, texts))
        if self._characters <= _WORTH_BUILDING:
            return self.reference.encode(texts)
        ids = self._fastest.encode(texts, counters)
        self._sampler.offer(Texts.of(texts), ids, self._fastest)
        return ids

    @cached_property
    def _fastest(self) -> Backend:
        return fastest_backend(self.reference, cached=False)  # Its aliases are new in each job.


class BytesBackend:
    name = "bytes"

    def encode(self, texts: Sequence[str], counters: Counters) -> Ragged:
        content = Texts.of(texts).utf8
        return Ragged(content.values.astype(np.uint32), content.offsets)


class PythonBackend:
    """A transformers tokenizer without Rust. With `aliases`, it parses those and keeps control tokens as text."""

    name = "transformers"

    def __init__(self, tokenizer: Any, aliases: Mapping[str, int] | None = None) -> None:
        self._tokenizer, self._aliases = tokenizer, aliases
        self._any_alias = any_of(aliases or ())

    def encode(self, texts: Sequence[str], counters: Counters) -> Ragged:
        return Ragged.from_lists([self._encode(text) for text in texts], np.uint32)

    def _encode(self, text: str) -> list[int]:
        aliases = self._aliases or {}
        options = {"add_special_tokens": False, "split_special_tokens": self._aliases is not None, "verbose": False}
        ids: list[int] = []
        for piece in self._any_alias.split(text) if aliases else [text]:
            ids += [aliases[piece]] if piece in aliases else self._tokenizer.encode(piece, **options)
        return ids


class Fastokens:
    """Byte-level BPE with any split pattern. Raises on construction if the library refuses the pipeline."""

    name = "fastokens"

    def __init__(self, pipeline: bytes) -> None:
        import fastokens

        self._tokenizer = fastokens.Tokenizer.from_json_str(pipeline.decode())

    def __call__(self, texts: Sequence[str]) -> Ragged:
        values, offsets = self._tokenizer.encode_batch_flat(list(texts), False, False)
        return Ragged(np.frombuffer(values, "<u4"), np.frombuffer(offsets, "<i8"))


class CompiledTokenizer:
    """The C tokenizer. The reference answers its questions about Unicode, and takes the texts that it refuses."""

    name = "word cache"

    def __init__(self, tables: Tables, reference: Reference) -> None:
        self._tables, self._reference = tables, reference
        self._characters = Characters(reference.steps, Splitter(int(tables.rules["splitter"][0])))
        self._memory, self._lock = kernels.new_memory(), threading.Lock()

    def __call__(self, texts: Sequence[str]) -> Ragged:
        return self.encode_utf8(Texts.of(texts).utf8)

    def encode_utf8(self, texts: Ragged) -> Ragged:
        """Encode bytes with int64 offsets. Bytes that are not UTF-8 raise `UnicodeDecodeError`."""
        found = self._run(texts, wants_spans=False)
        if len(found.refused) == 0:
            return found.ids
        redone = self._reference.encode([texts[index].tobytes().decode() for index in found.refused.tolist()])
        return found.ids.replace(found.refused, redone)

    def with_spans(self, texts: Ragged) -> Spanned:
        """Ids with their places. Texts with unknown tokens, or that the normalizer respells, are refused too."""
        return self._run(texts, wants_spans=True)

    def _run(self, texts: Ragged, *, wants_spans: bool) -> Spanned:
        content, offsets = np.ascontiguousarray(texts.values), np.ascontiguousarray(texts.offsets, np.int64)
        characters = self._characters
        with self._lock:
            characters.learn_from(content)
            ids, *others = kernels.encode(
                self._memory, *self._tables, characters.table, characters.normalize, content, offsets, wants_spans
            )
        borders, spans, refused = (np.frombuffer(buffer, np.int64) for buffer in others)
        return Spanned(Ragged(np.frombuffer(ids, np.uint32), borders), spans.reshape(-1, 2), refused)


@dataclass(frozen=True, slots=True)
class Spanned:
    """Ids with their places. `spans` has each one's start and end, in bytes from the start of all the texts.

    The texts at the indices `refused` have no ids here.
    """

    ids: Ragged
    spans: Array
    refused: Array
