# ruff: noqa
# fmt: off
from batchwright._engine.rows.dataset import Keep  # MOVED # noqa
from batchwright._engine.rows.dataset import OverflowChoice  # MOVED # noqa
from batchwright._engine.rows.dataset import Overflow  # MOVED # noqa
from batchwright._engine.rows.dataset import groups  # MOVED # noqa
from batchwright._engine.rows.dataset import check_frames_fit  # MOVED # noqa
from batchwright._engine.rows.dataset import frame_of  # MOVED # noqa
from batchwright._engine.rows.dataset import GROUP_DOCUMENTS  # MOVED # noqa
