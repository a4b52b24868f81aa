# ruff: noqa
# fmt: off
from batchwright._engine.inspect.show import Decoder  # MOVED # noqa
from batchwright._engine.inspect.show import in_one_line  # MOVED # noqa
