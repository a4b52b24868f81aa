"""The original TSV download and the hub's Parquet files."""

from pathlib import Path

import datasets
import pytest

import batchwright as bw
from batchwright import glue

# Folder: the header, a row with the texts A and B, and the label that the hub gives it.
DOWNLOADS = {
    "CoLA": (None, "gj04|0|*|A", 0),
    "SST-2": ("sentence|label", "A|1", 1),
    "MRPC": ("\ufeffQuality|#1 ID|#2 ID|#1 String|#2 String", "1|7|8|A|B", 1),
    "QQP": ("id|qid1|qid2|question1|question2|is_duplicate", "9|7|8|A|B|0", 0),
    "STS-B": ("index|genre|sentence1|sentence2|score", "0|news|A|B|2.500", 2.5),
    "MNLI": ("index|sentence1_parse|sentence1|sentence2|label1|gold_label", "0|( A )|A|B|neutral|contradiction", 2),
    "QNLI": ("index|question|sentence|label", "0|A|B|entailment", 0),
    "RTE": ("index|sentence1|sentence2|label", "0|A|B|not_entailment", 1),
    "WNLI": ("index|sentence1|sentence2|label", "0|A|B|1", 1),
}
DEV_ROWS = {"CoLA": 1043, "SST-2": 872, "MRPC": 408, "STS-B": 1500, "QNLI": 5463, "RTE": 277, "WNLI": 71}


def write(path, *lines, end="\n"):
    path = Path("local", path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(end.join(line.replace("|", "\t") for line in lines if line is not None).encode())


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize("folder", DOWNLOADS)
def test_every_task_gets_the_hubs_columns_and_labels(folder, end):
    header, row, label = DOWNLOADS[folder]
    write(f"{folder}/train.tsv", header, row, row, end=end)
    task = folder.lower().replace("-", "")
    texts = {key: text for key, text in zip(glue.GLUE_TASK_KEYS[task], "AB", strict=True) if key}
    train = glue.load_glue_local(task)["train"]
    assert list(train) == [texts | {"label": label, "idx": idx} for idx in (0, 1)]
    assert train.column_names == [*texts, "label", "idx"]
    assert getattr(train.features["label"], "num_classes", 1) == glue.get_num_labels_and_is_regression(task)[0]


def test_split_names_and_unlabelled_rows():
    header, row, _ = DOWNLOADS["MNLI"]
    for name in ("train", "dev_matched", "dev_mismatched", "train_sample"):
        write(f"MNLI/{name}.tsv", header, row)
    for name in ("test_matched", "test_mismatched"):
        write(f"MNLI/{name}.tsv", "index|sentence1|sentence2", "0|A|B")
    assert [(name, split[0]["label"]) for name, split in glue.load_glue_local("mnli").items()] == [
        ("train", 2),
        ("validation_matched", 2),
        ("validation_mismatched", 2),
        ("test_matched", -1),
        ("test_mismatched", -1),
    ]
    write("CoLA/test.tsv", "index|sentence", "0|A")
    assert list(glue.load_glue_local("cola")["test"]) == [{"sentence": "A", "label": -1, "idx": 0}]


def test_quotation_marks_swallow_nothing():
    sentences = ['"It opens', "NA", 'and closes"', ' "both" ', "007"]
    write("SST-2/dev.tsv", "sentence|label", *(f"{sentence}|1" for sentence in sentences))
    assert glue.load_glue_local("sst2")["validation"][:]["sentence"] == sentences


@pytest.mark.parametrize("bad", ["1|A|B|maybe", "1|A|B|2", "1|A|B|", "1|A", "1|A|B", "1|A|B|entailment|more"])
def test_a_bad_line_is_named_or_counted(bad):
    header, row, _ = DOWNLOADS["RTE"]
    write("RTE/train.tsv", header, row, bad, row)
    with pytest.raises(bw.BatchwrightError, match=r"train\.tsv:3: .*on_error='skip'"):
        glue.load_glue_local("rte")
    with pytest.warns(bw.BatchwrightWarning, match="Skipped 1 bad row .* line 3"):
        assert len(glue.load_glue_local("rte", on_error="skip")["train"]) == 2


@pytest.mark.parametrize(
    ("lines", "message"),
    [(["text|label", "A|1"], "needs"), (["index|sentence", "0|A"], "needs"), ([], "no usable rows")],
)
def test_a_wrong_file(lines, message):
    write("SST-2/dev.tsv", *lines)
    with pytest.raises(bw.BatchwrightError, match=message):
        glue.load_glue_local("sst2")


@pytest.mark.parametrize("layout", ["{}-0000{}-of-00002", "data/{}-0000{}-of-00002", "{}/000{}"])
def test_parquet_as_the_hub_lays_it_out(layout):
    features = datasets.Features(sentence=datasets.Value("string"), label=datasets.ClassLabel(names=["no", "yes"]))
    for split in ("test", "validation", "train"):
        for shard in (1, 0):
            rows = datasets.Dataset.from_dict({"sentence": [f"{split} {shard}"], "label": [shard]}, features)
            rows.to_parquet(f"local/cola/{layout.format(split, shard)}.parquet")
    loaded = glue.load_glue_local("cola")
    assert list(loaded) == ["train", "validation", "test"]
    assert loaded["validation"][:] == {"sentence": ["validation 0", "validation 1"], "label": [0, 1]}
    assert loaded["train"].features == features


@pytest.mark.parametrize(("name", "message"), [("train", "not readable"), ("train-00001-of-00002", "one of 2 files")])
def test_damaged_or_partial_parquet(name, message):
    write(f"cola/{name}.parquet", "not parquet")
    with pytest.raises(bw.BatchwrightError, match=message):
        glue.load_glue_local("cola")


@pytest.mark.parametrize("folder", DOWNLOADS)
def test_the_real_download_loses_no_line(folder, shared_data):
    loaded = glue.load_glue_local(folder, shared_data / "glue")
    if folder in DEV_ROWS:
        assert len(loaded["validation"]) == DEV_ROWS[folder]
    for split, rows in loaded.items():
        path = shared_data / "glue" / folder / f"{split.replace('validation', 'dev')}.tsv"
        lines = [line.decode().split("\t") for line in path.read_bytes().splitlines()][folder != "CoLA" :]
        for fields, row in zip(lines, rows.to_list(), strict=True):
            assert all(value in fields for value in row.values() if isinstance(value, str))
            assert (row["label"] == -1) == split.startswith("test")


def test_a_half_of_mnli_has_its_splits_under_both_names():
    header, row, _ = DOWNLOADS["MNLI"]
    write("MNLI/train.tsv", header, row)
    write("MNLI/dev_mismatched.tsv", header, row, row)
    for split in ("validation", "validation_mismatched"):
        assert len(glue.get_calibration_dataloader("mnli-mm", num_samples=None, split=split, strict=True).dataset) == 2


def test_strict_does_not_look_past_a_bad_line(words):
    write("SST-2/dev.tsv", "sentence|label", "A|x")
    with pytest.raises(bw.BatchwrightError, match=r"dev.tsv:2: the label is 'x'"):
        glue.load_glue_split("sst2", tokenizer_name=words, strict=True)


@pytest.mark.parametrize(("row", "reason"), [("Total||||19.9", "outside 0 to 5"), ("Mean||||2.5", "has no text")])
def test_a_spreadsheets_total_is_a_bad_record(row, reason):
    write("STS-B/dev.tsv", *DOWNLOADS["STS-B"][:2], row)
    with pytest.raises(bw.BatchwrightError, match=f"dev.tsv:3: .*{reason}"):
        glue.load_glue_local("stsb")
