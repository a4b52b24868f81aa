"""A tokenizer's files as they were published. transformers may build something else from them."""

from contextlib import suppress
from pathlib import Path

import msgspec

from batchwright._engine.text.pipeline import Tree

# Every tokenizer that transformers can load has one of these.
_SIGNS = ("tokenizer_config.json", "config.json")


class _Steps(msgspec.Struct):
    normalizer: Tree | None = None
    pre_tokenizer: Tree | None = None


def find_folder(name: str, revision: str | None, *, ask_hub: bool) -> Path | None:
    """The folder itself, or the hub cache's folder for the newest commit. Offline, that is the last one seen."""
    if Path(name).is_dir():
        return Path(name).absolute()
    from huggingface_hub import hf_hub_download

    for sign in _SIGNS:
        with suppress(Exception):  # Loading the tokenizer meets the same trouble, and explains it.
            return Path(hf_hub_download(name, sign, revision=revision, local_files_only=not ask_hub)).parent
    return None


def steps_if_they_differ(name: str, revision: str | None, pipeline: str) -> str | None:
    """The published normalizer and pre-tokenizer as JSON, unless `pipeline` has the same."""
    if not name or (folder := find_folder(name, revision, ask_hub=False)) is None:
        return None
    with suppress(Exception):  # There is no such file, or none that this version of the library reads.
        published = _spelled_out((folder / "tokenizer.json").read_bytes())
        return None if published == _spelled_out(pipeline) else msgspec.json.encode(published).decode()
    return None


def _spelled_out(pipeline: str | bytes) -> _Steps:
    """With the defaults that older files leave out."""
    from tokenizers import Tokenizer

    steps = msgspec.to_builtins(msgspec.json.decode(pipeline, type=_Steps))
    shell = steps | {"model": {"type": "WordLevel", "vocab": {}, "unk_token": ""}}
    return msgspec.json.decode(Tokenizer.from_str(msgspec.json.encode(shell).decode()).to_str(), type=_Steps)
