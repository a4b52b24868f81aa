"""From rows to arrays, in three steps: gather the segments, apply an objective, and lay out its lanes.

A loader that is given no objective takes the first in `OBJECTIVES` that suits its store's features.
"""

from batchwright._engine.core.features import Features
from batchwright._engine.objectives import causal, supervised, tagging
from batchwright._engine.objectives.base import Objective

OBJECTIVES: tuple[type[Objective], ...] = (
    supervised.ImageClassification,
    supervised.Transcription,
    tagging.TokenClassification,
    tagging.QuestionAnswering,
    causal.UnpairedPreference,
    supervised.Classification,
    causal.Causal,
    causal.Preference,
    supervised.Seq2Seq,
    supervised.Prompts,
    supervised.Texts,
)


def objective_of(features: Features) -> type[Objective]:
    return next(kind for kind in OBJECTIVES if kind.suits(features))
