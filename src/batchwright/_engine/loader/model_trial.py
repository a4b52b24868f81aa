"""Trying a model, or a small twin of it: does each document get the outputs that it has alone?

A twin has the same architecture, random weights, and runs on the CPU. How a model treats a batch follows from its
code, and not from its size or weights. So a twin answers for a model that is sharded, on the meta device or huge, and
for a config. It keeps every layer, since hybrids mix kinds of them.
"""

import copy
import inspect
import logging
import math
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from batchwright._engine.core.errors import ArgumentError, brief
from batchwright._engine.core.features import IDS, MAIN
from batchwright._engine.core.ragged import Array
from batchwright._engine.loader.batches import Batch
from batchwright._engine.loader.formats import Format, Separation
from batchwright._engine.objectives.layout import SEGMENT_IDS, Lane, Layout
from batchwright._engine.objectives.model import Model, dtype_of, keywords_of, unwrapped
from batchwright._engine.objectives.segments import Borders

_LEAK_FLOOR = 1e-4
_TWIN_TOLERANCE = 5e-3  # A twin may have a hundred layers, whose rounding adds up.
_CAUSAL_LEAK = "The model does not find documents from position_ids, as with ALiBi, recurrent and state-space layers."
_USE_PAD = "Do not pack for this model: use pad(store) in place of pack."

WINDOW = 4
VOCABULARY = 128

_MOST_WEIGHTS = 2**26
_LEAST_WIDTH = 16  # A layer norm over two or three values erases nearly all of a leak.
# Settings of configs, by the names that transformers gives them.
_WIDTH = re.compile(r"(attention_)?hidden_size|d_model|n_embd|dim|emb_dim|(word_embed_proj_dim|embedding_size)")
_HEADS = re.compile(r"(\w+_)?(n|num|encoder|decoder)_(\w+_)?heads?")
_SHARED_HEADS = re.compile(r"\w*(key_value|kv)_(n_)?heads\w*")
_GROUPS = re.compile(r"\w*(n|num|topk)_(query_|expert_)?groups?|\w*group_top_?k")
_INNER = re.compile(
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size|ff_dim|dim_ff|d_ff|dff|n_inner|hidden_dim|_rank)\w*"
)
_TIED_TO_WIDTH = re.compile(r"lru_width|mamba_d_ssm|out_hidden_size")
_EXPERTS = re.compile(r"(moe_)?(n|num)_(local_|routed_)?experts")
_CHOSEN_EXPERTS = re.compile(r"num_experts_per_tok(en)?|(moe_)?top_?k(_experts)?|moe_k")
_WINDOWS = re.compile(r"sliding_window(_size)?|local_attention|attention_chunk_size|(attention_)?window_size")
_SCAN_CHUNKS = re.compile(r"(mamba_)?chunk_size")
_DEPTH = re.compile(r"depth|num_hidden_layers")


@dataclass(frozen=True)
class PackingCheck:
    """`max_error` is the largest difference between a logit in the batch and that of its document run alone."""

    ok: bool
    max_error: float
    tolerance: float
    advice: str

    def __bool__(self) -> bool:
        return self.ok


class Verdict(NamedTuple):
    """What a trial has shown. `result` was reached with `position_rows`; only a causal twin is asked for the rest."""

    result: PackingCheck
    position_rows: int
    sees_ahead: bool = False
    shifts_labels: bool = True


_twin_verdicts: dict[tuple[Any, str, Separation], Verdict | None] = {}


def judge(model: Model, separation: Separation) -> Verdict | None:
    """Try a twin where that can answer, and else the user's model. None if neither runs."""
    verdict = None
    if model.config is not None and model.kind is not None:
        key = model.kind, f"{model.config.to_dict()}{model.config._attn_implementation}", separation
        if key not in _twin_verdicts:
            _twin_verdicts[key] = _judge_twin(model, separation)
        verdict = _twin_verdicts[key]
    if not separation.moves_tokens or model.module is None or not _can_run(model.module):
        return verdict
    # Kernels for GPUs may obey borders that the twin's do not.
    if verdict is None or (not verdict.result and _device_of(model.module).type != "cpu"):
        try:
            return run_trial(model.module, separation, _documents(model))
        except Exception:  # It cannot even run one document, in whatever way.
            return verdict
    return verdict


def _documents(model: Model) -> list[Array]:
    """Documents for a trial: longer than a twin's window and, if the vocabulary allows, clear of reserved ids."""
    size = getattr(model.text_config, "vocab_size", None) or VOCABULARY
    return np.split((np.arange(25) * 7 % 25 + 5) % size, [7, 12, 15, 21])


def _judge_twin(model: Model, separation: Separation) -> Verdict | None:
    import torch

    window, documents = separation.local_attention and WINDOW, _documents(model)
    small = replace(separation, local_attention=window)
    with _quiet(), torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False):
        torch.default_generator.manual_seed(0)
        for twin in twins(model.kind, model.config, separation.shape.length):
            first = Model(twin.config, model.kind, twin).first_position()
            verdict = None
            with suppress(Exception):  # Its sizes may not fit together, and its head may want other labels.
                verdict = run_trial(twin, replace(small, first_position=first), documents, relative=_TWIN_TOLERANCE)
                verdict = verdict if separation.is_bidirectional else _with_causal_habits(twin, documents[0], verdict)
            if verdict is not None:
                return verdict
    return None


def _with_causal_habits(twin: Any, document: Array, verdict: Verdict) -> Verdict:
    """Add whether the twin sees later tokens, and whether its loss shifts the labels."""
    import torch

    ids = torch.as_tensor(document)[None]
    is_last = torch.arange(ids.shape[1])[None] == ids.shape[1] - 1
    with torch.no_grad():
        logits = _outputs(twin, batch := _alone(twin, ids))
        if logits.ndim != 3:
            return verdict
        sees_ahead = _movement(twin, batch, logits, is_last, ~is_last) > verdict.result.tolerance
        has_labels = "labels" in inspect.signature(twin.forward).parameters
        loss = getattr(twin(**batch, labels=ids), "loss", None) if has_labels else None
        is_in_place = loss is not None and loss.isclose(torch.nn.functional.cross_entropy(logits[0], ids[0]))
    return verdict._replace(sees_ahead=sees_ahead, shifts_labels=not is_in_place)


def run_trial(
    module: Any,
    separation: Separation,
    documents: Sequence[Array],
    tolerance: float | None = None,
    relative: float = 1e-4,
) -> Verdict:
    """Compare five `documents`, the longest first, in one batch and alone. An error on one alone is passed on."""
    import torch

    device = _device_of(module)
    # Two rows: on one, FlashAttention finds the documents from their positions, whatever else it is told.
    counts = np.array([3, 2] if separation.shape.packed else [1, 1])
    documents = documents if separation.shape.packed else [documents[0], documents[1][: max(len(documents[0]) // 2, 1)]]
    with evaluating(module), torch.no_grad():
        ids = [torch.as_tensor(document.astype(np.int64), device=device)[None] for document in documents]
        if _outputs(module, _alone(module, ids[0])).ndim != 3:
            if not hasattr(module, "base_model"):
                raise ArgumentError("The model gives no output for each token; check its language-model or base model.")
            module = module.base_model  # Its head gives one score for a row.
        alone = [_outputs(module, _alone(module, row))[0] for row in ids]
        scale = max(1.0, *(float(logits.abs().max()) for logits in alone))
        if not all(logits.isfinite().all() for logits in alone):
            raise FloatingPointError("The model's outputs for a single document are not finite.")
        if tolerance is None:
            coarsest = max(torch.finfo(t.dtype).eps for t in (alone[0], *module.parameters()) if t.is_floating_point())
            tolerance = max(relative, 8 * coarsest) * scale
        dtype = str(dtype_of(module) or "float32").removeprefix("torch.")
        facts = replace(separation.facts, mask_dtype=dtype, keywords=keywords_of(type(unwrapped(module))))
        verdicts = []
        for rows in (0, 4) if separation.shape.packed and not separation.is_bidirectional else (0,):
            tried = replace(separation, facts=replace(facts, position_rows=rows))
            batch, segment_ids = _batch_of(documents, counts, tried, device)
            verdicts.append(Verdict(_compare(module, batch, segment_ids, alone, tried, tolerance, scale), rows))
            if verdicts[-1].result:
                return verdicts[-1]
    return verdicts[0]


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Switch off dropout. Each module then gets its earlier mode back, which `model.train()` would not give it."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence transformers, since what it says of a twin is not true of the user's model."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def _can_run(module: Any) -> bool:
    """Whether this process holds all its weights. The marks are those of DTensor, FSDP 1 and ZeRO 3."""
    marks = ("device_mesh", "_fsdp_flattened", "_is_flat_param", "ds_id")
    return not any(weights.is_meta or any(hasattr(weights, mark) for mark in marks) for weights in module.parameters())


def _device_of(module: Any) -> Any:
    import torch

    return next(module.parameters(), torch.empty(0)).device


def _batch_of(
    documents: Sequence[Array], counts: Array, separation: Separation, device: Any
) -> tuple[dict[str, Any], Any]:
    import torch

    borders = Borders.of(counts, np.array(list(map(len, documents))))
    lane = Lane(MAIN, borders, counts, {IDS: (np.concatenate(documents).astype(np.int64), 0)})
    layout = Layout(replace(separation.shape, segment_multiple=1), separation.first_position, np.int64, with_ids=False)
    arrays, borders = layout(lane, int(borders.row_lengths.max()))
    segment_ids = torch.as_tensor(arrays[SEGMENT_IDS], device=device)
    keys = {key: array for key, array in arrays.items() if key != SEGMENT_IDS}
    form = Format("transformers", partial(separation, keys), device, separation.facts.mask_dtype)
    return form.deliver(form.convert(Batch(arrays, {}, {MAIN: borders}, {}))), segment_ids


def _alone(module: Any, ids: Any) -> dict[str, Any]:
    has_cache = "use_cache" in inspect.signature(unwrapped(module).forward).parameters
    return {IDS: ids, "use_cache": False} if has_cache else {IDS: ids}


def _outputs(module: Any, batch: dict[str, Any]) -> Any:
    outputs = module(**batch)
    return outputs if hasattr(outputs, "shape") else outputs.logits if hasattr(outputs, "logits") else outputs[0]


def _movement(module: Any, batch: dict[str, Any], before: Any, changed: Any, watched: Any) -> float:
    """How far the outputs of the `watched` tokens move when the `changed` ones become others."""
    if not (changed.any() and watched.any()):
        return 0.0
    ids = batch[IDS]
    low, high = ids[changed | watched].aminmax()
    others = high.expand_as(ids).where(ids != high, low)
    after = _outputs(module, batch | {IDS: others.where(changed, ids)})
    return float((after[watched].float() - before[watched].float()).abs().max())


def _compare(
    module: Any,
    batch: dict[str, Any],
    segment_ids: Any,
    alone: list[Any],
    separation: Separation,
    tolerance: float,
    scale: float,
) -> PackingCheck:
    import torch

    is_causal, fix = not separation.is_bidirectional, _USE_PAD if separation.shape.packed else "Give pad side='right'."
    try:
        together = _outputs(module, batch)
        error = float((together[segment_ids > 0].float() - torch.cat(alone).float()).abs().nan_to_num(np.inf).max())
        # Rounding can hide a leak in half precision. So also change one document, with all shapes the same, and see
        # how far the others move. Under causal attention, what the earlier ones move is the kernels' own noise.
        leak = _movement(module, batch, together, segment_ids == 1, segment_ids > 1)
        noise = _movement(module, batch, together, segment_ids > 1, segment_ids == 1) if is_causal else 0.0
    except Exception as failure:
        advice = f"The model raised {type(failure).__name__} on the batch: {brief(str(failure), 200)}. {fix}"
        return PackingCheck(False, np.inf, tolerance, advice)
    if leak > min(tolerance / 8, max(8 * noise, _LEAK_FLOOR * scale)):
        cause = _CAUSAL_LEAK if is_causal else "The model does not keep to a 4D attention_mask in all its layers."
        advice = f"Documents in a row affect each other: changing one moved another's logits by {leak:.2g}. {cause}"
    elif error > tolerance:
        advice = f"Logits differ by {error:.2g} from those of the documents alone: a token's place in its row matters."
    else:
        return PackingCheck(True, error, tolerance, "The batches give each document the logits that it has alone.")
    return PackingCheck(False, error, tolerance, f"{advice} {fix}")


def twins(kind: Any, config: Any, row_length: int | None) -> Iterator[Any]:
    """Twins to try in turn: two shrunken in different ways, and one of full size if that is small.

    They draw from torch's random state. Attention windows that a row can exceed become `WINDOW`, so that a few
    tokens show how they are applied.
    """
    import torch

    for narrow in (_divide_widths, _keep_two_heads, None):
        try:
            small = _twin_config(config, row_length, narrow)
            with torch.device("meta"):
                if sum(weights.numel() for weights in kind(small).parameters()) > _MOST_WEIGHTS:
                    continue
            with torch.device("cpu"):
                twin = kind(small).float().eval()
        except Exception:  # Any model's constructor may refuse the sizes, in its own way.
            continue
        for weights in twin.parameters():
            # The usual small or zero weights would hide a leak that training opens.
            if weights.is_floating_point() and (weights.ndim > 1 or not weights.any()):
                weights.data.normal_(std=0.5 / math.sqrt(max(weights.shape[-1:], default=1) or 1))
        yield twin


def _twin_config(config: Any, row_length: int | None, narrow: Callable[[dict[str, Any]], None] | None) -> Any:
    config = copy.deepcopy(config)
    text = config.get_text_config()
    for part in _parts(config):
        settings = vars(part)
        settings.pop("quantization_config", None)
        if part._attn_implementation != "sdpa":
            part._attn_implementation = "eager"  # The others need a GPU.
        part._experts_implementation = "eager"
        if narrow:
            narrow(settings)
            _shrink_the_rest(settings)
        if narrow and part is not text and part is not config:
            settings |= dict.fromkeys(_sizes(settings, _DEPTH), 1)  # Text never reaches a vision tower.
    for name, size in _sizes(vars(text), _WINDOWS).items():
        if name == "local_attention" or size < (row_length or math.inf):
            vars(text)[name] = WINDOW
    return config


def _parts(config: Any) -> Iterator[Any]:
    yield config
    for value in vars(config).values():
        if hasattr(value, "get_text_config"):
            yield from _parts(value)


def _sizes(settings: dict[str, Any], names: re.Pattern[str]) -> dict[str, int]:
    return {name: size for name, size in settings.items() if type(size) is int and size > 0 and names.fullmatch(name)}


def _divide_widths(settings: dict[str, Any]) -> None:
    """Divide widths and counts of heads alike, so that each head keeps its size, on which rotary settings depend."""
    widths, shared = _sizes(settings, _WIDTH), _sizes(settings, _SHARED_HEADS)
    heads = {name: count for name, count in _sizes(settings, _HEADS).items() if name not in shared}
    factor = math.gcd(*widths.values(), *heads.values(), 0 if heads else 16)
    most = max(min(widths.values(), default=0) // _LEAST_WIDTH, 1)
    factor = max(divisor for divisor in range(1, min(factor, most) + 1) if factor % divisor == 0)
    tied = _sizes(settings, _TIED_TO_WIDTH)
    if "expand" in settings:  # As in Mamba.
        tied |= _sizes(settings, _INNER)
    settings |= {name: max(size // factor, 1) for name, size in (widths | heads | shared | tied).items()}


def _keep_two_heads(settings: dict[str, Any]) -> None:
    """Narrow a model whose width and counts of heads have no large common factor."""
    width = 2 * (settings.get("head_dim") or 64)
    settings |= dict.fromkeys(_sizes(settings, _WIDTH) | _sizes(settings, _TIED_TO_WIDTH), width)
    settings |= dict.fromkeys(_sizes(settings, _HEADS) | _sizes(settings, _SHARED_HEADS), 2)


def _shrink_the_rest(settings: dict[str, Any]) -> None:
    for name, size in settings.items():
        if _INNER.fullmatch(name) and "expand" not in settings:
            if type(size) is int:
                settings[name] = min(size, 32)
            elif isinstance(size, list):
                settings[name] = [32] * len(size)
    settings |= dict.fromkeys(_sizes(settings, _GROUPS), 1) | dict.fromkeys(_sizes(settings, _SCAN_CHUNKS), 8)
    settings |= {name: min(count, 4) for name, count in _sizes(settings, _EXPERTS).items()}
    settings |= {name: min(count, 2) for name, count in _sizes(settings, _CHOSEN_EXPERTS).items()}
    for name, size in settings.items():
        if type(size) is int and size >= VOCABULARY:
            if "vocab" in name:
                settings[name] = VOCABULARY
            elif name.endswith(("_token_id", "_token_index")):
                settings[name] = VOCABULARY - 1
