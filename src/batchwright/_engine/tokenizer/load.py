"""From whatever the user calls a tokenizer to a `TokenizerSpec`, with the special tokens that it puts around texts."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

import msgspec
import numpy as np

from batchwright._engine.core.errors import ArgumentError, as_url, brief
from batchwright._engine.core.hashing import hash_chunks
from batchwright._engine.core.ragged import Ragged
from batchwright._engine.tokenizer.cache import cached_reading, cached_spec, steps_if_they_differ
from batchwright._engine.tokenizer.spec import (
    BYTES,
    Framing,
    TokenizerSpec,
    Tree,
    Use,
    ids_by_piece,
    missing_bytes,
    tree_of,
    unknown_id,
)
from batchwright._engine.tokenizer.verify import settings_kept

# Ids, and their token types if the tokenizer gives a model any.
_Tokens = tuple[list[int], list[int] | None]
_Tokenise = Callable[[Sequence[str], bool], _Tokens]

_PROBES = ("one", "two three")
_CHECKS = (("It is 5 o'clock.", " And so on"), ("a", "b"))

_CHOICES = "a hub name, a folder, a tokenizer.json, a transformers tokenizer or 'bytes'"


def load_tokenizer(tokenizer: Any, eos_token: str | None = None, revision: str | None = None) -> TokenizerSpec:
    """`eos_token` replaces the tokenizer's. `revision` is a hub name's branch, tag or commit."""
    spec = _load(tokenizer, eos_token, revision)
    return spec if eos_token is None else replace(spec, eos_is_given=True)


def _load(tokenizer: Any, eos_token: str | None, revision: str | None) -> TokenizerSpec:
    if revision is not None and not (isinstance(revision, str) and _is_hub_name(tokenizer)):
        raise ArgumentError(
            f"revision is {brief(revision)}, and tokenizer is {brief(tokenizer)}; "
            "give a branch, tag or commit with a hub name, or leave revision out."
        )
    if isinstance(tokenizer, str) and tokenizer == "bytes":
        if eos_token is not None:
            raise ArgumentError(f"eos_token is {brief(eos_token)}, but the EOS of 'bytes' is fixed; leave it out.")
        return BYTES
    if isinstance(tokenizer, str | os.PathLike):
        if as_url(tokenizer):
            raise ArgumentError(f"tokenizer is {brief(tokenizer)}; download it, and give {_CHOICES}.")
        name = os.path.expanduser(tokenizer)  # noqa: PTH111 (a hub name must keep its spelling)
        if name.endswith(".json"):
            return _from_file(Path(name), eos_token)
        return cached_spec(
            name, revision, eos_token, lambda: _from_transformers(_auto_tokenizer(name, revision), eos_token, revision)
        )
    inner = None if hasattr(tokenizer, "get_vocab") else getattr(tokenizer, "tokenizer", None)
    if hasattr(inner, "special_tokens_map"):
        # A processor. Its template is the one that its model was trained with.
        spec = _from_transformers(inner, eos_token, None)
        return replace(spec, chat_template=getattr(tokenizer, "chat_template", None) or spec.chat_template)
    if hasattr(tokenizer, "special_tokens_map"):
        return _from_transformers(tokenizer, eos_token, None)
    if hasattr(tokenizer, "to_str"):
        return _from_bare_backend(tokenizer, "tokenizers.Tokenizer", {}, eos_token)
    raise ArgumentError(f"tokenizer is of the type {type(tokenizer).__name__}; give {_CHOICES}.")


def _is_hub_name(tokenizer: Any) -> bool:
    return isinstance(tokenizer, str) and tokenizer != "bytes" and not Path(tokenizer).expanduser().exists()


def _auto_tokenizer(name: str, revision: str | None) -> Any:
    # Tokenizers need no framework, so transformers' notice that it found none would mislead.
    quiet = "TRANSFORMERS_NO_ADVISORY_WARNINGS"
    was_set = quiet in os.environ
    os.environ.setdefault(quiet, "1")
    try:
        from transformers import AutoTokenizer

        # Where mistral-common is installed, its tokenizer would be chosen, which keeps control tokens as text.
        return AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False, mistral_format=False)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        at = "" if revision is None else f" at the revision {brief(revision)}"
        raise ArgumentError(f"Cannot load the tokenizer {name!r}{at}: {reason} Give {_CHOICES}.") from error
    finally:
        if not was_set:
            del os.environ[quiet]


def _from_transformers(tokenizer: Any, eos_token: str | None, revision: str | None) -> TokenizerSpec:
    named = dict(tokenizer.special_tokens_map) | ({} if eos_token is None else {"eos_token": eos_token})
    name = tokenizer.name_or_path or type(tokenizer).__name__
    backend = getattr(tokenizer, "backend_tokenizer", None)
    spec = _from_python(tokenizer, name, named) if backend is None else _from_backend(backend, name, named)
    return replace(
        spec,
        chat_template=getattr(tokenizer, "chat_template", None),
        loaded=backend and tokenizer,
        framings=_learn_framings(tokenizer),
        published_steps=steps_if_they_differ(tokenizer.name_or_path, revision, spec.pipeline),
    )


def _from_file(path: Path, eos_token: str | None) -> TokenizerSpec:
    from tokenizers import Tokenizer

    # A tokenizer.json does not say which token ends a text. The files that are saved beside it do.
    config: dict[str, Any] = {}
    try:
        backend = Tokenizer.from_file(str(path))
        for sibling in map(path.with_name, ("special_tokens_map.json", "tokenizer_config.json")):
            if sibling.is_file():
                config |= msgspec.json.decode(sibling.read_bytes(), type=dict)
        if (template := path.with_name("chat_template.jinja")).is_file():
            config["chat_template"] = template.read_text(encoding="utf-8")
    except Exception as error:
        raise ArgumentError(f"Cannot load the tokenizer {path}: {error}. Give {_CHOICES}.") from error
    return _from_bare_backend(backend, str(path), config, eos_token)


def _from_bare_backend(backend: Any, name: str, config: dict[str, Any], eos_token: str | None) -> TokenizerSpec:
    tokens = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()}
    named = {key: value for key, value in tokens.items() if key.endswith("_token") and isinstance(value, str)}
    spec = _from_backend(backend, name, named | ({} if eos_token is None else {"eos_token": eos_token}))
    template = config.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}
    return replace(spec, chat_template=template, loaded=backend, framings=_learn_framings(backend))


def _from_backend(backend: Any, name: str, named: dict[str, Any]) -> TokenizerSpec:
    serialised = backend.to_str().encode()
    return cached_reading(serialised, (name, named), lambda: _from_tree(tree_of(serialised), name, named))


def _from_tree(tree: Tree, name: str, named: dict[str, Any]) -> TokenizerSpec:
    model = tree["model"]
    if model.get("dropout"):
        raise ArgumentError(f"The tokenizer {name} has BPE dropout, so its ids are random; set its dropout to None.")
    vocabulary = ids_by_piece(model) | {token["content"]: token["id"] for token in tree["added_tokens"]}
    unknown = unknown_id(tree)
    control = {token["id"]: token["content"] for token in tree["added_tokens"] if token["special"]}
    prefix, suffix = _added_by(tree["post_processor"])
    pipeline = msgspec.json.encode(tree | {"post_processor": None, "truncation": None, "padding": None})
    return replace(
        _spec(name, vocabulary, named, control, unknown),
        prefix=prefix,
        suffix=suffix,
        missing_bytes=missing_bytes(tree),
        model=model["type"],
        pipeline=pipeline,
    )


def _from_python(tokenizer: Any, name: str, named: dict[str, Any]) -> TokenizerSpec:
    control = dict(zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=True))
    prefix, suffix = _around(tokenizer.build_inputs_with_special_tokens([-1]), -1)
    spec = _spec(name, tokenizer.get_vocab(), named, control, tokenizer.unk_token_id)
    return replace(spec, prefix=prefix, suffix=suffix, python_tokenizer=tokenizer)


def _spec(
    name: str, vocabulary: dict[str, int], named: dict[str, Any], control: dict[int, str], unknown: int | None
) -> TokenizerSpec:
    if not vocabulary.keys() - control.values():
        raise ArgumentError(f"The tokenizer {name} has no vocabulary; check that its files are complete.")
    eos_id, bos_id, pad_id = (vocabulary.get(named.get(f"{role}_token", "")) for role in ("eos", "bos", "pad"))
    if eos_id is None and named.get("eos_token"):
        raise ArgumentError(f"eos_token is {brief(named['eos_token'])}, which {name} lacks; give one of its tokens.")
    ordinary = {unknown} - {eos_id, bos_id}
    return TokenizerSpec(
        name,
        vocabulary_size=max(vocabulary.values()) + 1,
        vocabulary_hash=hash_chunks([msgspec.json.encode(vocabulary, order="sorted")]),
        pad_id=next(token for token in (pad_id, eos_id, 0) if token is not None),
        eos_id=eos_id,
        bos_id=bos_id,
        unknown_id=next(iter(ordinary), None),
        # A single character has no other spelling, so it cannot be told from text.
        control_tokens={number: text for number, text in control.items() if number not in ordinary and len(text) > 1},
        named_tokens=named,
    )


def _added_by(post_processor: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The ids that a post-processor puts around a text, found by running it around one word."""
    from tokenizers import Tokenizer

    word = 2**32 - 1
    model = {"type": "WordLevel", "vocab": {"a": word}, "unk_token": "a"}
    probe = Tokenizer.from_str(msgspec.json.encode({"model": model, "post_processor": post_processor}).decode())
    return _around(probe.encode("a").ids, word)


def _around(ids: list[int], word: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return tuple(ids[: ids.index(word)]), tuple(ids[ids.index(word) + 1 :])


def framing_for(spec: TokenizerSpec, use: Use, examples: Iterable[Sequence[str]]) -> Framing:
    """The special tokens for a use. If the loaded tokenizer is at hand, they are checked on the `examples` too."""
    if spec is BYTES:
        # Bytes have no usage to follow, so the EOS parts a pair and ends a target.
        eos = () if spec.eos_id is None else (spec.eos_id,)
        return Framing({"text": ((), ()), "pair": ((), eos, ()), "target": ((), eos)}[use])
    framing, misfit = spec.framings.get(use), None
    tokenizer = spec.python_tokenizer if spec.loaded is None else spec.loaded
    if framing and tokenizer is not None:
        misfit = _first_misfit(framing, _tokenising(tokenizer, use == "target"), examples)
    if framing is None or misfit:
        raise ArgumentError(
            f"The tokenizer {spec.name} refuses a {use}, or does more than put the same tokens around each"
            f"{f', as for {brief(list(misfit))}' if misfit else ''}. If it needs src_lang and tgt_lang, load it with "
            "them; or tokenise with it yourself, and give records that hold input_ids."
        )
    return framing


def for_targets(spec: TokenizerSpec) -> TokenizerSpec:
    """A tokenizer in Python, such as Marian's, may cut targets into other pieces than sources."""
    return spec if spec.python_tokenizer is None else replace(spec, python_tokenizer=_Targets(spec.python_tokenizer))


@dataclass(frozen=True)
class _Targets:
    tokenizer: Any

    def encode(self, text: str, **options: Any) -> list[int]:
        return list(self.tokenizer(text_target=text, **options)["input_ids"])


def _learn_framings(tokenizer: Any) -> dict[Use, Framing]:
    """Find the tokens that it puts around texts by running it. A use for which they vary is left out."""
    framings = {}
    for use in get_args(Use):
        # A tokenizer may refuse a use, as one for translation does without a target language.
        with suppress(Exception):
            tokenise, texts = _tokenising(tokenizer, use == "target"), 2 if use == "pair" else 1
            framing = _from_probes(tokenise, _PROBES[:texts])
            if framing and _first_misfit(framing, tokenise, [check[:texts] for check in _CHECKS]) is None:
                framings[use] = framing
    return framings


def _tokenising(tokenizer: Any, target: bool) -> _Tokenise:
    def through_transformers(texts: Sequence[str], framed: bool) -> _Tokens:
        given = dict(zip(("text_target" if target else "text", "text_pair"), ([text] for text in texts), strict=False))
        found = tokenizer(**given, add_special_tokens=framed, verbose=False)
        return found["input_ids"][0], found["token_type_ids"][0] if "token_type_ids" in found else None

    def through_tokenizers(texts: Sequence[str], framed: bool) -> _Tokens:
        found = tokenizer.encode(*texts, add_special_tokens=framed)
        # A bare tokenizer does not say what its model takes. A second type on a closing token shows that it has types.
        pair = tokenizer.encode(*_PROBES)
        return found.ids, found.type_ids if pair.special_tokens_mask[-1] and pair.type_ids[-1] else None

    def tokenise(texts: Sequence[str], framed: bool) -> _Tokens:
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if backend is None and callable(tokenizer):
            return through_transformers(texts, framed)
        with settings_kept(backend or tokenizer):
            return (through_tokenizers if backend is None else through_transformers)(texts, framed)

    return tokenise


def _from_probes(tokenise: _Tokenise, probes: Sequence[str]) -> Framing | None:
    ids, types = tokenise(probes, True)
    gaps, starts, done = [], [], 0
    for probe in probes:
        body, _ = tokenise([probe], False)
        start = next((place for place in range(done, len(ids)) if ids[place : place + len(body)] == body), None)
        if start is None or not body:
            return None
        gaps.append(slice(done, start))
        starts.append(start)
        done = start + len(body)
    gaps.append(slice(done, None))
    added = tuple(tuple(ids[gap]) for gap in gaps)
    if types is None:
        return Framing(added)
    return Framing(added, tuple(tuple(types[gap]) for gap in gaps), tuple(types[start] for start in starts))


def _framed(framing: Framing, tokenise: _Tokenise, texts: Sequence[str]) -> _Tokens:
    bodies = [Ragged.from_lists([tokenise([text], False)[0]], np.uint32) for text in texts]
    types = None if framing.text_types is None else framing.token_types(bodies).values.tolist()
    return framing.ids(bodies).values.tolist(), types


def _first_misfit(framing: Framing, tokenise: _Tokenise, examples: Iterable[Sequence[str]]) -> Sequence[str] | None:
    return next((texts for texts in examples if _framed(framing, tokenise, texts) != tokenise(texts, True)), None)
