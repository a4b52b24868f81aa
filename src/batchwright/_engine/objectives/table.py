"""Which objective a store gets when the loader is given none. Its features alone tell."""

from batchwright._engine.core.features import Features
from batchwright._engine.objectives.base import Objective
from batchwright._engine.objectives.causal import Causal
from batchwright._engine.objectives.perception import ImageClassification, Transcription
from batchwright._engine.objectives.preference import Preference, UnpairedPreference
from batchwright._engine.objectives.supervised import Classification, Prompts, Seq2Seq, Texts
from batchwright._engine.objectives.tagging import QuestionAnswering, TokenClassification

# The first that suits a store is its objective.
OBJECTIVES: tuple[type[Objective], ...] = (
    ImageClassification,
    Transcription,
    TokenClassification,
    QuestionAnswering,
    UnpairedPreference,
    Classification,
    Causal,
    Preference,
    Seq2Seq,
    Prompts,
    Texts,
)


def objective_of(features: Features) -> type[Objective]:
    return next(kind for kind in OBJECTIVES if kind.suits(features))


def task_of(features: Features) -> str:
    """The name of its objective, for messages."""
    return objective_of(features).name
