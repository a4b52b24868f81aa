import itertools
import warnings

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import batchwright as bw


@pytest.fixture
def prepare(tmp_path):
    """`bw.prepare` into a new folder. The store's `warnings` lists their texts."""
    numbers = itertools.count()

    def run(inputs, tokenizer="bytes", **options):
        with warnings.catch_warnings(record=True, action="always") as caught:
            store = bw.prepare(inputs, tmp_path / f"store{next(numbers)}", tokenizer=tokenizer, quiet=True, **options)
        store.warnings = [str(item.message) for item in caught if item.category is bw.BatchwrightWarning]
        return store

    return run


@pytest.fixture(scope="session")
def byte_level():
    """Makes a tokenizer of single bytes, which loads in no time."""

    def make(without="", **named):
        letters = sorted(set(pre_tokenizers.ByteLevel.alphabet()) - set(without))
        backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        return PreTrainedTokenizerFast(tokenizer_object=backend, **named)

    return make
