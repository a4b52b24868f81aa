"""`report`: what a store gives at a row length, or what a run takes, as numbers and as one page.

Memory stays bounded: the store is read a chunk or a group at a time.
"""

import base64
import io
import os
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from batchwright._engine.core.counters import AS_ASKED, Count, explain_counts
from batchwright._engine.core.documents import Documents
from batchwright._engine.core.errors import ArgumentError, BatchwrightWarning, brief, check_integer, printable
from batchwright._engine.core.features import IDS, LOSS_MASK
from batchwright._engine.core.hashing import make_key, permute
from batchwright._engine.core.ragged import Array, Ragged
from batchwright._engine.inspect.show import BatchViewer, Decoder, RowView, row_views
from batchwright._engine.io.files import local_path, write_atomically
from batchwright._engine.loader.loader import Loader, cursor_of
from batchwright._engine.loader.stats import describe_unreached_stages
from batchwright._engine.media.decode import decode_image
from batchwright._engine.objectives import objective_of
from batchwright._engine.objectives.causal import Causal, target_mask
from batchwright._engine.rows.best_fit import best_fit
from batchwright._engine.rows.dataset import groups
from batchwright._engine.rows.pack import pack
from batchwright._engine.rows.pad import pad
from batchwright._engine.store.dedup import count_duplicates
from batchwright._engine.store.metadata import tokens_by
from batchwright._engine.store.store import Store, documents_of
from batchwright._engine.store.views import ViewDocuments

_SAMPLE_SEGMENTS = 4
_SAMPLE_TOKENS = 300
_MOST_GROUPS = 25
_THUMBNAIL = (160, 160)
_PERCENTILES = (50, 90, 99)
_BINS_PER_DOUBLING = 4
# Published experiments find that a model gains less and less from text that it sees more often than this.
_MANY_PASSES = 4
_INTERVALS = 200


def report(
    store: Store | Loader,
    length: int | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    batch_size: int = 8,
    samples: int = 3,
    by: str | Sequence[str] = (),
) -> dict[str, Any]:
    """Measure a store at a row length, or draw the run that a loader plans. Returns the numbers as JSON.

    Args:
        store: A store, or a `Loader`.
        length: The row length, for a store.
        out: An HTML file that gets the report as a page.
        batch_size: For a store: the batch size at which the fill of padded batches is given.
        samples: How many rows the page shows, with their targets marked.
        by: For a store: metadata fields, or `"label"`, by whose values to count documents and tokens.

    Examples:
        >>> report(store, 2048, "store.html", by="lang")["duplicates"]
        >>> report(loader, out="run.html")["sources"]["web"]["passes"]
    """
    samples = check_integer("samples", samples, 0)
    page_path = None if out is None else local_path("out", out, "a file name")
    if page_path and (page_path.is_dir() or not page_path.parent.is_dir()):
        raise ArgumentError(f"out is {brief(str(out), 200)}; give a file name in a folder that exists.")
    if isinstance(store, Loader):
        if length is not None or by:
            raise ArgumentError("A loader's report takes neither length nor by; call report(loader, out='run.html').")
        numbers = _run_numbers(store)
        views = BatchViewer(store, _SAMPLE_TOKENS).rows(len(store) - 1)[:samples] if page_path and samples else []
        rows = {f"Last batch, row {index} {view.source}": view for index, view in enumerate(views) if view.segments}
        page = page_path and _render_page("run.html", numbers | {"bands": _bands_of(numbers), "rows": rows})
    elif isinstance(store, Store):
        if length is None:
            raise ArgumentError("A store's report needs a row length; give one, as in report(store, 2048).")
        length, batch_size = check_integer("length", length, maximum=2**28), check_integer("batch_size", batch_size)
        decoder = Decoder(store, _SAMPLE_TOKENS)
        numbers = _store_numbers(store, decoder, length, batch_size, [by] if isinstance(by, str) else by)
        rows = _sample_rows(store, decoder, length, numbers["overflow"], samples) if page_path else {}
        page = page_path and _render_page("store.html", numbers | {"rows": rows})
    else:
        raise ArgumentError(f"store is {brief(store)}; give a store, or a Loader over a mixture or dataset.")
    if page_path and page:
        write_atomically(page_path, page.encode())
    return numbers


def _store_numbers(store: Store, decoder: Decoder, length: int, batch_size: int, by: Sequence[str]) -> dict[str, Any]:
    documents = documents_of(store)
    if len(store) == 0:
        raise ArgumentError(f"The store has no documents to report on: {store.stats}.")
    by_field = {name: tokens_by(documents, name) for name in by}
    summary = documents.summary
    counts = {**summary.counts, **_count_faults(documents, length, decoder.control_tokens, decoder.unknown_id)}
    explained = {notice: words for notice, words in explain_counts(counts).items() if notice not in AS_ASKED}
    supervised = summary.tokens if summary.supervised_tokens is None else summary.supervised_tokens
    lengths = sorted({max(1, length * factor // 4) for factor in (1, 2, 4, 8, 16)})
    return {
        "store": str(store.path or ("a view" if isinstance(documents, ViewDocuments) else "in memory")),
        "fingerprint": store.fingerprint,
        "tokenizer": store.tokenizer and store.tokenizer.name,
        "schema": summary.schema or "tokens",
        "documents": len(store),
        "tokens": summary.tokens,
        "duplicates": count_duplicates(documents),
        "tokens_by": by_field,
        "supervised_share": supervised / max(summary.tokens, 1),
        "length": length,
        "batch_size": batch_size,
        "overflow": "split" if _splits_by_default(documents) else "drop",
        "lengths": length_statistics(documents),
        "row_lengths": [_row_statistics(documents, each, batch_size) for each in lengths],
        "warnings": {count.value: {"count": counts[count], "text": text} for count, text in explained.items()},
        "ignored": summary.ignored_in_words(),
        "skipped": store.stats.get("skipped", []),
    }


def _sample_rows(store: Store, decoder: Decoder, length: int, overflow: Any, count: int) -> dict[str, RowView]:
    # The page gives the losses in its table.
    with warnings.catch_warnings(action="ignore", category=BatchwrightWarning):
        data = (pack if objective_of(documents_of(store).features) is Causal else pad)(store, length, overflow=overflow)
    if len(data) == 0:
        return {f"Document {index}": decoder.document(index) for index in range(min(count, len(store)))}
    views = row_views(data, list(range(min(count, len(data)))), _SAMPLE_TOKENS)
    return {f"Row {index}": view for index, view in enumerate(views)}


def length_statistics(store: Documents) -> dict[str, Any]:
    """The percentiles and the histogram of lengths. A document is as long as its longest track."""
    tally: Counter[int] = Counter()
    for _, group in groups(store):
        values, counts = np.unique(group, return_counts=True)
        tally.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))
    lengths, counts = np.array(sorted(tally.items())).T
    reached = counts.cumsum()
    shortest, longest = int(lengths[0]), int(lengths[-1])
    steps = np.arange(longest.bit_length() * _BINS_PER_DOUBLING + 1) / _BINS_PER_DOUBLING
    # A bin ends on a power of two, so that a usual row length lies between two bins.
    tops = np.unique(np.floor(2**steps).astype(np.int64))
    bottoms = np.concatenate([[0], tops[:-1] + 1])
    documents = np.bincount(tops.searchsorted(lengths), counts, len(tops)).astype(np.int64)
    used = (tops >= shortest) & (bottoms <= longest)
    bins = np.stack([bottoms, tops, documents], axis=1)[used].tolist()
    return {
        "min": shortest,
        "mean": float((lengths * counts).sum() / len(store)),
        **{f"p{p}": int(lengths[reached.searchsorted(len(store) * p / 100)]) for p in _PERCENTILES},
        "max": longest,
        "histogram": [dict(zip(("from", "to", "documents"), entry, strict=True)) for entry in bins],
    }


def _splits_by_default(store: Documents) -> bool:
    return objective_of(store.features) is Causal and not store.features.has_loss_mask


def _row_statistics(store: Documents, length: int, batch_size: int) -> dict[str, Any]:
    """Measure what a row length costs. Long documents are split where `pack` does so by default, and else dropped."""
    sums: Counter[str] = Counter()
    tracks = store.features.tracks
    for group, lengths in groups(store):
        long = lengths > length
        sums["longer_documents"] += int(long.sum())
        for track in tracks:
            side = store.lengths(group, track.name)
            sums["lost_by_truncating"] += int(np.maximum(side - length, 0).sum())
            sums["lost_by_dropping"] += int(side[long].sum())
            whole_rows, tails = np.divmod(side if _splits_by_default(store) else side[~long], length)
            whole, tails = int(whole_rows.sum()), tails[tails > 0]
            sums["kept"] += whole * length + int(tails.sum())
            sums["padded_rows"] += whole + len(tails)
            sums["packed_rows"] += whole + len(best_fit(tails, length)[1]) - 1
            sums["batch_slots"] += _slots_in_shuffled_batches(tails, whole, length, batch_size)
    only_pads, kept = objective_of(store.features) is not Causal, sums["kept"]
    return {
        "length": length,
        **{name: sums[name] for name in ("longer_documents", "lost_by_truncating", "lost_by_dropping")},
        "packed_rows": None if only_pads else sums["packed_rows"],
        "packed_fill": None if only_pads else kept / max(sums["packed_rows"] * length, 1),
        "padded_rows": sums["padded_rows"] // len(tracks),
        "padded_fill": kept / max(sums["padded_rows"] * length, 1),
        "batch_padded_fill": kept / max(sums["batch_slots"], 1),
    }


def _slots_in_shuffled_batches(tails: Array, whole: int, length: int, batch_size: int) -> int:
    """Estimate the tokens and padding of batches that are each padded to their longest row."""
    rows = whole + len(tails)
    if rows == 0:
        return 0
    drawn = permute(np.arange(min(rows, 1 << 16)), rows, make_key("report"))
    sample = np.append(tails, length)[np.minimum(drawn, len(tails))]
    starts = np.arange(0, len(sample), batch_size)
    slots = np.maximum.reduceat(sample, starts) * np.diff(starts, append=len(sample))
    return round(int(slots.sum()) * rows / len(sample))


def _count_faults(
    store: Documents, length: int, control_ids: Collection[int], unknown_id: int | None
) -> dict[Count, int]:
    """Count the unknown tokens, and the documents with each fault. A pair has a fault if either side has."""
    counts: Counter[Count] = Counter()
    for chunk in store.chunks():
        tracks = chunk.tracks.values()
        if objective_of(store.features).causal:
            faults = [_faults(store, track[IDS], track.get(LOSS_MASK), length, control_ids) for track in tracks]
            counts.update({name: int(np.any([side[name] for side in faults], axis=0).sum()) for name in faults[0]})
        if unknown_id is not None:
            counts[Count.UNKNOWN_TOKENS] += sum(
                int(np.count_nonzero(track[IDS].values == unknown_id)) for track in tracks
            )
    return dict(counts)


def _faults(
    store: Documents, ids: Ragged, mask: Ragged | None, length: int, control_ids: Collection[int]
) -> dict[Count, Array]:
    """For each kind of fault, mark the documents of one track that have it."""
    starts, stops = ids.offsets[:-1], ids.offsets[1:]
    # Each document's first and last target. A place outside the document stands for "none".
    targets = np.flatnonzero(target_mask(ids.offsets, None if mask is None else mask.values))
    places = np.concatenate([[-1], targets, [len(ids.values)]])
    first, last = places[places.searchsorted(starts)], places[places.searchsorted(stops) - 1]
    trained = first < stops
    cut_bare = trained & (first - starts >= length)
    faults = {Count.NO_TARGETS: ~trained}
    if mask is not None:
        faults |= {Count.TRUNCATION_LEAVES_NO_TARGETS: cut_bare}
        faults |= {Count.TRUNCATION_CUTS_THE_END: trained & ~cut_bare & (last - starts >= length)}
    tokenizer, values = store.tokenizer, np.append(ids.values, [0, 0])
    if tokenizer and tokenizer.eos_id is not None:
        # A chat template may close its turns with a control token of its own.
        enders = [tokenizer.eos_id, *(control_ids if mask is not None else ())]
        faults[Count.MISSING_EOS] = trained & ~np.isin(values[last], enders)
    if tokenizer and tokenizer.bos_id is not None:
        doubled = (values[starts] == tokenizer.bos_id) & (values[starts + 1] == tokenizer.bos_id)
        faults[Count.DOUBLED_BOS] = doubled & (ids.lengths > 1)
    return faults


def _run_numbers(loader: Loader) -> dict[str, Any]:
    """Measure a planned run. Each source's `shares` are those between each two steps of `borders`."""
    stream, current, _ = place = cursor_of(loader).place
    first, last = current.sizes.spans[0].step, len(current)
    borders = sorted({first + (last - first) * part // _INTERVALS for part in range(_INTERVALS + 1)})
    middles = [(current.start_of(start) + current.start_of(stop)) // 2 for start, stop in pairwise(borders)]
    shares, usage = [stream.history.schedule.shares_at(row) for row in middles], loader.report()
    sources = {
        name: {"shares": [at_row[number] for at_row in shares], **usage[name]}
        for name, number in zip(usage, stream.history.numbers(usage), strict=True)
    }
    warnings: dict[str, dict[str, Any]] = {
        name: {"passes": source["passes"], "text": _describe_repeats(name, source["passes"])}
        for name, source in usage.items()
        if source["passes"] > _MANY_PASSES
    }
    if unreached := describe_unreached_stages(place):
        warnings["unreached stages"] = {"text": unreached}
    return {
        "fingerprint": loader.data.fingerprint,
        "steps": last,
        "batch_sizes": {str(span.step): span.size for span in current.sizes.spans},
        "borders": borders,
        "sources": sources,
        "warnings": warnings,
    }


def _bands_of(numbers: dict[str, Any]) -> dict[str, str]:
    """Draw each source's polygon in a stacked chart within the unit square, as SVG's `points`."""
    borders = np.array(numbers["borders"], float)
    borders = (borders - borders[0]) / max(borders[-1] - borders[0], 1)
    places = [place for stretch in pairwise(borders) for place in stretch]
    bands, bottom = {}, np.zeros(len(places))
    for name, source in numbers["sources"].items():
        top = bottom + np.repeat(source["shares"], 2)
        outline = [*zip(places, top, strict=True), *reversed([*zip(places, bottom, strict=True)])]
        bands[name], bottom = " ".join(f"{x:.4f},{y:.4f}" for x, y in outline), top
    return bands


def _describe_repeats(name: str, passes: float) -> str:
    what, fix = (f"the source {brief(name)}", "Lower its weight") if name else ("its data", "Run fewer steps")
    return f"The run goes through {what} {passes:,.1f} times, so a model may learn it by heart. {fix}, or add data."


def _thumbnail(encoded: bytes) -> str:
    """A small picture as a `data:` URL, so that the page stays one file."""
    image = decode_image(encoded)
    image.thumbnail(_THUMBNAIL)
    image.save(file := io.BytesIO(), "JPEG")
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


def _render_page(name: str, facts: dict[str, Any]) -> str:
    """Fill a template. Whatever comes from the user's data is escaped."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "pages"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters |= {
        "basename": lambda path: Path(path).name,  # Pages get passed around; folders are private.
        "thumbnail": _thumbnail,
        "number": lambda value: "–" if value is None else f"{value:,.0f}",
        "percent": lambda value: "–" if value is None else f"{value:.1%}",
    }
    return environment.get_template(name).render(facts, most_segments=_SAMPLE_SEGMENTS, most_groups=_MOST_GROUPS)
