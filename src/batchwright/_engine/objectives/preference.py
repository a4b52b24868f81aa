# ruff: noqa
# fmt: off
from batchwright._engine.objectives.causal import COMPLETION_MASK  # MOVED # noqa
from batchwright._engine.objectives.causal import Preference  # MOVED # noqa
from batchwright._engine.objectives.causal import UnpairedPreference  # MOVED # noqa
from batchwright._engine.objectives.causal import pair_log_probs  # MOVED # noqa
