"""A Megatron `.bin`/`.idx` pair, mapped in place as a store."""

from collections.abc import Iterable
from pathlib import Path

from batchwright._engine.core.contents import IDS
from batchwright._engine.core.errors import StoreError
from batchwright._engine.core.notices import Notice
from batchwright._engine.core.ragged import Array
from batchwright._engine.store.mapped import MappedColumn, MappedDocuments, map_bytes
from batchwright._engine.store.megatron_index import Index, broken, pair_paths


class MegatronDocuments(MappedDocuments):
    """A document is all of its sequences."""

    def __init__(self, path: Path, pad_id: int) -> None:
        self._bin, self.path = files = pair_paths(path.absolute())
        self.pad_id = pad_id
        for file in files:
            if not file.is_file():
                raise StoreError(
                    f"There is no file {file}. A Megatron pair needs its .bin and its .idx side by side. "
                    "For a file of bare ids, give dtype and separator."
                )
        super().__init__(files, (self.path,))
        self._index = index = Index.parse(self.path, map_bytes(self.path))
        borders = self._derived("offsets", index.starts.nbytes, self._find_borders)
        listed = int(index.starts[-1]) + int(index.lengths[-1]) * index.dtype.itemsize
        if (size := self._bin.stat().st_size) != listed:
            raise self._broken(f"it has {size:,} bytes where its index lists {listed:,}")
        self._mount({IDS: MappedColumn(self._bin, index.dtype)}, borders, {Notice.SEQUENCES: len(index.lengths)})

    def _find_borders(self) -> Iterable[Array]:
        return self._index.document_offsets()

    def _broken(self, problem: str) -> StoreError:
        return broken(self._bin, problem)
