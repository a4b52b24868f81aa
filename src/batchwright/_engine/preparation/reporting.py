"""What a job tells its user: progress, warnings and a summary. All of it goes to standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from batchwright._engine.core.errors import counted, printable, warn
from batchwright._engine.core.notices import notices
from batchwright._engine.preparation.inputs import Part
from batchwright._engine.store.folder import FolderStore


class Reporter:
    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet

    def say(self, message: str) -> None:
        if not self._quiet:
            print(printable(message), file=sys.stderr, flush=True)

    @contextmanager
    def progress(self, total_bytes: int | None) -> Iterator[Callable[[Part, int], None]]:
        """Yield a function that is told how many bytes of a part are done."""
        if self._quiet or not (sys.stderr.isatty() or "ipykernel" in sys.modules):
            yield lambda part, done: None
            return
        from rich import progress
        from rich.console import Console

        columns = (progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn())
        display = progress.Progress(
            "Preparing", *columns, progress.TimeRemainingColumn(), console=Console(stderr=True), transient=True
        )
        with display:
            bar = display.add_task("", total=total_bytes)
            counted_so_far: dict[str, int] = {}

            def advance(part: Part, done: int) -> None:
                display.advance(bar, done - counted_so_far.get(part.key, 0))
                counted_so_far[part.key] = done

            yield advance

    def summarise(self, store: FolderStore, outcome: str) -> None:
        stats = store.stats
        columns = ", ".join(f"{role}={column}" for role, column in stats["columns"].items())
        tokenizer = f"; tokenizer {store.tokenizer.name}" if store.tokenizer and stats["engine"] else ""
        if tokenizer and stats["engine"] != "bytes":
            tokenizer += f" on {stats['engine']}"
        if batches := stats.get("fallback_batches"):
            tokenizer += f", and on tokenizers for {batches:,} of the batches"
        targets = f", {stats['supervised_tokens']:,} supervised" if "supervised_tokens" in stats else ""
        self.say(f"{store.path}: {counted(len(store), 'document')}, {counted(stats['tokens'], 'token')}{targets}")
        self.say(f"  {outcome}; schema {stats['schema']} ({columns}){tokenizer}")
        if stats["skipped_records"]:
            first = stats["skipped"][0]
            warn(
                f"Skipped {counted(stats['skipped_records'], 'bad record')}, the first at {first['file']}:"
                f"{first['record']}: {first['reason']}. `batchwright stats --skipped` and store.skipped() list all."
            )
        for name, meaning in notices(stats).items():
            if name != "skipped_records":
                warn(f"{stats[name]:,} {meaning}")
