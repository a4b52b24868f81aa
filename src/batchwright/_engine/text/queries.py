"""The ids that a text may have inside a document, for finding it."""

from functools import lru_cache
from pathlib import Path

from batchwright._engine.core.errors import brief, warn
from batchwright._engine.core.ledger import Ledger
from batchwright._engine.text.encoder import repair_surrogates
from batchwright._engine.text.engines import BytesEngine, Engine
from batchwright._engine.text.literal import literal_reference, make_aliases
from batchwright._engine.text.pipeline import unknown_id
from batchwright._engine.text.reference import ReferenceEngine

# Some tokenizers put a space before every text. Only after one of these do they spell a word without it.
_OPENINGS = ("\n", "(")


class Speller:
    """`pipeline` is a store's `tokenizer.json`, or None for `"bytes"`."""

    def __init__(self, pipeline: str | None) -> None:
        self._engine: Engine = BytesEngine() if pipeline is None else ReferenceEngine(pipeline)
        tree = self._engine.tree if isinstance(self._engine, ReferenceEngine) else None
        self._unknown_id = tree and unknown_id(tree)
        added = tree["added_tokens"] if tree else ()
        self._control_tokens = {token["id"]: token["content"] for token in added if token["special"]}

    def spellings(self, text: str) -> list[list[int]]:
        """With and without a leading space, and with control tokens both parsed and as text.

        None of them ends with another, which would find the same place twice.
        """
        text = repair_surrogates(text.removeprefix(" ") or text, Ledger())
        found = _spellings(self._engine, text)
        spells_control_token = any(token in text for token in self._control_tokens.values())
        if isinstance(self._engine, ReferenceEngine) and spells_control_token:
            found += _spellings(literal_reference(self._engine, make_aliases(self._control_tokens)), text)
        elif any(self._unknown_id in ids for ids in found):
            warn(f"The tokenizer cannot spell all of {brief(text)}, so hits may hold other unknown text in its place.")
        distinct: list[list[int]] = []
        for ids in sorted(filter(None, found), key=len):
            if not any(ids[-len(shorter) :] == shorter for shorter in distinct):
                distinct.append(ids)
        return distinct


@lru_cache(maxsize=2)
def speller_of(tokenizer_file: Path | None) -> Speller:
    """Loading takes longer than most searches. A store's files never change, so the path is key enough."""
    return Speller(None if tokenizer_file is None else tokenizer_file.read_text(encoding="utf-8"))


def _spellings(engine: Engine, text: str) -> list[list[int]]:
    def encode(whole: str) -> list[int]:
        ids: list[int] = engine.encode([whole], Ledger()).values.tolist()
        return ids

    found = [encode(text), encode(f" {text}")]
    for opening in _OPENINGS:
        before, ids = encode(opening), encode(opening + text)
        if ids[: len(before)] == before:
            found.append(ids[len(before) :])
    return found
