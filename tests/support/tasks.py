"""Stores in memory for every task, and tiny models for them."""

from dataclasses import replace

import numpy as np

import batchwright as bw
from batchwright._engine.core.features import Chunk, Features, Field, Frame, Track, encode_values
from batchwright._engine.core.ragged import Ragged
from batchwright._engine.store.shards import MemoryDocuments
from batchwright._engine.store.store import documents_of

VOCABULARY = 60
MASKED = bw.MaskedLM(0.3, mask_id=3, vocabulary_size=VOCABULARY, control_ids=[0, 1, 2])
SPANS = bw.SpanCorruption(0.3, 2, sentinel_ids=range(59, 49, -1), eos_id=2)


class Typos(bw.Objective):
    """An objective as a user writes one, with noise in its inputs and in its targets."""

    causal = True

    def transform(self, segments):
        labels = np.where(segments.random(1) < 0.7, segments.ids, -100)
        return {"input_ids": np.where(segments.random() < 0.3, 3, segments.ids), "labels": labels}


def sequences(count, seed=0, shortest=1, longest=12):
    """Of ids from 4 to 49, which are neither control tokens nor sentinels."""
    random = np.random.default_rng(seed)
    return [random.integers(4, 50, length).tolist() for length in random.integers(shortest, longest + 1, count)]


def task_store(tracks, labels=None, loss_masks=None, **label_field):
    """`tracks` and `loss_masks` map the names of tracks to a list for each document."""
    columns = {name: {"input_ids": Ragged.from_lists(own, np.uint16)} for name, own in tracks.items()}
    for name, masks in (loss_masks or {}).items():
        columns[name]["loss_mask"] = Ragged.from_lists(masks, bool)
    types = {name: {key: column.values.dtype.name for key, column in own.items()} for name, own in columns.items()}
    values = {} if labels is None else {"label": encode_values(labels)}
    fields = tuple(Field(name, **label_field) for name in values)
    features = Features(tuple(Track(name, own) for name, own in types.items()), fields)
    return bw.Store(MemoryDocuments(Chunk(columns, values), features, 0))


def with_signals(store, columns=None, values=None, **track_settings):
    """A store in memory with more. `columns` maps keys to an array for each document, and `values` fields to lists."""
    documents = documents_of(store)
    [chunk], tracks = documents.chunks(), []
    stored = {name: dict(found) for name, found in chunk.tracks.items()}
    for track in documents.features.tracks:
        prefix, types = track.key(""), dict(track.columns)
        for key, arrays in (columns or {}).items():
            if key.startswith(prefix):
                name, flat = key.removeprefix(prefix), np.concatenate(arrays)
                stored[track.name][name] = Ragged(flat, stored[track.name]["input_ids"].offsets)
                types[name] = bw.Column(dtype=flat.dtype, shape=flat.shape[1:]).numpy_type
        tracks.append(replace(track, columns=types, **track_settings))
    encoded = {**chunk.values, **{field.name: encode_values(found) for field, found in (values or {}).items()}}
    features = Features(tuple(tracks), (*documents.features.values, *(values or {})))
    return bw.Store(MemoryDocuments(Chunk(stored, encoded), features, 0))


def extra_value(name, kind, **column):
    return Field(name, kind, column=bw.Column(aligns_with="document", **column))


def weighted(store, *keys):
    """Each token of these tracks weighs its id over 16."""
    ids = {key: [document[key.replace("loss_weights", "input_ids")] for document in store] for key in keys}
    columns = {key: [(row / 16).astype(np.float32) for row in rows] for key, rows in ids.items()}
    return with_signals(store, columns, target_columns=("loss_weights",))


def signal_store(documents):
    """A token t has the weight t / 16, the target vector `top` [t, -t], and the input column `kind` t % 5."""
    rows = list(map(np.array, documents))
    columns = {
        "loss_weights": [(row / 16).astype(np.float32) for row in rows],
        "top": [np.stack([row, -row], 1).astype(np.float16) for row in rows],
        "kind": [(row % 5).astype(np.int8) for row in rows],
    }
    values = {
        extra_value("reward", "float", pad_value=-1): [row[0] / 2 for row in documents],
        extra_value("solution", "text"): [f"s{row[0]}" for row in documents],
    }
    settings = {"target_columns": ("loss_weights", "top"), "pad_values": {"top": "-inf", "kind": -1}}
    return with_signals(bw.from_tokens(documents), columns, values, **settings)


def tagged_store(documents):
    """Words have two tokens, and the tag of a word is its first id modulo 3."""
    places = [np.arange(len(ids), dtype=np.int32) for ids in documents]
    columns = {"word_ids": [row // 2 for row in places], "word_starts": [row % 2 == 0 for row in places]}
    tags = [[token % 3 for token in ids[::2]] for ids in documents]
    return with_signals(bw.from_tokens(documents), columns, {Field("label", "int", True, ("O", "B", "I")): tags})


def question_store(count, seed=0):
    """[1] question [2] passage [2]. The answer is the passage's last two tokens, or in each third document none."""
    pairs = list(zip(sequences(count, seed, longest=2), sequences(count, seed + 1, shortest=3), strict=True))
    ids = [[1, *question, 2, *passage, 2] for question, passage in pairs]
    spans = [[len(row) - 3, len(row) - 2] if number % 3 else [] for number, row in enumerate(ids)]
    values = {Field("first_length", "int"): [len(pair[0]) for pair in pairs], Field("answer_span", "int", True): spans}
    return with_signals(bw.from_tokens(ids), values=values, frame=Frame(1, 1, 1))


def unpaired_store(count, seed=0):
    documents = sequences(count, seed, shortest=4)
    store = bw.from_tokens(documents, loss_masks=[[0, 0] + [1] * (len(ids) - 2) for ids in documents])
    return with_signals(store, values={Field("desirable", "bool"): [number % 3 > 0 for number in range(count)]})


def listed_store(count, seed=0):
    """Document n has n % 4 negatives."""
    lists = [sequences(number % 4, seed + number) for number in range(count)]
    joined = [[token for text in texts for token in text] for texts in lists]
    store = task_store({"anchor": sequences(count, seed), "negatives": joined})
    return with_signals(
        store, values={Field("negatives_lengths", "int", True): [list(map(len, texts)) for texts in lists]}
    )


def preference_store(count, seed=0):
    prompts = sequences(count, seed, longest=5)
    answers = {"chosen": sequences(count, seed + 1, longest=7), "rejected": sequences(count, seed + 2, longest=9)}
    pairs = {side: list(zip(prompts, own, strict=True)) for side, own in answers.items()}
    masks = {side: [[0] * len(prompt) + [1] * len(answer) for prompt, answer in own] for side, own in pairs.items()}
    return task_store({side: [prompt + answer for prompt, answer in own] for side, own in pairs.items()}, None, masks)


def tiny(head, kind="bert", attention="eager", **settings):
    """`head` names a class of transformers, such as `"AutoModelForMaskedLM"`."""
    import torch
    import transformers

    torch.manual_seed(0)
    if kind == "t5":
        sizes = {"d_model": 16, "d_ff": 16, "d_kv": 4, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
    else:
        sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
        sizes |= {"initializer_range": 0.3, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, vocab_size=VOCABULARY, **sizes | settings)
    return getattr(transformers, head).from_config(config, attn_implementation=attention).eval()


def on_ranks(data, size, world_size, **options):
    """For each step, the batch of each rank."""
    loaders = [bw.Loader(data, size, rank=rank, world_size=world_size, **options) for rank in range(world_size)]
    return list(zip(*loaders, strict=True))


def segments(batch, key="input_ids", numbers="segment_ids", documents="document_ids"):
    """Each segment's document, and its values of `key`."""
    for row, own in enumerate(batch[numbers]):
        for number in range(1, int(own.max()) + 1):
            yield int(batch[documents][row][own == number][0]), batch[key][row][own == number].tolist()
