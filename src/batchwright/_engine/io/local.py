# ruff: noqa
# fmt: off
from batchwright._engine.io.files import TEMPORARY_SUFFIX  # MOVED # noqa
from batchwright._engine.io.files import NO_LINKS  # MOVED # noqa
from batchwright._engine.io.files import HELD_SUFFIX  # MOVED # noqa
from batchwright._engine.io.files import sync_path  # MOVED # noqa
from batchwright._engine.io.files import temporary_beside  # MOVED # noqa
from batchwright._engine.io.files import atomic_path  # MOVED # noqa
from batchwright._engine.io.files import replace_together  # MOVED # noqa
from batchwright._engine.io.files import remove_path  # MOVED # noqa
from batchwright._engine.io.files import remove_leftovers  # MOVED # noqa
from batchwright._engine.io.files import atomic_file  # MOVED # noqa
from batchwright._engine.io.files import write_atomically  # MOVED # noqa
from batchwright._engine.io.files import local_path  # MOVED # noqa
from batchwright._engine.io.files import map_file  # MOVED # noqa
from batchwright._engine.io.files import map_open_file  # MOVED # noqa
from batchwright._engine.io.files import file_lock  # MOVED # noqa
from batchwright._engine.io.files import passing_lock  # MOVED # noqa
from batchwright._engine.io.cache import cache_folder  # MOVED # noqa
