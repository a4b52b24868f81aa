"""A `Loader`'s batches, as batches with one document in each row and no filler.

So any model keeps packed documents apart, and each document has a gradient of its own.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from batchwright._engine.batch.whole import LABEL_MASK
from batchwright._engine.core.contents import IDS, IGNORE, TOKEN_TYPES
from batchwright.calibration._sets import ATTENTION, TOKEN_MASK, Batch, row_labels

SEGMENTS = "segment_ids"


def unpacked(given: Mapping[str, Any], *, labels: bool) -> Iterator[Batch]:
    """Longest documents first. No batch has more places than the given one, so none needs more memory."""
    batch = {key: own if isinstance(own, torch.Tensor) else torch.tensor(np.asarray(own)) for key, own in given.items()}
    segments = batch[SEGMENTS].long()
    rows, width = segments.shape
    # Each segment gets a number that no other row has.
    numbers = segments + (width + 1) * torch.arange(rows, device=segments.device)[:, None]
    numbers, lengths = numbers.masked_fill(segments == 0, 0).flatten().unique_consecutive(return_counts=True)
    starts, lengths = (lengths.cumsum(0) - lengths)[numbers > 0], lengths[numbers > 0]
    fills = {key: (batch[key], 0) for key in (IDS, TOKEN_TYPES, TOKEN_MASK) if key in batch}
    if labels and LABEL_MASK not in batch and f"decoder_{SEGMENTS}" not in batch:
        if "labels" in batch:
            fills["labels"] = batch["labels"], IGNORE
        elif "targets" in batch:
            fills["labels"] = torch.nn.functional.pad(batch["targets"][:, :-1], (1, 0), value=IGNORE), IGNORE
    waiting = lengths.argsort(descending=True, stable=True)
    while len(waiting):
        longest = int(lengths[waiting[0]])
        group, waiting = waiting.tensor_split([rows * width // longest])
        offsets = torch.arange(longest, device=segments.device)
        real = offsets < lengths[group, None]
        places = (starts[group, None] + offsets) * real
        made = {key: values.flatten()[places].long().masked_fill(~real, fill) for key, (values, fill) in fills.items()}
        if labels and LABEL_MASK in batch:
            made["labels"] = row_labels({key: batch[key][starts[group] // width] for key in ("labels", LABEL_MASK)})
        yield made | {ATTENTION: real.long()}
