"""Other tools' token files, written here from their published layouts."""

import gzip
import pickle

import numpy as np
import pytest
from support import documents

import batchwright as bw
from batchwright._engine.store import token_files

END = 50256
ENDED = [[5, 6, END], [END], [7, 8, 9, END], [10]]


def flat(sequences, dtype):
    return np.concatenate(sequences).astype(dtype).tobytes()


def write_llmc(path, sequences, magic=(20240520, 1), dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = *magic, sum(map(len, sequences))
    path.write_bytes(header.tobytes() + flat(sequences, dtype))
    return path


def assert_same_as_a_store(store, sequences, **columns):
    expected = bw.from_tokens(sequences, **columns)
    assert (documents(store), store.fingerprint) == (sequences, expected.fingerprint)
    for method in ("best_fit", "concat"):
        ours, theirs = (bw.Loader(bw.pack(own, 4, method=method), 3)[0] for own in (store, expected))
        assert all(np.array_equal(ours[key], theirs[key]) for key in theirs)
    store.verify()
    assert documents(pickle.loads(pickle.dumps(store))) == sequences


@pytest.fixture(params=["in memory", "cached"], autouse=True)
def small_stretches(request, monkeypatch):
    monkeypatch.setattr(token_files, "_AT_ONCE", 3)
    if request.param == "cached":
        monkeypatch.setattr(token_files, "_CACHE_ABOVE_BYTES", 0)


@pytest.mark.parametrize("first", [[], [[3, 4]]])
def test_llmc_is_known_by_its_header_and_its_separator_begins_a_document(first, tmp_path):
    sequences = [*first, [END, 5, 6], [END], [END, 7]]
    assert_same_as_a_store(bw.open(write_llmc(tmp_path / "fineweb_train_000001.bin", sequences)), sequences)
    wide = [[128000, 70000], [128000, 1]]
    assert_same_as_a_store(bw.open(write_llmc(tmp_path / "llama.bin", wide, (20240801, 7), "<u4")), wide)


@pytest.mark.parametrize(("name", "dtype"), [("train.bin", "uint16"), ("part-0.npy", np.uint32)])
def test_bare_files_need_a_type_and_a_separator(name, dtype, tmp_path):
    path = tmp_path / name
    path.write_bytes(flat(ENDED, dtype))
    assert_same_as_a_store(bw.open(path, dtype=dtype, separator=END), ENDED)
    begun = bw.open(path, dtype=dtype, separator=END, separator_begins=True)
    assert documents(begun) == [[5, 6], [END], [END, 7, 8, 9], [END, 10]]
    with pytest.raises(bw.BatchwrightError, match=r"[Gg]ive dtype and separator"):
        bw.open(path)
    with pytest.raises(bw.ArgumentError, match=r"never holds the separator 1 .*from_tokens"):
        bw.open(path, dtype=dtype, separator=1)
    assert documents(bw.from_tokens([np.fromfile(path, dtype)])) == [np.concatenate(ENDED).tolist()]


def test_a_real_npy_file_and_olmos_index(tmp_path):
    np.save(tmp_path / "saved.npy", np.concatenate(ENDED).astype("int32"))
    assert_same_as_a_store(bw.open(tmp_path / "saved.npy", separator=END), ENDED)
    (tmp_path / "part.npy").write_bytes(flat(ENDED, "<u4"))
    (tmp_path / "part.csv.gz").write_bytes(gzip.compress(b"0,3,a,x,1\n3,4,b,x,2\n4,8,c,x,3\n8,9,d,x,4\n"))
    assert_same_as_a_store(bw.open(tmp_path / "part.npy"), ENDED)


@pytest.mark.filterwarnings("ignore::batchwright.BatchwrightWarning")
@pytest.mark.parametrize("dtype", ["<u2", "<u4"])
def test_datatrove_with_its_loss_mask(dtype, tmp_path):
    sequences, masks = [[5, 6, 7], [8, 9]], [[0, 1, 1], [0, 1]]
    (tmp_path / "0.ds").write_bytes(flat(sequences, dtype))
    (tmp_path / "0.ds.index").write_bytes(np.array([3, 5], "<u8").tobytes())
    assert_same_as_a_store(bw.open(tmp_path / "0.ds"), sequences)
    (tmp_path / "0.ds.loss").write_bytes(flat(masks, bool))
    assert_same_as_a_store(bw.open(tmp_path / "0.ds"), sequences, loss_masks=masks)
    assert bw.open(tmp_path / "0.ds").stats["supervised_tokens"] == 3


def test_files_that_do_not_add_up_are_refused(tmp_path):
    path = write_llmc(tmp_path / "shard.bin", ENDED)
    with pytest.raises(bw.ArgumentError, match="holds uint16; leave dtype out"):
        bw.open(path, dtype="uint32")
    with pytest.raises(bw.ArgumentError, match="dtype is 'float32'"):
        bw.open(path, dtype="float32")
    path.write_bytes(path.read_bytes()[:-2])
    with pytest.raises(bw.StoreError, match="16 bytes for 9 ids of uint16"):
        bw.open(path)
    (tmp_path / "0.ds").write_bytes(flat(ENDED, "<u2"))
    for index, problem in [([4, 3, 9], "not in order"), ([3, 7], "18 bytes for 7 ids")]:
        (tmp_path / "0.ds.index").write_bytes(np.array(index, "<u8").tobytes())
        with pytest.raises(bw.StoreError, match=problem):
            bw.open(tmp_path / "0.ds")


@pytest.mark.parametrize(
    ("written", "given", "step"),
    [
        ("uint32", "uint16", "dtype='uint32'"),
        ("uint16", "uint32", "dtype='uint16'"),
        ("uint16", "int32", "dtype='uint16'"),
        ("int64", "uint32", "Save it again as uint32"),
    ],
)
def test_a_wrong_type_is_refused(written, given, step, tmp_path):
    sequences = [[500, 600, END], [700, 0, 900, END], [END]] * 2
    (tmp_path / "train.bin").write_bytes(flat(sequences, written))
    with pytest.raises(bw.ArgumentError, match=step):
        bw.open(tmp_path / "train.bin", dtype=given, separator=END)
    right = "uint16" if written == "uint16" else "uint32"
    (tmp_path / "train.bin").write_bytes(flat(sequences, right))
    assert documents(bw.open(tmp_path / "train.bin", dtype=right, separator=END)) == sequences


@pytest.mark.filterwarnings("ignore::batchwright.BatchwrightWarning")
@pytest.mark.parametrize("has_header", [False, True])
@pytest.mark.parametrize(
    ("ids", "mask"),
    [
        ("input_ids.npy", "label_mask.npy"),
        ("token_ids_part_0000.npy", "labels_mask_part_0000.npy"),
        ("train.npy", "train_loss_mask.npy"),
    ],
)
def test_a_mask_beside_the_ids_is_their_loss_mask(ids, mask, has_header, tmp_path):
    sequences, masks = [[5, 6, END], [7, 8, 9, END]], [[0, 1, 1], [0, 0, 1, 1]]
    (tmp_path / ids).write_bytes(flat(sequences, "uint16"))
    values = np.concatenate(masks).astype(bool)
    np.save(tmp_path / mask, values) if has_header else values.tofile(tmp_path / mask)
    store = bw.open(tmp_path / ids, dtype="uint16", separator=END)
    assert_same_as_a_store(store, sequences, loss_masks=masks)
    assert store.stats["supervised_tokens"] == 4
    np.save(tmp_path / mask, values.astype("int64"))
    with pytest.raises(bw.StoreError, match="one boolean for each id"):
        bw.open(tmp_path / ids, dtype="uint16", separator=END)


def test_labels_beside_the_ids_are_not_passed_over(tmp_path):
    np.save(tmp_path / "input_ids.npy", np.array([5, 6, END], "int32"))
    np.save(tmp_path / "labels.npy", np.array([-100, 6, END]))
    with pytest.raises(bw.StoreError, match=r"labels\.npy lies beside.*move that file away"):
        bw.open(tmp_path / "input_ids.npy", separator=END)
    (tmp_path / "labels.npy").unlink()
    assert documents(bw.open(tmp_path / "input_ids.npy", separator=END)) == [[5, 6, END]]


def test_an_array_of_rows_is_refused(tmp_path):
    np.save(tmp_path / "rows.npy", np.ones((2, 3), "int32"))
    with pytest.raises(bw.StoreError, match=r"shape \(2, 3\).*from_tokens"):
        bw.open(tmp_path / "rows.npy", separator=1)
