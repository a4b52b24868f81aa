# ruff: noqa
# fmt: off
from batchwright._engine.loader.ranks import check_ranks_agree  # MOVED # noqa
