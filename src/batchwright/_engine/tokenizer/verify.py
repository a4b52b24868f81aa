# ruff: noqa
# fmt: off
from batchwright._engine.tokenizer.reference import BackendMismatchError  # MOVED # noqa
from batchwright._engine.tokenizer.reference import Sample  # MOVED # noqa
from batchwright._engine.tokenizer.reference import Verifier  # MOVED # noqa
from batchwright._engine.tokenizer.reference import fast_backends_in  # MOVED # noqa
