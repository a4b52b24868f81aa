"""What a checkpoint says about its data."""

import json
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer_callback import ExportableState

from batchwright._engine.core.errors import ArgumentError

_START_AFRESH = "To train on from its weights on other data, load them with from_pretrained and start a new run."


class BatchwrightLoaderState(transformers.TrainerCallback, ExportableState):
    """Puts the identity of the data into each checkpoint's `trainer_state.json`, under this class's name."""

    def __init__(self, identity: dict[str, Any]) -> None:
        self.identity = identity

    def state(self) -> dict[str, Any]:
        return {"args": {"identity": self.identity}, "attributes": {}}

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.ignore_data_skip and state.global_step >= state.max_steps:
            raise ArgumentError(
                f"The checkpoint is at step {state.global_step}, and this run ends at step {state.max_steps}, so no "
                f"batch would be trained: ignore_data_skip restarts the data, but not the count. {_START_AFRESH}"
            )
        state.stateful_callbacks[type(self).__name__] = self.state()


def check_checkpoint(checkpoint: Path, identity: dict[str, Any]) -> None:
    if not checkpoint.is_dir():
        raise ArgumentError(f"There is no checkpoint folder {checkpoint}. Check the path.")
    try:
        callbacks = json.loads((checkpoint / "trainer_state.json").read_bytes())["stateful_callbacks"]
        saved = callbacks[BatchwrightLoaderState.__name__]["args"]["identity"]
    except (OSError, ValueError, KeyError):
        raise ArgumentError(
            f"The checkpoint {checkpoint} does not say which data it was trained on. {_START_AFRESH}"
        ) from None
    for field, value in identity.items():
        if saved.get(field) != value:
            raise ArgumentError(
                f"The checkpoint {checkpoint} does not fit: its {field} is {saved.get(field)!r}, "
                f"and this run's is {value!r}. Restore the setting. {_START_AFRESH}"
            )
