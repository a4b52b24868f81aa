"""From characters of a message to the same characters in the rendering, for masks and for marks on parts."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from batchwright._engine.text.chat.markers import Marked, marker
from batchwright._engine.text.chat.messages import Conversation, Excerpt
from batchwright._engine.text.chat.template import ChatError, RenderError
from batchwright._engine.text.offsets import CharacterSpan

# What gets markers, of a text from a start to an end, given the tags that the template looks for.
Narrowing = Callable[[str, int, int, re.Pattern[str]], Iterator[CharacterSpan]]


def locate(
    excerpts: list[Excerpt],
    conversation: Conversation,
    text: str,
    render: Callable[[Conversation], str],
    tags: re.Pattern[str],
) -> list[CharacterSpan]:
    """Where the excerpts are in `text`, which is what `render` gives. What the template leaves out has no span.

    Markers go around each excerpt. They must change nothing else, so they move inside what the template trims.
    """
    if not excerpts:
        return []
    for narrow in (_whole, _inside_edges, _stripped, _between_tags):
        try:
            marked = Marked.parse(render(_with_markers(conversation, excerpts, narrow, tags)))
        except RenderError:
            continue
        if marked.text == text and marked.numbers[::2] == marked.numbers[1::2]:
            return list(zip(marked.places[::2], marked.places[1::2], strict=True))
    raise ChatError(f"the chat template rewrites message {excerpts[0].message + 1}, so a part of it cannot be marked")


def without(spans: list[CharacterSpan], holes: list[CharacterSpan]) -> list[CharacterSpan]:
    for low, high in holes:
        halves = [half for start, end in spans for half in ((start, min(end, low)), (max(start, high), end))]
        spans = [(start, end) for start, end in halves if start < end]
    return spans


def _with_markers(
    conversation: Conversation, excerpts: list[Excerpt], narrow: Narrowing, tags: re.Pattern[str]
) -> Conversation:
    messages, wanted = list(conversation.messages), dict[tuple[int, str], list[CharacterSpan]]()
    for excerpt in sorted(excerpts):
        spans = wanted.setdefault((excerpt.message, excerpt.key), [])
        if spans and excerpt.start <= spans[-1][1]:
            spans[-1] = (spans[-1][0], max(spans[-1][1], excerpt.end))
        else:
            spans.append((excerpt.start, excerpt.end))
    for (index, key), spans in wanted.items():
        content, offset, texts = messages[index][key], 0, []
        for text in [content] if isinstance(content, str) else [part["text"] for part in content]:
            own = [(max(start - offset, 0), min(end - offset, len(text))) for start, end in spans]
            texts.append(_bracketed(text, [span for a, b in own if a < b for span in narrow(text, a, b, tags)]))
            offset += len(text)
        parts = [{"type": "text", "text": text} for text in texts]
        messages[index] = messages[index] | {key: texts[0] if isinstance(content, str) else parts}
    return replace(conversation, messages=messages)


def _bracketed(text: str, spans: list[CharacterSpan]) -> str:
    pieces, done = [], 0
    for start, end in spans:
        if start < end:
            sign = marker(start)
            pieces += [text[done:start], sign, text[start:end], sign]
            done = end
    return "".join(pieces) + text[done:]


def _whole(text: str, start: int, end: int, tags: re.Pattern[str]) -> Iterator[CharacterSpan]:
    yield start, end


def _inside_edges(text: str, start: int, end: int, tags: re.Pattern[str]) -> Iterator[CharacterSpan]:
    yield max(start, len(text) - len(text.lstrip())), min(end, len(text.rstrip()))


def _stripped(text: str, start: int, end: int, tags: re.Pattern[str]) -> Iterator[CharacterSpan]:
    yield end - len(text[start:end].lstrip()), start + len(text[start:end].rstrip())


def _between_tags(text: str, start: int, end: int, tags: re.Pattern[str]) -> Iterator[CharacterSpan]:
    for tag in tags.finditer(text, start, end):
        yield from _stripped(text, start, tag.start(), tags)
        start = tag.end()
    yield from _stripped(text, start, end, tags)
