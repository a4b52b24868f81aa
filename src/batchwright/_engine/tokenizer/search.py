# ruff: noqa
# fmt: off
from batchwright._engine.tokenizer.vocabulary import Normaliser  # MOVED # noqa
from batchwright._engine.tokenizer.vocabulary import normaliser_of  # MOVED # noqa
from batchwright._engine.tokenizer.vocabulary import speller_of  # MOVED # noqa
