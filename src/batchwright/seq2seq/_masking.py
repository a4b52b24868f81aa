"""From a prompt, a response and the private parts of the prompt to tokens with masks."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from batchwright._engine.core.checks import check_choice, check_integer
from batchwright._engine.core.errors import ArgumentError, brief, warn
from batchwright._engine.core.ragged import Array, Ragged, offsets_of
from batchwright._engine.text.encoder import Encoder, SpecialTokens
from batchwright._engine.text.literal import rename_tokens
from batchwright._engine.text.load import load_tokenizer
from batchwright._engine.text.reference import ReferenceEngine
from batchwright.seq2seq._types import TransformLayerTestInput, TransformLayerTrainInput

NoiseSpans = Iterable[tuple[int, int] | str] | None

_SURROGATE = re.compile("[\ud800-\udfff]")


class MaskingTokenizer:
    """Builds the collator's examples from text.

    `noise_spans` names the parts of the prompt to obfuscate: `(start, stop)` character offsets, or strings, each for
    all its occurrences. None is the whole prompt. A token that touches a span is in `noise_mask`.

    Args:
        tokenizer: A transformers tokenizer, a hub name, a folder or a `tokenizer.json`.
        special_tokens: `"text"` keeps the spelling of a control token as text; `"parse"` makes it that token, as a
            prompt rendered by a chat template needs.
    """

    def __init__(self, tokenizer: Any, *, special_tokens: SpecialTokens = "text") -> None:
        check_choice("special_tokens", special_tokens, ("text", "parse"))
        spec = load_tokenizer(tokenizer)
        if spec.pipeline is None:
            raise ArgumentError(f"The tokenizer {spec.name} gives no character offsets; use a fast tokenizer.")
        self._encoder = Encoder(spec, special_tokens)
        literal = special_tokens == "text" and bool(spec.control_tokens)
        self._engine = ReferenceEngine(
            rename_tokens(spec.pipeline, self._encoder.aliases) if literal else spec.pipeline
        )
        self._spellings = re.compile("|".join(map(re.escape, spec.control_tokens.values()))) if literal else None

    def train_input(
        self, prompt: str, response: str, noise_spans: NoiseSpans = None
    ) -> TransformLayerTrainInput[torch.Tensor]:
        """The prompt and response as one text that ends in EOS. `loss_mask` covers the response and the EOS."""
        self._check(prompt, response)
        body, offsets = self._encode(prompt + response)
        ids, first = self._document(body), len(self._encoder.spec.prefix)
        noise, loss = np.zeros(len(ids), bool), np.ones(len(ids), bool)
        noise[first : first + len(body)] = _touching(offsets, _noisy_characters(prompt, noise_spans))
        loss[:first] = False
        loss[first : first + len(body)] = offsets[:, 1] > len(prompt)
        return {"input_ids": torch.tensor(ids), "noise_mask": torch.tensor(noise), "loss_mask": torch.tensor(loss)}

    def test_input(
        self, prompt: str, response: str, noise_spans: NoiseSpans = None
    ) -> TransformLayerTestInput[torch.Tensor]:
        """The prompt alone, with the response and EOS as `labels`: for generating, or for an encoder-decoder."""
        self._check(prompt, response)
        spec, (body, offsets) = self._encoder.spec, self._encode(prompt)
        ids = np.array([*spec.prefix, *body.tolist(), *spec.suffix], np.int64)
        noise = np.zeros(len(ids), bool)
        noise[len(spec.prefix) :][: len(body)] = _touching(offsets, _noisy_characters(prompt, noise_spans))
        # A tokenizer that wraps a text on both sides wraps its labels too. A lone BOS belongs to the prompt.
        labels = self._document(self._encode(response)[0])[0 if spec.suffix else len(spec.prefix) :]
        return {"input_ids": torch.tensor(ids), "noise_mask": torch.tensor(noise), "labels": torch.tensor(labels)}

    def _check(self, prompt: str, response: str) -> None:
        for name, text in (("prompt", prompt), ("response", response)):
            if not isinstance(text, str):
                raise ArgumentError(f"{name} is {brief(text)}; give a string.")
            if not text.isascii() and (found := _SURROGATE.search(text)):
                raise ArgumentError(f"{name} has a lone surrogate at character {found.start()}; replace it.")
            if self._spellings and (found := self._spellings.search(text)):
                warn(f"The {name} spells {found[0]!r}, which was kept as text. Use special_tokens='parse' to parse it.")

    def _encode(self, text: str) -> tuple[Array, Array]:
        """The ids of the text alone, and each one's `(start, stop)` characters."""
        encoding = self._engine.backend.encode(text, add_special_tokens=False)
        ids, prefix = encoding.ids, self._encoder.spec.prefix
        # A rendered chat may spell the BOS that the tokenizer adds anyway.
        skip = len(prefix) if tuple(ids[: len(prefix)]) == prefix else 0
        return np.array(ids[skip:], np.int64), np.array(encoding.offsets[skip:], np.int64).reshape(-1, 2)

    def _document(self, body: Array) -> Array:
        return self._encoder.wrap(Ragged(body, offsets_of([len(body)]))).values


def _noisy_characters(prompt: str, spans: NoiseSpans) -> Array:
    if isinstance(spans, str):
        spans = [spans]
    noisy = np.full(len(prompt), spans is None)
    for span in () if spans is None else spans:
        for start, stop in _occurrences(prompt, span) if isinstance(span, str) else [_offsets(prompt, span)]:
            noisy[start:stop] = True
    return noisy


def _occurrences(prompt: str, text: str) -> Iterator[tuple[int, int]]:
    start = prompt.find(text) if text else -1
    if start < 0:
        raise ArgumentError(f"noise_spans holds {brief(text)}, which is not in the prompt; give its exact text.")
    while start >= 0:
        yield start, start + len(text)
        start = prompt.find(text, start + 1)


def _offsets(prompt: str, span: Any) -> tuple[int, int]:
    try:
        start, stop = span
    except (TypeError, ValueError):
        raise ArgumentError(
            f"noise_spans holds {brief(span)}; give a list of (start, stop) pairs or strings."
        ) from None
    start = check_integer(f"The start of the span {brief(span)}", start, 0, len(prompt))
    return start, check_integer(f"The stop of the span {brief(span)}", stop, start, len(prompt))


def _touching(offsets: Array, marked: Array) -> Array:
    """Which tokens hold a marked character."""
    before = offsets_of(marked)[np.minimum(offsets, len(marked))]
    touching: Array = before[:, 1] > before[:, 0]
    return touching
