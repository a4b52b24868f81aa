"""Running a job: reuse the finished store, or do the parts that have no receipt yet and publish."""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from batchwright._engine.core.errors import BatchwrightError, StoreError, warn
from batchwright._engine.preparation.assembly import assemble
from batchwright._engine.preparation.inputs import Inputs, Part
from batchwright._engine.preparation.output import Job, Output, save_job
from batchwright._engine.preparation.pool import Advance, Results
from batchwright._engine.preparation.reporting import Reporter
from batchwright._engine.preparation.schemas.base import Schema
from batchwright._engine.preparation.task import OnError, Receipt, Task
from batchwright._engine.readers.model import ReadOptions
from batchwright._engine.store.folder import FolderStore
from batchwright._engine.text.encoder import SpecialTokens
from batchwright._engine.text.engines import EngineMismatchError
from batchwright._engine.text.spec import TokenizerSpec

Executor = Callable[[Task, Iterator[Part], Advance], Results]

# Raise this when a fix changes the documents that the same input gives, so that older output is not reused.
_RULES_VERSION = 1


@dataclass(frozen=True)
class Preparation:
    inputs: Inputs
    output: Output
    schema: Schema
    tokenizer: TokenizerSpec | None
    special_tokens: SpecialTokens
    read_options: ReadOptions
    on_error: OnError
    reference_only: bool
    executor: Executor
    reporter: Reporter

    def run(self) -> FolderStore:
        began, identity = time.monotonic(), self._identity()
        outcome = "reused as it was"
        kept = "" if self.inputs.identity is None else "; finished parts are kept"
        try:
            store = self.output.reusable(identity)
            if store is None or self.output.needs_tidying(store.manifest):
                with self.output.locked(lambda: self.reporter.say(f"Waiting for another job on {self.output.path}")):
                    # The job that held the lock may have made this very store.
                    if (store := self.output.reusable(identity)) is not None:
                        if self.output.needs_tidying(store.manifest):
                            self.output.tidy(store.manifest)
                    else:
                        resumed = self._build(identity)
                        store = FolderStore(self.output.path)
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
        self.reporter.summarise(store, outcome)
        return store

    def _identity(self) -> dict[str, Any]:
        settings = {
            "release of Batchwright": _RULES_VERSION,
            "schema": self.schema.describe(),
            "tokenizer": self.tokenizer and self.tokenizer.identity,
            "special_tokens": self.special_tokens,
            **self.read_options.describe(),
        }
        job = {"inputs": self.inputs.identity, "changes": self.inputs.changes(), "on_error": self.on_error}
        # As it reads back from the manifest, where tuples are lists.
        identity: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(job | {"settings": settings}))
        return identity

    def _build(self, identity: dict[str, Any]) -> int:
        """Return how many parts an earlier run had finished."""
        folder, job = self.output.begin(identity["settings"])
        try:
            try:
                task, done, resumed = self._run_parts(folder, job)
            except EngineMismatchError as mismatch:
                job = msgspec.structs.replace(job, reference_only=True)
                save_job(folder, job)
                if not self.inputs.can_repeat:
                    raise BatchwrightError(
                        f"{mismatch}, and a generator cannot be read twice. Run again with engine='tokenizers'."
                    ) from None
                warn(f"{mismatch}. The job is redone with tokenizers, the slower reference.")
                task, done, resumed = self._run_parts(folder, job)
            manifest = assemble(task, done, identity)
        except BaseException:
            if self.inputs.identity is None:
                shutil.rmtree(folder, ignore_errors=True)  # No later run could trust these parts.
            raise
        self.output.publish(manifest)
        return resumed

    def _run_parts(self, folder: Path, job: Job) -> tuple[Task, list[tuple[Part, Receipt]], int]:
        settings = (self.schema, self.tokenizer, self.special_tokens, self.read_options, self.on_error)
        task = Task(folder, *settings, job.started, job.reference_only or self.reference_only)
        order: list[Part] = []
        receipts: dict[str, Receipt] = {}

        def unfinished(advance: Advance) -> Iterator[Part]:
            for part in self.inputs.parts(self.schema.wanted()):
                order.append(replace(part, records=()))
                if self.inputs.identity is not None and (receipt := task.finished(part)):
                    receipts[part.key] = receipt
                    advance(part, part.size)
                else:
                    yield part

        fresh = 0
        with (
            self.reporter.progress(self.inputs.total_bytes) as advance,
            closing(self.executor(task, unfinished(advance), advance)) as results,
        ):
            for part, receipt in results:
                receipts[part.key] = receipt
                advance(part, part.size)
                fresh += 1
        return task, [(part, receipts[part.key]) for part in order], len(order) - fresh
