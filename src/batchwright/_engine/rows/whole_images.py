# ruff: noqa
# fmt: off
from batchwright._engine.objectives.media import without_cut_images  # MOVED # noqa
from batchwright._engine.objectives.media import check_images_are_whole  # MOVED # noqa
