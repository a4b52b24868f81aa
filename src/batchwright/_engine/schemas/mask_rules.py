# ruff: noqa
# fmt: off
from batchwright._engine.schemas.masks import Mask  # MOVED # noqa
from batchwright._engine.schemas.masks import Masks  # MOVED # noqa
from batchwright._engine.schemas.masks import describe_masks  # MOVED # noqa
from batchwright._engine.schemas.masks import parse_masks  # MOVED # noqa
