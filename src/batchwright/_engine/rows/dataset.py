"""`Dataset`: what users see of planned rows."""

from typing import Any

from batchwright._engine.core.rows import Rows
from batchwright._engine.store.store import Store


class Dataset:
    """Rows planned over a `store`, as made by `pack` and `pad`."""

    def __init__(self, store: Store, rows: Rows) -> None:
        self.store, self._rows = store, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"<{self.describe()['kind']} dataset of {len(self):,} rows>"

    @property
    def stats(self) -> dict[str, Any]:
        """Rows, tokens, and all that was split, cut or dropped."""
        return self._rows.stats

    @property
    def fingerprint(self) -> str:
        """A hash of `describe()`, by which a loader's state knows its data."""
        return self._rows.fingerprint

    def describe(self) -> dict[str, Any]:
        """Kind, algorithm version, settings and children, as JSON."""
        return self._rows.describe()


def rows_of(dataset: Dataset) -> Rows:
    """What the engine works with."""
    return dataset._rows
