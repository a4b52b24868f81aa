# ruff: noqa
# fmt: off
from batchwright._engine.chat.template import ToolCallError  # MOVED # noqa
