"""Checks that stores can be used together. Each takes them by the names that a message gives them."""

from collections.abc import Mapping

from batchwright._engine.core.contents import IDS, LABEL, LOSS_MASK, Contents
from batchwright._engine.core.errors import ArgumentError, brief
from batchwright._engine.store.base import StoredDocuments


def check_same_tokenizer(stores: Mapping[str, StoredDocuments]) -> None:
    """A store that names no tokenizer, such as a Megatron pair, agrees with any."""
    known = [(name, documents.tokenizer) for name, documents in stores.items() if documents.tokenizer]
    for name, tokenizer in known:
        if tokenizer.vocabulary_hash != known[0][1].vocabulary_hash:
            shown = [
                f"{owner} has {own.name} (vocabulary {own.vocabulary_hash[:8]})"
                for owner, own in (known[0], (name, tokenizer))
            ]
            raise ArgumentError(
                f"The stores differ in their tokenizer: {', and '.join(shown)}. Prepare them with the same tokenizer."
            )


def check_same_columns(stores: Mapping[str, StoredDocuments]) -> None:
    (first_name, first), *others = ((name, documents.contents) for name, documents in stores.items())
    for name, contents in others:
        _check_classes_spelled_alike({first_name: first, name: contents})
        if _columns(contents) != _columns(first):
            raise ArgumentError(
                f"The stores differ in their columns: {first_name} has {_columns(first)}, and {name} has "
                f"{_columns(contents)}. Prepare them with the same schema and columns."
            )
        class_names = {field.name: field.names for field in first.values}
        for field in contents.values:
            if field.names != class_names[field.name]:
                raise ArgumentError(
                    f"The stores number the classes of {field.name!r} differently: {first_name} has the names "
                    f"{brief(class_names[field.name], 200)}, and {name} has {brief(field.names, 200)}. Prepare them "
                    "with the same label names."
                )


def _check_classes_spelled_alike(pair: Mapping[str, Contents]) -> None:
    holders = {field.kind: name for name, own in pair.items() for field in own.values if field.name == LABEL}
    if holders.keys() == {"text", "int"}:
        raise ArgumentError(
            f"The labels of {holders['text']} are names, and those of {holders['int']} are numbers. Prepare one of "
            "them with a transform that spells its labels like the other's."
        )


def _columns(contents: Contents) -> str:
    """Ids may differ in width, and a store without a loss mask is all targets."""
    keys = [track.key(IDS) for track in contents.tracks]
    for track in contents.tracks:
        keys += [f"{track.key(name)} ({kind})" for name, kind in track.columns.items() if name not in (IDS, LOSS_MASK)]
    keys += [f"{field.name} ({'list of ' * field.is_list}{field.kind})" for field in contents.values]
    return ", ".join(sorted(keys))
