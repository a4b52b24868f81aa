"""Finding where the two texts of a pair differ, in characters."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from difflib import SequenceMatcher

import regex

from batchwright._engine.core.errors import ArgumentError, brief

# Unlike in `re`, a combining mark is part of its word. In scripts without spaces, each character is a word.
_WORD = regex.compile(r"(?V1)[\w--[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]]+|(?=\S)\X")


@dataclass(frozen=True, slots=True)
class Marked:
    """A text, and the character ranges in which it differs from its counterpart."""

    text: str
    spans: list[tuple[int, int]]

    @property
    def words(self) -> list[str]:
        return [self.text[start:stop] for start, stop in self.spans]


def mark_differences(factual: str, alternative: str) -> tuple[Marked, Marked]:
    """Mark the whole words that differ."""
    words = [list(_WORD.finditer(text)) for text in (factual, alternative)]
    marked = Marked(factual, []), Marked(alternative, [])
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


@dataclass(frozen=True, slots=True)
class _Swap:
    word: str
    counterpart: str
    label: int

    def counterpart_of(self, found: str) -> str:
        """As given if the word is spelt as given; otherwise in the case that was found."""
        if found == self.word:
            return self.counterpart
        if len(found) > 1 and found.isupper():
            return self.counterpart.upper()
        return self.counterpart[0].upper() + self.counterpart[1:] if found[0].isupper() else self.counterpart.lower()


class Swaps:
    """Pairs of words, found whole and in any case, and swapped in either direction."""

    def __init__(self, swaps: Mapping[str, str] | Iterable[tuple[str, str]]) -> None:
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
        self._swaps = [list(table[word].values()) for word in sorted(table, key=len, reverse=True)]
        choices = "|".join(f"({regex.escape(options[0].word)})" for options in self._swaps)
        self._pattern = regex.compile(rf"(?<!\w)(?:{choices})(?!\w)", regex.IGNORECASE)

    def apply(self, text: str) -> Iterator[tuple[Marked, Marked, int] | None]:
        """For each word found, both texts and the label; `None` if the word has several counterparts."""
        for match in self._pattern.finditer(text):
            swap, *others = self._swaps[match.groups().index(match[0])]
            if others:
                yield None
                continue
            word, (start, stop) = swap.counterpart_of(match[0]), match.span()
            swapped = Marked(text[:start] + word + text[stop:], [(start, start + len(word))])
            yield Marked(text, [(start, stop)]), swapped, swap.label
