"""All the templates that are installed with TRL, with SmolLM2's tokenizer, against `apply_chat_template`."""

import re
from collections import Counter
from datetime import datetime

import jinja2
import numpy as np
import pytest

from batchwright._engine.chat.encoder import ChatEncoder
from batchwright._engine.chat.formats import ChatError
from batchwright._engine.chat.messages import Conversation
from batchwright._engine.chat.template import RenderError, ToolCallError
from batchwright._engine.core.counters import Counters
from batchwright._engine.tokenizer.encoder import Encoder
from batchwright._engine.tokenizer.load import load_tokenizer
from chat.chats import assistant, call, reference_ids, system, tool, user

RESULT = {"role": "tool", "name": "weather", "tool_call_id": "call00001", "content": 'TOOL {"t": "3°"}'}
CALL = [call("weather", {"city": "Oslo"})]
PLAIN = [user("USER one"), assistant("First reply"), user("USER two"), assistant("Second reply")]
# Each conversation, with what each of its turns must hold. Capitals mark what is never a target.
CASES = {
    "plain": (PLAIN, ["First reply", "Second reply"]),
    "system": ([system("SYSTEM rules"), *PLAIN], ["First reply", "Second reply"]),
    "repeated": ([user("USER Same é"), assistant("Same é"), user("USER Same é"), assistant("Same é")], ["Same é"] * 2),
    "empty": ([user("USER one"), assistant(""), user("USER two"), assistant("Second reply")], ["", "Second reply"]),
    "blank": ([user("USER one"), assistant(" "), user(""), assistant("\n")], ["", ""]),
    "edges": ([user(" USER\n"), assistant("\n Yes 日本 \n"), user("USER "), assistant("  No\n\n")], ["Yes 日本", "No"]),
    "inline reasoning": (
        [
            user("USER"),
            assistant("<think>\nHm\n</think>\n\nYes"),
            user("USER"),
            assistant("<think>\nSo\n</think>\n\nNo"),
        ],
        ["Yes", "No"],
    ),
    "reasoning field": (
        [user("USER"), assistant("Yes", reasoning_content="Hm"), user("USER"), assistant("No", reasoning="So")],
        ["Yes", "No"],
    ),
    "long": (
        [message for n in range(6) for message in (user(f"USER {n}"), assistant(f"Reply {n}"))],
        [f"Reply {n}" for n in range(6)],
    ),
    "tools": (
        [user("USER"), assistant("", tool_calls=CALL), RESULT, assistant("Cold"), user("USER"), assistant("Bye")],
        ["Oslo", "Cold", "Bye"],
    ),
    "agent": (
        [user("USER"), *[assistant("", tool_calls=CALL), RESULT] * 4, assistant("Cold")],
        ["Oslo"] * 4 + ["Cold"],
    ),
}
NEED_PARTS = {"idefics2", "idefics3", "llava_next", "smolvlm"}
# What each family ends a reply with, read from its template. The last turn of some ends in the EOS instead.
CLOSERS = {
    "cohere": "<|END_OF_TURN_TOKEN|>",
    "deepseek": "<｜end▁of▁sentence｜>",
    "gemma4|diffusion": "<turn|>",
    "gemma": "<end_of_turn>",
    "glm": "",
    "gptoss": "<|end|>",
    "idefics|smolvlm": "<end_of_utterance>",
    "inkling": "<|content_model_end_sampling|>",
    "laguna": "</assistant>",
    "llama": "<|eot_id|>",
    "llava": "</s>",
    "muse": "<|eot|>",
    "phi3|phi4_mini": "<|end|>",
    "lfm|mistral|nemotron|olmo|phi4|qwen|smollm": "<|im_end|>",
}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def encoders(smol, trl_templates):
    encoder, now = Encoder(load_tokenizer(smol), "text"), datetime.now()
    return {
        name: ChatEncoder(encoder, {"default": text}, {}, now, False, ("tools", "reasoning"))
        for name, text in trl_templates.items()
    }


@pytest.fixture(scope="module")
def originals(trl_templates):
    names = [name for name in trl_templates if "training" not in name]
    assert len(names) >= 108
    return names


def tools_for(messages):
    return [tool("weather")] if any("tool_calls" in message for message in messages) else None


def render(encoder, messages):
    conversation = Conversation()
    conversation.extend(messages)
    conversation.set_tools(tools_for(messages))
    return encoder.render(conversation, Counters())


def spelled_for(name, messages):
    if name.removesuffix("_training") not in NEED_PARTS:
        return messages
    return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]


@pytest.mark.parametrize("case", CASES)
def test_ids_equal_the_reference_and_only_replies_are_targets(case, smol, trl_templates, encoders, originals):
    messages, replies = CASES[case]
    outcomes = Counter()
    for name in originals:
        options = {"chat_template": trl_templates[name], "tools": tools_for(messages)}
        try:
            ours = render(encoders[name], messages)
        except (RenderError, ToolCallError):
            # We may refuse only what the template itself refuses, or renders without the call.
            try:
                assert "Oslo" not in smol.apply_chat_template(spelled_for(name, messages), tokenize=False, **options)
                assert options["tools"], name
            except (jinja2.TemplateError, TypeError):
                pass
            outcomes["refused"] += 1
            continue
        except ChatError:
            assert "TOOL" not in smol.apply_chat_template(spelled_for(name, messages), tokenize=False, **options)
            assert options["tools"], name
            continue
        tokens = encoders[name].masked([ours], Counters())
        ids, mask = tokens.ids, tokens.mask
        try:
            expected = smol.apply_chat_template(spelled_for(name, messages), tokenize=False, **options)
        except TypeError:
            assert name.startswith("deepseek") and options["tools"]  # It takes arguments only as JSON text.
            expected = ours.text
        assert ours.text == expected, name
        encoding = smol(expected, add_special_tokens=False, return_offsets_mapping=True)
        assert ids.values.tolist() == encoding["input_ids"], name
        overlaps = [
            any(a < end and b > start and start < end for start, end in ours.spans)
            for a, b in encoding["offset_mapping"]
        ]
        assert mask.values.tolist() == overlaps, name

        turns = [ours.text[start:end] for start, end in ours.spans]
        assert len(turns) == len(replies), (name, turns)
        closer = next(closer for family, closer in CLOSERS.items() if re.match(family, name))
        for turn, reply in zip(turns, replies, strict=True):
            assert reply in turn, (name, turn)
            header = r"USER|SYSTEM|TOOL |im_start|INST|<\|turn>|header_id|(?<!to=)[uU]ser|(?<![/>])[aA]ssistant"
            assert not re.search(header, turn), (name, turn)
        if replies[0] != "Oslo":
            assert turns[0].endswith(closer) and (closer or turns[0].endswith(replies[0])), (name, turns)
            assert turns[-1].endswith((closer, "<|im_end|>", "<|return|>")), (name, turns)
        if "reasoning" in case and "So" in re.findall(r"\w+", ours.text):
            assert "So" in turns[-1], name
        outcomes["right"] += 1
    assert outcomes["right"] >= {"plain": 108, "tools": 75, "agent": 75}.get(case, 100), outcomes


# Where TRL's tags differ from us by design. It trains on the header that follows a GLM reply, as a stop token,
# and on the empty reasoning block that some templates print where their generation prompt has another.
def comparable(name, turn):
    turn = re.sub(r"<\|(user|observation)\|>$", "", turn) if name.startswith("glm") else turn
    return re.sub(r"^\s*(<think>)?\s*</think>", "", turn).strip()


@pytest.mark.parametrize("case", ["plain", "repeated", "edges", "long", "tools"])
def test_turns_agree_with_the_generation_tags_of_trl(case, smol, trl_templates, encoders):
    messages, compared = CASES[case][0], 0
    for name, source in trl_templates.items():
        if not re.search(r"\{%-?\s*generation", source) or "training" not in name:
            continue
        # The tags become visible brackets, so that this check shares nothing with our search.
        visible = re.sub(r"\{%-?\s*generation\s*-?%\}", r"\g<0>{{- '⟦' -}}", source)
        visible = re.sub(r"\{%-?\s*endgeneration\s*-?%\}", r"{{- '⟧' -}}\g<0>", visible)
        try:
            ours = render(encoders[name], messages)
        except ChatError:
            assert case == "tools", name
            continue
        options = {"chat_template": visible, "tools": tools_for(messages), "tokenize": False}
        tagged = smol.apply_chat_template(spelled_for(name, messages), **options).replace("⟧⟦", "")
        theirs = [comparable(name, turn) for turn in re.findall("⟦(.+?)⟧", tagged.replace("⟦⟧", ""), re.DOTALL)]
        assert [comparable(name, ours.text[start:end]) for start, end in ours.spans] == theirs, name
        compared += 1
    assert compared >= (55 if case == "tools" else 85)


def test_the_mask_of_transformers_is_ours_and_a_newline(smol, trl_templates, encoders):
    options = {"chat_template": trl_templates["smollm2_training"], "return_assistant_tokens_mask": True}
    theirs = smol.apply_chat_template(PLAIN, return_dict=True, **options)
    tokens = encoders["smollm2"].masked([render(encoders["smollm2"], PLAIN)], Counters())
    ids, mask = tokens.ids, tokens.mask
    assert ids.values.tolist() == theirs["input_ids"] == reference_ids(smol, PLAIN)
    assert smol.decode(ids.values[mask.values != np.array(theirs["assistant_masks"], bool)].tolist()) == "\n\n"
