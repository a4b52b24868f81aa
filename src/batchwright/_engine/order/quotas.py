"""From a user's weights to whole numbers, which alone decide the order."""

import decimal
import math
import numbers
import sys
from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction
from functools import lru_cache

from batchwright._engine.core.errors import ArgumentError, brief

MAX_TOTAL = 2**31  # A product of two quotas must fit int64.


def check_weights(weights: object, *, allow_zero: bool = True) -> dict[str, float]:
    """A copy, sorted by name, so that the order in which a dict was written decides nothing."""
    if not isinstance(weights, Mapping) or not all(isinstance(name, str) for name in weights):
        raise ArgumentError(f"weights is {brief(weights)}; give a dict from the sources' names to numbers.")
    for name, weight in weights.items():
        if not (is_number(weight) and 0 <= weight < math.inf and (allow_zero or weight > 0)):
            fix = "use 0 or a number above it" if allow_zero else "use a number above 0, or leave the source out"
            raise ArgumentError(f"The weight of {name!r} is {brief(weight)}; {fix}.")
    if not any(weights.values()):
        raise ArgumentError(f"weights is {brief(weights)}; give at least one source a weight above 0.")
    return {name: float(weights[name]) for name in sorted(weights)}


def check_names(what: str, given: Collection[str], known: Collection[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        raise ArgumentError(f"{what} names {brief(unknown[0])}, which is no source; use {brief(sorted(known), 200)}.")


def is_number(value: object) -> bool:
    return type(value) is float or (isinstance(value, numbers.Real) and not isinstance(value, bool))


def named_quotas(weights: Mapping[str, float]) -> dict[str, int]:
    """Those of the sources that do not rest."""
    active = {name: weight for name, weight in weights.items() if weight}
    return dict(zip(active, quotas_of(list(active.values())), strict=True))


def quotas_of(weights: Sequence[float]) -> list[int]:
    """The smallest integers in the ratio of `weights`: 0.9 and 0.1 give 9 and 1."""
    return _simple_quotas(weights) or _rounded_quotas(weights)


def weights_at(temperature: float, rows: Mapping[str, int]) -> dict[str, float]:
    """Rows to the power 1 / temperature. Decimals give the same digits on every machine, which `pow` does not."""
    if not is_number(temperature) or not temperature > 0:
        raise ArgumentError(f"temperature is {brief(temperature)}; use a number above 0. At 1, shares follow sizes.")
    context, most = decimal.Context(prec=30, rounding=decimal.ROUND_HALF_EVEN, traps=[]), max(rows.values())
    exponent = context.divide(1, decimal.Decimal(float(temperature)))
    powers = {name: context.power(context.divide(count, most), exponent) for name, count in rows.items()}
    return {name: max(float(power), sys.float_info.min) for name, power in powers.items()}


def _simple_quotas(weights: Sequence[float]) -> list[int] | None:
    ratios, scale, largest = [], 1, max(weights)
    for weight in weights:
        ratio = _simple_ratio(weight, largest)
        if ratio is None or (scale := math.lcm(scale, ratio.denominator)) > MAX_TOTAL:
            return None
        ratios.append(ratio)
    quotas = [ratio.numerator * scale // ratio.denominator for ratio in ratios]
    return quotas if sum(quotas) <= MAX_TOTAL else None


@lru_cache(maxsize=2**14)
def _simple_ratio(weight: float, largest: float) -> Fraction | None:
    ratio = Fraction(weight) / Fraction(largest)
    near = ratio.limit_denominator(10**6)
    return near if abs(near - ratio) <= ratio / 10**12 else None


def _rounded_quotas(weights: Sequence[float]) -> list[int]:
    ratios = [weight.as_integer_ratio() for weight in weights]
    scale = max(denominator for _, denominator in ratios)  # All are powers of two.
    whole = [numerator * (scale // denominator) for numerator, denominator in ratios]
    total = sum(whole)
    return [max(1, round(Fraction(weight * (MAX_TOTAL // 2), total))) for weight in whole]
