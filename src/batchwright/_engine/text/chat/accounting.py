"""What a conversation holds that its rendering does not, entered in the account."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from batchwright._engine.core.account import note_key
from batchwright._engine.core.ledger import Ledger
from batchwright._engine.text.chat.messages import Conversation
from batchwright._engine.text.chat.renderer import Renderer
from batchwright._engine.text.chat.template import ChatError, Message


def note_leftovers(
    conversation: Conversation, text: str, render: Callable[[Conversation], str], renderer: Renderer, ledger: Ledger
) -> None:
    """A key that the template was given is used if the conversation renders otherwise without it."""
    used: dict[tuple[str, str], bool] = {}
    for place, key, value, passed in conversation.findings.leftovers:
        # A template may print a call whole, without naming its keys.
        if passed and (place, key) not in used and (place == "tool call" or renderer.mentions(key)):
            remove = _without_key if place == "message" else _without_call_key
            try:
                messages = [remove(message, key) for message in conversation.messages]
                used[place, key] = render(replace(conversation, messages=messages)) != text
            except ChatError:
                used[place, key] = True
        if not (passed and used.get((place, key))):
            note_key(ledger, place, key, value)


def _without_key(fields: dict[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name != key}


def _without_call_key(message: Message, key: str) -> Message:
    calls = [
        _without_key(call, key) | {"function": _without_key(call["function"], key)}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message
