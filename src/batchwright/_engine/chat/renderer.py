# ruff: noqa
# fmt: off
from batchwright._engine.chat.assistant_mask import Renderer  # MOVED # noqa
from batchwright._engine.chat.template import ToolCallError  # MOVED # noqa
