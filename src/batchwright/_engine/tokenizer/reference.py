"""The reference, `tokenizers`, whose ids are right by definition, and the running check of a job's ids against it.

`Sampler` picks texts where they are encoded. `Verifier` compares them, if it can in the user's process, which has the
loaded tokenizer. So the workers of a small job need not load a large vocabulary.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from itertools import islice, pairwise
from typing import Any, Protocol

import msgspec
import numpy as np

from batchwright._engine.core.counters import Counters
from batchwright._engine.core.errors import BatchwrightError, brief, warn
from batchwright._engine.core.ragged import Array, Ragged, Texts, offsets_of
from batchwright._engine.tokenizer.spec import BYTES, TokenizerSpec, Tree, tree_of

# A text, and the ids that were stored for it, less those that are put around every text.
Sample = tuple[str, list[int]]

# The library holds over 100 bytes for each character of a text, so a longer one is encoded in stretches.
_STRETCH = 1 << 16
_STRETCHES_AT_ONCE = 16
# A cut is tried where a word ends at white space or, in scripts without any, where one begins after punctuation.
_CUT_PLACES = (re.compile(r"(?<=\S)(?=\s)"), re.compile(r"(?<=[^\w\s])(?=\w)"))
_CUTS_TRIED = 4
_CONTEXT = 1 << 8

# Options with which a BPE model finds a piece otherwise than by joining two others as they are spelled.
_WAYS_AROUND_MERGES = ("ignore_merges", "byte_fallback", "continuing_subword_prefix", "end_of_word_suffix")

# The reference is some 100 times slower, so it sees the first characters of a job and then one for each 1,024 bytes.
_FIRST_SAMPLE = 1 << 15
_SAMPLE_RATE = 1024
_COST_OF_A_TEXT = 16
# A longer text is compared at its start, at its end and somewhere between. Near a cut, tokens may differ.
_WHOLE, _EXCERPT, _EDGE_TOKENS = 1 << 15, 1 << 12, 64
# One process cannot compare the samples of many workers for long, so each hands over this much, and then little.
_FIRST_HANDED_OVER, _LATER_HANDED_OVER = 1 << 19, 1 << 11


class Backend(Protocol):
    """Turns texts into ids. It adds no special tokens, and parses those that a text spells. Summaries keep `name`."""

    name: str

    def encode(self, texts: Sequence[str], counters: Counters) -> Ragged: ...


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
        return outline_of(self.pipeline)

    @cached_property
    def tokenizer(self) -> Any:
        from tokenizers import Tokenizer, models

        model = self._model
        if model is None and self.steps["model"]["type"] != "Unigram":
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
        """Whether a cut there changes no id. The model never looks across words, and other steps only a little way."""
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


class _Model(msgspec.Struct):
    type: str | None = None


class _Outline(msgspec.Struct):
    model: _Model
    normalizer: Tree | None = None
    pre_tokenizer: Tree | None = None
    decoder: Tree | None = None
    added_tokens: list[Tree] = []


@lru_cache(maxsize=1)  # A job asks several times, and each reading passes over the whole vocabulary.
def outline_of(pipeline: bytes) -> Tree:
    """A pipeline's tree with nothing of the model but its type, which is many times faster to read."""
    outline: Tree = msgspec.to_builtins(msgspec.json.decode(pipeline, type=_Outline))
    return outline


def steps_alone(tree: Tree) -> Any:
    """A tokenizer with a pipeline's normalizer and pre-tokenizer, and without its model, which is slow to load."""
    from tokenizers import Tokenizer

    steps = {stage: tree[stage] for stage in ("normalizer", "pre_tokenizer")}
    model = {"type": "WordLevel", "vocab": {}, "unk_token": ""}
    return Tokenizer.from_str(msgspec.json.encode(steps | {"model": model}).decode())


# Keeping the spelling of a control token as text.


def make_aliases(control_tokens: Mapping[int, str]) -> dict[str, str]:
    """An alias for each control token's spelling."""
    salt = secrets.token_hex(8)
    return {text: f"<{salt}.{number}>" for number, text in control_tokens.items()}


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern for the longest of `texts` at each place, as a group, so that `split` keeps it."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(texts, key=len, reverse=True))) or '(?!)'})")


def literal_reference(reference: Reference, aliases: Mapping[str, str]) -> Reference:
    """A copy in which no text spells a control token: they are renamed to `aliases`, which no input can foresee.

    `split_special_tokens` is not enough, since T5's vocabulary itself holds `</s>`.
    """
    tree, model = reference.tree, dict(reference.tree["model"])
    # Loading a model is most of the work, and most models never give a control token by themselves.
    is_shared = not any(_may_give(model, spelling) for spelling in aliases)
    if "merges" in model and not is_shared:
        merges = msgspec.json.decode(model["merges"], type=list[tuple[str, str]])
        model["merges"] = [(a, b) for a, b in merges if a not in aliases and b not in aliases and a + b not in aliases]
    if isinstance(model["vocab"], dict):
        model["vocab"] = {aliases.get(piece, piece): number for piece, number in model["vocab"].items()}
    else:
        model["vocab"] = [(aliases.get(piece, piece), score) for piece, score in model["vocab"]]
    if model.get("unk_token") in aliases:
        model["unk_token"] = aliases[model["unk_token"]]
    added = [token | {"content": aliases.get(token["content"], token["content"])} for token in tree["added_tokens"]]
    pipeline = msgspec.json.encode(tree | {"added_tokens": added, "model": model})
    return Reference(pipeline, reference.tokenizer.model if is_shared else None)


def _may_give(model: Tree, piece: str) -> bool:
    """Whether some text may lead the model to that piece. False only where that is certain."""
    vocabulary = model["vocab"]
    if model["type"] != "BPE":
        return True
    if piece not in vocabulary:
        return False
    if len(piece) == 1 or any(model.get(option) for option in _WAYS_AROUND_MERGES):
        return True
    return any(piece[:cut] in vocabulary and piece[cut:] in vocabulary for cut in range(1, len(piece)))


# The running check.


class BackendMismatchError(BatchwrightError):
    """A fast backend and the reference disagree."""


def fast_backends_in(backend: str | None) -> list[str]:
    """The backends that a summary names and that `engine="tokenizers"` rules out."""
    return [name for name in ("fastokens", "word cache") if name in (backend or "")]


class Sampler:
    """Picks random texts to be checked, and each that is far longer than all before it.

    With `hands_over` it keeps them for `take`, as far as there is room. It compares all others itself, at once.
    """

    def __init__(self, reference: Reference, *, hands_over: bool = False) -> None:
        self._reference, self._hands_over = reference, hands_over
        self._room = _FIRST_HANDED_OVER if hands_over else 0
        self._kept: list[Sample] = []
        self._budget: float = _FIRST_SAMPLE
        self._longest = 0
        self._random = np.random.default_rng(0)

    def offer(self, texts: Texts, ids: Ragged, backend: Backend) -> None:
        """Pick from some texts, for which `backend` gave these ids."""
        samples: list[Sample] = []
        self._budget += len(texts.utf8.values) / _SAMPLE_RATE
        for index in map(int, self._random.permutation(len(texts))) if self._budget > 0 else ():
            picked = self._samples_of(texts[index], ids[index], backend)
            samples += picked
            self._budget -= sum(len(text) + _COST_OF_A_TEXT for text, _ in picked)
            if self._budget <= 0:
                break
        if (sizes := texts.utf8.lengths).max(initial=0) > 2 * self._longest:
            index, self._longest = int(sizes.argmax()), int(sizes.max())
            samples += self._samples_of(texts[index], ids[index], backend)
        rest = [sample for sample in samples if not self._keep(sample)]
        if fast_backends_in(backend.name) and rest and (wrong := _first_difference(rest, self._reference.encode)):
            raise BackendMismatchError(f"{backend.name} and tokenizers disagree on {brief(wrong[0])}")

    def take(self) -> list[Sample]:
        """The samples kept since the last call."""
        kept, self._kept = self._kept, []
        if self._hands_over:
            self._room = max(self._room, _LATER_HANDED_OVER)
        return kept

    def _keep(self, sample: Sample) -> bool:
        if (cost := len(sample[0]) + _COST_OF_A_TEXT) > self._room:
            return False
        self._room -= cost
        self._kept.append(sample)
        return True

    def _samples_of(self, text: str, ids: Array, backend: Backend) -> list[Sample]:
        """Excerpts stand for a long text if their ids, but for those near a cut, are among the text's."""
        if len(text) > _WHOLE:
            start = int(self._random.integers(len(text) - _EXCERPT))
            excerpts = [text[:_EXCERPT], text[start : start + _EXCERPT], text[-_EXCERPT:]]
            encoded, stored = backend.encode(excerpts, Counters()), ids.tobytes()
            head, middle, tail = (encoded[index] for index in range(3))
            if (
                min(encoded.lengths) > 2 * _EDGE_TOKENS
                and stored.startswith(head[:-_EDGE_TOKENS].tobytes())
                and middle[_EDGE_TOKENS:-_EDGE_TOKENS].tobytes() in stored
                and stored.endswith(tail[_EDGE_TOKENS:].tobytes())
            ):
                return [(excerpt, encoded[index].tolist()) for index, excerpt in enumerate(excerpts)]
        return [(text, ids.tolist())]


class Verifier:
    """Raises unless samples have the tokenizer's ids. Warns, once, if its published `tokenizer.json` gives others."""

    def __init__(self, spec: TokenizerSpec | None) -> None:
        self._spec = spec or BYTES
        self._reference = Reference(self._spec.pipeline or b"", self._spec.loaded_model)
        self._published_steps = self._spec.published_steps

    def __call__(self, samples: Sequence[Sample], backend: str | None) -> None:
        if self._spec.pipeline is None or not samples:
            return
        is_fast = bool(fast_backends_in(backend))
        if (is_fast or self._spec.loaded is not None) and (wrong := _first_difference(samples, self._encode)):
            text, stored, expected = wrong
            if is_fast:
                raise BackendMismatchError(f"{backend} and tokenizers disagree on {brief(text)}")
            raise BatchwrightError(
                f"The loaded tokenizer gives {brief(expected)} for {brief(text)}, and the copy of it that the workers "
                f"run gives {brief(stored)}. It does something that its tokenizer.json does not say. "
                "Tokenise with it yourself, and give records that hold input_ids."
            )
        if self._published_steps and (wrong := _first_difference(samples, self._published.encode)):
            self._published_steps = None
            warn(
                f"As transformers loads it, the tokenizer {self._spec.name} differs from its own tokenizer.json on "
                f"this data, such as on {brief(wrong[0])}. The store has the loaded tokenizer's ids. If the model "
                "was trained, or will run, on that file's ids, give the file's path as the tokenizer."
            )

    def _encode(self, texts: Sequence[str]) -> Ragged:
        """Encode with the object that the user loaded. A cached tokenizer has none, and its pipeline is enough."""
        if (loaded := self._spec.loaded) is None:
            return self._reference.encode(texts)
        with default_settings(loaded):
            if hasattr(loaded, "backend_tokenizer"):
                ids = loaded(texts, add_special_tokens=False, split_special_tokens=False, verbose=False)["input_ids"]
            else:
                ids = [loaded.encode(text, add_special_tokens=False).ids for text in texts]
        return Ragged.from_lists(ids, np.uint32)

    @cached_property
    def _published(self) -> Reference:
        steps = self._reference.steps | msgspec.json.decode(self._published_steps or "")
        return Reference(msgspec.json.encode(steps), self._reference.tokenizer.model)


def _first_difference(
    samples: Sequence[Sample], encode: Callable[[Sequence[str]], Ragged]
) -> tuple[str, list[int], list[int]] | None:
    """The first text for which `encode` gives other ids, with its stored ids and those."""
    expected = encode([text for text, _ in samples])
    compared = ((text, stored, expected[index].tolist()) for index, (text, stored) in enumerate(samples))
    return next((row for row in compared if row[1] != row[2]), None)


@contextmanager
def default_settings(tokenizer: Any) -> Iterator[None]:
    """Switch off a loaded tokenizer's truncation and padding for a while. It is the user's, and gets them back."""
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not hasattr(backend, "no_truncation"):  # A tokenizer in Python keeps no such settings.
        yield
        return
    truncation, padding, splits = backend.truncation, backend.padding, backend.encode_special_tokens
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = False
    try:
        yield
    finally:
        backend.encode_special_tokens = splits
        if truncation:
            backend.enable_truncation(**truncation)
        if padding:
            backend.enable_padding(**padding)
