"""What the C tokenizer knows of Unicode. It is found out by trial from the installed `tokenizers`, so the two agree."""

import unicodedata
from collections.abc import Iterable

import numpy as np

from batchwright._engine.core.kernels import kernels
from batchwright._engine.core.ragged import Array
from batchwright._engine.tokenizer.reference import steps_alone
from batchwright._engine.tokenizer.spec import Tree, kinds_of
from batchwright._engine.tokenizer.tables import Splitter

# As in csrc/tokenizer.h: an entry is a class, a size, and that many bytes of the character's normal form.
_LETTER, _NUMBER, _PUNCTUATION, _SPACE, _HAS_FORM, _HAS_FORM_AFTER_WIDE, _RESPELLED = 1, 2, 3, 4, 8, 16, 32
_ENTRY_BYTES, _FORM_BYTES, _CODE_POINTS = 16, 14, 0x110000

# SentencePiece's normalizer changes this, and drops whatever is in one grapheme cluster with it.
_CHANGING = "²"
# It looks up no cluster of six bytes or more, such as two characters from this one on.
_WIDE = "\u0800"
_UNORDERED_MARKS = "\u0301\u0323"
_HANGUL_JAMO = range(0x1100, 0x1200)
_BLOCK = 128  # Code points. Surrogates fill whole blocks, which are never asked about.


class Characters:
    """`table` has an entry for each code point, which is all zeros until a text has held that character."""

    def __init__(self, steps: Tree, splitter: Splitter) -> None:
        from tokenizers.pre_tokenizers import ByteLevel

        alone, normalizers = steps_alone(steps), kinds_of(steps["normalizer"])
        self._splitter = splitter
        self._splits_words = splitter == Splitter.WHITE_SPACE
        # `Metaspace` needs only to know the spaces, which are the same as for `ByteLevel`.
        self._split = (alone.pre_tokenizer if self._splits_words else ByteLevel(False)).pre_tokenize_str
        self._normalize = str if alone.normalizer is None else alone.normalizer.normalize_str
        self._has_clusters = "Precompiled" in normalizers
        self._goes_by_character = normalizers in (["Precompiled"], ["BertNormalizer"])
        self._reorders = self._normalize(_UNORDERED_MARKS) != _UNORDERED_MARKS
        self._changed = self._normalize(_CHANGING)
        self._letter_blocks: dict[int, bool] = {}
        self.table = np.zeros(_CODE_POINTS * _ENTRY_BYTES, np.uint8).data
        self._learn(range(0x80))

    def learn_from(self, text: Array) -> None:
        """Before the kernel runs, so that it need not take the GIL back for each new character."""
        if self._splitter != Splitter.METASPACE:
            self._learn(np.frombuffer(kernels.new_characters(self.table, text), np.uint32).tolist())

    def normalize(self, word: str) -> str | None:
        """For a word with a character that has no form. None if the result depends on the spaces beside the word."""
        normal: str = self._normalize(word)
        may_cling = self._has_clusters and (self._joins_previous(word[0]) or unicodedata.category(word[-1]) == "Cf")
        if may_cling and self._normalize(f" {word} ") != f" {normal} ":
            return None
        self._learn(map(ord, normal))
        return normal

    def _learn(self, codes: Iterable[int]) -> None:
        for code in codes:
            start, character = code * _ENTRY_BYTES, chr(code)
            if self.table[start]:
                continue
            flags, form = self._form(character) if self._splits_words else (0, "")
            if len(spelling := form.encode()) > _FORM_BYTES:
                flags, form, spelling = 0, "", b""
            if len(form) != 1 or len(spelling) != len(character.encode()):
                flags |= _RESPELLED
            entry = bytes([self._kind(character) | flags, len(spelling)]) + spelling
            self.table[start : start + len(entry)] = entry
            if form != character:
                self._learn(map(ord, form))

    def _kind(self, character: str) -> int:
        if self._holds_only_letters(ord(character) // _BLOCK):
            return _LETTER
        if not self._splits_words:  # By the neighbour that it makes one word with.
            neighbours = (("a", _LETTER), ("!", _PUNCTUATION), ("0", _NUMBER))
            return next((kind for other, kind in neighbours if len(self._split(other + character)) == 1), _SPACE)
        words = self._split(f"0{character}0")
        if len(words) == 2 and character != "▁":  # The kernel splits at that mark in a later step.
            return _SPACE
        return _PUNCTUATION if len(words) == 3 else _LETTER

    def _holds_only_letters(self, block: int) -> bool:
        """Most characters of large scripts lie in such blocks, so that one trial serves for many."""
        if block not in self._letter_blocks:
            characters = "".join(map(chr, range(block * _BLOCK, (block + 1) * _BLOCK)))
            self._letter_blocks[block] = len(self._split(f"a{characters}a")) == 1
        return self._letter_blocks[block]

    def _form(self, character: str) -> tuple[int, str]:
        """Its normal form, and a flag that says where that holds. The flag is 0 where the neighbours matter."""
        form: str = self._normalize(character)
        if self._goes_by_character and self._has_clusters:
            if not self._joins_previous(character):
                return _HAS_FORM, form
            # Such as the vowel signs of Indian scripts, whose clusters are too long to be looked up.
            return _HAS_FORM_AFTER_WIDE if character >= _WIDE else 0, form
        if self._goes_by_character:
            may_move = any(unicodedata.combining(part) or unicodedata.category(part) == "Cn" for part in form)
            return 0 if self._reorders and may_move else _HAS_FORM, form
        if character.isascii():
            return _HAS_FORM if character.isprintable() else 0, form
        # Marks and jamo may compose. So may a character that this Python does not know yet.
        may_compose = unicodedata.category(character)[0] in "MC" or ord(character) in _HANGUL_JAMO
        return 0 if may_compose or form != character or self._joins_previous(character) else _HAS_FORM, form

    def _joins_previous(self, character: str) -> bool:
        """Whether SentencePiece's normalizer takes it as one cluster with the character before it."""
        if not self._has_clusters or character.isascii():
            return False
        if character > "\uffff":  # Too long for the trial, as only short clusters are looked up.
            return unicodedata.category(character)[0] in "MC"
        form = self._normalize(character)
        return not form or self._normalize(_CHANGING + character) != self._changed + form
