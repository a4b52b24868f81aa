# ruff: noqa
# fmt: off
from batchwright._engine.objectives.layout import block_diagonal_mask  # MOVED # noqa
from batchwright._engine.objectives.layout import flex_attention_mask  # MOVED # noqa
