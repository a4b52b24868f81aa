"""One conversation, with reasoning and two parallel calls, as each maker writes it."""

import json

from chat.chats import assistant, call, system, tool, user

RULES, QUESTION, THOUGHT, WORDS, REPLY = "Be brief", 'Where\'s it "cold"?', "Ask twice", "Looking.", "In Oslo: 3°\n"
CALLS = {"call00001": {"city": "Oslo"}, "call00002": {"city": "Rome", "days": [1, 2]}}
RESULTS = {"call00001": '{"degrees": 3}', "call00002": '{"degrees": 20}'}
FUNCTION = tool("weather")["function"]
NAMED = {"name": "weather", "description": FUNCTION["description"]}
SCHEMA = FUNCTION["parameters"]
CALL_TEXTS = [json.dumps({"name": "weather", "arguments": arguments}) for arguments in CALLS.values()]

MESSAGES = [
    system(RULES),
    user(QUESTION),
    assistant(WORDS, reasoning_content=THOUGHT, tool_calls=[call("weather", args, id) for id, args in CALLS.items()]),
    *({"role": "tool", "tool_call_id": id, "content": text} for id, text in RESULTS.items()),
    assistant(REPLY),
]


def typed(kind, text, key="text"):
    return {"type": kind, key: text}


def _openai():
    calls = [call("weather", json.dumps(arguments), id) for id, arguments in CALLS.items()]
    asking = assistant(WORDS, reasoning=THOUGHT, tool_calls=calls, refusal=None, annotations=[])
    return {"messages": [*MESSAGES[:2], asking, *MESSAGES[3:]], "tools": [tool("weather")]}


def _responses():
    def said(text):
        parts = [typed("output_text", text) | {"annotations": []}]
        return {"type": "message", "id": "msg_1", "status": "completed", "role": "assistant", "content": parts}

    items = [
        user([typed("input_text", QUESTION)]),
        {"type": "reasoning", "id": "rs_1", "summary": [typed("summary_text", THOUGHT)], "encrypted_content": "gAAA"},
        said(WORDS),
        *(
            {"type": "function_call", "id": "fc_1", "call_id": id, "name": "weather", "arguments": json.dumps(args)}
            for id, args in CALLS.items()
        ),
        *({"type": "function_call_output", "call_id": id, "output": text} for id, text in RESULTS.items()),
        said(REPLY),
    ]
    return {"instructions": RULES, "input": items, "tools": [{"type": "function", **FUNCTION}]}


def _anthropic():
    calls = [{"type": "tool_use", "id": id, "name": "weather", "input": args} for id, args in CALLS.items()]
    results = [{"type": "tool_result", "tool_use_id": id, "content": [typed("text", t)]} for id, t in RESULTS.items()]
    thought = {"type": "thinking", "thinking": THOUGHT, "signature": "EqQB"}
    return {
        "system": [typed("text", RULES) | {"cache_control": {"type": "ephemeral"}}],
        "messages": [user(QUESTION), assistant([thought, typed("text", WORDS), *calls]), user(results), MESSAGES[-1]],
        "tools": [{"input_schema": SCHEMA, **NAMED}],
    }


def _gemini():
    calls = [{"functionCall": {"id": id, "name": "weather", "args": args}} for id, args in CALLS.items()]
    results = [{"functionResponse": {"id": id, "response": json.loads(text)}} for id, text in RESULTS.items()]
    capitals = json.loads(json.dumps(FUNCTION).replace('"object"', '"OBJECT"').replace('"string"', '"STRING"'))
    return {
        "systemInstruction": {"role": "system", "parts": [{"text": RULES}]},
        "contents": [
            {"parts": [{"text": QUESTION}]},
            {"role": "model", "parts": [{"text": THOUGHT, "thought": True}, {"text": WORDS}, *calls]},
            {"role": "user", "parts": results},
            {"role": "model", "parts": [{"text": REPLY}]},
        ],
        "tools": [{"functionDeclarations": [capitals]}],
    }


def _bedrock():
    calls = [{"toolUse": {"toolUseId": id, "name": "weather", "input": args}} for id, args in CALLS.items()]
    results = [
        {"toolResult": {"toolUseId": id, "content": [{"json": json.loads(text)}], "status": "success"}}
        for id, text in RESULTS.items()
    ]
    thought = {"reasoningContent": {"reasoningText": {"text": THOUGHT, "signature": "EqQB"}}}
    return {
        "system": [{"text": RULES}, {"cachePoint": {"type": "default"}}],
        "messages": [
            user([{"text": QUESTION}]),
            assistant([thought, {"text": WORDS}, *calls]),
            user(results),
            assistant([{"text": REPLY}]),
        ],
        "toolConfig": {"tools": [{"toolSpec": NAMED | {"inputSchema": {"json": SCHEMA}}}], "toolChoice": {"auto": {}}},
    }


def _langchain(wrap):
    calls = [{"name": "weather", "args": args, "id": id, "type": "tool_call"} for id, args in CALLS.items()]
    makers = {"reasoning_content": THOUGHT, "tool_calls": _openai()["messages"][2]["tool_calls"]}
    messages = [
        {"type": "system", "content": RULES},
        {"type": "human", "content": QUESTION},
        {"type": "ai", "content": WORDS, "tool_calls": calls, "invalid_tool_calls": [], "additional_kwargs": makers},
        *({"type": "tool", "content": text, "tool_call_id": id, "status": "success"} for id, text in RESULTS.items()),
        {"type": "ai", "content": REPLY},
    ]
    usual = {"additional_kwargs": {}, "response_metadata": {}, "name": None, "id": "lc_1"}
    return {"messages": [wrap(usual | message) for message in messages], "tools": [tool("weather")]}


def _as_constructor(fields):
    path = ["langchain", "schema", "messages", f"{fields['type'].title()}Message"]
    return {"lc": 1, "type": "constructor", "id": path, "kwargs": fields}


def _swift():
    calls = [{"role": "tool_call", "content": text} for text in CALL_TEXTS]
    results = [{"role": "tool_response", "content": text} for text in RESULTS.values()]
    messages = [*MESSAGES[:2], assistant(WORDS, reasoning_content=THOUGHT), *calls, *results, MESSAGES[-1]]
    return {"messages": messages, "tools": json.dumps([tool("weather")])}


def _llama_factory():
    def said(role, *parts):
        content = [typed(kind, text, "value") for kind, text in parts]
        return {"role": role, "content": content, "loss_weight": float(role == "assistant")}

    messages = [
        said("system", ("text", RULES)),
        said("user", ("text", QUESTION)),
        said("assistant", ("reasoning", THOUGHT), ("text", WORDS), *(("tool_call", text) for text in CALL_TEXTS)),
        *(said("tool", ("text", text)) for text in RESULTS.values()),
        said("assistant", ("text", REPLY)),
    ]
    return {"messages": messages, "tools": json.dumps([FUNCTION])}


SPELLINGS = {
    "OpenAI": _openai(),
    "Responses": _responses(),
    "Anthropic": _anthropic(),
    "Gemini": _gemini(),
    "Bedrock": _bedrock(),
    "LangChain model_dump": _langchain(lambda fields: fields),
    "LangChain messages_to_dict": _langchain(lambda fields: {"type": fields["type"], "data": fields}),
    "LangChain dumpd": _langchain(_as_constructor),
    "ms-swift": _swift(),
    "LLaMA-Factory": _llama_factory(),
}
WITHOUT_IDS = ("ms-swift", "LLaMA-Factory")
