"""Which operators choose. Those on integers do not: they are exact, and must stay so."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchqual._compat.tensors import named_arguments, operator_name
from torchqual._util.tree import has_storage
from torchqual.record.choices.kinds import Choice, Draw, Interval, Ranking, Remainder, Rounding, Search, Threshold
from torchqual.record.choices.suppression import Suppression

RANKINGS = frozenset(("argmax", "argmin", "max", "min", "median", "kthvalue", "topk", "sort"))
THRESHOLDS = frozenset(("gt", "ge", "lt", "le", "eq", "ne"))
CASTS = frozenset(("_to_copy", "convert_element_type"))
SEARCHES = frozenset(("bucketize", "searchsorted"))
DRAWS = frozenset(("multinomial", "bernoulli"))
JUMPING_DRAWS = DRAWS | {"poisson", "binomial", "_standard_gamma", "_sample_dirichlet"}
"""A last place of a parameter can change their result altogether, and how much of the stream they use."""


def _towards_zero(result: Tensor) -> tuple[Tensor, Tensor]:
    return result - (result <= 0).to(result), result + (result >= 0).to(result)


_INTERVALS: dict[str, Interval] = {
    "round": lambda result: (result - 0.5, result + 0.5),
    "floor": lambda result: (result, result + 1),
    "ceil": lambda result: (result - 1, result),
    "trunc": _towards_zero,
    "sign": lambda result: (torch.where(result < 0, -math.inf, 0), torch.where(result > 0, math.inf, 0)),
}
REMAINDERS = {"remainder": _INTERVALS["floor"], "fmod": _towards_zero}
CHOOSING = RANKINGS | THRESHOLDS | CASTS | DRAWS | _INTERVALS.keys() | REMAINDERS.keys() | SEARCHES | {"nms"}
"""Their names, without the underscore of an operator that writes in place."""


def choice_of(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Choice | None:
    """`args` are as they were before the operator ran."""
    name, named = operator_name(operator).removesuffix("_"), named_arguments(operator, args, kwargs)
    tensors = [each for each in named.values() if isinstance(each, Tensor)]
    if not (any(each.is_floating_point() and each.itemsize > 1 for each in tensors) and all(map(has_storage, tensors))):
        return None
    if name in THRESHOLDS:
        is_real = not any(
            isinstance(each, complex) or (isinstance(each, Tensor) and each.is_complex()) for each in args
        )
        return Threshold(args[0], args[1], result) if is_real else None
    if not (isinstance(args[0], Tensor) and args[0].is_floating_point()):
        return None
    if name in RANKINGS:
        return _ranking(name, named, result)
    if name in CASTS:
        is_whole = not (result.is_floating_point() or result.is_complex() or result.dtype == torch.bool)
        return Rounding(args[0].to(result.device), _towards_zero, result) if is_whole else None
    if name in _INTERVALS:
        return None if named.get("decimals") else Rounding(args[0], _INTERVALS[name], result)
    if name in REMAINDERS:
        return Remainder(args[0], args[1], REMAINDERS[name], result)
    if name in SEARCHES:
        given, edges = named["self"], named.get("boundaries", named.get("sorted_sequence"))
        is_plain = len(tensors) == 2 and isinstance(given, Tensor) and given.is_floating_point()
        return Search(given, edges, result) if is_plain and edges is not None else None
    if name == "nms":
        return Suppression(args[0], args[1], args[2], result) if len(args) == 3 else None
    # With a number for its probability, as in dropout, a draw does not depend on any score.
    return Draw(result) if name == "multinomial" or (operator_name(operator) == name and "p" not in named) else None


def parameter_of(operator: Any, args: Sequence[Any]) -> int | None:
    """The place among `args` of the probabilities or rates of a draw that jumps."""
    name = operator_name(operator)
    if name.removesuffix("_") not in JUMPING_DRAWS:
        return None
    # These take their first tensor only for its shape or as a count.
    place = int(name in ("bernoulli_", "binomial") or (name == "bernoulli" and len(args) > 1))
    given = args[place] if place < len(args) else None
    is_scored = isinstance(given, Tensor) and given.is_floating_point() and has_storage(given) and given.numel()
    return place if is_scored else None


def _ranking(name: str, named: Mapping[str, Any], result: Any) -> Ranking | None:
    if isinstance(result, Tensor) and not name.startswith("arg"):
        return None  # the value alone, which does not jump
    axis = named.get("dim", None if name.startswith("arg") else -1)
    free_ties = name in ("topk", "sort", "kthvalue", "median") and not named.get("stable")
    return Ranking(named["self"], axis, result, named.get("sorted", True), free_ties)
