"""BPE through fastokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from batchwright._engine.core.ragged import Ragged
from batchwright._engine.text.literal import any_of
from batchwright._engine.text.pipeline import Tree, kinds_of, steps_of
from batchwright._engine.text.routes.base import Encode, encode_apart


class Fastokens:
    """Raises on construction if the library refuses the pipeline."""

    name = "fastokens"

    def __init__(self, pipeline: str) -> None:
        import fastokens

        self._tokenizer = fastokens.Tokenizer.from_json_str(pipeline)

    def __call__(self, texts: Sequence[str]) -> Ragged:
        values, offsets = self._tokenizer.encode_batch_flat(list(texts), False, False)
        return Ragged(np.frombuffer(values, "<u4"), np.frombuffer(offsets, "<i8"))


@dataclass(frozen=True)
class Spacing:
    """How a `Metaspace` step spells spaces."""

    mark: str
    prepends: bool
    splits: bool

    @classmethod
    def of(cls, tree: Tree) -> "Spacing | None":
        """None unless that step is all that the pipeline does before its model."""
        if kinds_of(tree["normalizer"]) or kinds_of(tree["pre_tokenizer"]) != ["Metaspace"]:
            return None
        [step] = steps_of(tree["pre_tokenizer"])
        return cls(step["replacement"], step["prepend_scheme"] != "never", step["split"])

    def respell(self, text: str) -> str:
        marked = text.replace(" ", self.mark)
        return self.mark + marked if self.prepends and marked and not marked.startswith(self.mark) else marked


class MetaspaceBpe:
    """fastokens lacks the `Metaspace` step of Llama 2 and Mistral, so it gets texts on which that step is done.

    Where a text holds an added token, what is prepended depends on more than its start. Those go to `reference`.
    """

    name = "fastokens"

    def __init__(self, tree: Tree, spacing: Spacing, reference: Encode) -> None:
        words = {"Regex": f"{spacing.mark}[^{spacing.mark}]*"}
        splitter = {"type": "Split", "pattern": words, "behavior": "Isolated", "invert": False}
        rest: Tree = {"added_tokens": [], "pre_tokenizer": splitter if spacing.splits else None, "decoder": None}
        self._model = Fastokens(msgspec.json.encode(tree | rest).decode())
        self._spacing, self._reference = spacing, reference
        self._added = any_of(token["content"] for token in tree["added_tokens"])

    def __call__(self, texts: Sequence[str]) -> Ragged:
        holds_added = [self._added.search(text) is not None for text in texts]
        return encode_apart(texts, holds_added, self._encode_plain, self._reference)

    def _encode_plain(self, texts: Sequence[str]) -> Ragged:
        return self._model([self._spacing.respell(text) for text in texts])
