"""The reference: `tokenizers`, whose ids are right by definition."""

from __future__ import annotations

import re
import secrets
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import islice, pairwise
from typing import Any, cast

import msgspec
import numpy as np

from batchwright._engine.core.counters import Counters
from batchwright._engine.core.ragged import Array, Ragged, offsets_of
from batchwright._engine.tokenizer.spec import Tree, tree_of

# The library holds over 100 bytes for each character of a text, so a longer one is encoded in stretches.
_STRETCH = 1 << 16
_STRETCHES_AT_ONCE = 16
# A cut is tried where a word ends at white space or, in scripts without any, where one begins after punctuation.
_CUT_PLACES = (re.compile(r"(?<=\S)(?=\s)"), re.compile(r"(?<=[^\w\s])(?=\w)"))
_CUTS_TRIED = 4
_CONTEXT = 1 << 8

# Options with which a BPE model finds a piece otherwise than by joining two others as they are spelled.
_WAYS_AROUND_MERGES = ("ignore_merges", "byte_fallback", "continuing_subword_prefix", "end_of_word_suffix")


class Reference:
    """Runs a pipeline in bounded memory, however long a text is."""

    name = "tokenizers"

    def __init__(self, pipeline: bytes, model: Any = None) -> None:
        """`model` is the pipeline's model, if one is loaded already. Parsing it is most of the work."""
        self.pipeline, self._model = pipeline, model

    @cached_property
    def tree(self) -> Tree:
        return tree_of(self.pipeline)

    @cached_property
    def steps(self) -> Tree:
        """The `tree` with nothing of the model but its type, which is many times faster to read."""
        steps: Tree = msgspec.to_builtins(_outline_of(self.pipeline))
        return steps

    @property
    def model_type(self) -> str | None:
        return cast(str | None, self.steps["model"]["type"])

    @cached_property
    def tokenizer(self) -> Any:
        from tokenizers import Tokenizer, models

        model = self._model
        if model is None and self.model_type != "Unigram":
            return Tokenizer.from_buffer(self.pipeline)
        if model is None:
            unigram = self.tree["model"]
            # The library's JSON parser can miss a score's last digit, which decides between tied segmentations.
            scores = [(piece, float(score)) for piece, score in unigram["vocab"]]
            model = models.Unigram(scores, unigram["unk_id"], unigram.get("byte_fallback", False))
        added = {token["content"]: token["id"] for token in self.steps["added_tokens"]}
        stand_in = {"type": "WordLevel", "vocab": added, "unk_token": ""}
        tokenizer = Tokenizer.from_str(msgspec.json.encode(self.steps | {"model": stand_in}).decode())
        tokenizer.model = model
        return tokenizer

    def encode(self, texts: Sequence[str], counters: Counters | None = None) -> Ragged:
        texts = list(texts)
        if max(map(len, texts), default=0) <= _STRETCH:
            return self._encode_whole(texts)
        borders = [self._borders(text) for text in texts]
        stretches = (
            text[start:stop] for text, cuts in zip(texts, borders, strict=True) for start, stop in pairwise(cuts)
        )
        encoded = Ragged.joined([self._encode_whole(group) for group in _in_groups(stretches)])
        first_stretches = offsets_of([len(cuts) - 1 for cuts in borders])
        return Ragged(encoded.values, encoded.offsets[first_stretches])

    def with_offsets(self, texts: Sequence[str]) -> list[tuple[Array, Array]]:
        """Each text's ids, and the `(start, stop)` characters of each."""
        short = [text for text in texts if len(text) <= _STRETCH]
        encodings = iter(self.tokenizer.encode_batch(short, add_special_tokens=False))
        return [_arrays(next(encodings)) if len(text) <= _STRETCH else self._long_with_offsets(text) for text in texts]

    def _find_cut(self, text: str, start: int) -> int | None:
        """A place soon after `start` where the text may be cut with no change to its ids."""
        for pattern in _CUT_PLACES:
            for found in islice(pattern.finditer(text, start, start + _STRETCH // 2), _CUTS_TRIED):
                if self._is_safe_cut(text, found.start()):
                    return found.start()
        return None

    def _is_safe_cut(self, text: str, place: int) -> bool:
        """The model never looks across the border of a word, and the steps before it look only a little way."""
        left, right = text[max(place - _CONTEXT, 0) : place], text[place : place + _CONTEXT]
        whole, before, after = (
            self.tokenizer.encode(part, add_special_tokens=False) for part in (left + right, left, right)
        )
        count = len(before.ids)
        if whole.ids != before.ids + after.ids or not 0 < count < len(whole.ids):
            return False
        return bool(whole.word_ids[count - 1] != whole.word_ids[count])

    def _borders(self, text: str) -> list[int]:
        cuts = (self._find_cut(text, start) for start in range(_STRETCH, len(text), _STRETCH))
        return [0, *(cut for cut in cuts if cut is not None), len(text)]

    def _encode_whole(self, texts: Sequence[str]) -> Ragged:
        encodings = self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return Ragged.from_lists([encoding.ids for encoding in encodings], np.uint32)

    def _long_with_offsets(self, text: str) -> tuple[Array, Array]:
        ids, offsets = [], []
        for start, stop in pairwise(self._borders(text)):
            stretch_ids, stretch_offsets = _arrays(self.tokenizer.encode(text[start:stop], add_special_tokens=False))
            ids.append(stretch_ids)
            offsets.append(stretch_offsets + start)
        return np.concatenate(ids), np.concatenate(offsets)


def _arrays(encoding: Any) -> tuple[Array, Array]:
    return np.array(encoding.ids, np.uint32), np.array(encoding.offsets, np.int64).reshape(-1, 2)


def _in_groups(stretches: Iterator[str]) -> Iterator[list[str]]:
    group: list[str] = []
    size = 0
    for stretch in stretches:
        group.append(stretch)
        size += len(stretch)
        if size >= _STRETCH * _STRETCHES_AT_ONCE:
            yield group
            group, size = [], 0
    yield group


def steps_alone(tree: Tree) -> Any:
    """A tokenizer with a pipeline's normalizer and pre-tokenizer, and without its model, which is slow to load."""
    from tokenizers import Tokenizer

    steps = {stage: tree[stage] for stage in ("normalizer", "pre_tokenizer")}
    model = {"type": "WordLevel", "vocab": {}, "unk_token": ""}
    return Tokenizer.from_str(msgspec.json.encode(steps | {"model": model}).decode())


def make_aliases(control_tokens: Mapping[int, str]) -> dict[str, str]:
    """From each control token's spelling to an alias."""
    salt = secrets.token_hex(8)
    return {text: f"<{salt}.{number}>" for number, text in control_tokens.items()}


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Finds the longest of `texts` at each place, as a group, so that `split` keeps it. Without any it finds none."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(texts, key=len, reverse=True))) or '(?!)'})")


def literal_reference(reference: Reference, aliases: Mapping[str, str]) -> Reference:
    """A copy in which no text spells a control token: they are renamed to `aliases`, which no input can foresee.

    `split_special_tokens` is not enough, since T5's vocabulary itself holds `</s>`.
    """
    tree, model = reference.tree, reference.tree["model"]
    # Loading a model is most of the work, and most models never give a control token by themselves.
    is_shared = not any(_may_give(model, spelling) for spelling in aliases)
    added = [token | {"content": aliases.get(token["content"], token["content"])} for token in tree["added_tokens"]]
    renamed = _renamed(model if is_shared else _without_merges_of(model, aliases), aliases)
    pipeline = msgspec.json.encode(tree | {"added_tokens": added, "model": renamed})
    return Reference(pipeline, reference.tokenizer.model if is_shared else None)


def _may_give(model: Tree, piece: str) -> bool:
    """False only where it is certain that no text leads the model to that piece."""
    vocabulary = model["vocab"]
    if model["type"] != "BPE":
        return True
    if piece not in vocabulary:
        return False
    if len(piece) == 1 or any(model.get(option) for option in _WAYS_AROUND_MERGES):
        return True
    return any(piece[:cut] in vocabulary and piece[cut:] in vocabulary for cut in range(1, len(piece)))


def _without_merges_of(model: Tree, pieces: Collection[str]) -> Tree:
    if "merges" not in model:
        return model
    merges = [
        (left, right)
        for left, right in msgspec.json.decode(model["merges"], type=list[tuple[str, str]])
        if left not in pieces and right not in pieces and left + right not in pieces
    ]
    return model | {"merges": merges}


def _renamed(model: Tree, aliases: Mapping[str, str]) -> Tree:
    if isinstance(model["vocab"], dict):
        renamed = model | {"vocab": {aliases.get(piece, piece): number for piece, number in model["vocab"].items()}}
    else:
        renamed = model | {"vocab": [(aliases.get(piece, piece), score) for piece, score in model["vocab"]]}
    if model.get("unk_token") in aliases:
        renamed["unk_token"] = aliases[model["unk_token"]]
    return renamed


class _Model(msgspec.Struct):
    type: str | None = None


class _Outline(msgspec.Struct):
    model: _Model
    normalizer: Tree | None = None
    pre_tokenizer: Tree | None = None
    decoder: Tree | None = None
    added_tokens: list[Tree] = []


@lru_cache(maxsize=1)
def _outline_of(pipeline: bytes) -> _Outline:
    """A job asks several times, and each reading passes over the whole vocabulary."""
    return msgspec.json.decode(pipeline, type=_Outline)
