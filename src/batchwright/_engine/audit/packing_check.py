"""`check_packing`: does this model keep the documents of a row apart?"""

from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import numpy as np

from batchwright._engine.audit.model_fit import check_model_fits
from batchwright._engine.audit.modes import evaluating
from batchwright._engine.core.checks import check_integer, require
from batchwright._engine.core.contents import IDS
from batchwright._engine.core.errors import ArgumentError, brief
from batchwright._engine.core.ragged import Array
from batchwright._engine.loading.loader import Loader
from batchwright._engine.order.stream import RowStream
from batchwright._engine.rows.packed import pack
from batchwright._engine.rows.padded import pad
from batchwright._engine.store.memory import from_tokens

_SEGMENTS = 5
_LEAK_FLOOR = 1e-4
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

    The model is called as with `format="transformers"`, on rows of at most `max_tokens`. The default `tolerance`
    follows the size of the logits and the model's precision. The model and the loader are left as they were.
    """
    require("check_packing", "torch", "torch")
    import torch

    if not isinstance(loader, Loader):
        raise ArgumentError(f"loader is {brief(loader)}; give a Loader.")
    if not isinstance(model, torch.nn.Module):
        raise ArgumentError(f"model is {brief(model)}; give a torch module.")
    check_model_fits(model)
    device = next(model.parameters(), torch.empty(0)).device
    segment_ids, batch = _probe(loader, check_integer("max_tokens", max_tokens, 2), device)
    with evaluating(model), torch.no_grad():
        return _compare(model, batch, torch.from_numpy(segment_ids).to(device), tolerance)


def _probe(loader: Loader, max_tokens: int, device: Any) -> tuple[Array, dict[str, Any]]:
    """A small batch of the loader's own documents, cut so that rows are shared and padded."""
    rows = Loader(loader.data, _SEGMENTS, seed=loader.seed, steps=1, rank=0, world_size=1)[0]
    stream = RowStream(loader.data, loader.seed, shuffle=False)
    track, shape = stream.tracks[0], stream.shape
    pairs = zip(rows[track.key(IDS)], rows[track.key("segment_ids")], strict=True)
    found = [ids[segments == number] for ids, segments in pairs for number in range(1, segments.max() + 1)]
    width = min(shape.length or max_tokens, max_tokens)
    longest_first = islice(cycle(sorted(found, key=len, reverse=True)), _SEGMENTS)
    documents = [ids[: max(1, width // (2 + index))] for index, ids in enumerate(longest_first)]
    if shape.packed:
        # At least two rows: on one, FlashAttention finds the documents from their positions, whatever else it is told.
        width = min(width, sum(map(len, documents)) - 1)
        data = pack(from_tokens(documents, pad_id=stream.pad_id), width)
    else:
        documents = [documents[0], documents[1][: max(1, len(documents[0]) // 2)]]
        data = pad(from_tokens(documents, pad_id=stream.pad_id), side=shape.side)
    options: dict[str, Any] = {"shuffle": False, "rank": 0, "world_size": 1, "first_position": loader.first_position}
    batch = Loader(data, len(data), format="transformers", device=device, **options)[0]
    del batch["labels"], batch["num_items_in_batch"]
    return Loader(data, len(data), **options)[0]["segment_ids"], batch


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


def _compare(model: Any, batch: dict[str, Any], segment_ids: Any, tolerance: float | None) -> PackingCheck:
    import torch

    ids, packed = batch["input_ids"], "attention_mask" not in batch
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
        noise = _movement(model, batch, together, segment_ids > 1, segment_ids == 1)
    except Exception as failure:
        advice = f"The model raised {type(failure).__name__} on the batch: {failure}. "
        return PackingCheck(False, np.inf, tolerance, advice + (_USE_PAD if packed else "Check its forward arguments."))
    errors = [
        (together[row, where].float() - own.float()).abs().max()
        for (row, where), own in zip(places, alone, strict=True)
    ]
    error = float(torch.stack(errors).nan_to_num(np.inf, np.inf).max())
    if leak > min(tolerance / 8, max(8 * noise, _LEAK_FLOOR * scale)):
        advice = (
            f"Documents in a row affect each other: changing one moved another's logits by {leak:.2g}. The model does "
            f"not find documents from position_ids, as with ALiBi, recurrent and state-space layers. {_USE_PAD}"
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
