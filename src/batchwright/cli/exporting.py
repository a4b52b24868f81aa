"""`batchwright export` and `batchwright copy`."""

from typing import Annotated

from typer import Argument, Option

import batchwright
from batchwright._engine.core.errors import counted, printable
from batchwright._engine.exporting.export import ExportFormat
from batchwright._engine.rows.overflow import OverflowChoice
from batchwright._engine.store.places import place_of
from batchwright.cli.options import StorageOptions, StoreArgument, open_store, parse_storage_options

_Overwrite = Annotated[bool, Option("--overwrite", help="Replace what an earlier run wrote there.")]


def export(
    path: StoreArgument,
    out: Annotated[
        str, Argument(metavar="OUT", help="The prefix of the .bin and .idx, the Parquet file, or the folder.")
    ],
    format: Annotated[ExportFormat | None, Option(help="By default megatron, unless OUT ends in .parquet.")] = None,
    length: Annotated[int | None, Option(help="For datasets: pack the documents into rows of this length.")] = None,
    overflow: Annotated[OverflowChoice | None, Option(help="For a document longer than a row.")] = None,
    overwrite: _Overwrite = False,
    storage_options: StorageOptions = None,
) -> None:
    """Write a store as a Megatron .bin/.idx pair, as Parquet, or as a folder for the datasets library."""
    if overflow and length is None:
        raise batchwright.ArgumentError(f"--overflow is {overflow}, but there are no rows; give --length too.")
    store = open_store(path, storage_options)
    format = format or ("parquet" if out.lower().endswith(".parquet") else "megatron")
    data = store if length is None else batchwright.pack(store, length, overflow=overflow)
    files = batchwright.export(data, out, format=format, overwrite=overwrite)
    print(
        printable(
            f"Wrote {counted(len(data), 'document' if length is None else 'row')} to {' and '.join(map(str, files))}"
        )
    )


def copy(
    path: StoreArgument,
    destination: Annotated[str, Argument(metavar="DESTINATION", help="A folder or a URL.")],
    overwrite: _Overwrite = False,
    storage_options: StorageOptions = None,
) -> None:
    """Copy a store to a folder or a URL. The same command resumes a copy that was cut short."""
    options = parse_storage_options(storage_options)
    store = batchwright.open(path, storage_options=options)
    batchwright.copy(store, destination, storage_options=options, overwrite=overwrite)
    print(printable(f"Copied {counted(len(store), 'document')} to {place_of('destination', destination, options)}"))
