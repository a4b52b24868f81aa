"""Raw files in, model-ready batches out, for PyTorch and JAX."""

from typing import TYPE_CHECKING

from batchwright import _places

if TYPE_CHECKING:
    from batchwright._engine.audit.packing_check import check_packing
    from batchwright._engine.audit.report import report
    from batchwright._engine.audit.terminal import show
    from batchwright._engine.batch.masks import block_diagonal_mask, flex_attention_mask
    from batchwright._engine.batch.noise import MaskedLM, SpanCorruption
    from batchwright._engine.batch.pairs import pair_log_probs
    from batchwright._engine.core.errors import (
        ArgumentError,
        BatchIndexError,
        BatchwrightError,
        BatchwrightWarning,
        InputError,
        MissingExtraError,
        StoreError,
    )
    from batchwright._engine.exporting.export import export
    from batchwright._engine.loading.loader import Loader
    from batchwright._engine.order.mixture import Mixture, mix
    from batchwright._engine.order.shuffle import BlockShuffle, WindowedShuffle
    from batchwright._engine.order.stages import Stage
    from batchwright._engine.preparation.prepare import prepare
    from batchwright._engine.rows.dataset import Dataset
    from batchwright._engine.rows.packed import pack
    from batchwright._engine.rows.padded import pad
    from batchwright._engine.rows.windows import windows
    from batchwright._engine.store.concatenating import concat
    from batchwright._engine.store.copying import copy
    from batchwright._engine.store.memory import from_tokens
    from batchwright._engine.store.opening import open_store as open
    from batchwright._engine.store.store import Store
else:

    def __getattr__(name: str) -> object:
        globals()[name] = _places.load(name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__version__ = "0.2.0"

__all__ = [
    "ArgumentError",
    "BatchIndexError",
    "BatchwrightError",
    "BatchwrightWarning",
    "BlockShuffle",
    "Dataset",
    "InputError",
    "Loader",
    "MaskedLM",
    "MissingExtraError",
    "Mixture",
    "SpanCorruption",
    "Stage",
    "Store",
    "StoreError",
    "WindowedShuffle",
    "block_diagonal_mask",
    "check_packing",
    "concat",
    "copy",
    "export",
    "flex_attention_mask",
    "from_tokens",
    "mix",
    "open",
    "pack",
    "pad",
    "pair_log_probs",
    "prepare",
    "report",
    "show",
    "windows",
]
