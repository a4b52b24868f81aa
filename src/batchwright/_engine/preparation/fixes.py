"""Corrections that may change the documents that the same input gives.

A store from before one is still reused, with a warning, and `overwrite=True` rebuilds it.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from batchwright._engine.core.hashing import hash_json
from batchwright._engine.core.urls import is_url, is_web
from batchwright._engine.preparation.reuse import Request
from batchwright._engine.schemas.upgrades import reads_more_columns
from batchwright._engine.store.manifest import Manifest
from batchwright._engine.text.checking import fast_engines_in


@dataclass(frozen=True)
class Fix:
    """`concerns` says whether a store from before the fix may be wrong.

    Where the fix also changed how a job is described, `translate` gives the old job as it would be described now.
    """

    fault: str
    concerns: Callable[[Manifest, Request], bool]
    translate: Callable[[dict[str, Any], Request], dict[str, Any]] = lambda job, request: job


def _used_unigram(manifest: Manifest, request: Request) -> bool:
    return bool(request.tokenizer and request.tokenizer.model == "Unigram" and manifest.summary.engine)


def _read_from_the_web(manifest: Manifest, request: Request) -> bool:
    return any(is_web(source.location.rpartition("::")[2]) for source in request.inputs.sources)


def _with_current_names(job: dict[str, Any], request: Request) -> dict[str, Any]:
    sources = sorted(request.inputs.sources, key=lambda source: source.location)
    named = {_first_public_name(source.location): source.describe()[1:] for source in sources}
    is_same = job.get("inputs") == hash_json([[name, *named[name]] for name in sorted(named)])
    return job | {"inputs": request.inputs.identity} if is_same else job


def _first_public_name(location: str) -> str:
    """What release 0.1 called a URL."""
    login = r"(?<=://)[^/:@\s]*:(?!\d+/|:)(?:[^@\s:][^@\s]*)?(?:@[^/@\s]*)*@|(?:(?<=http://)|(?<=https://))[^/@\s]+@"
    query = r"""\?((?:(?!::)[^\s'"?/])*=(?:(?!::)[^\s'"])*)"""
    signing = r"(?i)(x-amz-[\w-]+|x-goog-[\w-]+|awsaccesskeyid|key-pair-id|signature|sig|se|st|expires|policy)="

    def stand_in(found: re.Match[str]) -> str:
        kept = [pair for pair in found[1].split("&") if not re.match(signing, pair)]
        return f"?{hash_json(kept)[:8]}" if kept else ""

    return re.sub(query, stand_in, re.sub(login, "", location)) if is_url(location) else location


def _used_mistral_common(manifest: Manifest, request: Request) -> bool:
    then, now = manifest.tokenizer, request.tokenizer
    ran_in_python = manifest.summary.engine == "transformers"
    return bool(then and now and then.name == now.name and ran_in_python and now.pipeline)


def _with_current_tokenizer(job: dict[str, Any], request: Request) -> dict[str, Any]:
    return job | {"settings": {**job.get("settings", {}), "tokenizer": request.settings["tokenizer"]}}


def _used_a_chat_template(manifest: Manifest, request: Request) -> bool:
    return "chat_template" in manifest.job.get("settings", {}).get("schema", {})


def _missed_columns(manifest: Manifest, request: Request) -> bool:
    then = manifest.job.get("settings", {}).get("schema")
    return isinstance(then, dict) and reads_more_columns(then, request.settings["schema"], request.options.columns)


def _with_current_schema(job: dict[str, Any], request: Request) -> dict[str, Any]:
    return job | {"settings": {**job["settings"], "schema": request.settings["schema"]}}


def _parsed_plain_text(manifest: Manifest, request: Request) -> bool:
    return request.recipe.special_tokens == "parse" and request.recipe.schema.appends_eos


# A store records how many of these its release had. So add to the end, and never remove one.
FIXES = (
    Fix("a Unigram tokenizer's ids could differ from the loaded tokenizer's, where scores tie", _used_unigram),
    Fix(
        "a download that ended early could pass for a whole file, two URLs for one, and a query for no secret",
        _read_from_the_web,
        _with_current_names,
    ),
    Fix(
        "a tokenizer that was loaded through mistral-common kept its control tokens as text",
        _used_mistral_common,
        _with_current_tokenizer,
    ),
    Fix(
        "in chats, marks such as 'loss': false were not obeyed, parallel tool calls could become separate turns, and "
        "other makers' calls and tools, transcripts and answers in JSON could be misread",
        _used_a_chat_template,
    ),
    Fix("a column with part of the prompt, or a rejected answer, was not read", _missed_columns, _with_current_schema),
    Fix(
        "records that are marked as not for training were kept, and ids that were packed already stayed one document",
        lambda manifest, request: request.recipe.schema.reads_otherwise,
    ),
    Fix("a text that spells its own BOS or EOS could get a second one", _parsed_plain_text),
)


def missed_fixes(manifest: Manifest, request: Request) -> list[Fix]:
    had = manifest.job.get("fixes")
    return [fix for fix in FIXES[had if isinstance(had, int) else 0 :] if fix.concerns(manifest, request)]


def doubts(manifest: Manifest, request: Request) -> list[str]:
    """Why a store from the same inputs and settings may still not be what the job would make now."""
    reasons = [f"it was made before a fix: {fix.fault}" for fix in missed_fixes(manifest, request)]
    if request.reference_only and (fast := fast_engines_in(manifest.summary.engine)):
        reasons.append(f"it was made with {fast[0]}, and engine is 'tokenizers'")
    return reasons
