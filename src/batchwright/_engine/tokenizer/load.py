"""From whatever the user calls a tokenizer to a `TokenizerSpec`, with the special tokens that it puts around texts.

Importing transformers and reading a large vocabulary take longer than most jobs, so specs are kept in the disk cache.
"""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, get_args

import msgspec
import numpy as np
import xxhash

from batchwright._engine.core.errors import ArgumentError, as_url, brief
from batchwright._engine.core.hashing import checksum_file, hash_chunks
from batchwright._engine.core.ragged import Ragged
from batchwright._engine.io.cache import entry_path, read_entry, write_entry
from batchwright._engine.tokenizer.reference import default_settings, outline_of, steps_alone
from batchwright._engine.tokenizer.spec import (
    BYTES,
    Framing,
    TokenizerSpec,
    Tree,
    Use,
    control_tokens_of,
    ids_by_piece,
    missing_bytes,
    tree_of,
    unknown_id,
)

# Ids, and their token types if the tokenizer gives a model any.
_Tokens = tuple[list[int], list[int] | None]

_CHOICES = "a hub name, a folder, a tokenizer.json, a transformers tokenizer or 'bytes'"
_WORD = 2**32 - 1  # An id that no vocabulary has.
_PROBES = ("one", "two three")
_CHECKS = (("It is 5 o'clock.", " And so on"), ("a", "b"))

_LIBRARIES = ("transformers", "sentencepiece", "tiktoken", "mistral-common", "protobuf")
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".msgpack")
_LARGEST_HASHED = 1 << 27


def load_tokenizer(tokenizer: Any, eos_token: str | None = None, revision: str | None = None) -> TokenizerSpec:
    """Reduce a tokenizer to a spec. `eos_token` replaces its own, and `revision` is a branch, tag or commit."""
    is_bytes = isinstance(tokenizer, str) and tokenizer == "bytes"
    is_hub_name = isinstance(tokenizer, str) and not is_bytes and not Path(tokenizer).expanduser().exists()
    if revision is not None and not (isinstance(revision, str) and is_hub_name):
        raise ArgumentError(
            f"revision is {brief(revision)}, and tokenizer is {brief(tokenizer)}; "
            "give a branch, tag or commit with a hub name, or leave revision out."
        )
    if is_bytes and eos_token is not None:
        raise ArgumentError(f"eos_token is {brief(eos_token)}, but the EOS of 'bytes' is fixed; leave it out.")
    if is_bytes:
        return BYTES
    if as_url(tokenizer):
        raise ArgumentError(f"tokenizer is {brief(tokenizer)}; download it, and give {_CHOICES}.")

    given = {} if eos_token is None else {"eos_token": eos_token}
    if isinstance(tokenizer, str | os.PathLike):
        name = os.path.expanduser(tokenizer)  # noqa: PTH111 (a hub name must keep its spelling)
        spec = _from_file(Path(name), given) if name.endswith(".json") else _from_name(name, given, revision)
    elif not hasattr(tokenizer, "get_vocab") and hasattr(getattr(tokenizer, "tokenizer", None), "special_tokens_map"):
        # A processor. Its template is the one that its model was trained with.
        spec = _from_transformers(tokenizer.tokenizer, given)
        spec = replace(spec, chat_template=getattr(tokenizer, "chat_template", None) or spec.chat_template)
    elif hasattr(tokenizer, "special_tokens_map"):
        spec = _from_transformers(tokenizer, given)
    elif hasattr(tokenizer, "to_str"):
        spec = _from_backend(tokenizer, tokenizer, "tokenizers.Tokenizer", given)
    else:
        raise ArgumentError(f"tokenizer is of the type {type(tokenizer).__name__}; give {_CHOICES}.")
    return replace(spec, eos_is_given=bool(given))


def _from_name(name: str, given: dict[str, str], revision: str | None) -> TokenizerSpec:
    """Load from the hub or a folder, without transformers if the same files were loaded before."""

    def entry(files: dict[str, str]) -> Path:
        return cache_entry("tokenizers", name, given, files, list(map(_library_version, _LIBRARIES)))

    before = _file_versions(name, revision)
    if before and (spec := _read_spec(entry(before))):
        return spec
    spec = _from_transformers(_auto_tokenizer(name, revision), given, revision)
    if before and spec.pipeline_is_enough:
        # Loading fetches more of a hub's files. Those that were there must not have changed meanwhile.
        after = _file_versions(name, revision)
        if before.items() <= after.items():
            _write_spec(entry(after), replace(spec, loaded=None))
    return spec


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


def _from_transformers(tokenizer: Any, given: dict[str, str], revision: str | None = None) -> TokenizerSpec:
    name, named = tokenizer.name_or_path or type(tokenizer).__name__, dict(tokenizer.special_tokens_map) | given
    backend = getattr(tokenizer, "backend_tokenizer", None)
    spec = _from_python(tokenizer, name, named) if backend is None else _from_backend(backend, tokenizer, name, named)
    return replace(
        spec,
        chat_template=getattr(tokenizer, "chat_template", None),
        published_steps=_published_steps(tokenizer.name_or_path, revision, spec.pipeline),
    )


def _from_file(path: Path, given: dict[str, str]) -> TokenizerSpec:
    """A `tokenizer.json` does not say which token ends a text. The files that are saved beside it do."""
    from tokenizers import Tokenizer

    config: dict[str, Any] = {}
    try:
        backend = Tokenizer.from_file(str(path))
        for sibling in map(path.with_name, ("special_tokens_map.json", "tokenizer_config.json")):
            if sibling.is_file():
                config |= msgspec.json.decode(sibling.read_bytes(), type=dict)
        if (template_file := path.with_name("chat_template.jinja")).is_file():
            config["chat_template"] = template_file.read_text(encoding="utf-8")
    except Exception as error:
        raise ArgumentError(f"Cannot load the tokenizer {path}: {error}. Give {_CHOICES}.") from error
    tokens = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()}
    named = {key: value for key, value in tokens.items() if key.endswith("_token") and isinstance(value, str)}
    template = config.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}
    return replace(_from_backend(backend, backend, str(path), named | given), chat_template=template)


def _from_backend(backend: Any, loaded: Any, name: str, named: dict[str, Any]) -> TokenizerSpec:
    """`backend` is the `tokenizers.Tokenizer` that `loaded` is or holds."""
    serialised = backend.to_str().encode()
    entry = cache_entry("tokenizers", xxhash.xxh3_128_hexdigest(serialised), name, repr(named))
    if (spec := _read_spec(entry)) is None:
        spec = _from_tree(tree_of(serialised), name, named)
        _write_spec(entry, spec)
    return replace(spec, loaded=loaded, framings=_learn_framings(loaded))


def _from_tree(tree: Tree, name: str, named: dict[str, Any]) -> TokenizerSpec:
    from tokenizers import Tokenizer

    model = tree["model"]
    if model.get("dropout"):
        raise ArgumentError(f"The tokenizer {name} has BPE dropout, so its ids are random; set its dropout to None.")
    vocabulary = ids_by_piece(model) | {token["content"]: token["id"] for token in tree["added_tokens"]}
    # What the post-processor adds is found by running it around one word.
    one_word = {"type": "WordLevel", "vocab": {"a": _WORD}, "unk_token": "a"}
    probe = msgspec.json.encode({"model": one_word, "post_processor": tree["post_processor"]}).decode()
    framed = Tokenizer.from_str(probe).encode("a").ids
    return replace(
        _spec(name, vocabulary, named, control_tokens_of(tree), unknown_id(tree), framed),
        missing_bytes=missing_bytes(tree),
        model=model["type"],
        pipeline=msgspec.json.encode(tree | {"post_processor": None, "truncation": None, "padding": None}),
    )


def _from_python(tokenizer: Any, name: str, named: dict[str, Any]) -> TokenizerSpec:
    control = dict(zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=True))
    framed = tokenizer.build_inputs_with_special_tokens([_WORD])
    spec = _spec(name, tokenizer.get_vocab(), named, control, tokenizer.unk_token_id, framed)
    return replace(spec, python_tokenizer=tokenizer, framings=_learn_framings(tokenizer))


def _spec(
    name: str,
    vocabulary: dict[str, int],
    named: dict[str, Any],
    control: dict[int, str],
    unknown: int | None,
    framed: list[int],
) -> TokenizerSpec:
    """`framed` holds the ids of a text of one `_WORD`, with the usual special tokens."""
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
        prefix=tuple(framed[: framed.index(_WORD)]),
        suffix=tuple(framed[framed.index(_WORD) + 1 :]),
        # A single character has no other spelling, so it cannot be told from text.
        control_tokens={number: text for number, text in control.items() if number not in ordinary and len(text) > 1},
        named_tokens=named,
    )


def _published_steps(name: str, revision: str | None, pipeline: bytes | None) -> str | None:
    """The published normalizer and pre-tokenizer as JSON, if transformers built others into `pipeline`."""

    def first_steps(content: bytes) -> Tree:
        # By way of the library, which adds the defaults that older files leave out.
        steps = msgspec.json.decode(steps_alone(outline_of(content)).to_str())
        return {stage: steps[stage] for stage in ("normalizer", "pre_tokenizer")}

    if not name or not pipeline or (folder := _find_folder(name, revision, ask_hub=False)) is None:
        return None
    with suppress(Exception):  # There is no such file, or none that this version of the library reads.
        published = first_steps((folder / "tokenizer.json").read_bytes())
        return None if published == first_steps(pipeline) else msgspec.json.encode(published).decode()
    return None


# The special tokens around a text, a pair and a target.


def framing_for(spec: TokenizerSpec, use: Use, examples: Iterable[Sequence[str]]) -> Framing:
    """The special tokens for a use. If the loaded tokenizer is at hand, they are checked on the `examples` too."""
    if spec is BYTES:
        # Bytes have no usage to follow, so the EOS parts a pair and ends a target.
        eos = () if spec.eos_id is None else (spec.eos_id,)
        return Framing({"text": ((), ()), "pair": ((), eos, ()), "target": ((), eos)}[use])
    framing, misfit = spec.framings.get(use), None
    tokenizer = spec.python_tokenizer if spec.loaded is None else spec.loaded
    if framing and tokenizer is not None:
        misfit = _first_misfit(framing, tokenizer, use, examples)
    if framing is None or misfit:
        raise ArgumentError(
            f"The tokenizer {spec.name} refuses a {use}, or does more than put the same tokens around each"
            f"{f', as for {brief(list(misfit))}' if misfit else ''}. If it needs src_lang and tgt_lang, load it with "
            "them; or tokenise with it yourself, and give records that hold input_ids."
        )
    return framing


def for_targets(spec: TokenizerSpec) -> TokenizerSpec:
    """The spec that encodes targets. A tokenizer in Python, such as Marian's, may cut them otherwise than sources."""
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
        texts = 2 if use == "pair" else 1
        # A tokenizer may refuse a use, as one for translation does without a target language.
        with suppress(Exception):
            framing = _probe_framing(tokenizer, use, _PROBES[:texts])
            if framing and not _first_misfit(framing, tokenizer, use, [check[:texts] for check in _CHECKS]):
                framings[use] = framing
    return framings


def _probe_framing(tokenizer: Any, use: Use, probes: Sequence[str]) -> Framing | None:
    ids, types = _tokenise(tokenizer, use, probes, framed=True)
    gaps, starts, done = [], [], 0
    for probe in probes:
        body, _ = _tokenise(tokenizer, use, [probe], framed=False)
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


def _first_misfit(
    framing: Framing, tokenizer: Any, use: Use, examples: Iterable[Sequence[str]]
) -> Sequence[str] | None:
    """The first example for which the tokenizer gives other ids or types than `framing` does."""
    for texts in examples:
        bodies = [Ragged.from_lists([_tokenise(tokenizer, use, [text], framed=False)[0]], np.uint32) for text in texts]
        types = None if framing.text_types is None else framing.token_types(bodies).values.tolist()
        if (framing.ids(bodies).values.tolist(), types) != _tokenise(tokenizer, use, texts, framed=True):
            return texts
    return None


def _tokenise(tokenizer: Any, use: Use, texts: Sequence[str], *, framed: bool) -> _Tokens:
    """Run a loaded tokenizer of either library on one text or one pair."""
    with default_settings(tokenizer):
        if callable(tokenizer):
            names = ("text_target" if use == "target" else "text", "text_pair")
            given = {name: [text] for name, text in zip(names, texts, strict=False)}
            found = tokenizer(**given, add_special_tokens=framed, verbose=False)
            return found["input_ids"][0], found["token_type_ids"][0] if "token_type_ids" in found else None
        found = tokenizer.encode(*texts, add_special_tokens=framed)
        # A bare tokenizer does not say what its model takes. A second type on a closing token shows that it has types.
        pair = tokenizer.encode(*_PROBES)
        return found.ids, found.type_ids if pair.special_tokens_mask[-1] and pair.type_ids[-1] else None


# The disk cache.


def cache_entry(kind: str, *key: object) -> Path:
    """The place of what is made from `key`, by this package's code and this version of `tokenizers`."""
    return entry_path(kind, [*key, _library_version("tokenizers"), _source_checksums()])


def _read_spec(entry: Path) -> TokenizerSpec | None:
    content = read_entry(entry)
    return None if content is None else msgspec.msgpack.decode(content, type=TokenizerSpec)


def _write_spec(entry: Path, spec: TokenizerSpec) -> None:
    """Keep a spec, unless it holds something that would come back changed."""
    with suppress(TypeError, msgspec.MsgspecError):
        content = msgspec.msgpack.encode(spec)
        if msgspec.msgpack.decode(content, type=TokenizerSpec) == spec:
            write_entry(entry, content)


def _file_versions(name: str, revision: str | None) -> dict[str, str]:
    """The version of each of a tokenizer's files by its path, which holds a hub's commit. Empty if that is unknown."""
    folder = _find_folder(name, revision, ask_hub=True)
    if folder is None:
        return {}
    try:
        paths = [*folder.iterdir(), *folder.glob("additional_chat_templates/*")]
        return {str(path): _version_of(path) for path in paths if path.is_file() and path.suffix not in _WEIGHTS}
    except OSError:
        return {}


def _version_of(path: Path) -> str:
    status = path.stat()
    return checksum_file(path) if status.st_size <= _LARGEST_HASHED else f"{status.st_size} {status.st_ctime_ns}"


@cache
def _source_checksums() -> list[str]:
    return [checksum_file(path) for path in sorted(Path(__file__).parent.glob("*.py"))]


def _library_version(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None


def _find_folder(name: str, revision: str | None, *, ask_hub: bool) -> Path | None:
    """The folder itself, or the hub cache's folder for the newest commit. Offline, that is the last one seen."""
    if Path(name).is_dir():
        return Path(name).absolute()
    from huggingface_hub import hf_hub_download

    # Every tokenizer that transformers can load has one of these.
    for file in ("tokenizer_config.json", "config.json"):
        with suppress(Exception):  # Loading the tokenizer meets the same trouble, and explains it.
            return Path(hf_hub_download(name, file, revision=revision, local_files_only=not ask_hub)).parent
    return None
