"""Where each public name is defined, so that it is imported on first use.

Every command and every worker process imports the package, and needs only a part of the engine.
"""

from importlib import import_module
from typing import Any

PLACES = {
    "ArgumentError": "core.errors.ArgumentError",
    "BatchIndexError": "core.errors.BatchIndexError",
    "BatchwrightError": "core.errors.BatchwrightError",
    "BatchwrightWarning": "core.errors.BatchwrightWarning",
    "BlockShuffle": "order.shuffle.BlockShuffle",
    "Dataset": "rows.dataset.Dataset",
    "InputError": "core.errors.InputError",
    "Loader": "loading.loader.Loader",
    "MaskedLM": "batch.noise.MaskedLM",
    "MissingExtraError": "core.errors.MissingExtraError",
    "Mixture": "order.mixture.Mixture",
    "SpanCorruption": "batch.noise.SpanCorruption",
    "Stage": "order.stages.Stage",
    "Store": "store.store.Store",
    "StoreError": "core.errors.StoreError",
    "WindowedShuffle": "order.shuffle.WindowedShuffle",
    "block_diagonal_mask": "batch.masks.block_diagonal_mask",
    "check_packing": "audit.packing_check.check_packing",
    "concat": "store.concatenating.concat",
    "copy": "store.copying.copy",
    "export": "exporting.export.export",
    "flex_attention_mask": "batch.masks.flex_attention_mask",
    "from_tokens": "store.memory.from_tokens",
    "mix": "order.mixture.mix",
    "open": "store.opening.open_store",
    "pack": "rows.packed.pack",
    "pad": "rows.padded.pad",
    "pair_log_probs": "batch.pairs.pair_log_probs",
    "prepare": "preparation.prepare.prepare",
    "report": "audit.report.report",
    "show": "audit.terminal.show",
    "windows": "rows.windows.windows",
}


def load(name: str) -> Any:
    if name not in PLACES:
        raise AttributeError(f"module 'batchwright' has no attribute {name!r}")
    module, _, attribute = PLACES[name].rpartition(".")
    return getattr(import_module(f"batchwright._engine.{module}"), attribute)
