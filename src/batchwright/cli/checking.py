"""`batchwright stats` and `batchwright verify`."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from batchwright._engine.core.errors import counted, printable
from batchwright.cli.options import StorageOptions, StoreArgument, open_store


def stats(
    path: StoreArgument,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    skipped: Annotated[bool, typer.Option("--skipped", help="List every skipped record instead.")] = False,
    storage_options: StorageOptions = None,
) -> None:
    """Count a store's documents and tokens, and all that was skipped or repaired."""
    store = open_store(path, storage_options)
    if skipped:
        for bad in store.skipped():
            print(json.dumps(asdict(bad)) if as_json else printable(f"{bad.file}:{bad.record}: {bad.reason}", keep=""))
        return
    facts = {**store.stats, "tokenizer": store.tokenizer and store.tokenizer.name, "fingerprint": store.fingerprint}
    if as_json:
        print(json.dumps(facts, indent=2))
        return
    width = max(map(len, facts))
    for name, value in facts.items():
        if name != "skipped" and value is not None:
            shown = f"{value:,}" if isinstance(value, int) else printable(str(value), keep="")
            print(f"{printable(name.replace('_', ' ')):<{width}}  {shown}")
    for bad in facts.get("skipped") or ():
        print(printable("skipped {file}:{record}: {reason}".format(**bad), keep=""))


def verify(path: StoreArgument, storage_options: StorageOptions = None) -> None:
    """Read a whole store, and check it against its hashes."""
    store = open_store(path, storage_options)
    store.verify()
    print(f"OK: {counted(len(store), 'document')}, fingerprint {store.fingerprint}")
