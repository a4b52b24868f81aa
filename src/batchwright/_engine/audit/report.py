"""`report`: what a store gives at a row length, as numbers and as one self-contained page."""

import os
import warnings
from importlib.resources import files
from pathlib import Path
from typing import Any

from batchwright._engine.audit.decoding import Decoder, RowView
from batchwright._engine.audit.statistics import count_faults, length_statistics, row_statistics
from batchwright._engine.core.checks import check_integer
from batchwright._engine.core.errors import ArgumentError, BatchwrightWarning, brief, printable
from batchwright._engine.core.notices import explain_counts
from batchwright._engine.io.files import local_path, write_atomically
from batchwright._engine.rows.packed import pack
from batchwright._engine.rows.padded import pad
from batchwright._engine.store.store import Store, documents_of

_SAMPLE_TOKENS = 300
_SAMPLE_SEGMENTS = 4


def report(
    store: Store, length: int, out: str | os.PathLike[str] | None = None, *, batch_size: int = 8, samples: int = 3
) -> dict[str, Any]:
    """Measure a store at a row length. Returns the numbers as JSON; `out` also gets them as an HTML page.

    The page shows `samples` rows with their targets marked. `batch_size` is for the fill of padded batches.
    """
    documents = documents_of(store)
    length, batch_size = check_integer("length", length, maximum=2**28), check_integer("batch_size", batch_size)
    samples = check_integer("samples", samples, 0)
    page_path = None if out is None else local_path("out", out, "a file name")
    if page_path and (page_path.is_dir() or not page_path.parent.is_dir()):
        raise ArgumentError(f"out is {brief(str(out), 200)}; give a file name in a folder that exists.")
    decoder = Decoder(store, _SAMPLE_TOKENS)
    summary = documents.summary
    counts = {**summary.counts, **count_faults(documents, length, decoder.control_tokens, decoder.unknown_id)}
    supervised = summary.tokens if summary.supervised_tokens is None else summary.supervised_tokens
    lengths = sorted({max(1, length * factor // 4) for factor in (1, 2, 4, 8, 16)})
    numbers = {
        "store": str(store.path or "in memory"),
        "fingerprint": store.fingerprint,
        "tokenizer": store.tokenizer and store.tokenizer.name,
        "schema": summary.schema or "tokens",
        "documents": len(store),
        "tokens": summary.tokens,
        "supervised_share": supervised / max(summary.tokens, 1),
        "length": length,
        "batch_size": batch_size,
        "overflow": "drop" if documents.contents.has_loss_mask else "split",
        "lengths": length_statistics(documents),
        "row_lengths": [row_statistics(documents, each, batch_size) for each in lengths],
        "warnings": {own.value: {"count": counts[own], "text": text} for own, text in explain_counts(counts).items()},
        "skipped": store.stats.get("skipped", []),
    }
    if page_path:
        page = _render(numbers, _sample_rows(store, decoder, length, numbers["overflow"], samples))
        write_atomically(page_path, page.encode())
    return numbers


def _sample_rows(store: Store, decoder: Decoder, length: int, overflow: Any, count: int) -> dict[str, RowView]:
    # The page gives the losses in its table.
    with warnings.catch_warnings(action="ignore", category=BatchwrightWarning):
        data = (pack if documents_of(store).contents.is_single else pad)(store, length, overflow=overflow)
    if len(data) == 0:
        return {f"Document {index}": decoder.document(index) for index in range(min(count, len(store)))}
    return {f"Row {index}": decoder.row(data, index) for index in range(min(count, len(data)))}


def _render(numbers: dict[str, Any], rows: dict[str, RowView]) -> str:
    import jinja2

    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters |= {
        "basename": lambda path: Path(path).name,  # Pages get passed around; folders are private.
        "number": lambda value: "–" if value is None else f"{value:,.0f}",
        "percent": lambda value: "–" if value is None else f"{value:.1%}",
    }
    template = environment.from_string(files(__package__).joinpath("report.html").read_text(encoding="utf-8"))
    return template.render(numbers, rows=rows, most_segments=_SAMPLE_SEGMENTS)
