"""What each count of dropped, repaired or doubtful data means. `prepare` warns of them, and a report lists them."""

import re
from collections.abc import Mapping
from typing import Any

# Each text follows its count; [one|many] picks the form that agrees with it. Other counts are no cause for a warning.
_MEANINGS = {
    # Reading
    "empty_records": "[record was|records were] null or empty, and left out",
    "empty_files": "file[|s] held no record",
    "windows_1252_texts": "[line or text was|lines or texts were] not UTF-8, and read as Windows-1252. "
    "If that is wrong, give encoding",
    "utf16_files": "file[|s] had no byte-order mark, and [was|were] read as UTF-16. If that is wrong, give encoding",
    "cr_files": "file[|s] ended lines with CR alone, which became LF",
    "guessed_delimiters": "[table was|tables were] read with another delimiter than the extension names. "
    "If that is wrong, give delimiter",
    "title_rows": "row[|s] above a table's header [was|were] left out. If that is wrong, give header_line",
    "repeated_headers": "row[|s] repeated a table's header, and [was|were] left out",
    "renamed_columns": "column[|s] had the name of an earlier one, and got the position added, as in 'text.3'",
    "spaced_tables": "table[|s] had a space after each delimiter, which was removed",
    "quoted_tables": "tab-separated [table was|tables were] read with quotation marks enclosing cells. "
    "If the marks are text, give quoting='none'",
    "unquoted_tables": "tab-separated [table was|tables were] read with quotation marks as text. "
    "If the marks enclose cells, give quoting='csv'",
    "merged_rows": "[line|lines] inside quoted cells [looks|look] like rows of the table, as between two stray "
    "quotation marks. If the marks are text, give quoting='none'; if they enclose cells, quoting='csv'",
    # Tokenising
    "unknown_tokens": "[token is|tokens are] the unknown token, which stands for text that the vocabulary cannot "
    "spell. That text is lost; a tokenizer for this script or language would keep it",
    "control_token_documents": "[document spells|documents spell] a control token, which was kept as text. "
    "Use special_tokens='parse' to make it that token",
    "surrogate_documents": "text[|s] held a lone surrogate, which became U+FFFD",
    "padding_tokens_removed": "[token was|tokens were] padding, going by attention_mask, and removed",
    # Loss masks
    "records_without_targets": "[record has|records have] no target, such as an assistant turn with a weight of 1, "
    "and [was|were] left out",
    "unused_texts": "[record has|records have] an input, context, completion or response that is in no column that "
    "was used. To use it, give columns={'instruction': 'prompt'} or {'prompt': 'messages'}",
    "unused_chat_columns": "[record has|records have] a system prompt, history, tools or template arguments, which "
    "only a chat template can render, so they were left out. Use schema='chat' for them",
    "empty_prompts": "[prompt or user turn is|prompts or user turns are] null or empty, so a reply answers nothing",
    "empty_replies": "[reply is|replies are] empty, which only teaches a model to stop",
    "identical_pairs": "[pair has|pairs have] the same chosen and rejected side",
    "merged_boundaries": "[answer begins|answers begin] inside a token that also holds the end of the prompt; "
    "it is a target. A space at the end of a prompt is the usual cause",
    "unrendered_tool_calls": "tool [call is|calls are] not rendered by the chat template, "
    "so [its record was|their records were] skipped. Give a chat_template that has tools",
    "unrendered_tools": "[conversation defines|conversations define] tools that the chat template does not render. "
    "Give a chat_template that has tools",
    "unrendered_turns": "[message has|messages have] text that the chat template does not render, "
    "so no model will see it",
    "removed_reasoning": "reasoning [block was|blocks were] removed by the chat template, and [is|are] not trained on",
    "unclosed_turns": "[reply has|replies have] no end-of-turn token in this chat template, "
    "so [it does|they do] not teach a model to stop",
    "null_argument_calls": "tool call[|s] had null arguments, as a table adds for other rows' keys; these were removed",
    # What only a report counts
    "no_targets": "[document has|documents have] no target, so [it teaches|they teach] nothing",
    "missing_eos": "[document does|documents do] not end [its|their] targets with an EOS, "
    "so [it does|they do] not teach a model to stop",
    "doubled_bos": "[document starts|documents start] with two BOS tokens. "
    "The text may have been rendered with one already",
    "truncation_leaves_no_targets": "document[|s] would lose every target if truncated to the row length",
    "truncation_cuts_the_end": "document[|s] would lose the last targets, and so the EOS, if truncated",
    "skipped_records": "bad [record was|records were] skipped",
}
_FORMS = re.compile(r"\[(.*?)\|(.*?)\]")


def notices(counts: Mapping[str, Any]) -> dict[str, str]:
    """For each count that is cause for a warning, the words that follow it."""
    return {
        name: _FORMS.sub(r"\1" if counts[name] == 1 else r"\2", meaning) + "."
        for name, meaning in _MEANINGS.items()
        if counts.get(name)
    }
