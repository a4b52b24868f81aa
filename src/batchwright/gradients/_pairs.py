"""Pairs for masked and causal language models, from word swaps or from pairs of sentences; and their labels."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from functools import reduce
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import regex
import torch
from tokenizers import Tokenizer

from batchwright._engine.core.errors import ArgumentError, InputError, brief, check_choice, check_integer, counted, warn
from batchwright._engine.core.features import (
    IDS,
    IGNORE,
    LABEL,
    LOSS_MASK,
    Chunk,
    Features,
    Field,
    Track,
    decode_values,
    encode_values,
    field_of,
    widened,
)
from batchwright._engine.core.ragged import Ragged
from batchwright._engine.store.shards import MemoryDocuments
from batchwright._engine.store.store import Store, documents_of
from batchwright._engine.tokenizer.spec import BYTES

SIDES = ("factual", "alternative")
ALTERNATIVE_LABEL = "alternative_label"
_INPUT_TEXT = "input_text"  # The name under which GRADIEND's text dataset reads `text`.
_TARGETS = "target_ids"  # What to predict where the loss mask is set. The input may hold a mask token there.
_COLUMNS = {IDS: "int32", LOSS_MASK: "bool", _TARGETS: "int32"}
_TEXTS = ("text", "alternative_text")
_METADATA = ("index", "factual_words", "alternative_words")
ModelKind = Literal["masked", "causal"]
Classes = Mapping[Any, str | Iterable[str]]

# Unlike in `re`, a combining mark is part of its word. In scripts without spaces, each character is a word.
_WORD = regex.compile(r"(?V1)[\w--[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]]+|(?=\S)\X")
# After the marks that end a sentence, unless they end a title or an initial; or after a paragraph.
_SENTENCE_END = regex.compile(
    r"""(?: (?<!\b(?i:mrs?|ms|dr|prof|st|vs|[a-z]))\. | [!?…] ) [\p{Pe}\p{Pf}"']*+ (?=\s)
    | [\u3002\uff01\uff1f] [\p{Pe}\p{Pf}]*+
    | \n [ \t\r]*+ \n""",
    regex.VERBOSE,
)


@dataclass
class Pairs(Sequence[dict[str, Any]]):
    """Items for a `GradientTrainingDataset`, and counts of the texts that gave none.

    Attributes:
        items: Each has `factual`, `alternative`, `label`, `text` (also as `input_text`), `alternative_text` and
            `metadata`.
        batch_size: How many items make a row.
        stats: Counts of `pairs`, of those with `several_tokens` or `bos_added`, of `split_texts`, and of each
            reason for skipping.
        skipped: The position in the input and the reason, for everything that was left out.
    """

    items: list[dict[str, Any]] = field(default_factory=list, repr=False)
    batch_size: int = 1
    stats: Counter[str] = field(default_factory=Counter)
    skipped: list[tuple[int, str]] = field(default_factory=list, repr=False)

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Pairs(items := self.items[index], self.batch_size, Counter(pairs=len(items)))
        return self.items[index]

    def to_store(self) -> Store:
        """The pairs as a store in memory, to split, filter or save. `StoredPairs` gives the items back.

        Examples:
            >>> bw.copy(pairs.to_store(), "data/pairs")
        """
        items = self.items
        if not items:
            raise ArgumentError("There are no pairs to store; their stats say why each text was skipped.")
        tracks = {}
        for side in SIDES:
            ids, labels = (
                Ragged.from_arrays([item[side][key].numpy() for item in items], "int32") for key in (IDS, "labels")
            )
            columns = {IDS: ids.values, LOSS_MASK: labels.values != IGNORE, _TARGETS: labels.values.clip(0)}
            tracks[side] = {name: Ragged(values, ids.offsets) for name, values in columns.items()}
        values = {
            key: [_plain_label(item[key]) for item in items] for key in (LABEL, ALTERNATIVE_LABEL) if key in items[0]
        }
        metadata = {key: [item[key] for item in items] for key in _TEXTS}
        metadata |= {key: [item["metadata"][key] for item in items] for key in _METADATA}
        fields = [tuple(_field(name, column) for name, column in group.items()) for group in (values, metadata)]
        encoded = [{name: encode_values(column) for name, column in group.items()} for group in (values, metadata)]
        features = Features(tuple(Track(side, _COLUMNS) for side in SIDES), *fields)
        return Store(MemoryDocuments(Chunk(tracks, *encoded), features, pad_id=0))


class StoredPairs(Sequence[dict[str, Any]]):
    """The pairs in a store, for a `GradientTrainingDataset`. Each is read when it is needed.

    Args:
        store: What `Pairs.to_store` gave, a copy of it that was opened again, or any view of these.
        batch_size: How many pairs make a row. A `GradientLoader` makes its own batches.

    Examples:
        >>> GradientTrainingDataset(StoredPairs(bw.open("data/pairs")), creator)
    """

    def __init__(self, store: Store, batch_size: int = 1) -> None:
        types = documents_of(store, may_be_empty=True).features.column_types
        if any(f"{side}_{column}" not in types for side in SIDES for column in _COLUMNS):
            raise ArgumentError(f"The store has the columns {brief(list(types))}; give one made by Pairs.to_store.")
        self.store, self.batch_size = store, check_integer("batch_size", batch_size)

    def __len__(self) -> int:
        return len(self.store)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return StoredPairs(self.store[index], self.batch_size)
        number = range(len(self))[index]
        chunk = documents_of(self.store).read(range(number, number + 1))
        item: dict[str, Any] = {side: _model_inputs(chunk.tracks[side]) for side in SIDES}
        item |= {name: decode_values(column)[0] for name, column in chunk.values.items()}
        metadata = {name: decode_values(column)[0] for name, column in chunk.metadata.items()}
        item |= {key: metadata.pop(key) for key in _TEXTS}
        return item | {_INPUT_TEXT: item["text"], "metadata": metadata}


def _field(name: str, values: list[Any]) -> Field:
    try:
        field = reduce(widened, (field_of(name, value) for value in values))
    except ValueError as error:
        raise ArgumentError(f"The pairs' {name!r} {error}. Give all pairs numbers, or all texts.") from None
    if name == LABEL and field.kind == "text" and not field.is_list:
        return replace(field, names=tuple(sorted(set(values) - {None})))
    return field


def _model_inputs(columns: Mapping[str, Ragged]) -> dict[str, torch.Tensor]:
    ids = torch.from_numpy(columns[IDS].values.astype(np.int64))
    labels = np.where(columns[LOSS_MASK].values, columns[_TARGETS].values.astype(np.int64), IGNORE)
    return {IDS: ids, "attention_mask": torch.ones_like(ids), "labels": torch.from_numpy(labels)}


def labels_of(data: Sequence[Mapping[str, Any]]) -> list[tuple[Any, Any]]:
    """Each item's label and alternative label."""
    keys = LABEL, ALTERNATIVE_LABEL
    if not isinstance(data, StoredPairs):
        items = map(data.__getitem__, range(len(data)))
        return [(_plain_label(item.get(LABEL)), _plain_label(item.get(ALTERNATIVE_LABEL))) for item in items]
    stored, numbers = documents_of(data.store, may_be_empty=True), range(len(data))
    names = [field.name for field in stored.features.values] if numbers else []
    first, second = (decode_values(stored.values(numbers, key)) if key in names else [None] * len(data) for key in keys)
    return list(zip(first, second, strict=True))


def _plain_label(label: Any) -> Any:
    return label.tolist() if isinstance(label, torch.Tensor | np.ndarray | np.generic) else label


def _batch_by_label(labels: Sequence[tuple[Any, Any]], size: int) -> tuple[list[list[int]], list[list[int]]]:
    """Group the items' numbers by label. Returns the full batches, and what is left of each label."""
    full, waiting = [], dict[object, list[int]]()
    for index, both in enumerate(labels):
        waiting.setdefault(both, []).append(index)
        if len(waiting[both]) == size:
            full.append(waiting.pop(both))
    return full, list(waiting.values())


def rows_of_one_label(labels: Sequence[tuple[Any, Any]], size: int, drop_last: bool) -> list[list[int]] | None:
    """Group the items' numbers into rows of one label each. None unless all labels are 1, 0 or -1."""
    if not all(isinstance(label, int | float) and label in (1, 0, -1) for label, _ in labels):
        return None
    rows, waiting = _batch_by_label(labels, size)
    # What is left over makes a short row for each label, and no more is dropped than from any other data.
    left_over = [index for row in waiting for index in row]
    kept = set(left_over[: len(left_over) // size * size] if drop_last else left_over)
    return rows + [short for row in waiting if (short := [index for index in row if index in kept])]


# The builders.


def pairs_from_swaps(
    texts: Iterable[str] | Store,
    swaps: Mapping[str, str] | Iterable[tuple[str, str]],
    tokenizer: Any,
    *,
    objective: ModelKind = "masked",
    batch_size: int = 1,
    max_length: int | None = None,
    classes: Classes | None = None,
) -> Pairs:
    """One pair for each place where a text has a word of `swaps`: the model must predict it, or its counterpart.

    Args:
        texts: Strings, or a store of texts. Each is searched for whole words, in any case.
        swaps: Pairs of words, swapped in either direction. With `{"he": "she"}`, the label is 1 where the text says
            "he" and -1 where it says "she".
        tokenizer: A fast transformers tokenizer.
        objective: `"masked"` or `"causal"`, as the model is.
        batch_size: Opposite labels cancel in a gradient, so batches get one label each. Pairs left over come last.
        max_length: A longer text is split into sentences, and a sentence that is still longer is skipped and counted.
            The default is the tokenizer's limit.
        classes: The words of each label. A word then gives a pair for each class that it swaps into, as a neutral
            word does, and each item has an `alternative_label` too.

    Examples:
        >>> classes = {1: "he", -1: "she", 0: "they"}
        >>> pairs_from_swaps(texts, {"he": "they", "she": "they"}, tokenizer, classes=classes)
    """
    if isinstance(texts, str):
        raise ArgumentError(f"texts is the one string {brief(texts)}; give a list of texts.")
    builder, table = _Builder(tokenizer, objective, batch_size, max_length), _Swaps(swaps, classes)
    if isinstance(texts, Store):
        texts = (text for (text,) in builder.read(texts, 1))
    for index, text in enumerate(texts):
        parts = builder.parts([_checked_text(text, f"Text {index}")])
        found = [swap for (part,) in parts for swap in table.apply(part)]
        if not found:
            builder.skip(index, "no_match")
        for swap in found:
            if swap is None:
                builder.skip(index, "ambiguous")
            else:
                builder.add(index, *swap)
    items = builder.pairs.items
    full, left_over = _batch_by_label(labels_of(items), batch_size)
    builder.pairs.items = [items[index] for batch in full + left_over for index in batch]
    return builder.finish()


def pairs_from_sentences(
    sentences: Iterable[tuple[str, str]] | Store,
    tokenizer: Any,
    *,
    labels: Iterable[Any] | None = None,
    objective: ModelKind = "masked",
    whole_sentence: bool = False,
    batch_size: int = 1,
    max_length: int | None = None,
) -> Pairs:
    """One pair for each `(factual, alternative)`: the model must predict the words in which they differ.

    Args:
        sentences: Pairs of texts, or a store with two texts in each document.
        tokenizer, objective, batch_size, max_length: As for `pairs_from_swaps`. The pairs keep their order.
        labels: One for each pair. The default is a store's labels, or else 1.
        whole_sentence: Score a causal model on every word.

    Examples:
        >>> pairs_from_sentences([("He lost his key.", "She lost her key.")], tokenizer)
    """
    builder = _Builder(tokenizer, objective, batch_size, max_length, whole_sentence)
    if labels is None and isinstance(sentences, Store) and LABEL in sentences[0]:
        labels = [document[LABEL] for document in sentences]
    given = list(builder.read(sentences, 2) if isinstance(sentences, Store) else sentences)
    labels = [1] * len(given) if labels is None else list(labels)
    if len(labels) != len(given):
        raise ArgumentError(f"Got {counted(len(labels), 'label')} for {counted(len(given), 'pair')}; give one each.")
    for index, (pair, label) in enumerate(zip(given, labels, strict=True)):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InputError(f"Pair {index} is {brief(pair)}; give (factual, alternative).")
        parts = builder.parts([_checked_text(text, f"A sentence of pair {index}") for text in pair])
        for factual, alternative in [part for part in parts if part[0] != part[1]] or parts[:1]:
            builder.add(index, *_mark_differences(factual, alternative), label)
    return builder.finish()


def _checked_text(text: object, place: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"{place} is {brief(text)}; give a string.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{place} has a lone surrogate at character {error.start}; remove it.") from None
    return text


class _UnusableError(Exception):
    """Texts that give no pair. The argument is the reason under which they are counted."""


class _Tokens(NamedTuple):
    ids: list[int]
    targets: list[int]  # The positions to predict.


class _Marked(NamedTuple):
    """A text, and the character ranges in which it differs from its counterpart."""

    text: str
    spans: list[tuple[int, int]]

    @property
    def words(self) -> list[str]:
        return [self.text[start:stop] for start, stop in self.spans]


class _Builder:
    """Turns two marked texts into an item, or counts why it cannot."""

    def __init__(
        self, tokenizer: Any, objective: str, batch_size: int, max_length: int | None, whole_sentence: bool = False
    ) -> None:
        check_choice("objective", objective, ("masked", "causal"))
        if not getattr(tokenizer, "is_fast", False):
            raise ArgumentError(f"tokenizer is {brief(tokenizer)}; give a fast one, as AutoTokenizer loads it.")
        if objective == "masked" and tokenizer.mask_token_id is None:
            raise ArgumentError("The tokenizer has no mask token; use objective='causal' for a causal model.")
        if objective == "masked" and whole_sentence:
            raise ArgumentError("whole_sentence would mask every word; use it with objective='causal' only.")
        self.tokenizer, self.is_causal, self.whole_sentence = tokenizer, objective == "causal", whole_sentence
        self.max_length = tokenizer.model_max_length if max_length is None else check_integer("max_length", max_length)
        self.special_ids = set(tokenizer.all_special_ids)
        self.pairs = Pairs(batch_size=check_integer("batch_size", batch_size))

    def read(self, store: Store, count: int) -> Iterator[list[str]]:
        """Each document's `count` texts, decoded by the store's tokenizer, which need not be the builder's."""
        stored = documents_of(store)
        tracks, file = stored.features.tracks, stored.tokenizer_file
        if len(tracks) != count:
            wanted = "text" if count == 1 else "texts"
            raise ArgumentError(
                f"The store has {counted(len(tracks), 'text')} in a document; prepare it with schema={wanted!r}."
            )
        is_bytes = stored.tokenizer is not None and stored.tokenizer.vocabulary_hash == BYTES.vocabulary_hash
        if file is None and not is_bytes:
            raise ArgumentError("The store has no tokenizer with which to read its texts; give the texts themselves.")
        backend = None if file is None else Tokenizer.from_file(str(file))
        for document in store:
            yield [
                backend.decode(ids.tolist()) if backend else bytes(ids[ids < 256].tolist()).decode(errors="replace")
                for ids in (document[track.key(IDS)] for track in tracks)
            ]

    def parts(self, texts: list[str]) -> list[tuple[str, ...]]:
        """Split parallel texts into sentences, if one is too long and they have the same number of them."""
        lengths = (len(self.tokenizer(text, split_special_tokens=True, verbose=False)[IDS]) for text in texts)
        if max(lengths) > self.max_length:
            split = list(map(_sentences_of, texts))
            if len(split[0]) == len(split[-1]) > 1:
                self.pairs.stats["split_texts"] += 1
                return list(zip(*split, strict=True))
        return [tuple(texts)]

    def skip(self, index: int, reason: str) -> None:
        self.pairs.stats[reason] += 1
        self.pairs.skipped.append((index, reason))

    def add(
        self, index: int, factual: _Marked, alternative: _Marked, label: Any, alternative_label: Any = None
    ) -> None:
        try:
            sides = [self._tokenise(factual), self._tokenise(alternative)]
            if sides[0].ids == sides[1].ids:
                raise _UnusableError("no_difference")
            needs_context = self.is_causal and any(side.targets[0] == 0 for side in sides)
            if needs_context:
                sides = [self._after_bos(side) for side in sides]
            if any(len(side.ids) > self.max_length for side in sides):
                raise _UnusableError("too_long")
        except _UnusableError as error:
            self.skip(index, error.args[0])
            return
        one, other = map(self._tensors, sides)
        if self.is_causal and sides[0].ids[:-1] == sides[1].ids[:-1]:
            # Nothing is predicted from the last token. With it equal too, the sides can share a forward pass.
            other[IDS] = one[IDS].clone()
        several = not self.whole_sentence and any(len(side.targets) > len(factual.spans) for side in sides)
        self.pairs.stats += Counter(pairs=1, several_tokens=int(several), bos_added=int(needs_context))
        item = {"factual": one, "alternative": other, LABEL: label}
        item |= {"text": factual.text, _INPUT_TEXT: factual.text, "alternative_text": alternative.text}
        item["metadata"] = {"index": index, "factual_words": factual.words, "alternative_words": alternative.words}
        self.pairs.items.append(item if alternative_label is None else item | {ALTERNATIVE_LABEL: alternative_label})

    def finish(self) -> Pairs:
        if reasons := Counter(reason for _, reason in self.pairs.skipped):
            listed = ", ".join(f"{count:,} {reason}" for reason, count in reasons.most_common())
            advice = " If an ambiguous word is neutral between others, give classes." if reasons["ambiguous"] else ""
            made = counted(len(self.pairs), "pair")
            warn(f"Made {made} and skipped {listed}. The result's `skipped` lists them.{advice}")
        return self.pairs

    def _tokenise(self, marked: _Marked) -> _Tokens:
        if not marked.spans:
            raise _UnusableError("no_difference")
        options = {"return_offsets_mapping": True, "return_special_tokens_mask": True, "split_special_tokens": True}
        encoding = self.tokenizer(marked.text, verbose=False, **options)
        ids, offsets = encoding["input_ids"], encoding["offset_mapping"]
        text = [position for position, is_added in enumerate(encoding["special_tokens_mask"]) if not is_added]
        targets = [
            p for p in text if any(offsets[p][0] < stop and start < offsets[p][1] for start, stop in marked.spans)
        ]
        if not targets or any(ids[position] in self.special_ids for position in targets):
            raise _UnusableError("unknown_word")
        # Some vocabularies hold their control tokens, and then find them in text whatever we ask.
        if self.special_ids.intersection(ids[position] for position in text) - {self.tokenizer.unk_token_id}:
            raise _UnusableError("control_token")
        if self.whole_sentence:
            targets = text
        # What follows the last target cannot change a causal loss.
        return _Tokens(ids[: targets[-1] + 1] if self.is_causal else ids, targets)

    def _after_bos(self, side: _Tokens) -> _Tokens:
        """Put BOS before a side, since a causal model cannot predict its first token."""
        if self.tokenizer.bos_token_id is None:
            raise _UnusableError("no_context")
        return _Tokens([self.tokenizer.bos_token_id, *side.ids], [position + 1 for position in side.targets])

    def _tensors(self, side: _Tokens) -> dict[str, torch.Tensor]:
        ids = torch.tensor(side.ids)
        labels = torch.full_like(ids, IGNORE)
        labels[side.targets] = ids[side.targets]
        if not self.is_causal:
            ids[side.targets] = self.tokenizer.mask_token_id
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}


# Finding sentences, and the words in which two texts differ.


def _sentences_of(text: str) -> list[str]:
    ends = [0, *(match.end() for match in _SENTENCE_END.finditer(text)), len(text)]
    return [sentence for start, stop in pairwise(ends) if (sentence := text[start:stop].strip())]


def _mark_differences(factual: str, alternative: str) -> tuple[_Marked, _Marked]:
    """Mark the whole words that differ."""
    words = [list(_WORD.finditer(text)) for text in (factual, alternative)]
    marked = _Marked(factual, []), _Marked(alternative, [])
    if not all(words):
        return marked
    matcher = SequenceMatcher(None, [word[0] for word in words[0]], [word[0] for word in words[1]], autojunk=False)
    for change, *bounds in matcher.get_opcodes():
        if change == "equal":
            continue
        # Words that only one text has are marked with a neighbour, so that the other has something to predict.
        before, after = (0, 0) if change == "replace" else (0, 1) if bounds[1] < len(words[0]) else (1, 0)
        for side, found, (first, stop) in zip(marked, words, (bounds[:2], bounds[2:]), strict=True):
            side.spans.append((found[first - before].start(), found[stop + after - 1].end()))
    return marked


class _Swap(NamedTuple):
    word: str
    counterpart: str
    label: Any
    alternative_label: Any = None  # Known only with classes.

    def counterpart_of(self, found: str) -> str:
        """The counterpart in the case of the word that was found, or as given if that word is spelt as given."""
        if found == self.word:
            return self.counterpart
        if len(found) > 1 and found.isupper():
            return self.counterpart.upper()
        return self.counterpart[0].upper() + self.counterpart[1:] if found[0].isupper() else self.counterpart.lower()


class _Swaps:
    """Pairs of words, found whole and in any case, and swapped in either direction."""

    def __init__(self, swaps: Mapping[str, str] | Iterable[tuple[str, str]], classes: Classes | None) -> None:
        # By word and then by counterpart, both in lower case.
        table: dict[str, dict[str, _Swap]] = {}
        for pair in swaps.items() if isinstance(swaps, Mapping) else swaps:
            is_pair = isinstance(pair, tuple | list) and len(pair) == 2
            if not is_pair or not all(isinstance(word, str) and word.strip() for word in pair):
                raise ArgumentError(f"swaps holds {brief(pair)}; give pairs of words, such as {{'he': 'she'}}.")
            for swap in (_Swap(pair[0], pair[1], 1), _Swap(pair[1], pair[0], -1)):
                known = table.setdefault(swap.word.lower(), {}).setdefault(swap.counterpart.lower(), swap)
                if known.label != swap.label:
                    raise ArgumentError(f"swaps has {brief(pair)} both ways round; give two different words, once.")
        if not table:
            raise ArgumentError("swaps is empty; give pairs of words, such as {'he': 'she'}.")
        if classes is not None:
            labels = _labels_by_word(classes, table)
            for word, options in table.items():
                for other, swap in options.items():
                    options[other] = swap._replace(label=labels[word], alternative_label=labels[other])
        self._swaps = [list(table[word].values()) for word in sorted(table, key=len, reverse=True)]
        choices = "|".join(f"({regex.escape(options[0].word)})" for options in self._swaps)
        self._pattern = regex.compile(rf"(?<!\w)(?:{choices})(?!\w)", regex.IGNORECASE)

    def apply(self, text: str) -> Iterator[tuple[_Marked, _Marked, Any, Any] | None]:
        """Yield both texts and both labels, for each word found and each class that it swaps into.

        `None` stands for a class in which the word has several counterparts. Without classes, all are in one.
        """
        for match in self._pattern.finditer(text):
            by_class: dict[Any, list[_Swap]] = {}
            for swap in self._swaps[match.groups().index(match[0])]:
                by_class.setdefault(swap.alternative_label, []).append(swap)
            for swap, *others in by_class.values():
                word, (start, stop) = swap.counterpart_of(match[0]), match.span()
                swapped = _Marked(text[:start] + word + text[stop:], [(start, start + len(word))])
                yield None if others else (_Marked(text, [(start, stop)]), swapped, swap.label, swap.alternative_label)


def _labels_by_word(classes: Classes, words: Iterable[str]) -> dict[str, Any]:
    """Each word's label, by the word in lower case."""
    advice = "give each label its words, such as {1: 'he', -1: 'she', 0: 'they'}"
    if not isinstance(classes, Mapping) or None in classes:
        raise ArgumentError(f"classes is {brief(classes)}; {advice}.")
    labels: dict[str, Any] = {}
    for label, members in classes.items():
        for word in members if isinstance(members, Iterable) and not isinstance(members, str) else [members]:
            if not isinstance(word, str):
                raise ArgumentError(f"classes holds {brief(word)}; {advice}.")
            if labels.setdefault(word.lower(), label) != label:
                raise ArgumentError(f"classes has {brief(word)} under two labels; give it one.")
    if missing := [word for word in words if word not in labels]:
        raise ArgumentError(f"classes lacks {brief(missing)}, which swaps has; give every word a label.")
    return labels
