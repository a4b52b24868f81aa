"""Checking a job against the user's own tokenizer, which the workers have only a copy of."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec

from batchwright._engine.core.errors import BatchwrightError, brief, warn
from batchwright._engine.core.ragged import Ragged
from batchwright._engine.text.checking import EngineMismatchError, fast_engines_in
from batchwright._engine.text.pipeline import tree_of
from batchwright._engine.text.reference import ReferenceEngine
from batchwright._engine.text.spec import TokenizerSpec

# A text, and the ids that were stored for it, less those that are put around every text.
Specimen = tuple[str, list[int]]

# The parent process checks all workers' specimens, so after a worker's first ones they are few.
_FIRST_CHARACTERS, _LATER_CHARACTERS = 1 << 14, 1 << 11
_ENCODING_METHODS = {"__call__", "_call_one", "_encode_plus", "_batch_encode_plus", "_convert_encoding"}


class Specimens:
    """Collects some of the texts that a worker encodes."""

    def __init__(self) -> None:
        self._room = _FIRST_CHARACTERS
        self._kept: list[Specimen] = []

    def offer(self, texts: Sequence[str], ids: Ragged) -> None:
        for index, text in enumerate(texts) if self._room > 0 else ():
            if len(text) <= _FIRST_CHARACTERS:
                self._kept.append((text, ids[index].tolist()))
                self._room -= len(text) + 16
                if self._room <= 0:
                    return

    def take(self) -> list[Specimen]:
        """Those of one part of the job."""
        kept, self._kept = self._kept, []
        self._room = min(self._room, 0) + _LATER_CHARACTERS
        return kept


def check_specimens(tokenizer: Any, specimens: Sequence[Specimen], engine: str | None) -> None:
    """`tokenizer` is the object that the user loaded: one of transformers, or of tokenizers."""
    if not specimens:
        return
    with settings_kept(getattr(tokenizer, "backend_tokenizer", tokenizer)):
        expected = _encode(tokenizer, [text for text, _ in specimens])
    for (text, stored), own in zip(specimens, expected, strict=True):
        if stored == own:
            continue
        if fast_engines_in(engine):
            raise EngineMismatchError(f"{engine} and the loaded tokenizer disagree on {brief(text)}")
        raise BatchwrightError(
            f"The loaded tokenizer gives {brief(own)} for {brief(text)}, and the copy of it that the workers run gives "
            f"{brief(stored)}. It does something that its tokenizer.json does not say. "
            "Tokenise with it yourself, and give records that hold input_ids."
        )


class PublishedCheck:
    """Warns, once, if the published `tokenizer.json` gives other ids for the job's own text."""

    def __init__(self, spec: TokenizerSpec | None) -> None:
        self._published: ReferenceEngine | None = None
        if spec is not None and spec.pipeline and spec.published_steps:
            tree = tree_of(spec.pipeline) | msgspec.json.decode(spec.published_steps)
            self._name = spec.name
            self._published = ReferenceEngine(msgspec.json.encode(tree).decode(), spec.loaded_model)

    def __call__(self, specimens: Sequence[Specimen]) -> None:
        if self._published is None or not specimens:
            return
        published = self._published([text for text, _ in specimens])
        for index, (text, stored) in enumerate(specimens):
            if stored != published[index].tolist():
                self._published = None
                warn(
                    f"As transformers loads it, the tokenizer {self._name} differs from its own tokenizer.json on "
                    f"this data, such as on {brief(text)}. The store has the loaded tokenizer's ids. If the model "
                    "was trained, or will run, on that file's ids, give the file's path as the tokenizer."
                )
                return


def copy_is_enough(spec: TokenizerSpec) -> bool:
    """Whether later jobs can do without the loaded tokenizer, because its class adds nothing to its pipeline."""
    if spec.loaded is None:
        return False
    owners = [cls for cls in type(spec.loaded).__mro__ if vars(cls).keys() & _ENCODING_METHODS]
    return all(cls.__module__.startswith("transformers.tokenization_utils") for cls in owners)


def _encode(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    if hasattr(tokenizer, "backend_tokenizer"):
        options = {"add_special_tokens": False, "split_special_tokens": False, "verbose": False}
        return list(tokenizer(texts, **options)["input_ids"])
    return [tokenizer.encode(text, add_special_tokens=False).ids for text in texts]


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
