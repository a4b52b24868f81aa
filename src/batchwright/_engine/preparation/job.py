"""Running a job: reuse the finished store, or do the parts that have no receipt yet and publish."""

import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from batchwright._engine.core.errors import BatchwrightError, StoreError, brief, counted, warn
from batchwright._engine.io.store_names import MANIFEST
from batchwright._engine.preparation.assembly import assemble
from batchwright._engine.preparation.build import Build
from batchwright._engine.preparation.execution import Execution, Executor
from batchwright._engine.preparation.existing import Existing, Policy
from batchwright._engine.preparation.fixes import FIXES, doubts
from batchwright._engine.preparation.metadata import UnknownFieldError
from batchwright._engine.preparation.reporting import Reporter
from batchwright._engine.preparation.task import Task
from batchwright._engine.preparation.update import Inheritance
from batchwright._engine.store.base import StoredDocuments
from batchwright._engine.store.manifest import Manifest
from batchwright._engine.text.checking import EngineMismatchError

_REUSED = "reused as it was"
_REUSED_LATE = "reused, as another job has just made it"


@dataclass(frozen=True)
class Preparation:
    policy: Policy
    executor: Executor
    reporter: Reporter

    def run(self) -> StoredDocuments:
        request, output = self.policy.request, self.policy.output
        kept = "; finished parts are kept" if request.is_repeatable else ""
        try:
            outcome = self._bring_about()
            store = output.open()
        except KeyboardInterrupt:
            self.reporter.say(f"Interrupted. Run the same command again{kept}.")
            raise
        except OSError as error:
            elsewhere = isinstance(error.filename, str) and not Path(error.filename).is_relative_to(str(output))
            failed = f"use {error.filename}" if elsewhere else f"write to {output}"
            raise StoreError(
                f"Cannot {failed}: {error.strerror or error}. Put that right and run the same command again{kept}."
            ) from error
        self.reporter.summarise(str(output), store, outcome)
        return store

    def _bring_about(self) -> str:
        """Return what was done, in words."""
        policy, output = self.policy, self.policy.output
        manifest = (existing := policy.examine()).manifest
        if not (manifest and existing.is_current) or output.needs_tidying(manifest):
            with output.locked(lambda: self.reporter.say(f"Waiting for another job on {output}")):
                # The job that held the lock may have made this very store.
                found = output.root.read(MANIFEST)
                manifest = (existing := policy.examine()).manifest
                if not (manifest and existing.is_current):
                    return self._make(existing, found)
                if output.needs_tidying(manifest):
                    output.tidy(manifest)
        for doubt in doubts(manifest, policy.request):
            warn(f"The store at {output} is reused, though {doubt}. Use overwrite to make it again.")
        return _REUSED

    def _make(self, existing: Existing, found: bytes | None) -> str:
        """`found` is the manifest that `existing` was told from. Where there is no lock, a job may replace it."""
        policy, request, output = self.policy, self.policy.request, self.policy.output
        began, inheritance = time.monotonic(), policy.inheritance(existing)
        build, job = output.begin(request.settings, inheritance.started if inheritance else None, policy.overwrite)
        try:
            manifest, execution = self._fill(build, job.started, inheritance)
            if output.root.read(MANIFEST) != found:
                existing = policy.examine()
            is_kept = existing.is_current or policy.keeps(existing, manifest)
        except BaseException as error:
            # No later run could trust these parts, or would have these settings.
            if not request.is_repeatable or isinstance(error, UnknownFieldError):
                with suppress(OSError, StoreError):
                    output.discard(build)
            if not self._was_overtaken(error, found):
                raise
            existing, is_kept = Existing(is_current=True), True
        if not is_kept:
            try:
                output.publish(manifest)
                return _in_words(execution, time.monotonic() - began)
            except StoreError as error:
                if not self._was_overtaken(error, found):
                    raise
        output.discard(build)
        return "kept, as the job gave the same again" if is_kept and not existing.is_current else _REUSED_LATE

    def _was_overtaken(self, error: BaseException, found: bytes | None) -> bool:
        """Whether a job that ran beside this one took its files away, having published the store that it wants."""
        if not isinstance(error, StoreError) or self.policy.output.root.read(MANIFEST) == found:
            return False
        return self.policy.examine().is_current

    def _fill(self, build: Build, started: datetime, inheritance: Inheritance | None) -> tuple[Manifest, Execution]:
        request = self.policy.request
        described = request.describe() | {"fixes": len(FIXES)}
        if unseen := request.recipe.metadata.unseen:
            self.reporter.say(f"The first records have no {brief(list(unseen))}. The job fails unless later ones do.")
        try:
            execution = self._execute(build, started, inheritance)
        except EngineMismatchError as mismatch:
            build.distrust_fast_engine()
            if not request.inputs.can_repeat:
                raise BatchwrightError(
                    f"{mismatch}, and a generator cannot be read twice. Run again with engine='tokenizers'."
                ) from None
            warn(f"{mismatch}. The job is redone with tokenizers, the slower reference.")
            execution = self._execute(build, started, inheritance)
        return assemble(execution, request.inputs, described), execution

    def _execute(self, build: Build, started: datetime, inheritance: Inheritance | None) -> Execution:
        request = self.policy.request
        task = Task(build, request.recipe, started, request.reference_only or build.is_reference_only())
        execution = Execution(request, task, inheritance)
        with self.reporter.progress(request.inputs.total_bytes) as advance:
            execution.run(self.executor, advance)
        return execution


def _in_words(execution: Execution, seconds: float) -> str:
    words = f"{'updated' if execution.inherited else 'made'} in {seconds:.1f} s"
    if execution.inherited:
        words += f", keeping {execution.inherited:,} of {counted(len(execution.done()), 'part')}"
    return words + (f", with {execution.resumed:,} parts from an earlier run" if execution.resumed else "")
