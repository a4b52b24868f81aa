# ruff: noqa
# fmt: off
from batchwright._engine.core.documents import Digest  # MOVED # noqa
from batchwright._engine.core.documents import HASH_BYTES  # MOVED # noqa
from batchwright._engine.core.documents import hash_documents  # MOVED # noqa
