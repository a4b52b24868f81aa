"""Diagonal empirical Fisher information of linear layers.

Squaring a batch's gradient would make the result depend on the batch size. Each row's own gradient is rebuilt instead,
from a layer's inputs and the gradient at its outputs, so one backward pass serves a whole batch.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from batchwright._engine.core.checks import check_choice
from batchwright._engine.core.contents import IGNORE
from batchwright._engine.core.errors import ArgumentError, brief
from batchwright.calibration._probing import (
    Batches,
    Layers,
    Step,
    find_layers,
    is_transposed,
    steps,
    warn_of_idle,
    watching,
)


class _Call(NamedTuple):
    """One use of a layer. `inputs` holds only the vectors that `mask` picks."""

    name: str
    mask: Tensor
    inputs: Tensor
    output: Tensor


def collect_fisher(
    model: nn.Module,
    batches: Batches,
    *,
    layers: Layers = None,
    loss: Callable[[Any, Mapping[str, Any]], Tensor] | None = None,
    dtype: torch.dtype = torch.float32,
) -> dict[str, Tensor]:
    """The mean over rows of each row's squared gradient, by parameter name, for the linear layers' weights and biases.

    A row's loss is cross-entropy for a classifier, squared error for a regressor, and for a causal language model the
    sum of next-token cross-entropy over its real, supervised tokens. Each document in a packed row counts as a row.

    Args:
        model: Its parameters' `.grad` is not touched, and frozen ones are measured too.
        batches, layers, dtype: As for `collect_covariance`.
        loss: `loss(output, batch)` gives one value for each row, in place of the losses above.

    Examples:
        >>> collect_fisher(model, rows, layers="*.mlp.*")["h.0.mlp.c_fc.weight"]
    """
    check_choice("dtype", dtype, (torch.float32, torch.float64))
    found, rows = find_layers(model, layers), 0
    calls: list[_Call] = []
    sums: dict[str, tuple[Tensor, Tensor]] = {}

    def observe(name: str, inputs: Tensor, output: Tensor) -> Tensor:
        vectors = inputs.detach().reshape(-1, inputs.shape[-1])
        if (mask := step.vector_mask(step.real, inputs)) is None:
            if len(step.real) > 1:
                raise step.unknown_layout(name, inputs)
            mask = vectors.new_ones(1, len(vectors), dtype=torch.bool)
        calls.append(_Call(name, mask, vectors[mask.flatten()], output.requires_grad_()))
        return output.clone()  # The next operation may work in place.

    with torch.enable_grad(), watching(model, found, observe):
        for step in steps(model, batches, labels=True):
            output = step.run(model)
            losses = _default_losses(model, output, step) if loss is None else loss(output, step.batch)
            if not isinstance(losses, Tensor) or losses.shape != step.real.shape[:1] or not losses.requires_grad:
                raise ArgumentError(
                    f"The loss is {brief(losses)}; give one differentiable value for each of the {len(step.real)} "
                    "rows, outside torch.inference_mode()."
                )
            present = step.real.any(1).to(losses.device)
            _add_squares(sums, calls, losses[present].sum(), dtype)
            rows += int(present.sum())
            calls.clear()

    warn_of_idle(found, sums)
    fisher = {}
    for name in filter(sums.__contains__, found):
        weight, bias = (total.div_(rows) for total in sums.pop(name))
        prefix = f"{name}." if name else ""
        fisher[f"{prefix}weight"] = weight.T.contiguous() if is_transposed(found[name]) else weight
        if found[name].bias is not None:
            fisher[f"{prefix}bias"] = bias
    return fisher


def _add_squares(sums: dict[str, tuple[Tensor, Tensor]], calls: list[_Call], loss: Tensor, dtype: torch.dtype) -> None:
    if not calls:
        return
    gradients = torch.autograd.grad(loss, [call.output for call in calls], materialize_grads=True)
    uses: dict[str, list[tuple[_Call, Tensor]]] = {}
    for call, gradient in zip(calls, gradients, strict=True):
        uses.setdefault(call.name, []).append((call, gradient))
    for name, used in uses.items():
        inputs, outputs = [], []
        for call, gradient in used:
            counts = call.mask.sum(1).tolist()
            inputs.append(call.inputs.to(dtype).split(counts))
            outputs.append(gradient.reshape(-1, gradient.shape[-1])[call.mask.flatten()].to(dtype).split(counts))
        if name not in sums:
            weight = inputs[0][0].new_zeros(outputs[0][0].shape[1], inputs[0][0].shape[1])
            sums[name] = weight, weight.new_zeros(len(weight))
        weight, bias = sums[name]
        scratch = torch.empty_like(weight)
        for row in range(len(inputs[0])):
            # A layer that runs several times has one gradient: the sum over its uses.
            x, g = torch.cat([use[row] for use in inputs]), torch.cat([use[row] for use in outputs])
            torch.mm(g.T, x, out=scratch)
            weight.addcmul_(scratch, scratch)
            bias += g.sum(0).square()


def _default_losses(model: nn.Module, output: Any, step: Step) -> Tensor:
    logits = output if isinstance(output, Tensor) else getattr(output, "logits", None)
    is_causal = getattr(model, "can_generate", lambda: False)()
    if logits is None or logits.ndim != (3 if is_causal else 2):
        raise ArgumentError(
            f"{type(model).__name__} is neither a causal language model nor a sequence classifier; "
            "give loss=, a function from (output, batch) to one loss for each row."
        )
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    labels = step.batch.get("labels")
    if is_causal:
        ids = labels if labels is not None and labels.ndim == 2 else step.batch["input_ids"]
        targets = ids.masked_fill(~step.counted, IGNORE)[:, 1:].to(logits.device)
        by_token = functional.cross_entropy(logits[:, :-1].flatten(0, 1), targets.flatten(), reduction="none")
        return by_token.view(targets.shape).sum(1)
    if labels is None or labels.ndim != 1:
        raise ArgumentError(
            "A classifier's Fisher information needs one label for each row. Use batches(labels=True) of documents "
            "from a labelled split, or give loss=."
        )
    labels = labels.to(logits.device)
    if logits.shape[1] == 1:
        return torch.square(logits[:, 0] - labels)
    if labels.is_floating_point() or labels.min() < 0 or labels.max() >= logits.shape[1]:
        raise ArgumentError(
            f"The labels are {brief(labels.tolist())}, but the model has the classes 0 to {logits.shape[1] - 1}. "
            "A label of -1 marks an unlabelled row, as in GLUE's test splits; use a labelled split."
        )
    return functional.cross_entropy(logits, labels.long(), reduction="none")
