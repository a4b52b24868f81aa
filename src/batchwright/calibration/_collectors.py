"""Covariances of the inputs of a model's linear layers, and the diagonal Fisher information of their weights."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from batchwright._engine.core.errors import ArgumentError, brief, check_choice, check_integer, warn
from batchwright._engine.core.features import IDS, IGNORE
from batchwright._engine.core.hashing import derive_keys, make_key
from batchwright._engine.core.ragged import Array
from batchwright._engine.loader.loader import Loader, numpy_copy, recipe_of
from batchwright._engine.loader.model_trial import evaluating
from batchwright._engine.media.processors import MEDIA_KEYS, PIXEL_VALUES
from batchwright._engine.objectives.base import LABEL_MASK
from batchwright._engine.objectives.model import Model, check_vocabulary
from batchwright._engine.order.mixture import datasets_of
from batchwright._engine.rows.pad import pad
from batchwright._engine.store.store import documents_of
from batchwright._engine.tokenizer.vocabulary import Vocabulary
from batchwright.calibration._sets import (
    ATTENTION,
    TOKEN_INPUTS,
    TOKEN_MASK,
    Batch,
    CalibrationSet,
    check_rows_have_scores,
)

SEGMENTS = "segment_ids"
Batches = CalibrationSet | Loader | Iterable[Mapping[str, Any]]
Layers = str | Iterable[str] | None
# The product is symmetric, so only its upper triangle is computed, in strips this high.
_STRIP = 256


@dataclass(frozen=True, eq=False)
class InputStatistics:
    """Means over the `count` input vectors x of one layer. `second_moment` is the mean of x xᵀ."""

    count: int
    mean: Tensor
    second_moment: Tensor
    abs_mean: Tensor
    abs_max: Tensor

    @property
    def covariance(self) -> Tensor:
        """The second moment about the mean, divided by `count`."""
        return self.second_moment - torch.outer(self.mean, self.mean)


def collect_covariance(
    model: nn.Module, batches: Batches, *, layers: Layers = None, dtype: torch.dtype = torch.float32
) -> dict[str, InputStatistics]:
    """Run `model` over `batches`, and give the statistics of each linear layer's input over real tokens.

    Args:
        model: A torch module, which is left as it was.
        batches: A `CalibrationSet`, a `Loader` or its batches, or dicts of keyword arguments. Tokens count where
            `attention_mask` and `token_mask`, if present, are not 0.
        layers: Module names or glob patterns. The default is every linear layer.
        dtype: The type of the sums: float32 or float64.

    Examples:
        >>> collect_covariance(model, rows, layers="*.mlp.*")["h.0.mlp.c_fc"].second_moment
    """
    check_choice("dtype", dtype, (torch.float32, torch.float64))
    found, totals = _find_layers(model, layers), _Totals()
    tables: set[str] = set()

    def observe(name: str, inputs: Tensor, output: Tensor) -> None:
        mask = _vector_mask(step.counted, inputs)
        if mask is None and inputs.ndim > 2 and len(inputs) == 1 and inputs.shape[1] != step.real.shape[1]:
            tables.add(name)  # One input for all rows, such as DeBERTa's relative positions.
            return
        if mask is None and not step.counted.all():
            raise step.unknown_layout(name, inputs)
        vectors = inputs.reshape(-1, inputs.shape[-1])
        totals.add(name, vectors.to(dtype, copy=True) if mask is None else vectors[mask.flatten()].to(dtype))

    with torch.no_grad(), _watching(model, found, observe):
        for step in _steps(model, batches):
            step.run(model)
            totals.flush()
    statistics = totals.finish()
    if tables:
        warn(f"Some layers also get inputs that are no tokens, which are not counted: {brief(sorted(tables), 300)}.")
    _warn_of_idle(found, statistics)
    return {name: statistics[name] for name in found if name in statistics}


def collect_fisher(
    model: nn.Module,
    batches: Batches,
    *,
    layers: Layers = None,
    loss: Callable[[Any, Mapping[str, Any]], Tensor] | None = None,
    dtype: torch.dtype = torch.float32,
    seed: int = 0,
) -> dict[str, Tensor]:
    """The mean over rows of each row's squared gradient, by parameter name, for the linear layers' weights and biases.

    A row's loss is cross-entropy for a classifier, squared error for a regressor, and for a causal language model the
    sum of next-token cross-entropy over its real, supervised tokens. Each document in a packed row counts as a row.
    Where a classifier's or regressor's batches have no labels, they are drawn from the model's own predictions.

    Args:
        model: A torch module. Its parameters' `.grad` is not touched, and frozen ones are measured too.
        batches, layers, dtype: As for `collect_covariance`.
        loss: `loss(output, batch)` gives one value for each row, in place of the losses above.
        seed: Decides the labels that are drawn, with each row's number.

    Examples:
        >>> collect_fisher(model, rows, layers="*.mlp.*")["h.0.mlp.c_fc.weight"]
    """
    check_choice("dtype", dtype, (torch.float32, torch.float64))
    found, rows = _find_layers(model, layers), 0
    key = make_key("fisher labels", check_integer("seed", seed, None))
    calls: dict[str, list[_Call]] = {}
    sums: dict[str, tuple[Tensor, Tensor]] = {}

    def observe(name: str, inputs: Tensor, output: Tensor) -> Tensor:
        vectors = inputs.detach().reshape(-1, inputs.shape[-1])
        if (mask := _vector_mask(step.real, inputs)) is None:
            if len(step.real) > 1:
                raise step.unknown_layout(name, inputs)
            mask = vectors.new_ones(1, len(vectors), dtype=torch.bool)
        calls.setdefault(name, []).append(_Call(mask, vectors[mask.flatten()], output.requires_grad_()))
        return output.clone()  # The next operation may work in place.

    with torch.enable_grad(), _watching(model, found, observe):
        for step in _steps(model, batches, labels=True):
            output = step.run(model)
            chances = derive_keys(key, rows + np.arange(len(step.real))) / 2.0**64
            losses = _default_losses(model, output, step, chances) if loss is None else loss(output, step.batch)
            if not isinstance(losses, Tensor) or losses.shape != step.real.shape[:1] or not losses.requires_grad:
                raise ArgumentError(
                    f"The loss is {brief(losses)}; give one differentiable value for each of the {len(step.real)} "
                    "rows, outside torch.inference_mode()."
                )
            present = step.real.any(1).to(losses.device)
            _add_squares(sums, calls, losses[present].sum(), dtype)
            rows += int(present.sum())
            calls.clear()

    _warn_of_idle(found, sums)
    fisher = {}
    for name in filter(sums.__contains__, found):
        weight, bias = (total.div_(rows) for total in sums.pop(name))
        prefix = f"{name}." if name else ""
        fisher[f"{prefix}weight"] = weight.T.contiguous() if _is_transposed(found[name]) else weight
        if found[name].bias is not None:
            fisher[f"{prefix}bias"] = bias
    return fisher


def _find_layers(model: nn.Module, patterns: Layers) -> dict[str, nn.Module]:
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"model is {brief(model)}; give a torch module.")
    has_decoder = any(name.rpartition(".")[2] == "decoder" for name, _ in model.named_modules())
    if has_decoder and getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        raise ArgumentError("One token mask cannot serve an encoder and a decoder; give model.get_encoder().")
    linear = {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear) or _is_transposed(m)}
    wanted = ["*"] if patterns is None else [patterns] if isinstance(patterns, str) else list(patterns)
    for pattern in wanted or [""]:
        if not any(fnmatchcase(name, pattern) for name in linear):
            raise ArgumentError(f"No linear layer matches {brief(pattern)}; the model has {brief(list(linear), 300)}.")
    fused = [name for name, weight in model.named_parameters() if weight.ndim == 3 and "experts" in name]
    if patterns is None and fused:
        warn(f"The experts' weights are no linear layers, so they are not measured: {brief(fused, 200)}.")
    return {name: m for name, m in linear.items() if any(fnmatchcase(name, pattern) for pattern in wanted)}


def _is_transposed(layer: nn.Module) -> bool:
    """Whether it is GPT-2's `Conv1D`, a linear layer whose weight is `(inputs, outputs)`."""
    return any(kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.") for kind in type(layer).mro())


@contextmanager
def _watching(
    model: nn.Module, layers: Mapping[str, nn.Module], observe: Callable[[str, Tensor, Tensor], Tensor | None]
) -> Iterator[None]:
    """Call `observe(name, input, output)` after each layer, without dropout. The model is left as it was."""

    def hook(name: str, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor) -> Any:
        return observe(name, args[0] if args else next(iter(kwargs.values())), output)

    with evaluating(model), ExitStack() as undo:
        for name, layer in layers.items():
            undo.enter_context(layer.register_forward_hook(partial(hook, name), with_kwargs=True))
        yield


def _warn_of_idle(layers: Iterable[str], seen: Iterable[str]) -> None:
    if idle := sorted(set(layers) - set(seen)):
        warn(f"{len(idle)} of the layers saw no real token and have no statistics: {brief(idle, 300)}.")


def _vector_mask(tokens: Tensor, inputs: Tensor) -> Tensor | None:
    """A mask of tokens as a `(rows, vectors in a row)` mask over a layer's input, or None if its layout is unknown."""
    rows, width = tokens.shape
    leading = tuple(inputs.shape[:-1])
    if leading in ((rows, width), (rows * width,)):
        return tokens.to(inputs.device)
    if leading in ((rows,), (rows, 1)):  # A pooled vector for each row.
        return tokens.any(1, keepdim=True).to(inputs.device)
    return None


# Covariance.


class _Sums:
    """Running sums over input vectors. Of their outer products, only the upper triangle is right."""

    def __init__(self, like: Tensor) -> None:
        width = like.shape[1]
        self.count = 0
        self.upper = like.new_zeros(width, width)
        self.values, self.magnitudes, self.largest = like.new_zeros(3, width)

    def add(self, vectors: Tensor) -> None:
        self.count += len(vectors)
        for start in range(0, vectors.shape[1], _STRIP):
            self.upper[start : start + _STRIP, start:].addmm_(vectors[:, start : start + _STRIP].T, vectors[:, start:])
        self.values += vectors.sum(0)
        magnitudes = vectors.abs()
        self.magnitudes += magnitudes.sum(0)
        self.largest = torch.maximum(self.largest, magnitudes.amax(0))


class _Totals:
    """The sums of all layers. Consecutive layers with one input, such as query, key and value, share their sums."""

    def __init__(self) -> None:
        self._sums: dict[tuple[str, ...], _Sums] = {}
        self._vectors: Tensor | None = None
        self._readers: tuple[str, ...] = ()

    def add(self, name: str, vectors: Tensor) -> None:
        last = self._vectors
        if last is None or last.device != vectors.device or not torch.equal(last, vectors):
            self.flush()
            self._vectors = vectors
        self._readers += (name,)

    def flush(self) -> None:
        if self._vectors is not None and len(self._vectors):
            if self._readers not in self._sums:
                self._sums[self._readers] = _Sums(self._vectors)
            self._sums[self._readers].add(self._vectors)
        self._vectors, self._readers = None, ()

    def finish(self) -> dict[str, InputStatistics]:
        parts: dict[str, list[_Sums]] = {}
        while self._sums:
            readers, sums = self._sums.popitem()
            for name in readers:
                parts.setdefault(name, []).append(sums)
        # Popping frees each sum as soon as its last reader is done.
        return {name: _means(parts.pop(name)) for name in list(parts)}


def _means(parts: list[_Sums]) -> InputStatistics:
    count = sum(part.count for part in parts)
    upper = parts[0].upper / count
    for part in parts[1:]:
        upper.add_(part.upper, alpha=1 / count)
    upper.triu_()
    return InputStatistics(
        count=count,
        mean=torch.stack([part.values for part in parts]).sum(0) / count,
        second_moment=upper.add_(upper.triu(1).T),
        abs_mean=torch.stack([part.magnitudes for part in parts]).sum(0) / count,
        abs_max=torch.stack([part.largest for part in parts]).amax(0),
    )


# Fisher information.


class _Call(NamedTuple):
    """One use of a layer. `inputs` holds only the vectors that `mask` picks."""

    mask: Tensor
    inputs: Tensor
    output: Tensor


def _add_squares(
    sums: dict[str, tuple[Tensor, Tensor]], calls: dict[str, list[_Call]], loss: Tensor, dtype: torch.dtype
) -> None:
    """Add the square of each row's gradient to each layer's sums for its weight and its bias.

    Squaring a batch's gradient would make the result depend on the batch size. So each row's gradient is rebuilt from
    a layer's inputs and the gradient at its outputs, in one backward pass.
    """
    outputs = [call.output for uses in calls.values() for call in uses]
    gradients = iter(torch.autograd.grad(loss, outputs, materialize_grads=True) if outputs else ())
    for name, uses in calls.items():
        inputs_by_use, gradients_by_use = [], []
        for call in uses:
            counts = call.mask.sum(1).tolist()
            gradient = next(gradients).reshape(-1, call.output.shape[-1])[call.mask.flatten()]
            inputs_by_use.append(call.inputs.to(dtype).split(counts))
            gradients_by_use.append(gradient.to(dtype).split(counts))
        scratch = gradient.new_empty(gradient.shape[1], call.inputs.shape[1], dtype=dtype)
        if name not in sums:
            sums[name] = torch.zeros_like(scratch), scratch.new_zeros(len(scratch))
        weight, bias = sums[name]
        for row in range(len(counts)):
            # A layer that runs several times has one gradient: the sum over its uses.
            x, g = torch.cat([use[row] for use in inputs_by_use]), torch.cat([use[row] for use in gradients_by_use])
            torch.mm(g.T, x, out=scratch)
            weight.addcmul_(scratch, scratch)
            bias += g.sum(0).square()


def _default_losses(model: nn.Module, output: Any, step: "_Step", chances: Array) -> Tensor:
    """Each row's loss. `chances` holds a random number from 0 to 1 for each row, which draws a missing label."""
    logits = output if isinstance(output, Tensor) else getattr(output, "logits", None)
    is_causal = _is_causal(model)
    if logits is None or logits.ndim != (3 if is_causal else 2):
        raise ArgumentError(
            f"{type(model).__name__} is neither a causal language model nor a sequence classifier; "
            "give loss=, a function from (output, batch) to one loss for each row."
        )
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    ids, labels = step.batch["input_ids"], step.batch.get("labels")
    if is_causal:
        targets = labels if labels is not None and labels.ndim == 2 else ids
        targets = targets.masked_fill(~step.counted, IGNORE)[:, 1:].to(logits.device)
        by_token = functional.cross_entropy(logits[:, :-1].flatten(0, 1), targets.flatten(), reduction="none")
        return by_token.view(targets.shape).sum(1)
    # A set without labels gives its ids in their place.
    if labels is None or (labels.shape == step.real.shape and ((labels == ids) | (labels == IGNORE)).all()):
        labels = _drawn_labels(logits.detach(), torch.from_numpy(chances).to(logits))
    if labels.ndim != 1:
        raise ArgumentError(f"labels has the shape {tuple(labels.shape)}; give one label for each row, or give loss=.")
    labels = labels.to(logits.device)
    if logits.shape[1] == 1:
        return torch.square(logits[:, 0] - labels)
    if labels.is_floating_point() or labels.min() < 0 or labels.max() >= logits.shape[1]:
        raise ArgumentError(
            f"The labels are {brief(labels.tolist())}, but the model has the classes 0 to {logits.shape[1] - 1}. "
            "A label of -1 marks an unlabelled row, as in GLUE's test splits; use a labelled split."
        )
    return functional.cross_entropy(logits, labels.long(), reduction="none")


def _is_causal(model: nn.Module) -> bool:
    return bool(getattr(model, "can_generate", lambda: False)())


def _drawn_labels(logits: Tensor, chances: Tensor) -> Tensor:
    if logits.shape[1] == 1:
        # Squared error stands for a normal of variance 1/2. One deviation away, the squared gradient has its mean.
        return logits[:, 0] + math.sqrt(0.5)
    return (logits.softmax(1).cumsum(1)[:, :-1] <= chances[:, None]).sum(1)


# From sets, loaders and dicts to batches in which real tokens can be told from padding.


@dataclass(frozen=True)
class _Step:
    """One batch on the model's device. `real` is False on padding; `counted` is False where `token_mask` is, too."""

    batch: dict[str, Any]
    real: Tensor
    counted: Tensor

    def run(self, model: nn.Module) -> Any:
        return model(**{key: value for key, value in self.batch.items() if key not in ("labels", TOKEN_MASK)})

    def unknown_layout(self, name: str, inputs: Tensor) -> ArgumentError:
        return ArgumentError(
            f"The layer {name!r} got an input of shape {tuple(inputs.shape)} from a batch of {tuple(self.real.shape)} "
            "tokens, so its real tokens cannot be found. Use unpadded batches of one row, or leave it out of layers."
        )


def _steps(model: nn.Module, batches: Batches, *, labels: bool = False) -> Iterator[_Step]:
    """Check the batches, move them to the model's device, and pad them on the right."""
    device, is_empty = next(model.parameters()).device, True
    classes = None
    if isinstance(batches, CalibrationSet | Loader):
        loader = batches if isinstance(batches, Loader) else Loader(pad(batches), 1, shuffle=False, world_size=1)
        if _is_causal(model) and recipe_of(loader).objective.name == "token_classification":
            labels = False  # The tags would pass for next tokens.
        classes = _match_model(model, loader, labels)
    config = getattr(model, "config", None)
    pad_id = getattr(config, "pad_token_id", None)
    for given in _model_inputs(batches, labels):
        batch = {key: value.to(device) if isinstance(value, Tensor) else value for key, value in given.items()}
        shape = batch[IDS].shape
        for key in (IDS, ATTENTION, TOKEN_MASK):
            if key in batch and (len(shape) != 2 or batch[key].shape != shape):
                raise ArgumentError(f"A batch's {key} has the shape {tuple(batch[key].shape)}; give (rows, tokens).")
        if classes is not None and "labels" in batch:
            stored = batch["labels"]
            batch["labels"] = torch.where(stored < 0, stored, classes.to(device)[stored.clamp(min=0)])
        batch = _padded_right(batch)
        real = batch[ATTENTION] != 0 if ATTENTION in batch else torch.ones(shape, device=device).bool()
        if isinstance(pad_id, int) and 0 <= pad_id < getattr(config, "vocab_size", 0):
            # A decoder's classifier finds each row's last token by this id, and not by the mask.
            batch[IDS] = batch[IDS].masked_fill(~real, pad_id)
        yield _Step(batch, real, real & (batch[TOKEN_MASK] != 0) if TOKEN_MASK in batch else real)
        is_empty = False
    if is_empty:
        raise ArgumentError("There are no batches; give a CalibrationSet, or an iterable that is not used up.")


def _match_model(module: nn.Module, loader: Loader, labels: bool) -> Tensor | None:
    """Refuse a model of another vocabulary. With `labels`, give its number for each class, if they have names."""
    recipe = recipe_of(loader)
    model, reader = Model.of(module), recipe.labels
    if model.config is None:
        return None
    for dataset in () if recipe.is_unchecked else datasets_of(loader.data).values():
        stored = documents_of(dataset.store)
        check_vocabulary(Vocabulary(stored.tokenizer, stored.tokenizer_file), stored.pad_id, model)
    is_classifier = labels and model.has_head("ForSequenceClassification")
    if not (is_classifier and reader and reader.has_classes) or reader.numbers:
        return None
    # Matching may name the classes in the config that it is given.
    numbers = reader.numbered_as(replace(model, config=deepcopy(model.config))).numbers
    return torch.tensor(numbers) if numbers else None


def _model_inputs(batches: Batches, labels: bool) -> Iterator[Mapping[str, Any]]:
    given_batches: Iterable[Mapping[str, Any]] = batches
    if isinstance(batches, CalibrationSet):
        given_batches = batches.batches(labels=labels)
    elif isinstance(batches, Loader):
        copied = numpy_copy(batches)  # Whatever its format, this copy marks segments and filler.
        given_batches = map(copied.__getitem__, range(len(copied)))
    for given in given_batches:
        if isinstance(given, Mapping) and SEGMENTS in given and IDS in given and "use_cache" not in given:
            yield from _one_document_a_row(given, labels)
        elif not isinstance(given, Mapping) or not isinstance(given.get(IDS), Tensor):
            raise ArgumentError(
                f"A batch is {brief(given)}; give a CalibrationSet, a Loader of single texts, or dicts of tensors "
                "with input_ids."
            )
        elif "num_items_in_batch" in given or "cu_seq_lens_q" in given:
            raise ArgumentError(
                "Batches with format='transformers' do not mark their filler; give the Loader itself, or batches "
                "with format='torch'."
            )
        elif _is_packed(given):
            raise ArgumentError(
                "A batch's position_ids start again within a row, and the model may let those documents see each "
                "other; give one document a row, or the Loader itself."
            )
        else:
            yield given


def _one_document_a_row(given: Mapping[str, Any], labels: bool) -> Iterator[Batch]:
    """Take a loader's batch apart, into batches with one document in each row and no filler.

    So any model keeps packed documents apart. No batch has more places than the given one, or needs more memory.
    """
    has_pictures = PIXEL_VALUES in given
    if has_pictures and ATTENTION not in given:
        raise ArgumentError("The pictures of packed rows cannot be calibrated on; give a Loader of pad(store).")
    wanted = (*TOKEN_INPUTS, *MEDIA_KEYS, TOKEN_MASK, SEGMENTS, LABEL_MASK, "labels", "targets")
    batch = {key: _as_tensor(given[key]) for key in wanted if key in given}
    media = {key: batch[key] for key in MEDIA_KEYS if key in batch and has_pictures}
    by_token = {key: batch[key] for key in (*TOKEN_INPUTS, TOKEN_MASK) if key in batch}
    by_row = {key: batch[key] for key in ("labels", LABEL_MASK) if key in batch and labels and LABEL_MASK in batch}
    if labels and not by_row and f"decoder_{SEGMENTS}" not in given:
        if "labels" in batch:
            by_token["labels"] = batch["labels"]
        elif "targets" in batch:
            by_token["labels"] = functional.pad(batch["targets"][:, :-1], (1, 0), value=IGNORE)

    segments = batch[SEGMENTS].long()
    rows, width = segments.shape
    # Each segment gets a number that no other row has.
    numbers = segments + (width + 1) * torch.arange(rows, device=segments.device)[:, None]
    numbers, lengths = numbers.masked_fill(segments == 0, 0).flatten().unique_consecutive(return_counts=True)
    starts, lengths = (lengths.cumsum(0) - lengths)[numbers > 0], lengths[numbers > 0]
    # Longest first, so that little is padded. Rows with pictures must keep the order of those.
    waiting = (starts if has_pictures else -lengths).argsort(stable=True)
    while len(waiting):
        longest = int(lengths[waiting].max())
        group, waiting = waiting.tensor_split([rows * width // longest])
        offsets = torch.arange(longest, device=segments.device)
        real = offsets < lengths[group, None]
        places = (starts[group, None] + offsets) * real
        made = {
            key: values.flatten()[places].long().masked_fill(~real, IGNORE if key == "labels" else 0)
            for key, values in by_token.items()
        }
        made |= {key: values[starts[group] // width] for key, values in by_row.items()}
        check_rows_have_scores(made)
        made.pop(LABEL_MASK, None)
        yield made | media | {ATTENTION: real.long()}


def _as_tensor(array: Any) -> Tensor:
    return array if isinstance(array, Tensor) else torch.tensor(np.asarray(array))


def _is_packed(batch: Mapping[str, Any]) -> bool:
    positions, mask = batch.get("position_ids"), batch.get(ATTENTION)
    if not isinstance(positions, Tensor) or positions.ndim != 2:
        return False
    restarts = positions[:, 1:] < positions[:, :-1]
    if isinstance(mask, Tensor) and mask.shape == positions.shape:
        restarts &= (mask[:, 1:] != 0) & (mask[:, :-1] != 0)
    return bool(restarts.any())


def _padded_right(batch: dict[str, Any]) -> dict[str, Any]:
    """Move left padding to the right, where it does not shift the real tokens' positions."""
    mask = batch.get(ATTENTION)
    if mask is None or mask[:, 0].all():
        return batch
    leading = (mask != 0).int().argmax(1, keepdim=True)
    order = (torch.arange(mask.shape[1], device=mask.device) + leading) % mask.shape[1]
    return {
        key: value.gather(1, order) if isinstance(value, Tensor) and value.shape == mask.shape else value
        for key, value in batch.items()
    }
