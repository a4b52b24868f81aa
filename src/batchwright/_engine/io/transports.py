# ruff: noqa
# fmt: off
from batchwright._engine.io.remote import Address  # MOVED # noqa
