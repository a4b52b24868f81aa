"""Engines turn texts into ids. They add no special tokens, and parse those that a text spells."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from batchwright._engine.core.ledger import Ledger
from batchwright._engine.core.notices import Notice
from batchwright._engine.core.ragged import Ragged, offsets_of
from batchwright._engine.text.checking import EngineMismatchError, RunningCheck
from batchwright._engine.text.literal import any_of
from batchwright._engine.text.reference import ReferenceEngine
from batchwright._engine.text.routes.base import Route
from batchwright._engine.text.routes.choice import choose_route

_WORTH_A_ROUTE = 1 << 20  # Characters.


class Engine(Protocol):
    name: str

    def encode(self, texts: Sequence[str], ledger: Ledger) -> Ragged: ...


class BytesEngine:
    name = "bytes"

    def encode(self, texts: Sequence[str], ledger: Ledger) -> Ragged:
        encoded = [text.encode() for text in texts]
        values = np.frombuffer(b"".join(encoded), np.uint8).astype(np.uint32)
        return Ragged(values, offsets_of([len(content) for content in encoded]))


class PythonEngine:
    """With `aliases`, which map to ids, it parses those and keeps the tokens' own spellings as text."""

    name = "transformers"

    def __init__(self, tokenizer: Any, aliases: Mapping[str, int] | None = None) -> None:
        self._tokenizer, self._aliases = tokenizer, aliases
        self._any_alias = any_of(aliases or ())

    def encode(self, texts: Sequence[str], ledger: Ledger) -> Ragged:
        return Ragged.from_lists([self._encode(text) for text in texts], np.uint32)

    def _encode(self, text: str) -> list[int]:
        aliases = self._aliases or {}
        options = {"add_special_tokens": False, "split_special_tokens": self._aliases is not None, "verbose": False}
        ids: list[int] = []
        for piece in self._any_alias.split(text) if aliases else [text]:
            ids += [aliases[piece]] if piece in aliases else self._tokenizer.encode(piece, **options)
        return ids


class FastEngine:
    """A fast route, checked against the reference as it goes."""

    def __init__(self, route: Route, reference: ReferenceEngine) -> None:
        self.name, self.reference = route.name, reference
        self._encode = route
        self._check = RunningCheck(reference, route.name)

    def encode(self, texts: Sequence[str], ledger: Ledger) -> Ragged:
        try:
            ids = self._encode(texts)
            self._check(texts, ids)
        except (KeyboardInterrupt, SystemExit, EngineMismatchError):
            raise
        except BaseException:  # A panic in Rust is no Exception.
            ledger.count(Notice.FALLBACK_BATCHES)
            return self.reference(texts)
        return ids


class PatientEngine:
    """The reference, until it has spent about as long as building a fast route takes."""

    def __init__(self, reference: ReferenceEngine) -> None:
        self.name, self.reference = reference.name, reference
        self._characters = 0

    def encode(self, texts: Sequence[str], ledger: Ledger) -> Ragged:
        self._characters += sum(map(len, texts))
        engine = self._fastest if self._characters > _WORTH_A_ROUTE else self.reference
        return engine.encode(texts, ledger)

    @cached_property
    def _fastest(self) -> Engine:
        return fastest_engine(self.reference)


def fastest_engine(reference: ReferenceEngine) -> Engine:
    route = choose_route(reference)
    return reference if route is None else FastEngine(route, reference)
