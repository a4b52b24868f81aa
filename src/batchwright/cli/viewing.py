"""`batchwright show` and `batchwright report`."""

import json
import random
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

import batchwright
from batchwright._engine.core.errors import printable, warn
from batchwright._engine.rows.overflow import Keep, OverflowChoice
from batchwright.cli.options import StorageOptions, StoreArgument, Stream, open_store


def show(
    path: StoreArgument,
    index: Annotated[list[int] | None, Option(help="A document or row to show; repeatable.")] = None,
    count: Annotated[int, Option(min=1, help="How many to show.")] = 3,
    at_random: Annotated[bool, Option("--random", help="Pick them at random, not from the start.")] = False,
    seed: Annotated[int | None, Option(help="Makes --random pick the same ones again.")] = None,
    length: Annotated[int | None, Option(help="Show rows of this length, not documents.")] = None,
    method: Annotated[Literal["best_fit", "concat", "pad"], Option(help="How rows are made.")] = "best_fit",
    overflow: Annotated[OverflowChoice | None, Option(help="For a document longer than a row.")] = None,
    keep: Annotated[Keep, Option(help="The end that truncating keeps.")] = "start",
    max_tokens: Annotated[int, Option(min=0, help="Show only the ends of longer documents; 0 shows all.")] = 400,
    color: Annotated[bool | None, Option("--color/--no-color", help="By default, in a terminal.")] = None,
    storage_options: StorageOptions = None,
    stream: Stream = False,
) -> None:
    """Print documents or rows, with targets, borders and padding marked."""
    store = open_store(path, storage_options, stream)
    data: Any = store
    if length is not None and method == "pad":
        data = batchwright.pad(store, length, overflow=overflow, keep=keep, fixed_width=True)
    elif length is not None and method != "pad":
        data = batchwright.pack(store, length, method=method, overflow=overflow, keep=keep)
    elif overflow:
        warn(f"--overflow {overflow} has no effect on whole documents; give --length too.")
    count = min(count, len(data))
    picked = sorted(random.Random(seed).sample(range(len(data)), count)) if at_random else range(count)
    batchwright.show(data, index or picked, max_tokens=max_tokens or None, color=color)


def report(
    path: StoreArgument,
    length: Annotated[int, Option(help="The row length to report on.")] = 2048,
    out: Annotated[
        Path | None, Option("--out", "-o", help="The HTML page; report.html unless --json is given.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the numbers as JSON.")] = False,
    batch_size: Annotated[int, Option(help="For the fill of padded batches.")] = 8,
    samples: Annotated[int, Option(help="Rows to show on the page.")] = 3,
    by: Annotated[
        list[str] | None, Option(help="A metadata field by whose values to count tokens; repeatable.")
    ] = None,
    storage_options: StorageOptions = None,
) -> None:
    """Write a page on lengths, losses, fill, duplicates and faults at a row length."""
    page = out or (None if as_json else Path("report.html"))
    numbers = batchwright.report(
        open_store(path, storage_options), length, page, batch_size=batch_size, samples=samples, by=by or ()
    )
    if as_json:
        print(json.dumps(numbers, indent=2))
    if page:
        print(f"Wrote {printable(str(page))}", file=sys.stderr if as_json else sys.stdout)
