"""Running a job: reuse the finished store, or do the parts that have no receipt yet and publish."""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import msgspec

from batchwright._engine.core.contents import Contents
from batchwright._engine.core.errors import BatchwrightError, StoreError, warn
from batchwright._engine.preparation.assembly import assemble
from batchwright._engine.preparation.field_types import FieldTypes
from batchwright._engine.preparation.fixes import FIXES, doubts
from batchwright._engine.preparation.inputs import Part
from batchwright._engine.preparation.output import Job, Output, save_job
from batchwright._engine.preparation.pool import Advance, Results
from batchwright._engine.preparation.reporting import Reporter
from batchwright._engine.preparation.reuse import Request
from batchwright._engine.preparation.task import Receipt, Task
from batchwright._engine.store.folder import FolderDocuments
from batchwright._engine.text.checking import EngineMismatchError
from batchwright._engine.text.witness import check_specimens

Executor = Callable[[Task, Iterator[Part], Advance], Results]


@dataclass(frozen=True)
class Preparation:
    request: Request
    output: Output
    executor: Executor
    reporter: Reporter

    def run(self) -> FolderDocuments:
        began, request = time.monotonic(), self.request
        outcome = "reused as it was"
        kept = "" if request.inputs.identity is None else "; finished parts are kept"
        try:
            store = self.output.reusable(request)
            if store is None or self.output.needs_tidying(store.manifest):
                with self.output.locked(lambda: self.reporter.say(f"Waiting for another job on {self.output.path}")):
                    # The job that held the lock may have made this very store.
                    if (store := self.output.reusable(request)) is not None:
                        if self.output.needs_tidying(store.manifest):
                            self.output.tidy(store.manifest)
                    else:
                        resumed = self._build()
                        store = FolderDocuments(self.output.path)
                        outcome = f"made in {time.monotonic() - began:.1f} s"
                        outcome += f", with {resumed:,} parts from an earlier run" if resumed else ""
        except KeyboardInterrupt:
            self.reporter.say(f"Interrupted. Run the same command again{kept}.")
            raise
        except OSError as error:
            elsewhere = isinstance(error.filename, str) and not Path(error.filename).is_relative_to(self.output.path)
            failed = f"use {error.filename}" if elsewhere else f"write to {self.output.path}"
            raise StoreError(
                f"Cannot {failed}: {error.strerror or error}. Put that right and run the same command again{kept}."
            ) from error
        for doubt in doubts(store.manifest, request):
            warn(f"The store at {store.path} is reused, though {doubt}. Use overwrite to make it again.")
        self.reporter.summarise(store, outcome)
        return store

    def _build(self) -> int:
        """Return how many parts an earlier run had finished."""
        described = self.request.describe() | {"fixes": len(FIXES)}
        folder, job = self.output.begin(self.request.settings)
        try:
            try:
                task, done, contents, resumed = self._run_parts(folder, job)
            except EngineMismatchError as mismatch:
                job = msgspec.structs.replace(job, reference_only=True)
                save_job(folder, job)
                if not self.request.inputs.can_repeat:
                    raise BatchwrightError(
                        f"{mismatch}, and a generator cannot be read twice. Run again with engine='tokenizers'."
                    ) from None
                warn(f"{mismatch}. The job is redone with tokenizers, the slower reference.")
                task, done, contents, resumed = self._run_parts(folder, job)
            manifest = assemble(task, done, contents, described)
        except BaseException:
            if self.request.inputs.identity is None:
                shutil.rmtree(folder, ignore_errors=True)  # No later run could trust these parts.
            raise
        self.output.publish(manifest)
        return resumed

    def _run_parts(self, folder: Path, job: Job) -> tuple[Task, list[tuple[Part, Receipt]], Contents, int]:
        request = self.request
        settings = (request.schema, request.tokenizer, request.special_tokens, request.read_options, request.on_error)
        task = Task(folder, *settings, job.started, job.reference_only or request.reference_only)
        order: list[Part] = []
        positions: dict[str, int] = {}
        receipts: dict[str, Receipt] = {}
        types = FieldTypes(request.schema.contents)

        def accept(part: Part, receipt: Receipt, advance: Advance) -> None:
            if request.tokenizer and request.tokenizer.loaded is not None:
                check_specimens(request.tokenizer.loaded, receipt.specimens, receipt.engine)
            position = positions[part.key]
            types.add(receipt.fields, position, partial(order[position].place, options=request.read_options))
            receipts[part.key] = msgspec.structs.replace(receipt, specimens=[], fields=[])
            advance(part, part.size)

        def unfinished(advance: Advance) -> Iterator[Part]:
            for part in self.request.inputs.parts(request.schema.columns.wanted()):
                positions[part.key] = len(order)
                order.append(replace(part, records=()))
                if self.request.inputs.identity is not None and (receipt := task.finished(part)):
                    accept(part, receipt, advance)
                else:
                    yield part

        fresh = 0
        with (
            self.reporter.progress(self.request.inputs.total_bytes) as advance,
            closing(self.executor(task, unfinished(advance), advance)) as results,
        ):
            for part, receipt in results:
                accept(part, receipt, advance)
                fresh += 1
        return task, [(part, receipts[part.key]) for part in order], types.contents(), len(order) - fresh
