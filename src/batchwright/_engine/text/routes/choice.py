"""Which route a pipeline allows."""

from batchwright._engine.text.reference import ReferenceEngine
from batchwright._engine.text.routes.base import Route
from batchwright._engine.text.routes.bpe import Fastokens, MetaspaceBpe, Spacing


def choose_route(reference: ReferenceEngine) -> Route | None:
    if reference.model_type != "BPE":
        return _choose_other_route(reference)
    try:
        return Fastokens(reference.pipeline)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException:  # It refuses steps such as Metaspace, and a panic in Rust is no Exception.
        return _choose_other_route(reference)


def _choose_other_route(reference: ReferenceEngine) -> Route | None:
    from batchwright._engine.text.routes.words import Words, stays_within_words  # Workers for BPE start without regex.

    tree = reference.tree
    model = tree["model"]
    # fastokens has no unknown token, so every character must have a spelling.
    if model["type"] == "BPE" and model.get("byte_fallback") and (spacing := Spacing.of(tree)):
        try:
            return MetaspaceBpe(tree, spacing, reference)
        except ValueError:
            return None
    return Words(tree, reference) if stays_within_words(tree, reference) else None
