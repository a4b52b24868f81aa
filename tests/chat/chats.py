"""Building conversations, and reading masks back as text."""

from itertools import groupby


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def system(content):
    return {"role": "system", "content": content}


def call(name, arguments, id="call00001"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name, description="Looks it up", **properties):
    parameters = {"type": "object", "properties": properties or {"city": {"type": "string", "description": "Where"}}}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def chat(*texts):
    return {"messages": [(user, assistant)[index % 2](text) for index, text in enumerate(texts)]}


def targets(tokenizer, document, prefix=""):
    """The text of each run of targets."""
    pairs = zip(document[f"{prefix}input_ids"].tolist(), document[f"{prefix}loss_mask"].tolist(), strict=True)
    return [tokenizer.decode([token for token, _ in run]) for on, run in groupby(pairs, lambda pair: pair[1]) if on]


def text_of(tokenizer, document, prefix=""):
    return tokenizer.decode(document[f"{prefix}input_ids"].tolist())


def reference_ids(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, return_dict=True, **options)["input_ids"]
