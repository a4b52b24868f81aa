"""Readers of what a store holds once for each document: labels, and extra values such as a margin."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress
from typing import Any, Self

import numpy as np

from batchwright._engine.core.columns import LOSS_WEIGHTS
from batchwright._engine.core.documents import Documents
from batchwright._engine.core.errors import ArgumentError, InputError, brief
from batchwright._engine.core.features import LABEL, Features, Field, decode_values, numbered
from batchwright._engine.core.ragged import Array
from batchwright._engine.objectives.model import Model

_UNLABELLED = -1
_LOOKED_AT_ONCE = 2**12
_DEFAULT_TYPES = {"missing": "float32", "bool": "bool", "int": "int64", "float": "float32", "text": "object"}


def field_named(features: Features, name: str) -> Field | None:
    return next((field for field in features.values if field.name == name), None)


def has_value(features: Features, name: str) -> bool:
    return field_named(features, name) is not None


def read_values(store: Documents, documents: Array, name: str) -> list[Any]:
    """Read a value of each document. All have None in a store that lacks it."""
    if not (len(documents) and has_value(store.features, name)):
        return [None] * len(documents)
    return decode_values(store.values(documents, name))


@dataclass(frozen=True)
class ExtraValue:
    """Reads a value that reaches the batch under its name. `fill` stands where a document or its source has none."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    fill: Any

    @classmethod
    def of(cls, name: str, stores: Sequence[Documents]) -> Self:
        """Choose a type and shape for the value in all the stores, which must agree in its kind."""
        fields = [field for store in stores for field in store.features.values if field.name == name]
        known = [field for field in fields if field.kind != "missing"] or fields
        if len({(field.kind == "text", field.is_list) for field in known}) > 1:
            raise ArgumentError(
                f"The sources differ in whether {name!r} holds texts, numbers or lists. Give it another name in one."
            )
        columns = [field.column for field in known if field.column]
        if known[0].kind == "text":
            return cls(name, "object", (), None)
        types = [column.dtype or _DEFAULT_TYPES[field.kind] for field, column in zip(known, columns, strict=True)]
        if any(field.kind == "float" for field in known):
            types = [kind for kind in types if kind.startswith("float")] or ["float32"]
        shape = (columns[0].shape or (_first_width(stores, name),)) if known[0].is_list else ()
        return cls(name, np.result_type(*types).name, shape, 1 if name == LOSS_WEIGHTS else columns[0].pad_value)

    def __call__(self, store: Documents, documents: Array) -> Array:
        stored = read_values(store, documents, self.name)
        if self.dtype == "object":
            return np.fromiter(stored, object, len(stored))
        values = np.full((len(documents), *self.shape), self.fill, self.dtype)
        present = [index for index, value in enumerate(stored) if value is not None]
        if wrong := [index for index in present if self.shape and len(stored[index]) != self.shape[0]]:
            origin = store.origin(int(documents[wrong[0]]))
            raise InputError(
                f"{self.name!r} at {origin.file}, record {origin.record} lists {len(stored[wrong[0]])} numbers, but "
                f"the first lists {self.shape[0]}. Give all one length, or prepare it as metadata."
            )
        if present:
            values[present] = [stored[index] for index in present]
        return values


@dataclass(frozen=True)
class LabelReader:
    """Reads labels as float64, which holds every class exactly, with NaN for a document that has none.

    A list becomes a vector of `width` numbers. If the field has `names` and no scores, it lists classes, whose
    places become 1. `numbers` holds a model's number for each of the field's names, of its `outputs` in all.
    """

    field: Field
    width: int
    numbers: tuple[int, ...] = ()
    outputs: int = 0

    @classmethod
    def of(cls, stores: Sequence[Documents]) -> "LabelReader | None":
        """The reader for these stores, which agree in their fields. None if no document has a label."""
        field = field_named(stores[0].features, LABEL)
        if field is None or (field.kind == "missing" and not (field.is_list and field.names)):
            return None
        if not field.is_list:
            return cls(field, 0)
        return cls(field, len(field.names) if field.names else _first_width(stores, LABEL))

    @property
    def has_classes(self) -> bool:
        """Whether a label is one class, and not a score or a vector."""
        return not self.field.is_list and self.field.kind != "float"

    def __call__(self, store: Documents, documents: Array) -> Array:
        values = numbered(self.field, read_values(store, documents, LABEL))
        if self.field.is_list:
            vectors = self._vectors(values, store, documents)
            if not self.numbers:
                return vectors
            reordered: Array = np.repeat(vectors[:, :1] * 0, self.outputs, axis=1)  # NaN stays.
            reordered[:, self.numbers] = vectors
            return reordered
        labels = np.array(values, np.float64)
        if self.has_classes:
            labels[labels == _UNLABELLED] = np.nan
        if self.numbers:
            is_labelled = ~np.isnan(labels)
            labels[is_labelled] = np.take(self.numbers, labels[is_labelled].astype(np.int64))
        return labels

    def _vectors(self, values: list[Any], store: Documents, documents: Array) -> Array:
        is_labelled = [value is not None for value in values]
        lists, rows = list(compress(values, is_labelled)), np.flatnonzero(is_labelled)
        lengths = np.fromiter(map(len, lists), np.int64, len(lists))
        items = np.fromiter(chain.from_iterable(lists), np.float64, int(lengths.sum()))
        vectors = np.full((len(values), self.width), np.nan)
        if self.field.names and self.field.kind != "float":
            vectors[rows] = 0
            vectors[rows.repeat(lengths), items.astype(np.int64)] = 1
            return vectors
        if len(wrong := np.flatnonzero(lengths != self.width)):
            origin = store.origin(int(documents[rows[wrong[0]]]))
            problem = (
                f"other labels have a number for each of the {self.width} label_names. To list classes, use their names"
                if self.field.names
                else f"the first label lists {self.width}. If they are the numbers of classes, give prepare their "
                "label_names"
            )
            raise InputError(
                f"The label at {origin.file}, record {origin.record} lists {lengths[wrong[0]]} numbers, but {problem}."
            )
        vectors[rows] = items.reshape(len(rows), self.width)
        return vectors

    def numbered_as(self, model: Model) -> Self:
        """Match the classes to the model's by name. A head without names gets the store's, for later loaders."""
        config, names, unmatched = model.config, self.field.names, replace(self, numbers=())
        if not names or (self.field.kind == "float" and not self.field.is_list):
            return unmatched
        known = {str(name): int(number) for number, name in config.id2label.items()}
        if all(name == f"LABEL_{number}" for name, number in known.items()) and not set(names) <= set(known):
            # transformers reads id2label, but users may have set only its inverse.
            known = {str(name): int(number) for name, number in (config.label2id or {}).items() if name not in known}
        has_only_names = self.field.kind == "text"
        fix = "Load the model with id2label={0: ..., 1: ...}, which names all the classes as the data does."
        if not known:
            if len(names) == config.num_labels:
                config.id2label, config.label2id = dict(enumerate(names)), {name: i for i, name in enumerate(names)}
            elif has_only_names and self.has_classes and len(names) < config.num_labels:
                raise ArgumentError(
                    f"The store has the classes {brief(names)}, and the model has {config.num_labels} without names, "
                    f"so their numbers are unknown. {fix}"
                )
            return unmatched
        known = {name.casefold(): number for name, number in known.items()} | known
        numbers = [known.get(name, known.get(name.casefold(), -1)) for name in names]
        if not has_only_names and set(numbers) == {-1}:
            return unmatched  # The file has numbers of its own, and only calls them otherwise.
        if -1 in numbers:
            raise ArgumentError(
                f"The store has the class {brief(names[numbers.index(-1)])}, but the model's are "
                f"{brief(list(config.id2label.values()))}. {fix}"
            )
        return replace(self, numbers=tuple(numbers), outputs=config.num_labels)

    def check_head(self, model: Model) -> None:
        """Refuse a wrong `num_labels`, from which transformers chooses a classifier's loss."""
        outputs = model.config.num_labels
        if self.has_classes:
            classes = len(self.field.names or ())
            fits, held = outputs >= max(classes, 2), f"{classes} classes" if classes else "classes"
            fix = f"num_labels={max(classes, 2)}" if classes else "one for each class, or write scores as in 3.0"
        else:
            width = self.outputs if self.numbers and self.field.kind != "float" else self.width or 1
            fits, held, fix = outputs == width, f"vectors of {width}" if self.width else "scores", f"num_labels={width}"
        if not fits:
            raise ArgumentError(f"The model has num_labels={outputs}, but the labels are {held}. Give it {fix}.")


def _first_width(stores: Sequence[Documents], name: str) -> int:
    """The length of the first list that a document has under that name."""
    for store in stores:
        for first in range(0, len(store) if has_value(store.features, name) else 0, _LOOKED_AT_ONCE):
            some = np.arange(first, min(first + _LOOKED_AT_ONCE, len(store)))
            if found := next(filter(None, read_values(store, some, name)), None):
                return len(found)
    raise ArgumentError(f"The {name}s are lists, but no document here has one, so their length is unknown.")
