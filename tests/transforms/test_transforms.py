import copy
import functools
import pickle
from concurrent.futures import ThreadPoolExecutor

import grain.python
import numpy as np
import pytest
from contracts import replay
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BERT, GPT2, T5

from batchwright import BatchwrightWarning
from batchwright import transforms as T
from batchwright._engine.readers.array_record import example_class

create_words = functools.partial(replay.tokenizer, {"bos_token": "<s>", "eos_token": "</s>"})
WORDS = create_words()

pytestmark = pytest.mark.filterwarnings("ignore::batchwright.BatchwrightWarning")


def example(kind, values):
    message = example_class()()
    getattr(message.features.feature["x"], kind).value.extend(values)
    return message.SerializeToString()


def six_keys():
    tokens = np.array([9, 1, 9, 2], np.int32)
    return T.PadToMaxLength(5).map({"inputs": tokens, "targets": tokens})


@pytest.mark.parametrize(
    "transform",
    [
        T.ParseArrayRecords("text"),
        T.ParseTokenizedArrayRecords("ids"),
        T.ParseFeatures("x", True),
        T.NormalizeFeatures("x", True),
        T.HFNormalizeFeatures("x"),
        T.HFTokenize(len, max_length=3),
        T.AddEODToken(9),
        T.ReformatPacking(),
        T.ReformatLazyPacking(),
        T.PadToMaxLength(3),
        T.ShiftData(isolate_documents=True),
        T.InferSegmentations(9),
        T.CollateToBatch(T.LLMBatch, {"a": "inputs"}),
    ],
    ids=lambda transform: type(transform).__name__,
)
def test_transforms_are_grains_and_pickle(transform):
    assert isinstance(transform, grain.python.MapTransform)
    assert {pickle.loads(pickle.dumps(transform))} == {transform}


def test_tokenizing_transforms_work_after_pickling():
    tokenize, prefix = T.HFTokenize(create_words), T.HFPrefixTokenize(WORDS, WORDS)
    data = {"prefix": "the", "text": "cat"}
    assert tokenize.map(data) == {"input_ids": [6, 3]}
    tokenize, prefix = pickle.loads(pickle.dumps((tokenize, prefix)))
    assert tokenize.tokenizer is None
    assert tokenize.map(data) == {"input_ids": [6, 3]}
    assert prefix.map(data)["targets"].tolist() == [[4, 6]]


@pytest.mark.parametrize(
    "transform",
    [
        T.PadToMaxLength(9),
        T.ShiftData(axis=0, isolate_documents=True),
        T.ShiftData(False, 9, axis=0, isolate_documents=True),
        T.InferSegmentations(9),
    ],
)
def test_in_place_rebinds_keys_and_never_writes_into_arrays(transform):
    data = six_keys()
    for array in data.values():
        array.flags.writeable = False
    assert transform.map(data) is data


def test_a_missing_key_is_named_and_changes_nothing():
    data = {"inputs_segment_ids": 1, "targets_segment_ids": 1, "inputs_positions": 0}
    with pytest.raises(KeyError, match=r"no 'targets_positions'.*inputs_segment_ids"):
        T.ReformatLazyPacking.map(data)
    assert len(data) == 3
    data = {"targets": np.array([[1, 2]])}
    with pytest.raises(KeyError, match="targets_segmentation"):
        T.shift_and_refine(data)
    assert data["targets"].tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: T.PadToMaxLength(4).map(six_keys() | {"id": 3}), AttributeError, "'id' is 3"),
        (lambda: T.PadToMaxLength(4).map({"inputs": [1], "targets": [1]}), AttributeError, "make it an array"),
        (lambda: T.ReformatPacking.map(six_keys()), ValueError, "ReformatLazyPacking"),
        (lambda: T.InferSegmentations(9).map(six_keys() | {"inputs": np.ones(2)}), ValueError, r"shape \(5,\)"),
        (lambda: T.InferSegmentations("9").map(six_keys()), ValueError, "eod_token_id is '9'"),
        (lambda: T.CollateToBatch(dict), ValueError, "dataclass or a NamedTuple"),
        (lambda: T.HFTokenize(WORDS), ValueError, "a function that returns"),
        (lambda: T.HFTokenize(create_words).map({"text": None}), ValueError, "'text' holds None"),
        (lambda: T.HFNormalizeFeatures("x").map({"x": "text"}), ValueError, "whole numbers"),
        (lambda: T.AddEODToken(9).map({"text": "abc"}), TypeError, "'text' is 'abc'"),
        (lambda: T.HFPrefixTokenize(WORDS, WORDS).map({"prefix": "a", "text": ["a"] * 2}), ValueError, "one prefix"),
        (lambda: T.shift_left(np.ones((1, 2), int), padding_value=0.5), ValueError, "whole number"),
        (lambda: T.ParseFeatures("x", True).map(example("int64_list", [1])), ValueError, "tokenize=False"),
        (lambda: T.ParseFeatures("x", False).map(example("float_list", [1])), ValueError, "float_list"),
        (lambda: T.ParseFeatures("x", False).map(b"plain text"), ValueError, "not a tf.train.Example"),
        (lambda: T.NormalizeFeatures("x", True).map({"x": np.array([], object)}), IndexError, "empty or absent"),
        (lambda: T.NormalizeFeatures("x", True).map({"x": np.array([1])}), ValueError, "tokenize=False"),
    ],
)
def test_bad_input_is_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("transform", "data", "message"),
    [
        (
            T.HFPrefixTokenize(WORDS, WORDS, max_length=8, max_length_prefix=8),
            {"prefix": "a", "text": "a"},
            "7 or less",
        ),
        (T.AddEODToken(None), {"ids": [1]}, "eod_token_id is None"),
        (T.PadToMaxLength(None), {}, "max_length is None"),
    ],
)
def test_a_transform_that_cannot_work_is_built_and_fails_when_used(transform, data, message):
    with pytest.raises(ValueError, match=message):
        transform.map(data)


def test_without_an_eod_each_row_is_one_document():
    with pytest.warns(BatchwrightWarning, match="each row counts as one document"):
        data = T.InferSegmentations(None).map(six_keys())
    assert (data["inputs_segmentation"].tolist(), data["inputs_position"].tolist()) == (
        [1, 1, 1, 1, 0],
        [0, 1, 2, 3, 0],
    )


def test_a_list_of_examples_is_padded():
    numbers = T.ParseFeatures("x", False).map([example("int64_list", [1, 2]), b"", example("int64_list", [3])])
    assert numbers["x"].tolist() == [[1, 2], [0, 0], [3, 0]]
    parse = T.ParseFeatures("x", True)
    strings = parse.map([example("bytes_list", [b"a\0", b"b"]), example("bytes_list", [b"c"])])
    assert strings["x"].tolist() == [[b"a\0", b"b"], [b"c", b""]]
    assert not hasattr(parse, "tokenize")


def test_normalize_takes_anything_with_a_numpy_method():
    torch = pytest.importorskip("torch")

    assert T.NormalizeFeatures("x", False).map({"x": torch.tensor([1, 2]).short()})["targets"].dtype == np.int16


def test_add_eod_ends_each_row_of_a_batch():
    result = T.AddEODToken(9).map({"lists": [[1], [2, 3]], "array": np.array([[1], [2]])})
    assert (result["lists"], result["array"].tolist()) == ([[1, 9], [2, 3, 9]], [[1, 9], [2, 9]])


@pytest.mark.parametrize("name", [GPT2, BERT, T5])
@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_is_the_tokenizers_own_and_is_counted(hub_tokenizer, monkeypatch, name, side):
    tokenizer, text = hub_tokenizer(name), "One morning, when Gregor Samsa woke from troubled dreams"
    monkeypatch.setattr(tokenizer, "truncation_side", side)
    whole = len(tokenizer(text).input_ids)
    for limit in (3, 7, whole - 1):
        transform = T.HFTokenize(lambda: tokenizer, max_length=limit, add_eod=False)
        with pytest.warns(BatchwrightWarning, match=f"cut {whole - limit} token"):
            result = transform.map({"text": text})
        assert result.input_ids == tokenizer(text, max_length=limit, truncation=True).input_ids
        transform.map({"text": text})
        assert (transform.truncated.sequences, transform.truncated.tokens) == (2, 2 * (whole - limit))


def test_a_limit_below_the_tokenizers_own_tokens_is_refused(hub_tokenizer):
    with pytest.raises(ValueError, match="the tokenizer adds 2"):
        T.HFTokenize(lambda: hub_tokenizer(BERT), max_length=1, add_eod=False).map({"text": "hi"})


def test_an_eos_that_the_tokenizer_adds_is_not_noticed(hub_tokenizer):
    assert T.HFTokenize(lambda: hub_tokenizer(T5)).map({"text": "hi"})["input_ids"][-2:] == [1, 1]


def test_split_special_tokens_keeps_a_spelled_eod_as_text(hub_tokenizer):
    tokenizer = copy.deepcopy(hub_tokenizer(GPT2))
    tokenizer.split_special_tokens = True
    assert T.HFTokenize(lambda: tokenizer).map({"text": "a <|endoftext|> b"})["input_ids"].count(50256) == 1


def test_threads_share_one_tokenizer_and_keep_their_limits():
    created = []
    tokenize = T.HFTokenize(lambda: created.append(1) or create_words(), max_length=3)
    prefix = T.HFPrefixTokenize(WORDS, WORDS, max_length=9, max_length_prefix=2)
    data = {"prefix": "the " * 50, "text": "cat " * 50}

    def both(_):
        return (*tokenize.map(data)["input_ids"], *prefix.map(data)["targets"][0].tolist())

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(both, range(200))) == {(6,) * 3 + (4,) * 2 + (6,) * 7}
    assert created == [1]


PHRASES = st.lists(st.sampled_from(replay.WORDS[4:]), max_size=4).map(" ".join)


@given(st.lists(st.tuples(PHRASES, PHRASES), min_size=1, max_size=3), st.booleans(), st.booleans())
@settings(max_examples=40)
def test_a_padded_prefix_row_is_the_row_alone(pairs, bos, eos):
    transform = T.HFPrefixTokenize(WORDS, WORDS, add_bos_token=bos, add_eos_token=eos)
    together = transform.map({"prefix": [pair[0] for pair in pairs], "text": [pair[1] for pair in pairs]})
    for index, (prefix, text) in enumerate(pairs):
        real = together["inputs_segmentation"][index] != 0
        for key, alone in transform.map({"prefix": prefix, "text": text}).items():
            assert together[key][index][real].tolist() == alone[0].tolist()
            assert not together[key][index][~real].any()


@given(st.lists(st.tuples(st.integers(0, 2), st.booleans(), st.booleans()), max_size=12))
def test_inferred_segments_match_a_walk_over_the_tokens(columns):
    expected, number, position = [], 0, 0
    for token, real, scored in columns:
        if real:
            number, position = (number + 1, 0) if token == 0 or number == 0 else (number, position + 1)
        expected.append([number * real, position * real, number * (real and scored), position * (real and scored)])
    tokens, real, scored = np.array(columns, np.int32).reshape(-1, 3).T
    data = {"inputs": tokens, "inputs_segmentation": real, "targets_segmentation": real * scored}
    data = T.InferSegmentations(0).map(data)
    keys = ("inputs_segmentation", "inputs_position", "targets_segmentation", "targets_position")
    assert np.stack([data[key] for key in keys], 1).tolist() == expected


def test_a_target_above_padded_inputs_keeps_its_loss():
    data = {"inputs": [0, 9, 1, 0, 0], "inputs_segmentation": [0, 1, 1, 0, 0], "targets_segmentation": [1] * 5}
    data = T.InferSegmentations(9).map(data)
    assert data["inputs_position"].tolist() == [0, 0, 1, 0, 0]
    assert data["targets_segmentation"].tolist() == [1] * 5
    assert data["targets_position"].tolist() == [0, 0, 1, 2, 3]


def test_a_loss_mask_is_not_dropped():
    document = {"input_ids": [1, 2], "loss_mask": [False, True]}
    with pytest.raises(ValueError, match=r"has a loss_mask.*remove that key"):
        T.HFNormalizeFeatures("input_ids").map(document)
    del document["loss_mask"]
    assert T.HFNormalizeFeatures("input_ids").map(document)["targets"].tolist() == [1, 2]


def test_packed_rows_of_torch_are_shifted():
    torch = pytest.importorskip("torch")
    segments = torch.tensor([[1, 1, 2, 2]])
    rows = {"targets": torch.tensor([[5, 6, 7, 8]]), "inputs_segmentation": segments, "targets_segmentation": segments}
    assert T.shift_and_refine(rows)["targets_segmentation"].tolist() == [[1, 0, 2, 0]]
