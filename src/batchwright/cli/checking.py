"""`batchwright stats` and `batchwright verify`."""

import json
import re
from collections import Counter
from dataclasses import asdict
from typing import Annotated, Any

import typer

from batchwright._engine.audit.statistics import length_statistics
from batchwright._engine.core.errors import counted, printable
from batchwright._engine.core.urls import without_secrets
from batchwright._engine.store.store import Store, documents_of
from batchwright.cli.options import StorageOptions, StoreArgument, Stream, open_store

# Reasons that differ only in their numbers and quoted values are one reason.
_PARTICULARS = re.compile(r"""\d+|(?<!\w)'[^']*'|"[^"]*\"""")
_REASONS_SHOWN = 10


def stats(
    path: Annotated[list[str], typer.Argument(metavar="STORE...", help="Folders or URLs of stores, or token files.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON: a list, for several stores.")] = False,
    skipped: Annotated[bool, typer.Option("--skipped", help="List every skipped record instead.")] = False,
    storage_options: StorageOptions = None,
    stream: Stream = False,
) -> None:
    """Count the documents and tokens of stores, and all that was skipped or repaired."""
    stores = [open_store(own, storage_options, stream) for own in path]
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
    lines += ["skipped {count:,}, such as {file}:{record}: {reason}".format(**own) for own in reasons[:_REASONS_SHOWN]]
    if len(reasons) > _REASONS_SHOWN:
        lines.append(f"and {counted(len(reasons) - _REASONS_SHOWN, 'other reason')}; --skipped lists all")
    return lines


def verify(path: StoreArgument, storage_options: StorageOptions = None) -> None:
    """Read a whole store, and check it against its hashes."""
    store = open_store(path, storage_options)
    store.verify()
    print(f"OK: {counted(len(store), 'document')}, fingerprint {store.fingerprint}")
