"""`ModelGradients`, a ready gradient creator for torch models, and the shortcuts to a transformers model's gradient.

A shortcut is taken only where it is known, or has been seen, to give the same gradient.
"""

import copy
import threading
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from batchwright._engine.core.errors import ArgumentError, brief
from batchwright._engine.core.features import IGNORE
from batchwright.gradients._state import HOOKS, Captured, matching

# These classes are their base model, then the named modules on each position alone, then a mean cross entropy.
_HEADS = {
    "BertForMaskedLM": ("cls",),
    "DistilBertForMaskedLM": ("vocab_transform", "activation", "vocab_layer_norm", "vocab_projector"),
    "RobertaForMaskedLM": ("lm_head",),
    "XLMRobertaForMaskedLM": ("lm_head",),
    "GPT2LMHeadModel": ("lm_head",),
    "LlamaForCausalLM": ("lm_head",),
    "MistralForCausalLM": ("lm_head",),
    "Qwen2ForCausalLM": ("lm_head",),
    "Qwen3ForCausalLM": ("lm_head",),
}
_TOKEN_KEYS = {"input_ids", "attention_mask", "token_type_ids", "position_ids", "labels"}
WIDE_TYPES = {torch.float32, torch.float64}
_CAUSAL = ("ForCausalLM", "LMHeadModel")
_UNSHIFTED = ("ForMaskedLM", "ForSequenceClassification", "ForTokenClassification", "ForImageClassification")
# In these, only masked attention mixes positions. In others a convolution or a pooling may reach into the padding.
_ENCODERS = {"albert", "bert", "distilbert", "electra", "modernbert", "roberta", "xlm-roberta"}
_DECODERS = {"gemma", "gemma2", "gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3"}
_TOKEN_HEADS = ("ForMaskedLM", "ForCausalLM", "LMHeadModel", "ForTokenClassification")
_TOLERANCE = 1e-4
# How many axes these inputs have in a batch.
_BATCHED_RANKS = {"input_ids": 2, "pixel_values": 4}
# Frozen parameters are thawed for the length of a call, and two threads must not undo that for each other.
_THAWING = threading.RLock()


class ModelGradients:
    """Called on one side of a batch, gives the gradient of the model's loss as one flat vector.

    It leaves `.grad`, `requires_grad`, the train or eval mode and hooks as it found them.

    Args:
        model: A torch module. By default its loss is `model(**side).loss`.
        parameters: Shell patterns for the names of parameters or of the modules that hold them, frozen or not.
            `None` takes the parameters that require grad at the time of the call.
        loss: A function `loss(model, side)`, for any other model or input.
        criterion: A function of the model's output for a side without its labels, and of those labels.
            Unlike `loss`, it lets two sides share a forward pass.
        fast: Whether a `GradientTrainingDataset` may take shortcuts. A direct call never does.
    """

    def __init__(
        self,
        model: nn.Module,
        parameters: str | Iterable[str] | None = None,
        *,
        loss: Callable[[Any, Any], torch.Tensor] | None = None,
        criterion: Callable[[Any, Any], torch.Tensor] | None = None,
        fast: bool = True,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise ArgumentError(f"model is {brief(model)}; give a torch.nn.Module.")
        if loss is not None and criterion is not None:
            raise ArgumentError("Both loss and criterion are given; give one of them.")
        self.model, self.loss, self.criterion, self.fast = model, loss, criterion, fast
        self._patterns = None if parameters is None else [parameters] if isinstance(parameters, str) else [*parameters]
        if not all(isinstance(pattern, str) for pattern in self._patterns or ()):
            raise ArgumentError("parameters holds something other than strings; give name patterns such as '*.bias'.")
        self._selected()

    @property
    def names(self) -> list[str]:
        """The parameters in the vector, in the order of `named_parameters`."""
        return list(self._selected())

    @property
    def size(self) -> int:
        """The length of the vector."""
        return sum(parameter.numel() for parameter in self._selected().values())

    def __call__(self, side: Any) -> torch.Tensor:
        with self._differentiating() as parameters:
            return _flat_gradient(self._plain_loss(self._prepare(side)), parameters)

    def split(self, vector: torch.Tensor) -> dict[str, torch.Tensor]:
        """Cut a vector into views that have the parameters' names and shapes. Leading axes are kept."""
        selected = self._selected()
        sizes = [parameter.numel() for parameter in selected.values()]
        if vector.shape[-1:] != (sum(sizes),):
            raise ArgumentError(f"vector has the shape {tuple(vector.shape)}; its last axis must be {sum(sizes)} long.")
        return {
            name: piece.view((*vector.shape[:-1], *parameter.shape))
            for (name, parameter), piece in zip(selected.items(), vector.split(sizes, -1), strict=True)
        }

    def _allows_shortcuts(self) -> bool:
        # A subclass that changes the call must be called.
        return self.fast and type(self).__call__ is ModelGradients.__call__

    def _is_full_precision(self) -> bool:
        dtypes = {parameter.dtype for parameter in self.model.parameters() if parameter.is_floating_point()}
        return not autocasts() and dtypes <= WIDE_TYPES

    def _each(self, sides: Mapping[str, Any], deliver: Callable[[str, torch.Tensor], None]) -> None:
        """Hand over each side's gradient as soon as it is there, so that it can be narrowed before the next."""
        with self._differentiating() as parameters:
            inputs = [self._prepare(side) for side in sides.values()]
            shared, last = self._can_share_forward(inputs), list(sides)[-1]
            for name, loss in zip(sides, self._losses(inputs, shared), strict=True):
                deliver(name, _flat_gradient(loss, parameters, keep_graph=shared and name != last))

    def _difference(self, factual: Any, alternative: Any) -> torch.Tensor:
        """The factual gradient minus the alternative one, from one backward pass through the losses' difference."""
        with self._differentiating() as parameters:
            inputs = [self._prepare(factual), self._prepare(alternative)]
            one, other = self._losses(inputs, self._can_share_forward(inputs))
            return _flat_gradient(one - other, parameters)

    def _can_share_forward(self, sides: Sequence[Any]) -> bool:
        """Whether there are two sides that differ only in their labels, and no dropout."""
        if self.loss is not None or len(sides) < 2 or any(module.training for module in self.model.modules()):
            return False
        first, second = sides
        has_same_keys = "labels" in first and first.keys() == second.keys()
        return has_same_keys and all(_same(first[key], second[key]) for key in _without_labels(first))

    def _losses(self, sides: Sequence[Any], shared: bool) -> Iterator[torch.Tensor]:
        """Each side's loss. They come lazily, so that sides that share nothing need not hold their graphs at once."""
        is_models_loss = self.loss is None and self.criterion is None
        if not shared:
            for side in sides:
                yield from (is_models_loss and _labelled_position_losses(self.model, [side])) or [
                    self._plain_loss(side)
                ]
        elif self.criterion is not None:
            outputs = self.model(**_without_labels(sides[0]))
            yield from [_checked(self.criterion(outputs, side["labels"])) for side in sides]
        elif losses := _labelled_position_losses(self.model, sides):
            yield from losses
        else:
            first, second = sides
            outputs = self.model(**first)
            yield _reported_loss(outputs, first)
            rescored = _rescored_loss(self.model, outputs, first["labels"], second["labels"])
            yield self._plain_loss(second) if rescored is None else rescored

    def _plain_loss(self, side: Any) -> torch.Tensor:
        if self.loss is not None:
            return _checked(self.loss(self.model, side))
        if self.criterion is None:
            return _reported_loss(self.model(**side), side)
        if "labels" not in side:
            raise ArgumentError(f"A side has the keys {brief(list(side))}; add 'labels', which criterion needs.")
        return _checked(self.criterion(self.model(**_without_labels(side)), side["labels"]))

    def _prepare(self, side: Any) -> Any:
        side = _moved(side, next(self.model.parameters()).device)
        return _as_model_inputs(side) if self.loss is None else side

    def _selected(self) -> dict[str, nn.Parameter]:
        if self._patterns is None:
            wanted = {id(parameter) for parameter in self.model.parameters() if parameter.requires_grad}
        else:
            # A tied parameter answers to each of its names.
            everything = dict(self.model.named_parameters(remove_duplicate=False))
            wanted = {id(everything[name]) for pattern in self._patterns for name in matching(everything, pattern)}
        if not wanted:
            raise ArgumentError("No parameter is selected. Let some require grad, or give name patterns as parameters.")
        return {name: parameter for name, parameter in self.model.named_parameters() if id(parameter) in wanted}

    @contextmanager
    def _differentiating(self) -> Iterator[list[nn.Parameter]]:
        """Switch autograd on, and yield the selected parameters, thawed."""
        with torch.inference_mode(False), torch.enable_grad(), ExitStack() as on_exit:
            on_exit.enter_context(_THAWING)
            parameters = list(self._selected().values())
            frozen = [parameter for parameter in parameters if not parameter.requires_grad]
            if not frozen:
                on_exit.close()  # Nothing to guard, so other threads need not wait.
            for parameter in frozen:
                on_exit.callback(parameter.requires_grad_, False)
                parameter.requires_grad_(True)
            yield parameters


def autocasts() -> dict[str, torch.dtype]:
    """This thread's autocast settings, by kind of device."""
    return {kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda", "mps") if torch.is_autocast_enabled(kind)}


def _moved(value: Any, device: torch.device) -> Any:
    """`value` in new containers, with its tensors on `device`."""
    if isinstance(value, torch.Tensor):
        # Autograd refuses tensors that were made in inference mode, but takes their copies.
        return value.to(device, copy=value.is_inference())
    if isinstance(value, Mapping):
        return {key: _moved(part, device) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_moved(part, device) for part in value)
    return value


def _as_model_inputs(side: Any) -> dict[str, Any]:
    """Give `side` exactly one batch axis: a lone item has none, and stacked tokenizer outputs have two."""
    if not isinstance(side, dict):
        raise ArgumentError(
            f"A side is {brief(side)}; give a mapping of the model's keyword arguments, "
            "or give ModelGradients a loss(model, side)."
        )
    tensors = {key: value for key, value in side.items() if isinstance(value, torch.Tensor)}
    main = next((key for key in _BATCHED_RANKS if key in tensors), None)
    if main is None:
        return side
    surplus = tensors[main].ndim - _BATCHED_RANKS[main]
    if surplus == -1:
        return side | {key: tensor[None] for key, tensor in tensors.items()}
    if surplus == 1 and tensors[main].shape[1] == 1:
        return side | {key: tensor.squeeze(1) for key, tensor in tensors.items() if tensor.ndim > 1}
    return side


def _without_labels(side: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in side.items() if key != "labels"}


def _same(one: object, other: object) -> bool:
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        return one.dtype == other.dtype and torch.equal(one, other)
    return one is other


def _reported_loss(outputs: Any, side: Mapping[str, Any]) -> torch.Tensor:
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else getattr(outputs, "loss", None)
    if loss is None:
        raise ArgumentError(
            f"The model's output has no loss for a side with the keys {brief(list(side))}. "
            "Add 'labels' to the side, or give ModelGradients a loss or a criterion."
        )
    return _checked(loss)


def _checked(loss: object) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        found = f"has the shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else f"is {brief(loss)}"
        raise ArgumentError(f"The loss {found}; return a tensor that holds one number.")
    if not loss.requires_grad:
        raise ArgumentError("The loss depends on no parameter that requires grad; do not detach it.")
    return loss


def _flat_gradient(loss: torch.Tensor, parameters: Sequence[nn.Parameter], keep_graph: bool = False) -> torch.Tensor:
    gradients = torch.autograd.grad(loss, parameters, retain_graph=keep_graph, materialize_grads=True)
    return torch.cat([gradient.detach().to_dense().to(parameters[0].device).reshape(-1) for gradient in gradients])


# Shortcuts to the loss.


def _labelled_position_losses(model: Any, sides: Sequence[Mapping[str, Any]]) -> list[torch.Tensor] | None:
    """The losses of sides that differ only in labels, with the vocabulary head run only where one has a label."""
    head = _known_head(model)
    if head is None or not all(_is_plain_token_batch(side) for side in sides):
        return None
    labels = torch.stack([side["labels"] for side in sides])
    causal = type(model).__name__.endswith(_CAUSAL)
    options = {"use_cache": False} if causal else {}
    hidden = model.base_model(**_without_labels(sides[0]), **options, return_dict=True).last_hidden_state
    if causal:
        hidden, labels = hidden[:, :-1], labels[..., 1:]
    labelled = (labels != IGNORE).any(0)
    logits = hidden[labelled.to(hidden.device)]
    for module in head:
        logits = module(logits)
    if causal:
        logits = logits.float()  # As the causal models' own loss does.
    return [cross_entropy(logits, targets.to(logits.device)) for targets in labels[:, labelled]]


def _rescored_loss(model: Any, outputs: Any, scored: Any, wanted: Any) -> torch.Tensor | None:
    """The loss for the labels `wanted`, from the `outputs` of a call with the labels `scored`.

    Only for transformers' classes whose logits do not depend on labels, and only if a cross entropy gives the
    loss that the model has just reported.
    """
    name, logits = type(model).__name__, getattr(outputs, "logits", None)
    if not (name.endswith(_CAUSAL + _UNSHIFTED) and _is_stock_model(model)) or model.config.is_encoder_decoder:
        return None
    if logits is None or not all(_are_class_ids(labels, logits.shape[:-1]) for labels in (scored, wanted)):
        return None
    if name.endswith(_CAUSAL):
        logits, scored, wanted = logits[:, :-1].float(), scored[:, 1:], wanted[:, 1:]
    logits = logits.flatten(0, -2)
    with torch.no_grad():
        check = cross_entropy(logits, scored.flatten().to(logits.device))
        if not torch.allclose(check.double(), outputs.loss.double(), rtol=1e-6, atol=0):
            return None
    return cross_entropy(logits, wanted.flatten().to(logits.device))


def _known_head(model: Any) -> list[nn.Module] | None:
    names = _HEADS.get(type(model).__name__)
    if names is None or not _is_stock_model(model):
        return None
    head = [getattr(model, name) for name in names]
    parts = [part for module in head for part in module.modules()]
    return head if all(_is_stock_layer(part, model) and _is_untouched(part) for part in parts) else None


def _is_stock_model(model: Any) -> bool:
    """Whether the model is an unchanged class of transformers, with that library's loss."""
    if not type(model).__module__.startswith("transformers.models.") or not _is_untouched(model):
        return False
    if hasattr(model, "_loss_function") or any(getattr(nn.modules.module, f"_global{kind}") for kind in HOOKS):
        return False
    if type(model).__name__.endswith(_CAUSAL) and getattr(model, "loss_type", None) not in (None, "ForCausalLM"):
        return False
    loss = getattr(model, "mlm_loss_fct", None)  # DistilBERT keeps its loss where users can replace it.
    return loss is None or (
        type(loss) is nn.CrossEntropyLoss
        and _is_untouched(loss)
        and loss.weight is None
        and (loss.reduction, loss.ignore_index, loss.label_smoothing) == ("mean", IGNORE, 0)
    )


def _is_stock_layer(layer: nn.Module, model: nn.Module) -> bool:
    kind = type(layer)
    is_from_library = kind.__module__ in (type(model).__module__, "transformers.activations")
    return is_from_library or kind in (nn.Linear, nn.LayerNorm, nn.ReLU, nn.GELU, nn.SiLU)


def _is_untouched(module: nn.Module) -> bool:
    return "forward" not in vars(module) and not any(getattr(module, kind) for kind in HOOKS)


def _is_plain_token_batch(side: Mapping[str, Any]) -> bool:
    ids = side.get("input_ids")
    is_batch = isinstance(ids, torch.Tensor) and ids.ndim == 2
    return is_batch and side.keys() <= _TOKEN_KEYS and _are_class_ids(side.get("labels"), side["input_ids"].shape)


def _are_class_ids(labels: object, shape: torch.Size) -> bool:
    return isinstance(labels, torch.Tensor) and labels.dtype == torch.int64 and labels.shape == shape


# Cutting off the columns that are padding in every row.


class Trimmer:
    """Cuts the padding off the sides for one creator.

    With a `ModelGradients` and a stock model, that is known to be exact. Any other creator around such a model may
    read the padding itself, so it is first tried on one side with and without the padding.
    """

    def __init__(self) -> None:
        self._creator: Any = None
        self._models: list[Any] = []
        self._agrees: dict[object, bool | None] = {}

    def trim(self, creator: Any, sides: Mapping[str, Any]) -> Mapping[str, Any]:
        if creator is not self._creator:
            is_ours = isinstance(creator, ModelGradients)
            modules = [creator.model] if is_ours else Captured({"creator": creator}, ()).modules.values()
            self._creator, self._models, self._agrees = creator, _transformers_in(modules), {}
        if not self._models or (isinstance(creator, ModelGradients) and not creator.fast):
            return sides
        return {name: self._trim_side(creator, side) for name, side in sides.items()}

    def _trim_side(self, creator: Any, side: Any) -> Any:
        if not isinstance(side, dict | UserDict) or (short := _trimmed(side, self._models)) is None:
            return side
        if isinstance(creator, ModelGradients) and _is_exact(creator, short):
            return short
        form = tuple(short), short["labels"].ndim, bool(side["attention_mask"][..., 0].any())
        if self._agrees.get(form) is None:
            self._agrees[form] = _gives_the_same(creator, side, short)
        return short if self._agrees[form] else side


def _trimmed(side: Any, models: list[Any]) -> Any:
    """A copy of the side without its padding. None if there is none, or if the loss may depend on it."""
    is_plain = all(isinstance(value, torch.Tensor) and value.numel() for value in side.values())
    if not (is_plain and {"input_ids", "attention_mask", "labels"} <= set(side) <= _TOKEN_KEYS):
        return None
    shape, labels = side["attention_mask"].shape, side["labels"]
    aligned = [key for key in side if side[key].shape == shape]
    if not shape or set(side) - {*aligned, "labels"}:
        return None
    real = (side["attention_mask"] != 0).reshape(-1, shape[-1])
    if (real[:, 0].any() and real[:, -1].any()) or not all(map(_ignores_padding, models)):
        return None
    if "labels" in aligned:
        # A label is predicted at its own position, or at the one before.
        scored = (labels != IGNORE).reshape(real.shape).to(real.device)
        reads_padding = (scored & ~real).any() or (scored[:, 1:] & ~real[:, :-1]).any()
    else:
        reads_padding = not real[:, 0].all()
    if reads_padding or not real.any():
        return None
    first, last = real.any(0).nonzero()[[0, -1], 0].tolist()
    start = first if all(model.config.model_type in _DECODERS for model in models) else 0
    if last + 1 - start == shape[-1]:
        return None
    short = copy.copy(side)
    short.update({key: side[key][..., start : last + 1].clone() for key in aligned})
    if start and "position_ids" not in side:
        ids = short["input_ids"]
        short["position_ids"] = torch.arange(start, last + 1, device=ids.device).expand(ids.shape)
    return short


def _ignores_padding(model: Any) -> bool:
    """Whether padding changes no output. Dropout is drawn by shape, and some rotary embeddings follow the width."""
    config = getattr(model, "config", None)
    rope = str(getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None))
    is_known = getattr(config, "model_type", None) in _ENCODERS | _DECODERS
    follows_width = "dynamic" in rope or "longrope" in rope
    return is_known and not follows_width and not any(layer.training for layer in model.modules())


def _is_exact(creator: ModelGradients, side: Any) -> bool:
    """Whether only the code of transformers and torch runs, with a loss that reads no padded position."""
    model: Any = creator.model
    if not (creator._allows_shortcuts() and creator.loss is creator.criterion is None and _is_stock_model(model)):
        return False
    if side["labels"].shape == side["input_ids"].shape:
        has_plain_head = type(model).__name__.endswith(_TOKEN_HEADS)
    else:
        has_plain_head = type(model).__name__.endswith("Classification") and model.config.model_type in _ENCODERS
    return has_plain_head and all(
        type(layer).__module__.startswith(("transformers.", "torch.nn.modules.")) and _is_untouched(layer)
        for layer in model.modules()
    )


def _gives_the_same(creator: Callable[[Any], Any], side: Any, short: Any) -> bool | None:
    """Try the creator with and without the padding. None stands for a gradient of 0, which shows nothing."""
    try:
        # It may change its argument, or write into the same buffer again.
        cheap = creator(copy.deepcopy(short)).detach().to(torch.float32, copy=True)
        whole = creator(copy.deepcopy(side)).detach().float()
        size = float(whole.norm())
        return whole.shape == cheap.shape and float((whole - cheap).norm()) <= _TOLERANCE * size if size else None
    except Exception:
        return False  # If the padding was not the cause, the error comes again in the real call.


def _transformers_in(modules: Iterable[nn.Module]) -> list[Any]:
    """The transformers models among these modules, or inside them."""
    found: list[Any] = []
    for module in modules:
        is_pretrained = any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)
        found += [module] if is_pretrained else _transformers_in(module.children())
    return found
