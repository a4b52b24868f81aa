"""The running check: a sample of a job's ids is compared with those of the tokenizer itself.

`Sampler` picks texts where they are encoded. `Verifier` compares them, if it can in the user's process, which has the
loaded tokenizer. So the workers of a small job need not load a large vocabulary.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from batchwright._engine.core.errors import BatchwrightError, brief, warn
from batchwright._engine.core.ragged import Array, Ragged, Texts
from batchwright._engine.tokenizer.reference import Reference
from batchwright._engine.tokenizer.spec import TokenizerSpec

# A text, and the ids that were stored for it, less those that are put around every text.
Sample = tuple[str, list[int]]
Encode = Callable[[Sequence[str]], Ragged]

# The reference is some 100 times slower, so it sees the first characters of a job and then one for each 1,024 bytes.
_FIRST_SAMPLE = 1 << 15
_SAMPLE_RATE = 1024
_COST_OF_A_TEXT = 16
# A longer text is compared at its start, at its end and somewhere between. Near a cut, tokens may differ.
_WHOLE, _EXCERPT, _EDGE_TOKENS = 1 << 15, 1 << 12, 64
# One process cannot compare the samples of many workers for long, so each hands over this much, and then little.
_FIRST_HANDED_OVER, _LATER_HANDED_OVER = 1 << 19, 1 << 11

_ENCODING_METHODS = {"__call__", "_call_one", "_encode_plus", "_batch_encode_plus", "_convert_encoding"}


class Sampler:
    """Picks random texts, and each that is far longer than all before it.

    With `hands_over` it keeps them for `take`, as far as there is room. It compares all others itself, at once.
    """

    def __init__(self, reference: Reference, *, hands_over: bool = False) -> None:
        self._reference, self._hands_over = reference, hands_over
        self._room = _FIRST_HANDED_OVER if hands_over else 0
        self._kept: list[Sample] = []
        self._budget: float = _FIRST_SAMPLE
        self._longest = 0
        self._random = np.random.default_rng(0)

    def offer(self, texts: Texts, ids: Ragged, backend: str, encode: Encode) -> None:
        """`encode` gave the ids, and `engine` is its name."""
        samples: list[Sample] = []
        self._budget += len(texts.utf8.values) / _SAMPLE_RATE
        for index in map(int, self._random.permutation(len(texts))) if self._budget > 0 else ():
            picked = self._samples_of(texts[index], ids[index], encode)
            samples += picked
            self._budget -= sum(len(text) + _COST_OF_A_TEXT for text, _ in picked)
            if self._budget <= 0:
                break
        if (sizes := texts.utf8.lengths).max(initial=0) > 2 * self._longest:
            index, self._longest = int(sizes.argmax()), int(sizes.max())
            samples += self._samples_of(texts[index], ids[index], encode)
        rest = [sample for sample in samples if not self._keep(sample)]
        if fast_backends_in(backend) and rest and (wrong := _first_difference(rest, self._reference.encode)):
            raise BackendMismatchError(f"{backend} and tokenizers disagree on {brief(wrong[0])}")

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

    def _samples_of(self, text: str, ids: Array, encode: Encode) -> list[Sample]:
        """Excerpts stand for a long text if their ids, but for those near a cut, are among the text's."""
        if len(text) > _WHOLE:
            start = int(self._random.integers(len(text) - _EXCERPT))
            excerpts = [text[:_EXCERPT], text[start : start + _EXCERPT], text[-_EXCERPT:]]
            encoded, stored = encode(excerpts), ids.tobytes()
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
        self._spec = spec if spec is not None and spec.pipeline is not None else None
        self._has_warned = False

    def __call__(self, samples: Sequence[Sample], backend: str | None) -> None:
        spec = self._spec
        if spec is None or not samples:
            return
        is_fast = bool(fast_backends_in(backend))
        if (is_fast or spec.loaded is not None) and (wrong := _first_difference(samples, self._encode)):
            text, stored, expected = wrong
            if is_fast:
                raise BackendMismatchError(f"{backend} and tokenizers disagree on {brief(text)}")
            raise BatchwrightError(
                f"The loaded tokenizer gives {brief(expected)} for {brief(text)}, and the copy of it that the workers "
                f"run gives {brief(stored)}. It does something that its tokenizer.json does not say. "
                "Tokenise with it yourself, and give records that hold input_ids."
            )
        if (
            spec.published_steps
            and not self._has_warned
            and (wrong := _first_difference(samples, self._published.encode))
        ):
            self._has_warned = True
            warn(
                f"As transformers loads it, the tokenizer {spec.name} differs from its own tokenizer.json on "
                f"this data, such as on {brief(wrong[0])}. The store has the loaded tokenizer's ids. If the model "
                "was trained, or will run, on that file's ids, give the file's path as the tokenizer."
            )

    def _encode(self, texts: Sequence[str]) -> Ragged:
        """With the object that the user loaded. A cached tokenizer has none, and its copy is enough."""
        loaded: Any = self._spec and self._spec.loaded
        if loaded is None:
            return self._reference.encode(texts)
        with settings_kept(getattr(loaded, "backend_tokenizer", loaded)):
            if hasattr(loaded, "backend_tokenizer"):
                ids = loaded(texts, add_special_tokens=False, split_special_tokens=False, verbose=False)["input_ids"]
            else:
                ids = [loaded.encode(text, add_special_tokens=False).ids for text in texts]
        return Ragged.from_lists(ids, np.uint32)

    @cached_property
    def _reference(self) -> Reference:
        assert self._spec and self._spec.pipeline
        return Reference(self._spec.pipeline, self._spec.loaded_model)

    @cached_property
    def _published(self) -> Reference:
        assert self._spec and self._spec.published_steps
        steps = self._reference.steps | msgspec.json.decode(self._spec.published_steps)
        return Reference(msgspec.json.encode(steps), self._reference.tokenizer.model)


def _first_difference(samples: Sequence[Sample], encode: Encode) -> tuple[str, list[int], list[int]] | None:
    """A text, its stored ids, and those that `encode` gives."""
    expected = encode([text for text, _ in samples])
    compared = ((text, stored, expected[index].tolist()) for index, (text, stored) in enumerate(samples))
    return next((row for row in compared if row[1] != row[2]), None)


class BackendMismatchError(BatchwrightError):
    """A fast backend and the reference disagree."""


def fast_backends_in(backend: str | None) -> list[str]:
    """The backends that a summary names and that `engine="tokenizers"` rules out."""
    return [name for name in ("fastokens", "word cache") if name in (backend or "")]


def copy_is_enough(spec: TokenizerSpec) -> bool:
    """Whether later jobs can do without the loaded tokenizer, because its class adds nothing to its pipeline."""
    if spec.loaded is None:
        return False
    owners = [cls for cls in type(spec.loaded).__mro__ if vars(cls).keys() & _ENCODING_METHODS]
    return all(cls.__module__.startswith("transformers.tokenization_utils") for cls in owners)


@contextmanager
def settings_kept(backend: Any) -> Iterator[None]:
    """Switch off what a job never does. The tokenizer is the user's, and gets its settings back."""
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
