# The public names. Type checkers and editors read this file, and `__init__.py` imports from it on first use.

from batchwright._engine.config import from_config as from_config
from batchwright._engine.core.columns import Column as Column
from batchwright._engine.core.errors import ArgumentError as ArgumentError
from batchwright._engine.core.errors import BatchIndexError as BatchIndexError
from batchwright._engine.core.errors import BatchwrightError as BatchwrightError
from batchwright._engine.core.errors import BatchwrightWarning as BatchwrightWarning
from batchwright._engine.core.errors import InputError as InputError
from batchwright._engine.core.errors import MissingExtraError as MissingExtraError
from batchwright._engine.core.errors import StoreError as StoreError
from batchwright._engine.export import export as export
from batchwright._engine.inspect.check_packing import check_packing as check_packing
from batchwright._engine.inspect.report import report as report
from batchwright._engine.inspect.scoring import best_answers as best_answers
from batchwright._engine.inspect.scoring import log_likelihoods as log_likelihoods
from batchwright._engine.inspect.show import show as show
from batchwright._engine.loader.loader import Loader as Loader
from batchwright._engine.objectives.base import Objective as Objective
from batchwright._engine.objectives.causal import pair_log_probs as pair_log_probs
from batchwright._engine.objectives.denoising import MaskedLM as MaskedLM
from batchwright._engine.objectives.denoising import SpanCorruption as SpanCorruption
from batchwright._engine.objectives.layout import block_diagonal_mask as block_diagonal_mask
from batchwright._engine.objectives.layout import flex_attention_mask as flex_attention_mask
from batchwright._engine.order.mixture import Mixture as Mixture
from batchwright._engine.order.mixture import Stage as Stage
from batchwright._engine.order.mixture import mix as mix
from batchwright._engine.order.shuffle import BlockShuffle as BlockShuffle
from batchwright._engine.order.shuffle import WindowedShuffle as WindowedShuffle
from batchwright._engine.prepare.prepare import prepare as prepare
from batchwright._engine.rows.dataset import Dataset as Dataset
from batchwright._engine.rows.pack import pack as pack
from batchwright._engine.rows.pad import pad as pad
from batchwright._engine.rows.pad import windows as windows
from batchwright._engine.schemas.masks import Mask as Mask
from batchwright._engine.store.copy import copy as copy
from batchwright._engine.store.open import open_store
from batchwright._engine.store.store import Store as Store
from batchwright._engine.store.store import concat as concat
from batchwright._engine.store.store import from_tokens as from_tokens

open = open_store
__version__: str
