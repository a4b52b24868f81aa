"""The public names, signatures and flags. Run this file to record additions in api.json."""

import importlib
import inspect
import json
import sys
from pathlib import Path

import typer

import batchwright.cli

LOCK = Path(__file__).with_name("api.json")
MODULES = ["", ".calibration", ".dropin", ".glue", ".gradients", ".samples", ".seq2seq", ".trainer", ".transforms"]
# Only functions construct these classes, or they have members that are not ours to promise.
DOCUMENTED = {
    "Store": [name for name in vars(batchwright.Store) if name[0] != "_"],
    "Dataset": ["describe", "fingerprint", "stats"],
    "Mixture": ["describe", "fingerprint", "stats"],
    "LoaderMixin": [],
    "Trainer": [],
    "CalibrationSet": ["batches"],
}
# New defaults that mean the old ones for all that the old ones applied to. Only prompts, which are new, pad left.
WIDENED = {"batchwright.pad": {"*side='right'": "*side=None"}}


def parameters(function):
    """Each as `[*]name[=default]`, where the star marks a keyword-only one."""
    marks = {"KEYWORD_ONLY": "*", "VAR_POSITIONAL": "...", "VAR_KEYWORD": "*..."}
    return [
        marks.get(p.kind.name, "") + p.name + ("" if p.default is p.empty else f"={p.default!r}")
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    ]


def members(name, value):
    if not inspect.isclass(value) or not value.__module__.startswith("batchwright"):
        return {name: parameters(value) if inspect.isfunction(value) else []}
    if hasattr(value, "__required_keys__"):
        return {name: sorted(value.__required_keys__)}
    documented = DOCUMENTED.get(value.__name__)
    ours = [base for base in value.__mro__ if base.__module__.startswith("batchwright")]
    constructed = documented is None and any("__init__" in vars(base) for base in ours)
    found = {name: parameters(value.__init__) if constructed else []}
    for member in [key for base in ours for key in vars(base) if key[0] != "_"] if documented is None else documented:
        attribute = getattr(value, member)
        is_method = inspect.isfunction(attribute) or inspect.ismethod(attribute)
        found[f"{name}.{member}"] = parameters(attribute) if is_method else []
    return found


def surface():
    found = {}
    for suffix in MODULES:
        module = importlib.import_module(f"batchwright{suffix}")
        for name in module.__all__:
            found |= members(f"{module.__name__}.{name}", getattr(module, name))
    for name, command in typer.main.get_command(batchwright.cli._app).commands.items():
        found[f"command {name}"] = [
            ("*" if p.opts[0].startswith("-") else "") + p.opts[0] + ("" if p.required else f"={p.default!r}")
            for p in command.params
        ]
    return dict(sorted(found.items()))


def breaks(locked, current):
    """What a program that was written against `locked` would trip over."""
    problems = [f"{name} is gone" for name in locked.keys() - current.keys()]
    for name in locked.keys() & current.keys():
        old = [WIDENED.get(name, {}).get(parameter, parameter) for parameter in locked[name]]
        # A parameter that was required may gain a default.
        new = [bare if (bare := parameter.partition("=")[0]) in old else parameter for parameter in current[name]]
        positional = [parameter for parameter in old if not parameter.startswith("*")]
        required = [parameter for parameter in set(new) - set(old) if "=" not in parameter and "..." not in parameter]
        if new[: len(positional)] != positional or not set(old) <= set(new) or required:
            problems.append(f"{name} was {old} and is {new}")
    return problems


if __name__ == "__main__":
    current = surface()
    if problems := breaks(json.loads(LOCK.read_text()) if LOCK.exists() else {}, current):
        sys.exit("\n".join(problems))
    entries = (f"{json.dumps(name)}: {json.dumps(signature)}" for name, signature in current.items())
    LOCK.write_text("{\n" + ",\n".join(entries) + "\n}\n")
