# ruff: noqa
# fmt: off
from batchwright._engine.inspect.scoring import best_answers  # MOVED # noqa
