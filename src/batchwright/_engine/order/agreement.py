"""Whether the sources of a mixture fit into one batch, and their ids mean the same."""

from collections.abc import Callable, Mapping
from pathlib import Path

from batchwright._engine.core.errors import ArgumentError, warn
from batchwright._engine.core.rows import RowShape
from batchwright._engine.rows.dataset import Dataset, rows_of
from batchwright._engine.store.agreement import check_same_columns, check_same_tokenizer
from batchwright._engine.store.base import StoredDocuments
from batchwright._engine.store.store import documents_of

# Tokenizers with one vocabulary differ in how they treat case, accents, digits and spaces.
_PROBE = "The Caf\u00e9's cafe\u0301 \ufb01led 1234567 re-runs:\n\n\tif x:\r\n    y  = [\u4e2d\u6587, \U0001f600] "

_MUST_AGREE: dict[str, Callable[[RowShape], object]] = {
    "method": lambda shape: "pack" if shape.packed else "pad",
    "row length": lambda shape: shape.length or "no limit",
    "context from windows": lambda shape: shape.context or "none",
    "group_by_length": lambda shape: shape.group_rows or False,
    "segment_multiple": lambda shape: shape.segment_multiple,
    "padding": lambda shape: f"multiple_of={shape.multiple_of}, side={shape.side!r}, fixed_width={shape.fixed}",
}


def check_sources_agree(datasets: Mapping[str, Dataset]) -> None:
    (first_name, first), *others = ((name, rows_of(dataset).shape) for name, dataset in datasets.items())
    for what, describe in _MUST_AGREE.items():
        for name, shape in others:
            if describe(shape) != describe(first):
                raise ArgumentError(
                    f"The sources differ in their {what}: {first_name!r} has {describe(first)}, and {name!r} has "
                    f"{describe(shape)}. Make all sources with the same {what}."
                )
    stores = {repr(name): documents_of(dataset.store) for name, dataset in datasets.items()}
    check_same_tokenizer(stores)
    check_same_columns(stores)
    _warn_of_other_rules(stores)


def _warn_of_other_rules(stores: Mapping[str, StoredDocuments]) -> None:
    """One vocabulary gives ids one meaning, so such stores can be mixed. But it is seldom meant."""
    known = [(name, store, store.tokenizer) for name, store in stores.items() if store.tokenizer]
    probed: dict[bytes, list[int]] = {}
    for name, store, entry in known[1:]:
        first_name, first_store, first_entry = known[0]
        files = first_store.tokenizer_file, store.tokenizer_file
        if len({first_entry.eos_id, entry.eos_id} - {None}) > 1:
            difference = f"end texts with different tokens, {first_entry.eos_id} and {entry.eos_id}"
        elif files[0] and files[1] and _split_differently(files[0], files[1], probed):
            difference = "split the same text into different tokens"
        else:
            continue
        warn(
            f"The tokenizers of {first_name} ({first_entry.name}) and {name} ({entry.name}) have one vocabulary, "
            f"but {difference}. Unless that is meant, prepare all sources with the same tokenizer."
        )
        return


def _split_differently(first: Path, second: Path, probed: dict[bytes, list[int]]) -> bool:
    """Files that differ may only have been written by different releases of the library, so they are tried."""
    pipelines = first.read_bytes(), second.read_bytes()
    if pipelines[0] == pipelines[1]:
        return False
    from tokenizers import Tokenizer

    for pipeline in set(pipelines) - probed.keys():
        probed[pipeline] = Tokenizer.from_buffer(pipeline).encode(_PROBE, add_special_tokens=False).ids
    return probed[pipelines[0]] != probed[pipelines[1]]
