"""From the columns of a record to a conversation, or to the two of a pair, in each layout that files have."""

from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from batchwright._engine.chat.formats import Message, parse_structure, plain, to_json
from batchwright._engine.chat.messages import Conversation, text_of
from batchwright._engine.chat.reading import as_messages, as_reply, as_transcript, is_damaged
from batchwright._engine.core.errors import brief
from batchwright._engine.core.features import ANSWERS
from batchwright._engine.schemas.base import Roles
from batchwright._engine.schemas.cells import Record, as_text, get_field, optional_field
from batchwright._engine.schemas.supervised import DIFFERENT_QUESTIONS

RESERVED_VARIABLES = frozenset({"messages", "add_generation_prompt"})


def read_chat(record: Record, roles: Roles) -> Conversation:
    """The conversation of a list of messages, or of a prompt and its answer. An empty record's has no messages."""
    if "messages" in roles:
        conversation = Conversation()
        conversation.extend(_message_list(get_field(record, roles["messages"]), roles["messages"]))
    else:
        conversation = _read_question(record, roles)
        if column := roles.get("completion"):
            after_messages = as_messages(optional_field(record, roles.get("prompt"))) is not None
            _add_answer(conversation, get_field(record, column), column, after_messages=after_messages)
        if not any(message.get("content") or "tool_calls" in message for message in conversation.messages):
            return Conversation()
    return _with_context(conversation, record, roles)


def read_pair(record: Record, roles: Roles) -> list[Conversation]:
    """Both conversations, or none for an empty record. Only what follows the prompt is trained."""
    # In ms-swift's files the chosen side is the column of messages.
    names = [roles.get("chosen") or roles["messages"], roles["rejected"]]
    values = [get_field(record, name) for name in names]
    if "chosen" not in roles:
        values[0] = _message_list(values[0], names[0])
    question = optional_field(record, roles.get("instruction") or roles.get("prompt"))
    chosen, rejected = (_read_side(value, name, question) for value, name in zip(values, names, strict=True))
    if _is_whole(chosen) and not _is_whole(rejected):
        rejected = _with_other_answer(chosen, rejected, values[1], names[1])
    if _is_whole(chosen):
        sides = [chosen, rejected]
        _keep_differing_targets(sides)
        _prepend_missing_turns(sides, record, roles)
    else:
        prompt = _read_question(record, roles)
        if not any(message.get("content") for message in prompt.messages) and not any(map(_says_anything, values)):
            return []
        if not prompt.messages:
            raise ValueError("the pair has no prompt: name its column in columns, or begin both sides with it")
        sides = [prompt.prompt(len(prompt.messages)) for _ in ANSWERS]
        for side, value, name in zip(sides, values, names, strict=True):
            _add_answer(side, value, name)
    return [_with_context(side, record, roles) for side in sides]


def _message_list(value: Any, column: str) -> list[Any]:
    if type(value) is list:
        return _in_turn(value)
    if isinstance(value, str | bytes):
        text = as_text(value, column)
        value = (as_transcript(text) or parse_structure(text, f"column {column!r}")) if text.strip() else None
    value = plain(value)
    if not isinstance(value, list | dict | None):
        raise ValueError(f"column {column!r} holds {brief(value)}, not a list of messages")
    return [value] if isinstance(value, dict) else _in_turn(value or [])


def _in_turn(items: list[Any]) -> list[Any]:
    """Bare texts, as in LIMA and UltraChat, are the user's and the assistant's in turn, unless they name a speaker."""
    if not items or type(items[0]) is not str or not all(type(item) is str for item in items):
        return items
    if all(spelt := [as_messages(item) for item in items]):
        return [message for messages in spelt for message in messages or ()]
    turns = [{"role": ("user", "assistant")[index % 2], "content": item} for index, item in enumerate(items)]
    return as_transcript("\n\n".join(items)) or turns


def _read_question(record: Record, roles: Roles) -> Conversation:
    """All that precedes the answer: the history, and the prompt or instruction with its input."""
    conversation = _read_history(record, roles)
    if not (column := roles.get("instruction") or roles.get("prompt")):
        return conversation
    value, addition = get_field(record, column), _optional_text(record, roles, "input")
    transcript = _as_open_transcript(value) if "prompt" in roles else None
    is_plain_instruction = "instruction" in roles and isinstance(value, str)
    if not is_plain_instruction and (messages := transcript or as_messages(value)) is not None:
        conversation.is_transcript = transcript is not None
        conversation.extend(messages, trained=False)
        if addition and not any(addition in text_of(message) for message in conversation.messages):
            raise ValueError(f"column {roles['input']!r} holds text, and {column!r} messages that it has no place in")
        return conversation
    question = as_text(value, column, numbers=True)
    if "prompt" in roles:
        # Beside a prompt, these often repeat a part of it, or the whole conversation.
        addition = "" if addition.strip() in question else addition
        asked = [i for i, m in enumerate(conversation.messages) if m["role"] == "user" and text_of(m) == question]
        if asked and asked[-1] >= len(conversation.messages) - 2:
            conversation = conversation.prompt(asked[-1])
    conversation.say("user", "\n\n".join(text for text in (question, addition) if text))
    return conversation


def _add_answer(conversation: Conversation, value: Any, column: str, *, after_messages: bool = False) -> None:
    """Append a text or messages. An object that is no message, or a list of such, is an answer in JSON."""
    if (messages := as_messages(value) if after_messages else as_reply(value)) is not None:
        asked = len(conversation.messages)
        conversation.extend(messages)
        if conversation.messages[asked : 2 * asked] == conversation.messages[:asked]:  # It repeats the prompt.
            conversation.remove(asked, 2 * asked)
        return
    if after_messages and is_damaged(value):
        raise ValueError(f"column {column!r} holds {brief(value)}, a list of messages that is cut off or malformed")
    is_data = isinstance(value, Mapping) or (not isinstance(value, str) and as_messages(value))
    text = to_json(plain(value)) if is_data else as_text(value, column, numbers=True)
    # In a transcript, a space parts the reply from its speaker.
    conversation.say("assistant", text.strip() if conversation.is_transcript else text, trained=True)


def _with_context(conversation: Conversation, record: Record, roles: Roles) -> Conversation:
    """Add the system prompt, tools and template variables that have columns of their own."""
    if len(roles) == 1 or not conversation.messages:
        return conversation
    if (system := optional_field(record, roles.get("system"))) is not None:
        conversation.set_system(str(system) if type(system) is int else system, f"column {roles['system']!r}")
    if variables := _structure(record, roles, "template_args", dict):
        if RESERVED_VARIABLES & variables.keys():
            raise ValueError(f"column {roles['template_args']!r} may not set {sorted(RESERVED_VARIABLES)}")
        conversation.variables |= {name: value for name, value in variables.items() if value is not None}
    conversation.set_tools(optional_field(record, roles.get("tools")))
    return conversation


def _read_history(record: Record, roles: Roles) -> Conversation:
    conversation, messages = Conversation(), []
    for exchange in _structure(record, roles, "history") or ():
        if isinstance(exchange, dict):
            messages.append(exchange)
        elif isinstance(exchange, list) and len(exchange) == 2:
            said = zip(("user", "assistant"), exchange, strict=True)
            messages += [{"role": role, "content": as_text(text, roles["history"])} for role, text in said]
        else:
            raise ValueError(f"column {roles['history']!r} holds {brief(exchange)}, not a [question, answer] pair")
    conversation.extend(messages, trained="completion" in roles)
    return conversation


def _as_open_transcript(value: Any) -> list[Any] | None:
    """The turns of a transcript that ends in "Assistant:"."""
    is_open = isinstance(value, str) and value.rstrip().endswith("Assistant:")
    messages = as_transcript(value) if is_open else None
    return messages[:-1] if messages and messages[-1] == {"role": "assistant", "content": ""} else None


def _optional_text(record: Record, roles: Roles, role: str) -> str:
    return as_text(optional_field(record, roles.get(role)), roles.get(role, ""), numbers=True)


def _structure(record: Record, roles: Roles, role: str, kind: type = list) -> Any:
    value = plain(optional_field(record, roles.get(role)))
    if isinstance(value, str):
        value = parse_structure(value, f"column {roles[role]!r}") if value.strip() else None
    if value is not None and not isinstance(value, kind):
        raise ValueError(f"column {roles[role]!r} holds {brief(value)}, not a {kind.__name__}")
    return value


def _read_side(value: Any, column: str, question: Any) -> Conversation:
    if is_damaged(value):
        raise ValueError(f"column {column!r} holds {brief(value)}, a list of messages that is cut off or malformed")
    side = Conversation()
    # An answer may be a dialogue that the question asked for.
    holds_question = question is None or (isinstance(question, str) and question.strip() in str(value))
    side.extend(as_messages(value) or (holds_question and as_transcript(value)) or [])
    return side


def _says_anything(value: Any) -> bool:
    messages = as_messages(value)
    return bool(value if messages is None else messages)


def _is_whole(side: Conversation) -> bool:
    """Whether a side holds its prompt, and not only an answer."""
    return bool(side.messages) and side.messages[0]["role"] not in ("assistant", "tool")


def _with_other_answer(chosen: Conversation, answer: Conversation, value: Any, column: str) -> Conversation:
    """`chosen` with another answer. A text replaces its last reply, and messages all after its last user turn."""
    speakers = [message["role"] for message in chosen.messages]
    if speakers[-1] != "assistant" or "user" not in speakers:
        raise ValueError(f"column {column!r} holds an answer, but the other side does not end in a reply to a user")
    if value is None:
        raise ValueError(f"column {column!r} is null, so the record is no pair")
    side = chosen.prompt(len(speakers) - (speakers[::-1].index("user") if answer.messages else 1))
    _add_answer(side, value, column)
    return side


def _keep_differing_targets(sides: list[Conversation]) -> None:
    """The turns that both sides begin with are their prompt, and no targets."""
    pairs = zip(sides[0].messages, sides[1].messages, strict=False)
    shortest = min(len(side.messages) for side in sides)
    shared = next((index for index, (left, right) in enumerate(pairs) if left != right), shortest - 1)
    asked = [
        [(turn["role"], text_of(turn).strip()) for turn in takewhile(_is_no_reply, side.messages[shared:])]
        for side in sides
    ]
    if asked[0] != asked[1]:
        raise ValueError(DIFFERENT_QUESTIONS)
    for side in sides:
        side.trained = [index for index in side.trained if index >= shared]


def _is_no_reply(message: Message) -> bool:
    return bool(message["role"] != "assistant")


def _prepend_missing_turns(sides: list[Conversation], record: Record, roles: Roles) -> None:
    """A prompt beside whole conversations repeats their start as a rule, but may have turns before it."""
    column = roles.get("instruction") or roles.get("prompt")
    if column is None or optional_field(record, column) is None:
        return
    history = {"history": roles["history"]} if "history" in roles else {}
    try:
        prompt = _read_question(record, {"prompt": column} | history)
    except ValueError:
        prompt = Conversation()
        prompt.say("user", str(get_field(record, column)))
    lacking = [index for index, message in enumerate(prompt.messages) if not _is_said(message, sides)]
    addition = optional_field(record, roles.get("input"))
    if isinstance(addition, str) and not _is_said({"role": "user", "content": addition}, sides):
        raise _no_place_for("input", roles["input"], addition)
    for side in sides:
        side.variables = prompt.variables | side.variables
    if not lacking:
        return
    has_system = any(side.messages[0]["role"] == "system" for side in sides)
    earlier = prompt.prompt(lacking[-1] + 1)
    if has_system or earlier.messages[-1]["role"] == "user":
        raise _no_place_for("prompt" if "prompt" in roles else "instruction", column, get_field(record, column))
    for side in sides:
        side.prepend(earlier)


def _no_place_for(role: str, column: str, cell: Any) -> ValueError:
    return ValueError(
        f"column {column!r} holds {brief(cell)}, which the two conversations lack and have no place for. To accept "
        f"the loss, give columns={{{role if role != 'instruction' else column!r}: None}}"
    )


def _is_said(message: Message, sides: list[Conversation]) -> bool:
    """Whether the sides hold a message's text before their answers. Only a reply counts for a reply."""
    is_reply = message["role"] == "assistant"
    context = (turn for side in sides for turn in side.messages[:-1] if (turn["role"] == "assistant") == is_reply)
    return text_of(message).strip() in "\n".join(map(text_of, context))
