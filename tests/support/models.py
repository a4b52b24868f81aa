"""Tiny random models. Large initial weights make a leak between documents move the logits far."""

import numpy as np
import torch
import transformers

import batchwright as bw

VOCABULARY = 300
_COMMON = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "bos_token_id": 1, "eos_token_id": 2}
_ATTENTION = {"num_attention_heads": 4, "intermediate_size": 64, "initializer_range": 0.2}
_SETTINGS = {
    "gpt2": {"n_head": 4, "initializer_range": 0.2, "attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0},
    "llama": _ATTENTION,
    "mistral": {**_ATTENTION, "num_key_value_heads": 2, "sliding_window": 3},
    "roberta": {**_ATTENTION, "is_decoder": True, "pad_token_id": 1},
    "stablelm": {**_ATTENTION, "num_key_value_heads": 4},
    "bloom": {"n_head": 4},
    "mamba": {"state_size": 4},
}


def tiny_model(kind, attention="eager"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_COMMON, **_SETTINGS[kind])
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def unfit_model(kind):
    """A "t5" or a masked-LM "bert", which causal batches would teach to copy."""
    if kind == "t5":
        sizes = {"d_model": 16, "d_ff": 16, "d_kv": 4, "num_layers": 1, "decoder_start_token_id": 0}
        return transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=VOCABULARY, **sizes))
    return transformers.BertForMaskedLM(transformers.BertConfig(**_COMMON, **_ATTENTION))


def random_store(count, seed=0, masked=False):
    random = np.random.default_rng(seed)
    documents = [random.integers(3, VOCABULARY, length) for length in random.integers(1, 12, count)]
    return bw.from_tokens(documents, loss_masks=[ids % 3 > 0 for ids in documents] if masked else None)


def loss_alone(model, store):
    """The mean loss over all targets, one document at a time."""
    total = count = 0
    for document in store:
        ids = torch.from_numpy(document["input_ids"]).long()
        losses = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        losses = losses[torch.from_numpy(document["loss_mask"][1:])] if "loss_mask" in document else losses
        total, count = total + losses.sum(), count + len(losses)
    return total / count


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
