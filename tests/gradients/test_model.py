import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from gradients.tiny import Items, Square, assert_agrees, backward_gradient, square_loss, token_items, transformer
from torch import nn
from transformers import ResNetConfig, ResNetForImageClassification, T5Config, T5ForConditionalGeneration

from batchwright.gradients import GradientTrainingDataset, ModelGradients

MAIN = ["BertForMaskedLM", "DistilBertForMaskedLM", "GPT2LMHeadModel"]
OTHERS = ["RobertaForMaskedLM", "XLMRobertaForMaskedLM"]
OTHERS += ["LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"))]
SIDE = token_items()[0]["factual"]
BATCHED = {key: value[None] for key, value in SIDE.items()}


def first_row(items, creator, **options):
    return GradientTrainingDataset(items, creator, **{"device": "cpu"} | options)[0]


@contextlib.contextmanager
def passes(body):
    """Count forward passes through `body`, and backward passes."""
    counts, grad = [0, 0], torch.autograd.grad

    def count(kind):
        counts[kind] += 1

    with body.register_forward_hook(lambda *_: count(0)), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.autograd, "grad", lambda *arguments, **options: count(1) or grad(*arguments, **options))
        yield counts


def check_against_backward(model, items, forwards, body=None):
    """Both fast paths and the plain one give what `backward` gives, in the expected number of passes."""
    batch = GradientTrainingDataset(items, None)._merge_batch(list(range(len(items))))
    factual, alternative = (backward_gradient(model, batch[side]) for side in ("factual", "alternative"))
    for source, fast, expected in (
        ("factual", True, [forwards, 2]),
        (None, True, [forwards, 1]),
        (None, False, [2, 2]),
    ):
        with passes(body or model.base_model) as counts:
            row = first_row(items, ModelGradients(model, fast=fast), source=source)
        assert counts == expected
        assert_agrees(row["target"], factual - alternative)
        if source:
            assert_agrees(row["source"], factual)


@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize(("tied", "same_inputs"), [(True, False), (False, True), (False, False)])
def test_fast_and_plain_paths_agree(name, tied, same_inputs):
    model = transformer(name, tie_word_embeddings=tied)
    assert (model.get_input_embeddings().weight is model.get_output_embeddings().weight) == tied
    check_against_backward(model, token_items(same_inputs), forwards=1 if same_inputs else 2)


@pytest.mark.parametrize("name", MAIN + OTHERS)
def test_the_head_runs_on_labelled_positions_only(name, monkeypatch):
    model, shapes, linear = transformer(name), [], nn.functional.linear
    check_against_backward(model, token_items(), forwards=1)

    def recorded(inputs, weight, bias):
        if weight is model.get_output_embeddings().weight:
            shapes.append(inputs.shape)
        return linear(inputs, weight, bias)

    monkeypatch.setattr(nn.functional, "linear", recorded)
    first_row(token_items(), ModelGradients(model))
    assert shapes == [(5, 16)]


@pytest.mark.parametrize("name", ["GPTNeoXForCausalLM", "ElectraForMaskedLM", "BertForTokenClassification"])
def test_other_library_models_share_the_forward_pass(name):
    check_against_backward(transformer(name, num_labels=40), token_items(), forwards=1)


def test_a_loss_with_another_term_is_left_to_the_model():
    model = transformer("MixtralForCausalLM", num_local_experts=2, output_router_logits=True)
    check_against_backward(model, token_items(), forwards=2)


def test_a_model_that_feeds_on_its_labels_runs_twice():
    config = T5Config(vocab_size=40, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0)
    model = T5ForConditionalGeneration(config).eval()
    check_against_backward(model, token_items(), forwards=2, body=model.decoder)


class Blurring(nn.Linear):
    def forward(self, hidden):
        return super().forward(hidden + hidden.mean(-2, keepdim=True))


def subclass(model):
    class DistilBertForMaskedLM(type(model)):
        def forward(self, **inputs):
            outputs = super().forward(**inputs)
            outputs.loss = outputs.loss.square()
            return outputs

    model.__class__ = DistilBertForMaskedLM


def double_the_loss(_, __, outputs):
    outputs.loss = 2 * outputs.loss


@pytest.mark.parametrize(
    ("change", "forwards"),
    [
        (subclass, 2),
        (lambda model: model.register_forward_hook(double_the_loss), 2),
        (lambda model: setattr(model.mlm_loss_fct, "label_smoothing", 0.3), 2),
        (lambda model: setattr(model, "vocab_transform", Blurring(16, 16).eval()), 1),
        (lambda model: model.vocab_transform.register_forward_hook(lambda _, __, out: out.cumsum(-2)), 1),
    ],
    ids=["subclass", "model hook", "smoothing", "head layer", "head hook"],
)
def test_a_customised_model_keeps_its_loss(change, forwards):
    model = transformer("DistilBertForMaskedLM")
    change(model)
    check_against_backward(model, token_items(), forwards)


def test_a_replaced_causal_loss_is_used():
    model = transformer("GPT2LMHeadModel")
    model.loss_function = lambda logits, labels, **_: (logits[..., 0] * labels).mean()
    check_against_backward(model, token_items(), forwards=2)


def test_a_subclass_of_the_creator_is_called():
    class Signs(ModelGradients):
        def __call__(self, side):
            return super().__call__(side).sign()

    assert first_row(token_items(), Signs(transformer(MAIN[0])))["source"].unique().tolist() == [-1, 0, 1]


@pytest.mark.parametrize("name", MAIN)
def test_a_side_without_labelled_tokens_has_a_zero_gradient_on_both_paths(name):
    items = [{"factual": SIDE | {"labels": torch.full((7,), -100)}, "alternative": SIDE}]
    for fast in (True, False):
        row = first_row(items, ModelGradients(transformer(name), fast=fast))
        assert not row["source"].any()
        assert row["target"].isfinite().all()


def test_training_mode_draws_dropout_for_each_side():
    model, rows = transformer(MAIN[0]).train(), []
    for fast in (True, False):
        torch.manual_seed(0)
        with passes(model.bert) as counts:
            rows.append(first_row(token_items(), ModelGradients(model, fast=fast), source=None))
        assert counts == [2, 1 if fast else 2]
    assert_agrees(rows[0]["target"], rows[1]["target"])


def test_narrow_dtypes_and_the_cache_take_two_backward_passes(tmp_path):
    def backwards(model, **options):
        with passes(model.bert) as counts:
            first_row(token_items(), ModelGradients(model), source="diff", **options)
        return counts[1]

    model = transformer(MAIN[0])
    assert backwards(model) == backwards(model, dtype=torch.float64) == 1
    assert backwards(model, dtype=torch.bfloat16) == 2
    assert backwards(model, cache_dir=tmp_path, cache_key_fields=["text"]) == 2
    with torch.autocast("cpu"):
        assert backwards(model) == 2
    assert backwards(model.bfloat16()) == 2


def image_items(key):
    images = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    sides = {"factual": torch.tensor(0), "alternative": torch.tensor(1)}
    return Items([{side: {key: image, "labels": label} for side, label in sides.items()} for image in images], 2)


def test_an_image_model():
    config = ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic", num_labels=3)
    model, items = ResNetForImageClassification(config).eval(), image_items("pixel_values")
    check_against_backward(model, items, forwards=1)
    alone = [row["source"] for row in GradientTrainingDataset(list(items), ModelGradients(model), device="cpu")]
    assert_agrees(sum(alone) / 2, first_row(items, ModelGradients(model))["source"])


def test_a_criterion_shares_the_forward_pass_and_a_loss_does_not():
    model = nn.Sequential(nn.Conv2d(3, 2, 3), nn.Tanh(), nn.Flatten(), nn.Linear(72, 3)).eval()
    loss = ModelGradients(model, loss=lambda m, side: nn.functional.cross_entropy(m(side["input"]), side["labels"]))
    rows = []
    for creator, forwards in ((loss, 2), (ModelGradients(model, criterion=nn.CrossEntropyLoss()), 1)):
        with passes(model) as counts:
            rows.append(first_row(image_items("input"), creator))
        assert counts == [forwards, 2]
    assert_agrees(rows[1]["source"], rows[0]["source"])
    assert_agrees(rows[1]["target"], rows[0]["target"])


def test_lone_items_and_tokenizer_outputs_get_one_batch_axis():
    creator, items = ModelGradients(transformer(MAIN[0])), token_items()
    assert_agrees(creator(SIDE), backward_gradient(creator.model, BATCHED))
    nested = Items([{"factual": {key: value[None] for key, value in item["factual"].items()}} for item in items], 3)
    assert_agrees(first_row(nested, creator, target=None)["source"], first_row(items, creator)["source"])


def test_patterns_select_in_the_models_order_and_split_undoes_flattening():
    model = transformer("GPT2LMHeadModel")
    creator = ModelGradients(model, ["*.ln_f", "*.h.0.mlp.c_fc.bias", "lm_head.weight"])
    vector = creator(SIDE)
    names = ["wte.weight", "h.0.mlp.c_fc.bias", "ln_f.weight", "ln_f.bias"]
    assert creator.names == list(creator.split(vector)) == [f"transformer.{name}" for name in names]
    model(**BATCHED).loss.backward()
    for name, piece in creator.split(torch.stack([vector, vector])).items():
        assert_agrees(piece[1], model.get_parameter(name).grad)
    assert creator.size == len(vector)


def test_frozen_parameters_are_left_out_and_unused_or_sparse_ones_are_dense():
    model = nn.ModuleDict(
        {"frozen": nn.Linear(1, 1), "unused": nn.Linear(1, 1), "used": nn.Embedding(2, 1, sparse=True)}
    )
    model.frozen.requires_grad_(False)
    assert ModelGradients(model, loss=lambda model, ids: model.used(ids))(torch.tensor([1])).tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize("training", [True, False])
def test_the_model_is_left_as_it_was_found(training):
    model = transformer(MAIN[0]).train(training)
    model.bert.encoder.layer[0].requires_grad_(False)
    model.cls.predictions.bias.grad = torch.full((40,), 7.0)
    model.bert.register_forward_hook(lambda *_: None)

    def state():
        grads = [(p.requires_grad, None if p.grad is None else p.grad.tolist()) for p in model.parameters()]
        return grads, [(m.training, dict(m._forward_hooks), dict(m._forward_pre_hooks)) for m in model.modules()]

    before, creator = state(), ModelGradients(model, "*")
    assert creator.split(creator(SIDE))["bert.encoder.layer.0.output.dense.bias"].any()
    first_row(token_items(), creator)
    first_row(token_items(), creator, source=None)
    with pytest.raises(IndexError):
        creator(SIDE | {"input_ids": SIDE["input_ids"] + 100})
    assert state() == before


def test_threads_can_share_a_frozen_model():
    creator = ModelGradients(transformer(MAIN[0]).requires_grad_(False), "*.bias")
    with ThreadPoolExecutor(3) as pool:
        for gradient in list(pool.map(creator, [SIDE] * 12)):
            assert_agrees(gradient, creator(SIDE))
    assert not any(parameter.requires_grad for parameter in creator.model.parameters())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_rows_can_be_read_where_autograd_is_off(mode):
    creator = ModelGradients(transformer(MAIN[0]))
    with mode():
        row = first_row(token_items(), creator)
    assert_agrees(row["target"], first_row(token_items(), creator)["target"])


@pytest.mark.parametrize("model_device", DEVICES)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_devices_and_dtypes(model_device, device, dtype, tmp_path):
    model = transformer(MAIN[1])
    expected = first_row(token_items(), ModelGradients(model))["target"]
    cache = {"cache_dir": tmp_path, "cache_key_fields": ["text"]}
    for options in ({"source": None}, cache, cache):
        creator = ModelGradients(model.to(model_device))
        target = first_row(token_items(), creator, device=device, dtype=dtype, timing_steps=1, **options)["target"]
        assert (target.device.type, target.dtype) == (device, dtype)
        assert (target.cpu().float() - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("device", DEVICES)
def test_a_bfloat16_model(device):
    creator = ModelGradients(transformer(MAIN[2]))
    expected = creator(SIDE)
    creator.model.to(device, torch.bfloat16)
    gradient = creator(SIDE)
    assert (gradient.device.type, gradient.dtype) == (device, torch.bfloat16)
    assert (gradient.cpu() - expected).norm() < 0.1 * expected.norm()
    assert GradientTrainingDataset([], creator).device.type == ("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ModelGradients("gpt2"), "give a torch.nn.Module"),
        (lambda: ModelGradients(Square(), "v*"), r"No parameter matches 'v\*'.*\['w'\]"),
        (lambda: ModelGradients(Square(), Square().parameters()), "name patterns"),
        (lambda: ModelGradients(Square().requires_grad_(False)), "No parameter is selected"),
        (lambda: ModelGradients(Square(), loss=square_loss, criterion=square_loss), "give one of them"),
        (lambda: ModelGradients(Square())(torch.ones(1)), "give a mapping"),
        (lambda: ModelGradients(Square(), criterion=square_loss)({"x": 1}), "add 'labels'"),
        (lambda: ModelGradients(Square(), loss=lambda m, x: m.w * x)(torch.ones(2)), r"shape \(2,\)"),
        (lambda: ModelGradients(Square(), loss=lambda m, x: x)(torch.ones(1)), "do not detach"),
        (lambda: ModelGradients(Square()).split(torch.ones(2)), "must be 1 long"),
        (lambda: ModelGradients(transformer(MAIN[0]))({"input_ids": SIDE["input_ids"]}), "has no loss"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
