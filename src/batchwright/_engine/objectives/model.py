"""What a loader learns from a transformers model or its config, and whether it numbers tokens as a store does."""

import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec

from batchwright._engine.core.errors import ArgumentError, brief
from batchwright._engine.tokenizer.vocabulary import Vocabulary

# Tables of transformers' auto classes. A config's model is looked up in an objective's own, and then in these, so that
# one of the wrong kind is refused by name.
_OTHER_TABLES = ("MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "CAUSAL_LM")
_HEADS = {"ForMaskedLM", "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering"}
# Versions of one tokenizer differ in a few added or renamed tokens, and two tokenizers in nearly all.
_SAME_SHARE = 0.95
# Embeddings are often padded to a multiple of up to this.
_PADDED_ROWS = 128


@dataclass(frozen=True)
class Model:
    """A model or config that the user gave. A config has no `module`, and a plain torch module has no `config`.

    `kind` is the class, if it is known. `is_inner` is for a transformers model inside a module of the user's own.
    """

    config: Any
    kind: Any
    module: Any
    is_inner: bool = False

    @classmethod
    def of(cls, given: Any, tables: Sequence[str] = ()) -> "Model":
        """Find the model in its wrappers. A config stands for its class in the first of the auto `tables` with one."""
        if hasattr(given, "get_text_config") and hasattr(type(given), "model_type"):
            return cls(given, _class_for(given, tables), None)
        if not hasattr(given, "named_modules"):
            raise ArgumentError(f"model is {brief(given)}; give a transformers model, its config, or 'unchecked'.")
        outer = unwrapped(given)
        inner = next((module for module in outer.modules() if is_pretrained(module)), None)
        if inner is None:
            return cls(None, type(outer), outer)
        # FSDP puts a class of its own in front of the model's.
        kind = next(kind for kind in type(inner).__mro__ if not kind.__module__.startswith("torch."))
        return cls(inner.config, kind, inner, is_inner=inner is not outer)

    @property
    def name(self) -> str:
        return str((self.kind or type(self.config)).__name__)

    @property
    def text_config(self) -> Any:
        """The config of the language model, which a vision-language model keeps apart."""
        return self.config if self.config is None or self.has_decoder else self.config.get_text_config()

    def has_head(self, *endings: str) -> bool:
        return any(kind.__name__.endswith(endings) for kind in getattr(self.kind, "__mro__", ()))

    @property
    def has_decoder(self) -> bool:
        """Whether it is an encoder-decoder model."""
        return bool(getattr(self.config, "is_encoder_decoder", False))

    @property
    def has_causal_head(self) -> bool:
        return self.has_head("ForCausalLM", "LMHeadModel")

    @property
    def generates(self) -> bool:
        return self.has_causal_head or self.has_head("ForConditionalGeneration")

    @property
    def is_encoder(self) -> bool:
        """Whether it sees ahead. BERT's family does so with causal heads too, unless it is told not to."""
        is_decoder = any(getattr(self.config, flag, False) for flag in ("is_decoder", "is_encoder_decoder", "causal"))
        return getattr(self.config, "model_type", None) in _encoder_types() and not is_decoder

    @property
    def local_attention(self) -> int | None:
        """The window of an encoder whose layers do not all see the whole row, such as ModernBERT."""
        window = getattr(self.text_config, "local_attention", None)
        return window if type(window) is int and window > 0 else None

    def first_position(self) -> int:
        """The position of a row's first token. RoBERTa's family keeps those up to its pad id for padding."""
        import torch

        module = self.module
        if module is None and self.kind is not None and self.config.model_type in _encoder_types():
            with torch.device("meta"), torch.random.fork_rng(devices=[]):
                module = self.kind(self.config)
        for name, part in module.named_modules() if module is not None else ():
            if name.endswith(".position_embeddings") and getattr(part, "padding_idx", None) is not None:
                return int(part.padding_idx) + 1
        return 0

    def decoder_start(self) -> int | None:
        """The token with which the decoder begins. None for mBART's way: with the last of its labels."""
        import torch

        if hasattr(self.kind, "prepare_decoder_input_ids_from_labels"):
            # The method reads only the config.
            stand_in = object.__new__(self.kind)
            vars(stand_in)["config"] = self.config
            last = 2**30
            try:
                first = int(stand_in.prepare_decoder_input_ids_from_labels(torch.tensor([[last, last]]))[0, 0])
                return None if first == last else first
            except (ValueError, AttributeError):
                pass  # The config lacks the token.
        if (start := getattr(self.config, "decoder_start_token_id", None)) is None:
            raise ArgumentError(
                f"{self.name} has no decoder_start_token_id, which shift=True needs. Set it in its config."
            )
        return int(start)

    def facts(self) -> "ModelFacts":
        if self.module is not None:
            dtype = dtype_of(self.module)
        else:
            dtype = vars(self.config).get("dtype") or vars(self.config).get("torch_dtype")
        keywords = None if self.kind is None or self.is_inner else keywords_of(self.kind)
        return ModelFacts(str(dtype or "float32").removeprefix("torch."), keywords)


@dataclass(frozen=True)
class ModelFacts:
    """All that batches need of a model. It is small, since worker processes get it.

    `keywords` are the arguments of a `forward` that takes no others. `position_rows` is 4 for a model with a row of
    positions for the text and three for images, and else 0.
    """

    mask_dtype: str = "float32"
    keywords: frozenset[str] | None = None
    position_rows: int = 0

    def takes(self, key: str) -> bool:
        return self.keywords is None or key in self.keywords


def unwrapped(model: Any) -> Any:
    """The model inside DDP, FSDP, `torch.compile` and PEFT."""
    while not is_pretrained(model):
        inner = model.get_base_model() if hasattr(type(model), "get_base_model") else None
        for name in ("_orig_mod", "module"):
            inner = getattr(model, name, None) if inner is None else inner
        if inner is None or inner is model:
            break
        model = inner
    return model


def has_virtual_tokens(model: Any) -> bool:
    """Whether a PEFT adapter adds tokens to each row."""
    parts = model.modules() if hasattr(model, "named_modules") else ()
    adapters = (adapter for part in parts for adapter in (vars(part).get("_peft_config") or {}).values())
    return any(adapter.is_prompt_learning for adapter in adapters)


def dtype_of(module: Any) -> Any:
    """The type of a module's first floating-point weights, or None."""
    return next((weights.dtype for weights in module.parameters() if weights.is_floating_point()), None)


def keywords_of(kind: Any) -> frozenset[str] | None:
    """The arguments of a module's `forward`, or None if it takes any."""
    parameters = inspect.signature(kind.forward).parameters
    return None if any(one.kind is one.VAR_KEYWORD for one in parameters.values()) else frozenset(parameters)


def named_keywords(kind: Any) -> frozenset[str]:
    """The arguments that a module's `forward` names."""
    return frozenset(inspect.signature(kind.forward).parameters)


def is_pretrained(module: Any) -> bool:
    return hasattr(type(module), "config_class") and hasattr(module, "config")


def _encoder_types() -> Any:
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    return MODEL_FOR_MASKED_LM_MAPPING_NAMES


def _class_for(config: Any, tables: Sequence[str]) -> Any:
    import transformers

    for name in (*tables, *_OTHER_TABLES):
        table = getattr(transformers, f"MODEL_FOR_{name}_MAPPING")
        if type(config) in table:
            return table[type(config)]
    return None


def check_head(model: Model, wanted: str, problem: str) -> None:
    """Refuse a model that has the head of another task. `problem` follows the model's name in the message."""
    if model.generates or model.has_head(*_HEADS - {wanted}):
        raise ArgumentError(f"{model.name} {problem}. Use a model from AutoModel{wanted}.")


def check_predicts_tokens(model: Model) -> None:
    if model.has_head("Classification", "ForQuestionAnswering"):
        raise ArgumentError(
            f"{model.name} predicts no tokens, but these batches' labels are tokens. Use a language model, or prepare "
            "the data with its labels, as schema='classification'."
        )


def check_tokenizer(stored: Vocabulary, tokenizer: Any) -> None:
    """Refuse a trainer's tokenizer, or the one in its processor, if it numbers tokens otherwise than the store's."""
    tokenizer = tokenizer if hasattr(tokenizer, "get_vocab") else getattr(tokenizer, "tokenizer", None)
    if stored.entry is None or not hasattr(tokenizer, "get_vocab"):
        return
    if not _agree(stored, ids := tokenizer.get_vocab()):
        name = getattr(tokenizer, "name_or_path", "") or type(tokenizer).__name__
        raise ArgumentError(
            f"{_made_with(stored)}, but the model's tokenizer is {name}, of {len(ids):,} tokens, which numbers them "
            "otherwise. Prepare the data with the model's tokenizer."
        )


def check_vocabulary(stored: Vocabulary, pad_id: int, model: Model) -> None:
    """Refuse a model for another tokenizer, as far as its config and the tokenizer saved beside it tell."""
    entry, size = stored.entry, getattr(model.text_config, "vocab_size", None)
    if entry is None or not isinstance(size, int):
        return
    # Some tokenizers add tokens that their own models lack, and that no text gives.
    if size < entry.vocabulary_size and (
        max(pad_id, entry.eos_id or 0) >= size or stored.file is None or len(_ids_in(stored.file)) > size
    ):
        raise ArgumentError(
            f"{_made_with(stored)}, but {model.name} has only {size:,}. Prepare the data with the model's tokenizer, "
            f"or first call model.resize_token_embeddings({entry.vocabulary_size})."
        )
    ends = getattr(model.text_config, "eos_token_id", None)
    ends = [end for end in (ends if isinstance(ends, list) else [ends]) if end is not None]
    if ends and all(entry.vocabulary_size <= end < size for end in ends):
        raise ArgumentError(
            f"{_made_with(stored)}, but {model.name} has {size:,}, and ends a text with token {ends[0]}. Prepare the "
            f"data with the model's tokenizer or, for a new model, give its config eos_token_id={entry.eos_id}."
        )
    if (file := _tokenizer_beside(model.config)) and not _agree(stored, ids := _ids_in(file)):
        # A new model may borrow a config, and take only the size of its own vocabulary.
        was_resized = 0 <= size - entry.vocabulary_size < _PADDED_ROWS and abs(size - len(ids)) >= _PADDED_ROWS
        if not was_resized:
            raise ArgumentError(
                f"{_made_with(stored)}, but the model is {model.config.name_or_path}, whose tokenizer numbers tokens "
                "otherwise. Prepare the data with that tokenizer or, for a new model, set config.name_or_path = ''."
            )


def _made_with(stored: Vocabulary) -> str:
    assert stored.entry is not None
    return f"The store was made with the tokenizer {stored.entry.name}, of {stored.entry.vocabulary_size:,} tokens"


def _agree(stored: Vocabulary, ids: Mapping[str, int]) -> bool:
    """Whether the store's tokenizer gives nearly all tokens these ids."""
    assert stored.entry is not None
    if stored.file is None:
        fewer, more = sorted((stored.entry.vocabulary_size, len(ids)))
        return fewer >= _SAME_SHARE * more
    stored_ids = _ids_in(stored.file)
    same = sum(ids.get(token) == number for token, number in stored_ids.items())
    return same >= _SAME_SHARE * min(len(stored_ids), len(ids))


class _Pieces(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]]


class _TokenizerFile(msgspec.Struct):
    model: _Pieces


def _ids_in(file: Path) -> dict[str, int]:
    """The tokens of a `tokenizer.json`, without the added ones."""
    return _read_ids(file, file.stat().st_mtime_ns)


@lru_cache(maxsize=2)
def _read_ids(file: Path, _modified: int) -> dict[str, int]:
    pieces = msgspec.json.decode(file.read_bytes(), type=_TokenizerFile).model.vocab
    return pieces if isinstance(pieces, dict) else {piece: number for number, (piece, _) in enumerate(pieces)}


def _tokenizer_beside(config: Any) -> Path | None:
    """Find `tokenizer.json` in the model's folder, or in the Hub's cache. Nothing is downloaded."""
    from huggingface_hub import try_to_load_from_cache

    if not (name := config.name_or_path):
        return None
    if (file := Path(name, "tokenizer.json")).is_file():
        return file
    cached = try_to_load_from_cache(name, file.name) if re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) else None
    return Path(cached) if isinstance(cached, str) else None
