import re
import runpy
from pathlib import Path

import pytest
import torch
from support import ROOT
from transformers import BertConfig, BertForSequenceClassification


def run_example(name, *arguments):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"](list(map(str, arguments)))


@pytest.fixture
def tiny(words):
    """A model that has learnt a tiny SST-2, in the tokenizer's folder. One dev label is wrong on purpose."""
    torch.manual_seed(0)
    config = BertConfig(vocab_size=22, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
    model = BertForSequenceClassification(config).eval()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(30):
        model(torch.tensor([[2, 17, 18, 3], [2, 16, 18, 3]]), labels=torch.tensor([0, 1])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(words)
    Path("glue_data/SST-2").mkdir(parents=True)
    for name in ("train", "dev"):
        Path(f"glue_data/SST-2/{name}.tsv").write_text("sentence\tlabel\ngood film\t1\nbad film\t0\nbad film\t1\n")
    return words


def test_evaluation(tiny, capsys):
    run_example("evaluate_sst2", "glue_data", "--model", tiny, "--batch-size", 2)
    assert "2 of 3 right" in capsys.readouterr().out


def test_compression(tiny, capsys):
    run_example("compress_svd", "glue_data", "--model", tiny, "--samples", 3, "--ranks", 16, 8)
    output = capsys.readouterr().out
    assert "6 layers on 3 sentences, 12 tokens" in output
    # Full rank loses nothing. Nor does rank 8 for the activation-aware kind: there are only 8 different inputs.
    assert re.search(r"rank 16, .*plain SVD 2 of 3 .*activation-aware 2 of 3", output)
    assert re.search(r"rank 8, .*activation-aware 2 of 3", output)
