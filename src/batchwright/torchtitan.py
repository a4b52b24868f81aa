"""A data loader for torchtitan 0.4, which resumes on any data-parallel size."""

import importlib.util
import json
import math
import os
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from batchwright._engine.config import RunConfig
from batchwright._engine.core.errors import ArgumentError, MissingExtraError, brief, check_choice, check_integer
from batchwright._engine.core.features import IGNORE
from batchwright._engine.loader.loader import Loader, recipe_of, taken_for_good
from batchwright._engine.order.mixture import Mixture
from batchwright._engine.order.shuffle import Shuffle
from batchwright._engine.rows.dataset import Dataset
from batchwright._engine.rows.pack import pack
from batchwright._engine.store.open import open_store

if importlib.util.find_spec("torchtitan") is None:
    raise MissingExtraError("batchwright.torchtitan needs torchtitan. Install it with: pip install 'torchtitan>=0.4'")

import torch
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.models.deepseek_v3.mtp import get_mtp_token_counts

__all__ = ["DataLoader"]

_SETTINGS_OF_A_FILE = ("seed", "shuffle", "tokens", "allow_changes")
_ENDLESS_ROWS = 2**48  # torchtitan ends the run itself, and does not tell its loader when.


class DataLoader(BaseDataLoader):  # type: ignore[misc]
    """Microbatches of `max_context_length`-token rows, joined into one flat sequence.

    Examples:
        >>> config.dataloader = DataLoader.Config(data="data/web", seed=1)
    """

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):  # type: ignore[misc]
        data: str | os.PathLike[str] | Callable[[int], Dataset | Mixture]
        """A store to pack, a run's YAML file, or a function from the row length to what `pack` or `mix` returns.

        A file's `seed`, `shuffle`, `tokens` and `allow_changes` take the place of those below.
        """
        seed: int = 0
        shuffle: Shuffle = True
        repeat: bool = True
        """False ends after one epoch, on all ranks at once. torchtitan's validator sets it."""
        tokens: float | None = None
        """Where the repeating ends: the run's steps times the tokens of each. A mixture with `max_passes` needs it."""
        prefetch: int = 2
        allow_changes: bool = False
        """Accept the checkpoint of another mixture, as `Loader.load_state_dict` describes."""

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        tokenizer: Any,
        max_context_length: int,
        num_tokens_per_microbatch: int,
        **_: Any,
    ) -> None:
        check_choice("repeat", config.repeat, (False, True))
        rows, rest = divmod(num_tokens_per_microbatch, max_context_length)
        if rest or not rows:
            raise ArgumentError(
                f"num_tokens_per_microbatch_per_dp_rank is {num_tokens_per_microbatch:,}; "
                f"use a multiple of max_context_length, {max_context_length:,}."
            )
        config, data = _settings_and_data(config, max_context_length)
        self.max_num_documents = config.max_num_documents
        self._config, self._row_length = config, max_context_length
        self._global_rows = rows * dp_world_size
        self._make_loader = partial(
            Loader,
            data,
            self._global_rows,
            seed=config.seed,
            shuffle=config.shuffle,
            rank=dp_rank,
            world_size=dp_world_size,
            shift=True,
            format="torch",
            prefetch=config.prefetch,
        )
        self.loader = self._make_loader(steps=self._steps_from(0, 0))
        objective = recipe_of(self.loader).objective
        if objective.name != "causal":
            raise ArgumentError(
                f"The data is for the task {objective.name!r}; torchtitan takes texts, completions or chats."
            )
        if objective.media:
            raise ArgumentError(
                "The store has pictures, for which torchtitan's microbatch has no place. Train with loader.loss."
            )
        if objective.has_weights:
            raise ArgumentError(
                "The store has loss_weights, which torchtitan's loss would ignore. Prepare it with "
                "columns={'loss_weights': None}, or train with loader.loss."
            )
        recipe_of(self.loader).check_tokenizer(tokenizer)
        self._loop: Generator[TokenizedTrainingMicrobatch, None, None] | None = None

    def __iter__(self) -> Generator[TokenizedTrainingMicrobatch, None, None]:
        """Goes on after the last microbatch that was taken, as torchtitan's own loader does."""
        self.close()
        self._loop = (self._microbatch(batch) for batch in taken_for_good(self.loader))
        return self._loop

    def state_dict(self) -> dict[str, Any]:
        # One string, since a distributed checkpoint restores only the keys that a fresh loader has.
        return {"batchwright": json.dumps(self.loader.state_dict())}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "batchwright" not in state_dict:
            raise ArgumentError(
                f"The checkpoint's loader state has the keys {brief(list(state_dict))}, so another loader saved it. "
                "To take only its weights, exclude 'dataloader' from loading."
            )
        state = json.loads(state_dict["batchwright"])
        loader = self._make_loader(steps=self._steps_from(state["step"], state["row"]))
        loader.load_state_dict(state, allow_changes=self._config.allow_changes)
        self.close()
        self.loader = loader

    def close(self) -> None:
        if self._loop is not None:
            self._loop.close()

    def _steps_from(self, step: int, row: int) -> int | None:
        """Microbatches in the whole run, if the first `step` held `row` rows. They may have had another size."""
        if not self._config.repeat:
            return None
        tokens = self._config.tokens
        rows = _ENDLESS_ROWS if tokens is None else math.ceil(check_integer("tokens", tokens) / self._row_length)
        return step + math.ceil(max(rows - row, 0) / self._global_rows)

    def _microbatch(self, batch: dict[str, torch.Tensor]) -> TokenizedTrainingMicrobatch:
        is_padding, positions = batch["segment_ids"] == 0, batch["position_ids"]
        if (width := positions.shape[1]) != self._row_length:
            raise ArgumentError(
                f"The rows have {width:,} tokens, and max_context_length is {self._row_length:,}. "
                "Give that length to pack, or to pad with fixed_width=True."
            )
        self._check_documents(int(((positions == 0) & ~is_padding).sum()))
        # torchtitan sees a segment begin at each position 0, and keeps room for one segment of padding in a row.
        fills_row = is_padding & (positions == 0)
        positions = torch.where(fills_row, fills_row.cumsum(1) - 1, positions)

        grids = {"input": batch["input_ids"], "labels": batch["targets"], "positions": positions}
        flat = {name: grid.flatten() for name, grid in (grids | {"padding_mask": is_padding}).items()}
        if torch.accelerator.is_available():
            flat = {name: tensor.pin_memory() for name, tensor in flat.items()}
        targets, routed = get_mtp_token_counts(
            target_mask=flat["labels"] != IGNORE,
            positions=flat["positions"],
            padding_mask=flat["padding_mask"],
            num_mtp_layers=self._config.num_mtp_layers,
        )
        loss_counts = targets if self._config.num_mtp_layers else targets[0]
        return TokenizedTrainingMicrobatch(**flat, loss_token_counts=loss_counts, routing_token_counts=routed)

    def _check_documents(self, documents: int) -> None:
        """torchtitan checks this on the device, where a failure names no cause."""
        if self.max_num_documents is not None and documents > self.max_num_documents:
            raise ArgumentError(
                f"A microbatch holds {documents:,} documents, but max_num_documents is {self.max_num_documents:,}; "
                "raise it, or set it to None."
            )


def _settings_and_data(config: DataLoader.Config, row_length: int) -> tuple[DataLoader.Config, Dataset | Mixture]:
    if isinstance(config.data, str | os.PathLike):
        if not os.fspath(config.data).endswith((".yaml", ".yml")):
            return config, pack(open_store(config.data), row_length)
        run = RunConfig(config.data)
        given = {name: value for name, value in run.loader.arguments.items() if name in _SETTINGS_OF_A_FILE}
        return replace(config, **given), run.data()
    if not callable(config.data):
        raise ArgumentError(
            f"data is {brief(config.data)}; give a store's path, or a function such as lambda n: pack(store, n)."
        )
    return config, config.data(row_length)
