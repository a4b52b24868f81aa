# ruff: noqa
# fmt: off
from batchwright._engine.inspect.scoring import log_likelihoods  # MOVED # noqa
