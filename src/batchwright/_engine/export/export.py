# ruff: noqa
# fmt: off
from batchwright._engine.export import ExportFormat  # MOVED # noqa
from batchwright._engine.export import export  # MOVED # noqa
