"""What a user declares of a metric, and the mistakes that show before anything runs."""

import inspect
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, Literal, get_args

from torchqual._util.errors import DeclarationError
from torchqual.comparison.bounds import Bounds

Combine = Literal["mean", "worst", "pooled"]
EXAMPLE = "agreement(at_least=0.99)"


@dataclass(frozen=True)
class Metric:
    """`function(candidate, eager)` scores one output of one call, with a number or a tensor of numbers.

    `combine` makes one value of all calls' scores: their "mean", or the "worst". With "pooled", the function is called
    once, with two lists of outputs. Without a limit, the value is only reported.
    """

    name: str
    function: Callable[[Any, Any], Any]
    _: KW_ONLY
    at_least: float | None = None
    at_most: float | None = None
    output: str | int | None = None
    """A key, attribute or position in the result, or a path such as "output[0].logits"."""
    combine: Combine = "mean"

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name and callable(self.function)):
            raise DeclarationError('Metric takes a name and a function, as in Metric("iou", iou, at_least=0.95)')
        for side in ("at_least", "at_most"):
            if (limit := getattr(self, side)) is not None:
                if not is_number(limit):
                    raise DeclarationError(f"{self.name}: {side} is {limit!r}; give a finite number")
                object.__setattr__(self, side, float(limit))
        if self.at_least is not None and self.at_most is not None and self.at_least > self.at_most:
            raise DeclarationError(f"{self.name}: at_least is above at_most, so no value could pass")
        if isinstance(self.output, bool) or not isinstance(self.output, str | int | None) or self.output == "":
            raise DeclarationError(f'{self.name}: output is {self.output!r}; give a name or position, such as "logits"')
        if self.combine not in get_args(Combine):
            raise DeclarationError(f"{self.name}: combine is {self.combine!r}; give one of {get_args(Combine)}")
        if self.combine == "worst" and (self.at_least is None) == (self.at_most is None):
            raise DeclarationError(f'{self.name}: combine="worst" needs either at_least or at_most, to know the worst')

    @property
    def label(self) -> str:
        """It tells the metric from the others of its list, in this run and in the next."""
        words = f"worst {self.name}" if self.combine == "worst" else self.name
        return words if self.output is None else f"{words} of {self.output}"

    @property
    def has_limit(self) -> bool:
        return self.at_least is not None or self.at_most is not None

    def admits(self, value: float) -> bool:
        """NaN meets no limit."""
        return (self.at_least is None or value >= self.at_least) and (self.at_most is None or value <= self.at_most)


Budget = Bounds | Metric | Sequence[Bounds | Metric]


def is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def checked_metrics(metrics: object, where: str = "`metrics`") -> tuple[Metric, ...]:
    if not isinstance(metrics, list | tuple):
        raise DeclarationError(f"{where} is {metrics!r:.80}; give a list, such as [{EXAMPLE}]")
    for each in metrics:
        if inspect.isfunction(each) and each.__module__.startswith(__package__):
            raise DeclarationError(f"{where}: call the metric: {each.__name__}(...), not {each.__name__}")
        if not isinstance(each, Metric):
            cure = f"give one such as {EXAMPLE}, or wrap your function in Metric(name, function, at_least=...)"
            raise DeclarationError(f"{where} holds {each!r:.80}, which is no metric; {cure}")
    for label, count in Counter(each.label for each in metrics).items():
        if count > 1:
            raise DeclarationError(f"{where} holds {label} {count} times; give each a `name` of its own")
    return tuple(metrics)


def split_budget(budget: object) -> tuple[Bounds | None, tuple[Metric, ...]]:
    """A lossy step's limits on each output, and those over all inputs. Raises unless it limits something."""
    parts = list(budget) if isinstance(budget, list | tuple) else [] if budget is None else [budget]
    bounds = [each for each in parts if isinstance(each, Bounds)]
    needed = f"a lossy step needs a budget, such as Bounds(relative_rms=0.05) or {EXAMPLE}"
    if len(bounds) > 1:
        raise DeclarationError("a lossy step's budget holds several Bounds; put all their limits in one")
    if not any(isinstance(each, Bounds | Metric) or inspect.isfunction(each) for each in parts):
        raise DeclarationError(needed)
    metrics = checked_metrics([each for each in parts if not isinstance(each, Bounds)], "a lossy step's budget")
    if not (any(each.limits or each.mismatches for each in bounds) or any(each.has_limit for each in metrics)):
        raise DeclarationError(needed)
    return (bounds[0] if bounds else None), metrics
