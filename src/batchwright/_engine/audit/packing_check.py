"""`check_packing`: does this model keep the documents of a row apart?"""

from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any

import numpy as np

from batchwright._engine.audit.model_fit import check_model_fits, local_attention_of
from batchwright._engine.audit.modes import evaluating
from batchwright._engine.batch.noise import MaskedLM
from batchwright._engine.collate.gathering import read_pieces
from batchwright._engine.core.checks import check_integer, require
from batchwright._engine.core.contents import IDS
from batchwright._engine.core.errors import ArgumentError, brief
from batchwright._engine.core.ragged import Array
from batchwright._engine.loading.loader import Loader, cursor_of, recipe_of
from batchwright._engine.loading.recipe import Recipe
from batchwright._engine.order.stream import RowStream
from batchwright._engine.rows.packed import pack
from batchwright._engine.rows.padded import pad
from batchwright._engine.store.memory import from_tokens

_SEGMENTS = 5
_LEAK_FLOOR = 1e-4
_CAUSAL_LEAK = "The model does not find documents from position_ids, as with ALiBi, recurrent and state-space layers."
_USE_PAD = "Do not pack for this model: use pad(store) in place of pack."


@dataclass(frozen=True)
class PackingCheck:
    """`max_error` is the largest difference between a logit in the batch and that of its document run alone."""

    ok: bool
    max_error: float
    tolerance: float
    advice: str

    def __bool__(self) -> bool:
        return self.ok


def check_packing(model: Any, loader: Loader, *, max_tokens: int = 512, tolerance: float | None = None) -> PackingCheck:
    """Run some of the loader's documents through `model`, batched as the loader does and alone, and compare logits.

    The model is called as with `format="transformers"`. It and the loader are left as they were.

    Args:
        model: A causal language model or, for a loader with `MaskedLM`, an encoder.
        loader: The loader that will feed it.
        max_tokens: The most tokens in a row of the trial.
        tolerance: The largest difference that passes. The default follows the size of the logits and the model's
            precision.

    Examples:
        >>> result = check_packing(model, loader)
        >>> assert result.ok, result.advice
    """
    require("check_packing", "torch", "torch")
    import torch

    if not isinstance(loader, Loader):
        raise ArgumentError(f"loader is {brief(loader)}; give a Loader.")
    if not isinstance(model, torch.nn.Module):
        raise ArgumentError(f"model is {brief(model)}; give a torch module.")
    recipe = recipe_of(loader)
    if recipe.task not in ("causal", "preference", "masked"):
        raise ArgumentError(f"check_packing checks causal and masked language models, not {recipe.task} batches.")
    check_model_fits(model, recipe.task)
    device = next(model.parameters(), torch.empty(0)).device
    segment_ids, batch = _probe(loader, check_integer("max_tokens", max_tokens, 2), device)
    with evaluating(model), torch.no_grad():
        result = _compare(model, batch, torch.from_numpy(segment_ids).to(device), recipe, tolerance)
    if advice := window_advice(model, recipe):
        return replace(result, ok=False, advice=advice)
    return result


def window_advice(model: Any, recipe: Recipe) -> str | None:
    """A model uses a given mask in all its layers. The trial's documents may be too short to show that."""
    window, shape = local_attention_of(model), recipe.objective.shape
    if recipe.task != "masked" or not shape.packed or window is None or window == recipe.local_attention:
        return None
    if recipe.local_attention is None and (shape.length or 0) <= window // 2 + 1:
        return None
    return (
        f"Some of the model's layers attend only within {window} tokens, and the batch's mask does not. "
        f"Give the loader local_attention={window}."
    )


def _probe(loader: Loader, max_tokens: int, device: Any) -> tuple[Array, dict[str, Any]]:
    """A small batch of the loader's own documents, cut so that rows are shared and padded."""
    stream, recipe = cursor_of(loader).stream, recipe_of(loader)
    shape = stream.shape
    width = min(shape.length or max_tokens, max_tokens)
    longest_first = islice(cycle(sorted(_some_documents(stream), key=len, reverse=True)), _SEGMENTS)
    documents = [ids[: max(1, width // (2 + index))] for index, ids in enumerate(longest_first)]
    if shape.packed:
        # At least two rows: on one, FlashAttention finds the documents from their positions, whatever else it is told.
        width = min(width, sum(map(len, documents)) - 1)
        data = pack(from_tokens(documents, pad_id=stream.pad_id), width)
    else:
        documents = [documents[0], documents[1][: max(1, len(documents[0]) // 2)]]
        data = pad(from_tokens(documents, pad_id=stream.pad_id), side=shape.side)
    options: dict[str, Any] = {"shuffle": False, "rank": 0, "world_size": 1, "first_position": recipe.first_position}
    segment_ids = Loader(data, len(data), **options)[0]["segment_ids"]
    if recipe.task == "masked":
        unchanged = MaskedLM(mask_share=0, random_share=0, mask_id=0)
        options |= {"objective": unchanged, "local_attention": recipe.local_attention}
    batch = Loader(data, len(data), format="transformers", device=device, **options)[0]
    return segment_ids, {key: value for key, value in batch.items() if key not in ("labels", "num_items_in_batch")}


def _some_documents(stream: RowStream) -> list[Array]:
    """The ids of the pieces in the first rows."""
    track, found = stream.tracks[0], []
    for draw in stream.draw(np.arange(_SEGMENTS)):
        rows = stream.sources[draw.source]
        pieces = rows.locate(draw.rows, track.name).pieces
        ids = read_pieces(rows.documents, pieces, track.name, {IDS: track.columns[IDS]})[IDS]
        found += [ids[index] for index in range(len(ids))]
    return found


def _outputs(model: Any, **inputs: Any) -> Any:
    outputs = model(**inputs)
    return outputs if hasattr(outputs, "shape") else outputs.logits if hasattr(outputs, "logits") else outputs[0]


def _movement(model: Any, batch: dict[str, Any], before: Any, changed: Any, watched: Any) -> float:
    ids = batch["input_ids"]
    if not (changed.any() and watched.any()):
        return 0.0
    others = ids.max().expand_as(ids).where(ids != ids.max(), ids.min())
    after = _outputs(model, **batch | {"input_ids": others.where(changed, ids)})
    return float((after[watched].float() - before[watched].float()).abs().max())


def _compare(
    model: Any, batch: dict[str, Any], segment_ids: Any, recipe: Recipe, tolerance: float | None
) -> PackingCheck:
    import torch

    ids, packed = batch["input_ids"], recipe.objective.shape.packed
    places = [
        (row, segment_ids[row] == n) for row in range(len(ids)) for n in range(1, int(segment_ids[row].max()) + 1)
    ]
    alone = [_outputs(model, input_ids=ids[row, where][None])[0] for row, where in places]
    if alone[0].ndim != 2:
        raise ArgumentError("The model gives no output for each token; check its language-model or base model.")
    scale = max(1.0, *(float(logits.abs().max()) for logits in alone))
    if tolerance is None:
        coarsest = max(torch.finfo(t.dtype).eps for t in (alone[0], *model.parameters()) if t.is_floating_point())
        tolerance = max(1e-4, 8 * coarsest) * scale
    try:
        together = _outputs(model, **batch)
        # Rounding can hide a leak in half precision. So also change one document, with all shapes the same, and see
        # how far the others move. Under causal attention, what the earlier ones move is the kernels' own noise.
        leak = _movement(model, batch, together, segment_ids == 1, segment_ids > 1)
        is_causal = recipe.task != "masked"
        noise = _movement(model, batch, together, segment_ids > 1, segment_ids == 1) if is_causal else 0.0
    except Exception as failure:
        advice = f"The model raised {type(failure).__name__} on the batch: {failure}. "
        return PackingCheck(False, np.inf, tolerance, advice + (_USE_PAD if packed else "Check its forward arguments."))
    errors = [
        (together[row, where].float() - own.float()).abs().max()
        for (row, where), own in zip(places, alone, strict=True)
    ]
    error = float(torch.stack(errors).nan_to_num(np.inf, np.inf).max())
    if leak > min(tolerance / 8, max(8 * noise, _LEAK_FLOOR * scale)):
        cause = _CAUSAL_LEAK if is_causal else "The model does not keep to a 4D attention_mask in all its layers."
        advice = (
            f"Documents in a row affect each other: changing one moved another's logits by {leak:.2g}. "
            f"{cause} {_USE_PAD}"
        )
    elif error > tolerance:
        advice = (
            f"Logits differ by {error:.2g} from those of the documents alone, though documents do not affect each "
            "other. If the model's positions start above 0, give the loader first_position (2 for RoBERTa). "
            f"Otherwise: {_USE_PAD if packed else 'pad on the right.'}"
        )
    else:
        return PackingCheck(True, error, tolerance, "The batches give each document the logits that it has alone.")
    return PackingCheck(False, error, tolerance, advice)
