"""Evaluation: `log_likelihoods` scores continuations, and `best_answers` turns logits into spans of a passage."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from batchwright._engine.core.collate import is_tensor
from batchwright._engine.core.columns import OFFSETS
from batchwright._engine.core.counters import Count, Counters
from batchwright._engine.core.documents import TokenizerEntry
from batchwright._engine.core.errors import ArgumentError, brief, check_choice, check_integer, counted, warn
from batchwright._engine.core.features import IDS, decode_values
from batchwright._engine.core.ragged import Array, Ragged, ranges
from batchwright._engine.loader.loader import Loader, cursor_of, recipe_of, restarted
from batchwright._engine.loader.model_trial import evaluating
from batchwright._engine.loader.recipe import batch_at
from batchwright._engine.objectives.layout import DOCUMENT_IDS, SEGMENT_IDS
from batchwright._engine.objectives.model import Model, check_vocabulary
from batchwright._engine.objectives.tagging import QuestionAnswering
from batchwright._engine.rows.dataset import Dataset
from batchwright._engine.rows.pack import pack
from batchwright._engine.rows.pad import pad
from batchwright._engine.store.store import Store, documents_of, from_tokens
from batchwright._engine.tokenizer.encoder import Encoder, SpecialTokens, repair_surrogates
from batchwright._engine.tokenizer.load import load_tokenizer
from batchwright._engine.tokenizer.spec import TokenizerSpec
from batchwright._engine.tokenizer.vocabulary import Vocabulary

# From a batch, and rows and columns in it, to the logits there.
_Run = Callable[[dict[str, Any], Array, Array], Any]

_SHORTEST_ROW = 128
_LOGITS_AT_ONCE = 2**22
_TOLERANCE = 1e-4
_ROWS_AT_ONCE = 256


class LogLikelihoods(NamedTuple):
    """For each request: the sum of its continuation's log-probabilities, and whether greedy decoding would give it."""

    log_probs: Array
    is_greedy: Array


def log_likelihoods(
    model: Any,
    requests: Iterable[tuple[str, str]],
    *,
    tokenizer: Any,
    max_length: int | None = None,
    batch_size: int = 4,
    special_tokens: SpecialTokens = "text",
) -> LogLikelihoods:
    """Score `(context, continuation)` pairs as lm-evaluation-harness does, in packed rows. No EOS is scored.

    White space at the end of a context counts as part of its continuation, and an empty context is the BOS or EOS.
    A model that would let packed requests see each other gets one in each row.

    Args:
        model: A causal transformers model; a torch module from ids to logits; or a function, as for JAX, that gives
            the logits for a dict of NumPy arrays of one shape: `input_ids`, `position_ids` and `segment_ids`.
        requests: Pairs of texts. Each pair is tokenised as one text.
        tokenizer: As for `prepare`.
        max_length: The most tokens that the model reads. Longer contexts are cut from the left, and counted in a
            warning. The default is the limit in the model's config, if it has one.
        batch_size: Rows in a batch. A row is as long as the longest request, and at least 128 tokens.
        special_tokens: `"parse"` makes control tokens of their spellings, as contexts from a chat template need.

    Examples:
        >>> log_likelihoods(model, [("The capital of Norway is", " Oslo")], tokenizer=tokenizer).log_probs
    """
    check_choice("special_tokens", special_tokens, ("text", "parse"))
    if not callable(model):
        raise ArgumentError(f"model is {brief(model)}; give a torch model, or a function from a batch to its logits.")
    known = Model.of(model) if hasattr(model, "named_modules") else None
    limit = getattr(known and known.text_config, "max_position_embeddings", None)
    if known is not None and limit is not None:
        limit -= known.first_position()
    limit = limit if max_length is None else check_integer("max_length", max_length, 2)
    batch_size = check_integer("batch_size", batch_size)
    encoder = Encoder(load_tokenizer(tokenizer), special_tokens, reference_only=True)
    if known is not None and known.config is not None:
        _check_tokenizer(encoder.spec, known)
    scorer = _Scorer(_tokenise(requests, encoder), limit)
    if not scorer.inputs:
        return scorer.result
    # A loader refuses a store without any target, and what follows an input changes none of its logits.
    store = from_tokens([np.resize(ids, max(len(ids), 2)) for ids in scorer.inputs], pad_id=int(scorer.inputs[0][0]))
    length = max(int(store.lengths().max()), min(_SHORTEST_ROW, limit or _SHORTEST_ROW))
    if known is None:
        scorer.score(_batches_for_function(model, store, length, batch_size), partial(_run_function, model))
    else:
        import torch

        with torch.no_grad(), evaluating(model):
            batches = _batches_for_module(None if known.config is None else model, store, length, batch_size)
            scorer.score(batches, partial(_run_module, model, known))
    return scorer.result


def _check_tokenizer(spec: TokenizerSpec, model: Model) -> None:
    """Refuse a tokenizer that is not the model's, as a loader does that of a store."""
    entry = TokenizerEntry(spec.name, spec.vocabulary_size, spec.vocabulary_hash, spec.eos_id, spec.bos_id)
    with TemporaryDirectory() as folder:
        file = Path(folder, "tokenizer.json")
        file.write_bytes(spec.pipeline or b"")
        check_vocabulary(Vocabulary(entry, file if spec.pipeline else None), 0, model)


def _tokenise(requests: Iterable[tuple[str, str]], encoder: Encoder) -> list[tuple[Array, int]]:
    """Give each request's ids, and how many at their end are scored. A token that spans the join is scored."""
    texts, spans, counters, spec = [], [], Counters(), encoder.spec
    for index, pair in enumerate(requests if isinstance(requests, Iterable) else [requests]):
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and all(isinstance(text, str) for text in pair)):
            raise ArgumentError(f"Request {index} is {brief(pair)}; give a list of (context, continuation) strings.")
        texts.append(text := pair[0] + pair[1])
        if repair_surrogates(text, counters) is not text:
            raise ArgumentError(f"Request {index} has a lone surrogate; replace it.")
        spans.append([(len(pair[0].rstrip()), len(text))])
    if not texts:
        return []
    tokens, made = encoder.with_spans(texts, spans, counters), []
    if spelling := counters.counts.get(Count.CONTROL_TOKEN_DOCUMENTS):
        warn(f"Control tokens in {counted(spelling, 'request')} were kept as text; special_tokens='parse' parses them.")
    for index in range(len(texts)):
        body, scored = tokens.ids[index].astype(np.int64), tokens.mask[index]
        count = len(body) - int(scored.argmax()) if scored.any() else 0
        has_prefix = count < len(body) and tuple(body[: len(spec.prefix)]) == spec.prefix
        opening = () if has_prefix else spec.prefix
        if 0 < count == len(body) and not opening:
            opening = tuple(token for token in (spec.bos_id, spec.eos_id) if token is not None)[:1]
            if not opening:
                raise ArgumentError(f"Request {index} has no context, and the tokenizer no BOS or EOS; give it one.")
        made.append((np.concatenate([np.array(opening, np.int64), body]), count))
    return made


class _Scorer:
    """Sums each request's log-probabilities. Requests that differ only in their last token share one of `inputs`."""

    def __init__(self, requests: list[tuple[Array, int]], limit: int | None) -> None:
        self.result = LogLikelihoods(np.zeros(len(requests)), np.ones(len(requests), bool))
        self.inputs: list[Array] = []
        self._readers: dict[int, list[int]] = {}
        numbers, lost = dict[bytes, int](), []
        for index, (ids, count) in enumerate(requests):
            if limit is not None and count > limit:
                raise ArgumentError(
                    f"The continuation of request {index} has {count:,} tokens, but the model reads only {limit:,}. "
                    "Shorten it, or score long texts with windows."
                )
            if count:
                lost.append(start := max(len(ids) - 1 - (limit or len(ids)), 0))
                if (number := numbers.setdefault(ids[start:-1].tobytes(), len(numbers))) == len(self.inputs):
                    self.inputs.append(ids[start:-1])
                self._readers.setdefault(number, []).append(index)
        if any(lost):
            cut = counted(len(lost) - lost.count(0), "context")
            warn(f"Cut {counted(sum(lost), 'token')} from the start of {cut}, to fit {limit:,} tokens.")
        self._targets = [ids[len(ids) - count :] for ids, count in requests]

    def score(self, batches: Iterable[dict[str, Any]], run: _Run) -> None:
        for batch in batches:
            documents = np.asarray(batch.pop(DOCUMENT_IDS))
            numbers, starts = np.unique(documents, return_index=True)
            # A row that only fills the batch has inputs that were scored before.
            found = [
                (index, start + len(self.inputs[number]))
                for number, start in zip(numbers.tolist(), starts.tolist(), strict=True)
                for index in self._readers.pop(number, ())
            ]
            indices, ends = np.array(found).T
            targets = Ragged.from_arrays([self._targets[index] for index in indices], np.int64)
            places, which = np.unique(ranges(ends - targets.lengths, targets.lengths), return_inverse=True)
            log_probs, is_best = _pick(run(batch, *np.divmod(places, documents.shape[1])), which, targets.values)
            self.result.log_probs[indices] = np.add.reduceat(log_probs.astype(np.float64), targets.offsets[:-1])
            self.result.is_greedy[indices] = np.logical_and.reduceat(is_best, targets.offsets[:-1])


def _pick(logits: Any, rows: Array, targets: Array) -> tuple[Array, Array]:
    """Find each target's log-probability in its row of the logits, and whether it is the likeliest there."""
    if targets.max() >= logits.shape[-1]:
        raise ArgumentError(
            f"A continuation has the token {targets.max()}, but the model knows only {logits.shape[-1]:,}; "
            "give the model's own tokenizer."
        )
    totals, best, step = [], [], max(_LOGITS_AT_ONCE // logits.shape[-1], 1)
    for start in range(0, len(logits), step):
        some = logits[start : start + step]
        if is_tensor(some):
            totals.append(_as_numpy(some.float().logsumexp(-1)))
            best.append(some.argmax(-1).cpu().numpy())
        else:
            highest = some.max(-1)
            totals.append(highest + np.log(np.exp(some - highest[:, None]).sum(-1)))
            best.append(some.argmax(-1))
    return _as_numpy(logits[rows, targets]) - np.concatenate(totals)[rows], np.concatenate(best)[rows] == targets


def _batches_for_module(model: Any, store: Store, length: int, batch_size: int) -> Iterable[dict[str, Any]]:
    """Make packed batches if the model allows them, and else padded ones. None is a module that takes only ids."""
    if model is not None:
        with suppress(ArgumentError):  # A refusal that is not of packing comes again below.
            return _batches(pack(store, length), batch_size, model=model)
    by_length = store.lengths().argsort(kind="stable")[::-1]
    return _batches(pad(store), batch_size, by_length, model=model, format="torch" if model is None else None)


def _batches_for_function(
    function: Callable[..., Any], store: Store, length: int, size: int
) -> Iterable[dict[str, Any]]:
    """Make batches of one shape. They are packed if the function gives a row's last request its logits alone."""

    def batches(rows: Dataset, order: Array) -> Iterable[dict[str, Any]]:
        return _batches(rows, size, np.resize(order, -(-len(order) // size) * size))

    packed, padded = pack(store, length), pad(store, length, fixed_width=True)
    for batch in batches(packed, np.arange(len(packed))):
        if (most := batch[SEGMENT_IDS].max()) > 1:
            row = batch[SEGMENT_IDS].max(1).argmax()
            columns = np.flatnonzero(batch[SEGMENT_IDS][row] == most)
            [alone] = batches(padded, batch[DOCUMENT_IDS][row, columns[:1]])
            expected = _run_function(function, alone, np.zeros_like(columns), columns - columns[0])
            found = _run_function(function, batch, np.full_like(columns, row), columns)
            if not np.allclose(found, expected, rtol=_TOLERANCE, atol=_TOLERANCE):
                return batches(padded, np.arange(len(padded)))
            break
    return batches(packed, np.arange(len(packed)))


def _batches(rows: Dataset, size: int, order: Array | None = None, **options: Any) -> Iterable[dict[str, Any]]:
    """Make batches of the rows in that order."""
    loader = Loader(rows, 1, shuffle=False, rank=0, world_size=1, with_ids=True, **options)
    stream, recipe = cursor_of(loader).stream, recipe_of(loader)
    order = np.arange(len(rows)) if order is None else order
    return (batch_at(stream, recipe, order[start : start + size]) for start in range(0, len(order), size))


def _run_function(function: Callable[..., Any], batch: dict[str, Any], rows: Array, columns: Array) -> Array:
    logits = function({key: batch[key].astype(np.int32) for key in (IDS, "position_ids", "segment_ids")})
    return _as_numpy(_logits_of(logits, batch)[rows, columns])


def _run_module(model: Any, known: Model, batch: dict[str, Any], rows: Array, columns: Array) -> Any:
    """Compute the logits at some places. The vocabulary's head, often half of the work, runs only there."""
    device, narrowed = next(model.parameters()).device, []
    batch = {key: value.to(device) if is_tensor(value) else value for key, value in batch.items()}
    if known.config is None:
        return _logits_of(model(batch[IDS]), batch)[rows, columns]

    def narrow(_: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if len(arguments) != 1 or arguments[0].shape[:-1] != batch[IDS].shape:
            return None
        narrowed.append(True)
        return (arguments[0][rows, columns][None],)

    with ExitStack() as undo:
        # A module around the model may read the logits by their places.
        if not known.is_inner and (head := known.module.get_output_embeddings()) is not None:
            undo.enter_context(head.register_forward_pre_hook(narrow))
        output = model(**{key: value for key, value in batch.items() if key not in ("labels", "source_ids")})
    return output["logits"][0] if narrowed else _logits_of(output, batch)[rows, columns]


def _logits_of(output: Any, batch: dict[str, Any]) -> Any:
    logits, shape = getattr(output, "logits", output), tuple(batch[IDS].shape)
    if tuple(getattr(logits, "shape", ()))[:-1] != shape:
        found = f"the shape {tuple(logits.shape)}" if hasattr(logits, "shape") else f"a {type(logits).__name__}"
        raise ArgumentError(f"The model gave {found} for ids of the shape {shape}; return logits for each token.")
    return logits


def _as_numpy(values: Any) -> Array:
    return np.asarray(values.detach().float().cpu() if is_tensor(values) else values, np.float32)


def best_answers(
    data: Dataset, start_logits: Any, end_logits: Any, *, max_tokens: int = 30, allow_none: bool = False
) -> list[dict[str, Any]]:
    """For each question of `data.store`, the span of its passage that scores best in any of its windows.

    An answer has its `text`, the characters `start` and `end` of the passage, and its `score`, which is the sum of the
    two logits. No answer has the text "", and None for its characters. A question that has no row has no score either.

    Args:
        data: What `windows` or `pad` made of a store of questions.
        start_logits, end_logits: A vector for each row of `data`, in order, as `Trainer.predict` gives them.
        max_tokens: The most tokens in an answer.
        allow_none: Give no answer where the first token scores better in every window, as for SQuAD 2.

    Examples:
        >>> answers = best_answers(data, *trainer.predict(loader).predictions)
    """
    max_tokens = check_integer("max_tokens", max_tokens)
    check_choice("allow_none", allow_none, (False, True))
    loader = Loader(data, _ROWS_AT_ONCE, rank=0, world_size=1, with_ids=True) if isinstance(data, Dataset) else None
    if loader is None or not isinstance(recipe_of(loader).objective, QuestionAnswering):
        raise ArgumentError(f"data is {brief(data)}; give the windows of a store with schema='question_answering'.")
    if not len(start_logits) == len(end_logits) == len(data):
        raise ArgumentError(
            f"There are {len(start_logits):,} start_logits and {len(end_logits):,} end_logits for {len(data):,} rows. "
            "Give one vector of each for each row, from a loader with shuffle=False."
        )
    best: dict[int, tuple[float, int, int]] = {}
    none_scores: dict[int, float] = {}
    rows = (
        row
        for batch in restarted(loader, in_order=True)
        for row in zip(batch[DOCUMENT_IDS], batch[SEGMENT_IDS], batch[OFFSETS], strict=True)
    )
    for starts, ends, (documents, segment_ids, offsets) in zip(start_logits, end_logits, rows, strict=False):
        document, offsets = int(documents[0]), offsets[segment_ids > 0]
        starts, ends = _vector(starts, len(offsets)), _vector(ends, len(offsets))
        none_scores[document] = min(none_scores.get(document, np.inf), float(starts[0] + ends[0]))
        if (span := _best_span(starts, ends, offsets, max_tokens)) and span[0] > best.get(document, [-np.inf])[0]:
            best[document] = span

    def answer(document: int) -> dict[str, Any]:
        if document not in best or (allow_none and none_scores[document] > best[document][0]):
            return {"text": "", "start": None, "end": None, "score": none_scores.get(document)}
        score, start, end = best[document]
        [context] = decode_values(documents_of(data.store).metadata(np.array([document]), "context"))
        return {"text": context[start:end], "start": start, "end": end, "score": score}

    return list(map(answer, range(len(data.store))))


def _vector(logits: Any, tokens: int) -> Array:
    vector = _as_numpy(logits).astype(np.float64)
    if vector.ndim != 1 or len(vector) < tokens:
        raise ArgumentError(
            f"A row of {tokens:,} tokens has logits of the shape {vector.shape}. Give one vector for each row, in "
            "order, from a loader with shuffle=False and rows that are not grouped by length."
        )
    return vector[:tokens]


def _best_span(starts: Array, ends: Array, offsets: Array, max_tokens: int) -> tuple[float, int, int] | None:
    """Find the best span among the passage's tokens. Returns its score and its characters."""
    tokens = np.flatnonzero(offsets[:, 0] >= 0)
    if not len(tokens):
        return None
    longest = min(max_tokens, len(tokens))
    following = np.lib.stride_tricks.sliding_window_view(np.append(ends[tokens], [-np.inf] * (longest - 1)), longest)
    scores = starts[tokens, None] + following
    first, more = np.unravel_index(scores.argmax(), scores.shape)
    return float(scores[first, more]), int(offsets[tokens[first], 0]), int(offsets[tokens[first + more], 1])
