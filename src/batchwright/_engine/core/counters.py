"""Counting all that is dropped, cut or repaired, and the summary that a store keeps of it."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any, Literal, Self

import msgspec

from batchwright._engine.core.errors import InputError

Place = Literal["column", "message", "tool call", "content part"]

_FORMS = re.compile(r"\[([^\[\]]*?)\|(.*?)\]")
# Some files have other keys in every record.
_MOST_NAMES, _LONGEST_NAME, _OTHERS = 50, 80, "(others)"


class Count(StrEnum):
    """All that is counted: its key in `stats`, and the words that follow the number in a warning or a report.

    [one|many] agrees with the number. All are declared here, since any store's counts must be explained without the
    code that made them.
    """

    meaning: str

    def __new__(cls, key: str, meaning: str = "") -> Self:
        count = str.__new__(cls, key)
        count._value_, count.meaning = key, meaning
        return count

    # Reading
    EMPTY_RECORDS = ("empty_records", "[record was|records were] null or empty, and left out")
    EMPTY_FILES = ("empty_files", "file[|s] held no record")
    CR_FILES = ("cr_files", "file[|s] ended lines with CR alone, which became LF")
    GUESSED_DELIMITERS = (
        "guessed_delimiters",
        "[table was|tables were] read with another delimiter than the extension names. If that is wrong, give "
        "delimiter",
    )
    TITLE_ROWS = (
        "title_rows",
        "row[|s] above a table's header [was|were] left out. If that is wrong, give header_line",
    )
    REPEATED_HEADERS = ("repeated_headers", "row[|s] repeated a table's header, and [was|were] left out")
    RENAMED_COLUMNS = (
        "renamed_columns",
        "column[|s] had the name of an earlier one, and got the position added, as in 'text.3'",
    )
    SPACED_TABLES = ("spaced_tables", "table[|s] had a space after each delimiter, which was removed")
    QUOTED_TABLES = (
        "quoted_tables",
        "tab-separated [table was|tables were] read with quotation marks enclosing cells. If the marks are text, "
        "give quoting='none'",
    )
    UNQUOTED_TABLES = (
        "unquoted_tables",
        "tab-separated [table was|tables were] read with quotation marks as text. If the marks enclose cells, give "
        "quoting='csv'",
    )

    # Tokenising
    UNKNOWN_TOKENS = (
        "unknown_tokens",
        "[token is|tokens are] the unknown token, which stands for text that the vocabulary cannot spell. That text "
        "is lost; a tokenizer for this script or language would keep it",
    )
    UNSPELLED_TEXTS = (
        "unspelled_texts",
        "[text holds|texts hold] a character whose bytes the vocabulary lacks. The tokenizer drops those bytes, so "
        "the character is lost; remove it, or use a tokenizer that has all 256 bytes",
    )
    CONTROL_TOKEN_DOCUMENTS = (
        "control_token_documents",
        "[document spells|documents spell] a control token, which was kept as text. Use special_tokens='parse' to "
        "make it that token",
    )
    SURROGATE_DOCUMENTS = ("surrogate_documents", "text[|s] held a lone surrogate, which became U+FFFD")
    PADDING_TOKENS_REMOVED = (
        "padding_tokens_removed",
        "[token was|tokens were] padding, going by attention_mask, and removed",
    )
    UNPACKED_RECORDS = (
        "unpacked_records",
        "[record was|records were] packed already, and cut into [its|their] documents",
    )

    # Loss masks
    RECORDS_WITHOUT_TARGETS = (
        "records_without_targets",
        "[record has|records have] no target, such as an assistant turn with a weight of 1, and [was|were] left out",
    )
    UNDESIRABLE_ANSWERS = (
        "undesirable_answers",
        "[answer is|answers are] labelled false, as for KTO, and [was|were] left out. To keep both kinds, give "
        "schema='unpaired_preference'",
    )
    MARKED_RECORDS = (
        "marked_records",
        "[record is|records are] marked as not for training, by a column such as train or weight, and [was|were] left "
        "out. To keep [it|them], give that column as None, as in columns={'train': None}",
    )
    EMPTY_PROMPTS = (
        "empty_prompts",
        "[prompt or user turn is|prompts or user turns are] null or empty, so a reply answers nothing",
    )
    EMPTY_REPLIES = ("empty_replies", "[reply is|replies are] empty, which only teaches a model to stop")
    IDENTICAL_PAIRS = ("identical_pairs", "[pair has|pairs have] the same chosen and rejected side")
    MERGED_BOUNDARIES = (
        "merged_boundaries",
        "[answer begins|answers begin] inside a token that also holds the end of the prompt; it is a target. A space "
        "at the end of a prompt is the usual cause",
    )
    UNRENDERED_TOOL_CALLS = (
        "unrendered_tool_calls",
        "tool [call is|calls are] not rendered by the chat template, so [its record was|their records were] skipped. "
        "Give a chat_template that has tools",
    )
    REMOVED_REASONING = (
        "removed_reasoning",
        "reasoning [block|blocks] of earlier replies [was|were] removed by the chat template",
    )
    RENDERED_MESSAGES = (
        "rendered_messages",
        "[conversation has|conversations have] a message that begins or ends with a turn token of the chat template, "
        "which adds its own. Remove the token with transform",
    )
    REMOVED_REPLIES = (
        "removed_replies",
        "[conversation ends|conversations end] in a reply, which was left off so that a model can write it",
    )
    NULL_ARGUMENT_CALLS = (
        "null_argument_calls",
        "tool call[|s] had null arguments, as a table adds for other rows' keys; these were removed",
    )

    # Labels and sides
    HALF_EMPTY_PAIRS = ("half_empty_pairs", "[pair has|pairs have] one empty text")
    WORDS_WITHOUT_TOKENS = (
        "words_without_tokens",
        "[word gives|words give] no token, and became the unknown token so that [its|their] tag is kept",
    )

    # What only a report counts
    NO_TARGETS = ("no_targets", "[document has|documents have] no target, so [it teaches|they teach] nothing")
    MISSING_EOS = (
        "missing_eos",
        "[document does|documents do] not end [its|their] targets with an EOS, so [it does|they do] not teach a "
        "model to stop",
    )
    DOUBLED_BOS = (
        "doubled_bos",
        "[document starts|documents start] with two BOS tokens. The text may have been rendered with one already",
    )
    TRUNCATION_LEAVES_NO_TARGETS = (
        "truncation_leaves_no_targets",
        "document[|s] would lose every target if truncated to the row length",
    )
    TRUNCATION_CUTS_THE_END = (
        "truncation_cuts_the_end",
        "document[|s] would lose the last targets, and so the EOS, if truncated",
    )
    SKIPPED_RECORDS = ("skipped_records", "bad [record was|records were] skipped")

    # No cause for a warning
    FILTERED_RECORDS = "filtered_records"
    UNLABELLED_RECORDS = "unlabelled_records"
    MINUS_ONE_LABELS = "minus_one_labels"
    NO_VALUE_CELLS = "no_value_cells"
    BLANK_LINES = "blank_lines"
    BLANK_STRETCHES = "blank_stretches"
    LENIENT_JSON_RECORDS = "lenient_json_records"
    NULL_FIELDS = "null_fields"
    FALLBACK_BATCHES = "fallback_batches"
    SEQUENCES = "sequences"
    MOSTLY_UNKNOWN_TEXTS = "mostly_unknown_texts"
    RENDERED_TEXTS = "rendered_texts"
    # What a chat template leaves out. That is refused, unless the user accepts it.
    UNRENDERED_TOOLS = "unrendered_tools"
    UNRENDERED_SYSTEM_PROMPTS = "unrendered_system_prompts"
    UNRENDERED_REASONING = "unrendered_reasoning"
    UNRENDERED_TURNS = "unrendered_turns"

    # What a view counts
    UNSELECTED_DOCUMENTS = "unselected_documents"
    OTHER_SIDE_DOCUMENTS = "other_side_documents"
    DUPLICATE_DOCUMENTS = "duplicate_documents"
    CONTAMINATED_DOCUMENTS = "contaminated_documents"
    TOO_SHORT_TO_MATCH = "too_short_to_match"
    DELIVERED_DOCUMENTS = "delivered_documents"
    PARTLY_DELIVERED_DOCUMENTS = "partly_delivered_documents"


# What the input clearly asks for. The summary tells of these, and no warning.
AS_ASKED = frozenset(
    {
        Count.CR_FILES,
        Count.GUESSED_DELIMITERS,
        Count.TITLE_ROWS,
        Count.REPEATED_HEADERS,
        Count.RENAMED_COLUMNS,
        Count.SPACED_TABLES,
        Count.QUOTED_TABLES,
        Count.UNQUOTED_TABLES,
        Count.PADDING_TOKENS_REMOVED,
        Count.UNPACKED_RECORDS,
        Count.REMOVED_REPLIES,
        Count.REMOVED_REASONING,
        Count.NULL_ARGUMENT_CALLS,
        Count.WORDS_WITHOUT_TOKENS,
    }
)


@dataclass(frozen=True, slots=True)
class Ignored:
    """A column or key that no document took up, and how often it was filled. Only release 0.2 wrote a `notice`."""

    place: str
    name: str
    count: int
    notice: str | None = None


def explain_counts(counts: Mapping[Count, int]) -> dict[Count, str]:
    """The words that follow each count's number, where it has any."""
    return {
        kind: _FORMS.sub(r"\1" if counts[kind] == 1 else r"\2", kind.meaning) + "."
        for kind in Count
        if kind.meaning and counts.get(kind)
    }


class RecordError(InputError):
    """One bad record. `number` counts from the start of the span being read; the job adds the file and the base.

    It is `skippable` if `on_error="skip"` would get past it, and leave documents.
    """

    def __init__(self, number: int, reason: str, skippable: bool = True) -> None:
        super().__init__(number, reason, skippable)
        self.number = number
        self.reason = reason
        self.skippable = skippable

    def __str__(self) -> str:
        return f"record {self.number}: {self.reason}"


@dataclass
class Counters:
    """What happened to the records of one part of a job. Without `on_skip`, a rejected record raises."""

    on_skip: Callable[[int, str], None] | None = None
    counts: Counter[Count] = field(default_factory=Counter)
    names: Counter[tuple[str, str]] = field(default_factory=Counter)

    def count(self, kind: Count, amount: int = 1) -> None:
        if amount:
            self.counts[kind] += int(amount)

    def ignore(self, place: Place | str, name: str, amount: int = 1) -> None:
        """Name what was not used, and is no loss by the rule of `core.unused`."""
        if not amount:
            return
        if (key := (place, name)) not in self.names:
            key = (place, name[:_LONGEST_NAME].encode(errors="backslashreplace").decode())
            key = (place, _OTHERS) if len(self.names) >= _MOST_NAMES and key not in self.names else key
        self.names[key] += amount

    @property
    def ignored(self) -> list[Ignored]:
        return [Ignored(*key, count) for key, count in self.names.items()]

    def add(self, counts: Mapping[Count, int], ignored: Iterable[Ignored]) -> None:
        """Take in the counts of a record, or of a part of the job."""
        self.counts.update(counts)
        for entry in ignored:
            self.ignore(entry.place, entry.name, entry.count)

    def reject(self, number: int, reason: str) -> None:
        if self.on_skip is None:
            raise RecordError(number, reason)
        self.count(Count.SKIPPED_RECORDS)
        self.on_skip(number, reason)


@dataclass(frozen=True, slots=True)
class SkippedRecord:
    file: str
    record: int
    reason: str


@dataclass(frozen=True, kw_only=True)
class Summary:
    """What is known about a store without reading it.

    `supervised_tokens` is None without a loss mask, and `schema` for a store that `prepare` did not make.
    """

    documents: int
    tokens: int
    supervised_tokens: int | None = None
    counts: Mapping[Count, int] = field(default_factory=lambda: {Count.SKIPPED_RECORDS: 0})
    schema: str | None = None
    columns: dict[str, str] = field(default_factory=dict)  # The input's column for each role.
    engine: str | None = None
    skipped: list[SkippedRecord] = field(default_factory=list)  # The first few.
    ignored: list[Ignored] = field(default_factory=list)
    undeclared: Mapping[str, Any] = field(default_factory=dict)  # What another release wrote.

    @classmethod
    def from_stats(cls, stats: Mapping[str, Any]) -> "Summary":
        """Read what `as_stats` wrote. Raises a `msgspec.ValidationError` for anything else."""
        declared = {"documents", "tokens", "supervised_tokens", "schema", "columns", "engine", "skipped", "ignored"}
        kinds = {kind.value for kind in Count}
        counts = {name: value for name, value in stats.items() if name in kinds}
        undeclared = {name: value for name, value in stats.items() if name not in declared | kinds}
        fields = {name: stats[name] for name in declared & stats.keys()}
        return msgspec.convert(fields | {"counts": counts, "undeclared": undeclared}, cls)

    def as_stats(self) -> dict[str, Any]:
        """`store.stats`, as a manifest holds it too."""
        stats: dict[str, Any] = {"documents": self.documents, "tokens": self.tokens}
        if self.supervised_tokens is not None:
            stats["supervised_tokens"] = self.supervised_tokens
        stats |= {kind.value: count for kind, count in self.counts.items()} | dict(self.undeclared)
        if self.schema is not None:
            stats |= {"schema": self.schema, "columns": dict(self.columns), "engine": self.engine}
            stats["skipped"] = [asdict(record) for record in self.skipped]
        if self.ignored:
            stats["ignored"] = msgspec.to_builtins(self.ignored)
        return stats

    def warnings(self) -> dict[Count, str]:
        """The counts that are cause for a warning, each with the words that follow its number."""
        return explain_counts(self.counts)

    def ignored_in_words(self) -> str:
        """List what was not used, as in "column 'title'; message key 'mood'". Empty if everything was."""
        names: dict[str, dict[str, None]] = {}
        for entry in self.ignored:
            place = entry.place if entry.place in ("column", "sheet", "member") else f"{entry.place} key"
            names.setdefault(place, {})[entry.name] = None
        return "; ".join(
            f"{place}{'s' * (len(keys) > 1)} {', '.join(map(repr, keys))}" for place, keys in names.items()
        )
