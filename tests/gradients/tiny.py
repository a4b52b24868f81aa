"""Tiny models and items for the gradient tests."""

import torch
import transformers
from torch import nn

VOCABULARY = 40
_COMMON = {"vocab_size": VOCABULARY, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_COMMON |= {"bos_token_id": 2, "eos_token_id": 3, "pad_token_id": 0, "initializer_range": 0.2}


def transformer(name, **settings):
    kind = getattr(transformers, name)
    if name.startswith("DistilBert"):
        settings["hidden_dim"] = 32
    elif not name.startswith("GPT2"):
        settings |= {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 8}
    torch.manual_seed(0)
    return kind(kind.config_class(**_COMMON | settings)).eval()


class Items(list):
    def __init__(self, items, batch_size=None):
        super().__init__(items)
        self.batch_size = batch_size


def token_items(same_inputs=True):
    """One batch of three ragged items. In the last, the sides label different positions, and differ in how many."""
    random, items = torch.Generator().manual_seed(0), []
    for length, places in ((7, ([3], [3])), (4, ([3], [3])), (6, ([1, 2], [5]))):
        ids, item = torch.randint(4, VOCABULARY, (length,), generator=random), {"text": str(length)}
        for side, labelled in zip(("factual", "alternative"), places, strict=True):
            labels = torch.full((length,), -100)
            labels[labelled] = torch.randint(4, VOCABULARY, (len(labelled),), generator=random)
            item[side] = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}
            ids = ids if same_inputs else ids.flip(0)
        items.append(item)
    return Items(items, 3)


def pair(factual=1.0, alternative=3.0, **extra):
    return {"factual": torch.tensor([factual]), "alternative": torch.tensor([alternative]), "text": "a"} | extra


def identity(side):
    return side


def counting(calls):
    def creator(side):
        calls.append(side)
        return side

    return creator


class Square(nn.Module):
    """Gives the gradient of (w * x)² by w."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return self.gradient(x)

    def gradient(self, x):
        return torch.autograd.grad(square_loss(self, x), self.w)[0]


def square_loss(model, x):
    return (model.w * x).square().sum()


def backward_gradient(model, side):
    """The reference: what `backward` leaves in `.grad`."""
    model(**side).loss.backward()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in trained])
    model.zero_grad()
    return flat


def assert_agrees(got, expected):
    assert got.shape == expected.shape
    assert expected.norm() > 0
    assert (got - expected).norm() <= 1e-4 * expected.norm()
