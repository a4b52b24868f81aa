"""What a job tells its user: progress, warnings and a summary. All of it goes to standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from batchwright._engine.core.counters import AS_ASKED, Count
from batchwright._engine.core.documents import Documents
from batchwright._engine.core.errors import brief, counted, printable, warn
from batchwright._engine.core.features import LABEL
from batchwright._engine.core.progress import is_watched
from batchwright._engine.prepare.inputs import Part


class Reporter:
    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet

    def say(self, message: str) -> None:
        if not self._quiet:
            print(printable(message), file=sys.stderr, flush=True)

    @contextmanager
    def progress(self, total_bytes: int | None) -> Iterator[Callable[[Part, int], None]]:
        """Yield a function that is told how many bytes of a part are done."""
        if self._quiet or not is_watched():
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

    def summarise(self, place: str, store: Documents, outcome: str) -> None:
        summary = store.summary
        columns = ", ".join(f"{role}={column}" for role, column in summary.columns.items())
        tokenizer = f"; tokenizer {store.tokenizer.name}" if store.tokenizer and summary.engine else ""
        if tokenizer and summary.engine != "bytes":
            tokenizer += f" on {summary.engine}"
        if batches := summary.counts.get(Count.FALLBACK_BATCHES):
            tokenizer += f", and on tokenizers for {batches:,} of the batches"
        targets = "" if summary.supervised_tokens is None else f", {summary.supervised_tokens:,} supervised"
        self.say(f"{place}: {counted(len(store), 'document')}, {counted(summary.tokens, 'token')}{targets}")
        self.say(f"  {outcome}; schema {summary.schema} ({columns}){tokenizer}")
        for field in (field for field in store.features.values if field.name == LABEL):
            kind = {"int": "class numbers", "float": "scores", "missing": "none"}.get(str(field.kind), "classes")
            listed = f"{len(field.names):,} classes, {brief(list(field.names), 400)}" if field.names else kind
            unlabelled = summary.counts.get(Count.UNLABELLED_RECORDS)
            self.say(f"  labels: {listed}" + (f"; {counted(unlabelled, 'record')} without one" if unlabelled else ""))
        if filtered := summary.counts.get(Count.FILTERED_RECORDS):
            self.say(f"  the transform left out {counted(filtered, 'record')}")
        if ignored := summary.ignored_in_words():
            self.say(f"  not used: {ignored}")
        for first in summary.skipped[:1]:
            warn(
                f"Skipped {counted(summary.counts[Count.SKIPPED_RECORDS], 'bad record')}, the first at {first.file}:"
                f"{first.record}: {first.reason}. `batchwright stats --skipped` and store.skipped() list all."
            )
        for counter, meaning in summary.warnings().items():
            if counter in AS_ASKED:
                self.say(f"  {summary.counts[counter]:,} {meaning}")
            elif counter is not Count.SKIPPED_RECORDS:
                warn(f"{summary.counts[counter]:,} {meaning}")
