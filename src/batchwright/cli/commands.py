"""The commands that take a run's config or a store."""

import json
import os
import random
import re
import sys
import warnings
from collections import Counter
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import batchwright
from batchwright._engine.core.errors import (
    ArgumentError,
    BatchwrightWarning,
    brief,
    counted,
    printable,
    warn,
    without_secrets,
)
from batchwright._engine.export import ExportFormat
from batchwright._engine.inspect.report import length_statistics
from batchwright._engine.inspect.show import Decoder, in_one_line
from batchwright._engine.order.mixture import datasets_of
from batchwright._engine.rows.dataset import Keep, OverflowChoice
from batchwright._engine.store.directory import directory_at
from batchwright._engine.store.search import Hit, find_overlap, hit_at
from batchwright._engine.store.store import Store, documents_of
from batchwright.cli.options import parse_storage_options

StoreArgument = Annotated[str, Argument(metavar="STORE", help="The folder or URL of a store, or a Megatron pair.")]
StorageOptions = Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="For fsspec; repeatable.")]
Stream = Annotated[bool, Option("--stream", help="Read a store at a URL in ranges, without downloading it.")]
Config = Annotated[Path, Argument(help="The run's YAML file.")]
JsonLines = Annotated[bool, Option("--json", help="Print a line of JSON for each.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what an earlier run wrote there.")]

# One process stands for all ranks, and looks at batches that no model gets.
_WHOLE_RUN: dict[str, Any] = {"rank": 0, "world_size": 1, "format": "numpy", "device": None, "model": None}
# Reasons that differ only in their numbers and quoted values are one reason.
_PARTICULARS = re.compile(r"""\d+|(?<!\w)'[^']*'|"[^"]*\"""")
_REASONS_SHOWN = 10
_MARGIN_TOKENS = 12


def plan(
    config: Config,
    out: Annotated[Path | None, Option("--out", "-o", help="The report. By default it lies beside the config.")] = None,
) -> None:
    """Prepare a run's sources, print each one's tokens, share and passes, and write the run's report."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The run ends after", BatchwrightWarning)  # The report names it below.
        loader = batchwright.from_config(config, **_WHOLE_RUN)
    out = out or config.with_suffix(".html")
    numbers = batchwright.report(loader, out=out)
    sources = numbers["sources"]
    lines = [("source", "tokens", "share", "passes")]
    for name, source in sources.items():
        tokens = f"{'' if source['tokens_are_exact'] else '~'}{source['tokens']:,}"
        lines.append(
            (printable(name, keep="") or "(all)", tokens, f"{source['token_share']:.1%}", f"{source['passes']:.2f}")
        )
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for name, *figures in lines:
        print(name.ljust(widths[0]), *map(str.rjust, figures, widths[1:]), sep="  ")
    print(f"{len(loader):,} steps, {sum(source['rows'] for source in sources.values()):,} rows. The report is {out}.")
    if repeated := [brief(name or "the data") for name, source in sources.items() if source["passes"] > 1]:
        print(f"The run repeats {', '.join(repeated)}.")
    for warning in numbers["warnings"].values():
        warn(warning["text"])


def explain(
    config: Config,
    step: Annotated[int, Option(help="The step, counted from 0.")],
    state: Annotated[
        Path | None, Option(help="A loader's state as JSON, or a Trainer's checkpoint, saved after that step.")
    ] = None,
    epoch: Annotated[int | None, Option(help="For a run without steps. The default is the state's, or 0.")] = None,
    text: Annotated[bool, Option(help="Also print the rows as text.")] = False,
) -> None:
    """List the documents of one step, on all ranks, with their files, records and metadata."""
    saved = _read_state(state) if state else None
    seed = {"seed": saved["seed"]} if saved and "seed" in saved else {}  # A Trainer may have chosen it.
    loader = batchwright.from_config(config, **_WHOLE_RUN, **seed, micro_batch_size=None)
    if saved is not None:
        loader.load_state_dict(saved)
    if epoch is not None:
        loader.set_epoch(epoch)
    stores = {name: dataset.store for name, dataset in datasets_of(loader.data).items()}
    for segment in loader.explain(step):
        document = stores[segment["source"]][segment["document"] : segment["document"] + 1]
        fields = [field.name for field in documents_of(document).features.metadata]
        metadata = {name: document.metadata(name).tolist()[0] for name in fields}
        parts = [f"row {segment['row']}", segment["source"], f"{segment['file']}, record {segment['record']}"]
        parts += f"{segment['tokens']:,} tokens", json.dumps(metadata, ensure_ascii=False) if metadata else ""
        print(printable("  ".join(filter(None, parts)), keep=""))
    if text:
        batchwright.show(loader, step)


def _read_state(path: Path) -> dict[str, Any]:
    try:
        if path.is_dir():
            callbacks = json.loads((path / "trainer_state.json").read_bytes())["stateful_callbacks"]
            return dict(callbacks["BatchwrightLoaderState"]["args"]["loader"])
        return dict(json.loads(path.read_bytes()))
    except (ValueError, KeyError, TypeError):
        raise ArgumentError(
            f"{path} holds no loader's state. Give a file with json.dumps(loader.state_dict()), or the checkpoint "
            "folder of a Trainer whose loader had steps."
        ) from None


def stats(
    path: Annotated[list[str], Argument(metavar="STORE...", help="Folders or URLs of stores, or token files.")],
    as_json: Annotated[bool, Option("--json", help="Print JSON: a list, for several stores.")] = False,
    skipped: Annotated[bool, Option("--skipped", help="List every skipped record instead.")] = False,
    storage_options: StorageOptions = None,
    stream: Stream = False,
) -> None:
    """Count the documents and tokens of stores, and all that was skipped or repaired."""
    stores = [_open(name, storage_options, stream) for name in path]
    if skipped:
        for bad in (bad for store in stores for bad in store.skipped()):
            print(json.dumps(asdict(bad)) if as_json else printable(f"{bad.file}:{bad.record}: {bad.reason}", keep=""))
        return
    all_facts = [_facts(store) for store in stores]
    if len(stores) > 1:
        all_facts = [{"store": without_secrets(name), **facts} for name, facts in zip(path, all_facts, strict=True)]
    if as_json:
        print(json.dumps(all_facts if len(stores) > 1 else all_facts[0], indent=2))
        return
    if len(stores) > 1:
        totals = {name: sum(facts[name] for facts in all_facts) for name in ("documents", "tokens")}
        all_facts.append({"store": f"all {len(stores)}", **totals})
    print("\n\n".join("\n".join(printable(line, keep="") for line in _lines(facts)) for facts in all_facts))


def _facts(store: Store) -> dict[str, Any]:
    lengths = length_statistics(documents_of(store))
    del lengths["histogram"]
    return {
        **store.stats,
        "lengths": lengths,
        "skip_reasons": _skip_reasons(store),
        "tokenizer": store.tokenizer and store.tokenizer.name,
        "fingerprint": store.fingerprint,
    }


def _skip_reasons(store: Store) -> list[dict[str, Any]]:
    """The first record of each kind of reason, with the count of that kind. The commonest come first."""
    counts: Counter[str] = Counter()
    firsts: dict[str, dict[str, Any]] = {}
    for bad in store.skipped():
        kind = _PARTICULARS.sub("", bad.reason)
        counts[kind] += 1
        firsts.setdefault(kind, asdict(bad))
    return [{"count": count, **firsts[kind]} for kind, count in counts.most_common()]


def _lines(facts: dict[str, Any]) -> list[str]:
    listed = {name: value for name, value in facts.items() if name not in ("skipped", "skip_reasons")}
    if "lengths" in listed:
        listed["lengths"] = ", ".join(f"{name} {value:,.0f}" for name, value in listed["lengths"].items())
    width = max(map(len, listed))
    lines = [
        f"{name.replace('_', ' '):<{width}}  {format(value, ',') if isinstance(value, int) else value}"
        for name, value in listed.items()
        if value is not None
    ]
    reasons = facts.get("skip_reasons", [])
    lines += ["skipped {count:,}, such as {file}:{record}: {reason}".format(**bad) for bad in reasons[:_REASONS_SHOWN]]
    if len(reasons) > _REASONS_SHOWN:
        lines.append(f"and {counted(len(reasons) - _REASONS_SHOWN, 'other reason')}; --skipped lists all")
    return lines


def verify(path: StoreArgument, storage_options: StorageOptions = None) -> None:
    """Read a whole store, and check it against its hashes."""
    store = _open(path, storage_options)
    store.verify()
    print(f"OK: {counted(len(store), 'document')}, fingerprint {store.fingerprint}")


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
    store = _open(path, storage_options, stream)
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
        _open(path, storage_options), length, page, batch_size=batch_size, samples=samples, by=by or ()
    )
    if as_json:
        print(json.dumps(numbers, indent=2))
    if page:
        print(f"Wrote {printable(str(page))}", file=sys.stderr if as_json else sys.stdout)


def split(
    path: StoreArgument,
    train: Annotated[str, Argument(metavar="TRAIN", help="A folder or a URL for the documents to train on.")],
    validation: Annotated[str, Argument(metavar="HELD_OUT", help="Another, for those that are held out.")],
    held_out: Annotated[str, Option(metavar="SHARE|COUNT", help="As in 0.01, or 1000.")] = "0.01",
    seed: Annotated[int, Option(help="Another seed gives another split.")] = 0,
    by: Annotated[str | None, Option(help="A metadata field whose equal values stay together, or 'document'.")] = None,
    overwrite: Overwrite = False,
    storage_options: StorageOptions = None,
) -> None:
    """Write a store's documents as two stores, one to train on and one that is held out."""
    options = parse_storage_options(storage_options)
    places = [str(directory_at("path", given, options)) for given in (path, train, validation)]
    if len(set(map(os.path.realpath, places))) < len(places):
        raise ArgumentError(f"STORE, TRAIN and HELD_OUT are {', '.join(places)}; give three different places.")
    sides = _open(path, storage_options).split(_share_or_count(held_out), seed=seed, by=by)
    for side, destination, place in zip(sides, (train, validation), places[1:], strict=True):
        batchwright.copy(side, destination, storage_options=options, overwrite=overwrite)
        _say(f"Wrote {counted(len(side), 'document')} and {counted(side.stats['tokens'], 'token')} to {place}")


def find(
    path: StoreArgument,
    text: Annotated[str, Argument(metavar="TEXT", help="What to find.")],
    ids: Annotated[bool, Option("--ids", help="TEXT is token ids, as in '464 2068'.")] = False,
    limit: Annotated[int, Option(min=0, help="The most hits to print; 0 prints all.")] = 100,
    as_json: JsonLines = False,
    storage_options: StorageOptions = None,
) -> None:
    """Print where a text occurs, with each document's file and record."""
    store = _open(path, storage_options)
    hits = store.find(_ids(text) if ids else text, limit=limit + 1 if limit else None)
    shown, decoder = hits[: limit or None], Decoder(store)
    for hit in shown:
        _say(json.dumps(_as_json(hit)) if as_json else _described(hit, decoder))
    more = "; there are more, which --limit 0 prints" if len(hits) > len(shown) else ""
    print(f"{counted(len(shown), 'hit')}{more}", file=sys.stderr if as_json else sys.stdout)


def overlap(
    path: StoreArgument,
    other: Annotated[str, Argument(metavar="BENCHMARK", help="Another store, with the same tokenizer.")],
    n: Annotated[int, Option("--n", "-n", min=1, help="How many consecutive tokens make a match.")] = 13,
    limit: Annotated[int | None, Option(min=0, help="The most to print: 20, or all with --json. 0 prints all.")] = None,
    as_json: JsonLines = False,
    storage_options: StorageOptions = None,
) -> None:
    """Print the documents that share text with a benchmark, which decontaminate would leave out."""
    store, benchmark = _open(path, storage_options), _open(other, storage_options)
    found = find_overlap(documents_of(store), documents_of(benchmark), n)
    tracks, decoder = documents_of(store).features.tracks, Decoder(store)
    limit = (0 if as_json else 20) if limit is None else limit
    places = found.documents, found.tracks, found.offsets, found.lengths, found.others
    matches = zip(*(column.tolist() for column in places), strict=True)
    for document, track, offset, length, other_document in islice(matches, limit or None):
        source = benchmark.origin(other_document)
        hit = hit_at(documents_of(store), document, tracks[track].name, offset, length)
        if as_json:
            _say(json.dumps(_as_json(hit) | {"benchmark": {"document": other_document, **asdict(source)}}))
        else:
            _say(_described(hit, decoder, f", also in {source.file}:{source.record}"))
    count = len(found.documents)
    more = f"; the first {limit:,} are shown, and --limit 0 prints all" if 0 < limit < count else ""
    summary = f"Documents that share {counted(n, 'token')} with the benchmark: {count:,} of {len(store):,}{more}"
    print(summary, file=sys.stderr if as_json else sys.stdout)


def _as_json(hit: Hit) -> dict[str, object]:
    return {name: value for name, value in asdict(hit).items() if name != "stored"}


def _described(hit: Hit, decoder: Decoder, note: str = "") -> str:
    document = f"document {hit.document} {hit.track}".rstrip()
    title = printable(f"{hit.file}:{hit.record}: {document}, token {hit.offset}{note}", keep="")
    excerpt = in_one_line(decoder.excerpt(hit.document, hit.track, hit.offset, hit.length, _MARGIN_TOKENS))
    return f"{title}\n│ {excerpt}"


def _share_or_count(text: str) -> float:
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        raise ArgumentError(f"--held-out is {brief(text)}; give a share such as 0.01, or a count.") from None


def _ids(text: str) -> list[int]:
    try:
        return [int(word) for word in text.strip("[]").replace(",", " ").split()]
    except ValueError:
        raise ArgumentError(f"With --ids, TEXT is {brief(text)}; give whole numbers, as in '464 2068'.") from None


def export(
    path: StoreArgument,
    out: Annotated[
        str, Argument(metavar="OUT", help="The prefix of the .bin and .idx, the Parquet file, or the folder.")
    ],
    format: Annotated[ExportFormat | None, Option(help="By default megatron, unless OUT ends in .parquet.")] = None,
    length: Annotated[int | None, Option(help="For datasets: pack the documents into rows of this length.")] = None,
    overflow: Annotated[OverflowChoice | None, Option(help="For a document longer than a row.")] = None,
    overwrite: Overwrite = False,
    storage_options: StorageOptions = None,
) -> None:
    """Write a store as a Megatron .bin/.idx pair, as Parquet, or as a folder for the datasets library."""
    if overflow and length is None:
        raise ArgumentError(f"--overflow is {overflow}, but there are no rows; give --length too.")
    store = _open(path, storage_options)
    format = format or ("parquet" if out.lower().endswith(".parquet") else "megatron")
    data = store if length is None else batchwright.pack(store, length, overflow=overflow)
    files = batchwright.export(data, out, format=format, overwrite=overwrite)
    _say(f"Wrote {counted(len(data), 'document' if length is None else 'row')} to {' and '.join(map(str, files))}")


def copy(
    path: StoreArgument,
    destination: Annotated[str, Argument(metavar="DESTINATION", help="A folder or a URL.")],
    overwrite: Overwrite = False,
    storage_options: StorageOptions = None,
) -> None:
    """Copy a store to a folder or a URL. The same command resumes a copy that was cut short."""
    options = parse_storage_options(storage_options)
    store = batchwright.open(path, storage_options=options)
    batchwright.copy(store, destination, storage_options=options, overwrite=overwrite)
    _say(f"Copied {counted(len(store), 'document')} to {directory_at('destination', destination, options)}")


def _open(path: str, storage_options: list[str] | None, stream: bool = False) -> Store:
    return batchwright.open(path, storage_options=parse_storage_options(storage_options), stream=stream)


def _say(text: str) -> None:
    """Print text, with escapes for the characters that the terminal cannot show."""
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding))
