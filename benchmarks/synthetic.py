"""Documents of random tokens, with the log-normal lengths of real text."""

import numpy as np

import batchwright as bw


def lengths(count, mean, seed=0):
    return np.random.default_rng(seed).lognormal(np.log(mean) - 0.5, 1.0, count).astype(np.int64) + 1


def documents(count, mean, seed=0):
    sizes = lengths(count, mean, seed)
    tokens = np.random.default_rng(seed).integers(0, 50257, sizes.sum(), dtype=np.int32)
    return np.split(tokens, sizes.cumsum()[:-1])


def stored(arrays, folder):
    """On disk and in several shards, as a real store is."""
    records = ({"input_ids": ids} for ids in arrays)
    return bw.prepare(records, folder, tokenizer="openai-community/gpt2", overwrite=True, quiet=True)


def as_dataset(arrays):
    import datasets
    import pyarrow

    offsets = np.concatenate([[0], np.cumsum([len(ids) for ids in arrays])]).astype(np.int32)
    table = pyarrow.table({"input_ids": pyarrow.ListArray.from_arrays(offsets, np.concatenate(arrays))})
    return datasets.Dataset(table, fingerprint="benchmark")
