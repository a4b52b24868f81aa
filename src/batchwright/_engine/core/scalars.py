# ruff: noqa
# fmt: off
from batchwright._engine.core.columns import ClassName  # MOVED # noqa
from batchwright._engine.core.columns import ClassNumber  # MOVED # noqa
from batchwright._engine.core.columns import DeclaredClass  # MOVED # noqa
from batchwright._engine.core.columns import NO_VALUE  # MOVED # noqa
from batchwright._engine.core.columns import Notation  # MOVED # noqa
from batchwright._engine.core.columns import as_truth  # MOVED # noqa
from batchwright._engine.core.columns import is_no_number  # MOVED # noqa
from batchwright._engine.core.columns import is_number  # MOVED # noqa
