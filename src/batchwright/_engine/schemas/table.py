# ruff: noqa
# fmt: off
from batchwright._engine.schemas.detect import SchemaName  # MOVED # noqa
