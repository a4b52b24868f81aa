# ruff: noqa
# fmt: off
from batchwright._engine.tokenizer.encoder import CharacterSpan  # MOVED # noqa
from batchwright._engine.tokenizer.encoder import shared_length  # MOVED # noqa
