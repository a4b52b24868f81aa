"""What packed and padded datasets have in common."""

from abc import abstractmethod
from functools import cached_property
from typing import Any, ClassVar

from batchwright._engine.core.dataset import Dataset, RowShape
from batchwright._engine.packing.overflow import Overflow
from batchwright._engine.store.store import Store


class PlannedDataset(Dataset):
    kind: ClassVar[str]
    store: Store

    def __init__(self, store: Store, shape: RowShape, overflow: Overflow) -> None:
        self.store, self.shape, self._overflow = store, shape, overflow

    @abstractmethod
    def _counts(self) -> dict[str, int]: ...

    def describe(self) -> dict[str, Any]:
        settings: dict[str, Any] = {"length": self.shape.length, **self._overflow.describe()}
        if not self.shape.packed:
            settings |= {"multiple_of": self.shape.multiple_of, "side": self.shape.side, "fixed": self.shape.fixed}
        child = {"kind": "store", "fingerprint": self.store.fingerprint}
        return {"kind": self.kind, "version": 1, "settings": settings, "children": [child]}

    @cached_property
    def stats(self) -> dict[str, Any]:
        stats: dict[str, Any] = {"rows": len(self), "documents": len(self.store), **self._counts()}
        if self.shape.packed:
            slots = len(self) * self._overflow.length
            stats |= {"padding_tokens": slots - stats["tokens"], "fill": stats["tokens"] / max(slots, 1)}
        return stats
