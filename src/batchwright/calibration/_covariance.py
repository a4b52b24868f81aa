"""Moments of the inputs of linear layers."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from batchwright._engine.core.checks import check_choice
from batchwright._engine.core.errors import brief, warn
from batchwright.calibration._probing import Batches, Layers, find_layers, steps, warn_of_idle, watching

# The product is symmetric, so only its upper triangle is computed, in strips this high.
_STRIP = 256


@dataclass(frozen=True, eq=False)
class InputStatistics:
    """Means over the `count` input vectors x of one layer. `second_moment` is the mean of x xᵀ."""

    count: int
    mean: Tensor
    second_moment: Tensor
    abs_mean: Tensor
    abs_max: Tensor

    @property
    def covariance(self) -> Tensor:
        """The second moment about the mean, divided by `count`."""
        return self.second_moment - torch.outer(self.mean, self.mean)


def collect_covariance(
    model: nn.Module, batches: Batches, *, layers: Layers = None, dtype: torch.dtype = torch.float32
) -> dict[str, InputStatistics]:
    """Run `model` over `batches`, and give the statistics of each linear layer's input over real tokens.

    Args:
        model: It is left as it was.
        batches: A `CalibrationSet`, a `Loader` or its batches, or dicts of keyword arguments. Tokens count where
            `attention_mask` and `token_mask`, if present, are not 0.
        layers: Module names or glob patterns. The default is every linear layer.
        dtype: Sums are kept in float32 or float64.

    Examples:
        >>> collect_covariance(model, rows, layers="*.mlp.*")["h.0.mlp.c_fc"].second_moment
    """
    check_choice("dtype", dtype, (torch.float32, torch.float64))
    found, totals = find_layers(model, layers), _Totals()
    tables: set[str] = set()

    def observe(name: str, inputs: Tensor, output: Tensor) -> None:
        mask = step.vector_mask(step.counted, inputs)
        if mask is None and inputs.ndim > 2 and len(inputs) == 1 and inputs.shape[1] != step.real.shape[1]:
            tables.add(name)  # One input for all rows, such as DeBERTa's relative positions.
            return
        if mask is None and not step.counted.all():
            raise step.unknown_layout(name, inputs)
        vectors = inputs.reshape(-1, inputs.shape[-1])
        totals.add(name, vectors.to(dtype, copy=True) if mask is None else vectors[mask.flatten()].to(dtype))

    with torch.no_grad(), watching(model, found, observe):
        for step in steps(model, batches):
            step.run(model)
            totals.flush()
    statistics = totals.finish()
    if tables:
        warn(f"Some layers also get inputs that are no tokens, which are not counted: {brief(sorted(tables), 300)}.")
    warn_of_idle(found, statistics)
    return {name: statistics[name] for name in found if name in statistics}


class _Sums:
    def __init__(self, like: Tensor) -> None:
        width = like.shape[1]
        self.count = 0
        self.upper = like.new_zeros(width, width)
        self.values, self.magnitudes, self.largest = like.new_zeros(3, width)

    def add(self, vectors: Tensor) -> None:
        self.count += len(vectors)
        for start in range(0, vectors.shape[1], _STRIP):
            self.upper[start : start + _STRIP, start:].addmm_(vectors[:, start : start + _STRIP].T, vectors[:, start:])
        self.values += vectors.sum(0)
        magnitudes = vectors.abs()
        self.magnitudes += magnitudes.sum(0)
        self.largest = torch.maximum(self.largest, magnitudes.amax(0))


class _Totals:
    """Layers that get the same input one after another, as query, key and value do, share one sum."""

    def __init__(self) -> None:
        self._sums: dict[tuple[str, ...], _Sums] = {}
        self._vectors: Tensor | None = None
        self._readers: tuple[str, ...] = ()

    def add(self, name: str, vectors: Tensor) -> None:
        last = self._vectors
        if last is None or last.device != vectors.device or not torch.equal(last, vectors):
            self.flush()
            self._vectors = vectors
        self._readers += (name,)

    def flush(self) -> None:
        if self._vectors is not None and len(self._vectors):
            if self._readers not in self._sums:
                self._sums[self._readers] = _Sums(self._vectors)
            self._sums[self._readers].add(self._vectors)
        self._vectors, self._readers = None, ()

    def finish(self) -> dict[str, InputStatistics]:
        parts: dict[str, list[_Sums]] = {}
        while self._sums:
            readers, sums = self._sums.popitem()
            for name in readers:
                parts.setdefault(name, []).append(sums)
        # Popping frees each sum as soon as its last reader is done.
        return {name: _means(parts.pop(name)) for name in list(parts)}


def _means(parts: list[_Sums]) -> InputStatistics:
    count = sum(part.count for part in parts)
    upper = parts[0].upper / count
    for part in parts[1:]:
        upper.add_(part.upper, alpha=1 / count)
    upper.triu_()
    return InputStatistics(
        count=count,
        mean=torch.stack([part.values for part in parts]).sum(0) / count,
        second_moment=upper.add_(upper.triu(1).T),
        abs_mean=torch.stack([part.magnitudes for part in parts]).sum(0) / count,
        abs_max=torch.stack([part.largest for part in parts]).amax(0),
    )
