"""Finds a metric's output in each call, and makes one value of its scores."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchqual._util.errors import DeclarationError, first_line
from torchqual._util.spill import page_out
from torchqual._util.tree import Flat, plain_tensor
from torchqual.comparison.metrics.metric import Metric

ROOT = "output"


class IncomparableError(Exception):
    """The candidate's output is missing, or cannot be set beside eager's. That is no fault of the declaration."""


class Score(NamedTuple):
    value: float
    path: str
    scores: int
    """How many went into it."""
    worst_call: int | None = None
    """Counted from 1."""


class _Pair(NamedTuple):
    call: int
    candidate: Any
    eager: Any


def score(metric: Metric, candidate: Sequence[Flat], eager: Sequence[Flat]) -> Score:
    """Each side has the outputs of every call. Raises DeclarationError where the metric does not fit them."""
    path = _chosen_path(metric, eager)
    pairs = _pairs(path, candidate, eager)
    if metric.combine == "pooled":
        every = list(pairs)
        pooled = _scores(metric, [each.candidate for each in every], [each.eager for each in every])
        if len(pooled) != 1:
            raise DeclarationError(f'{metric.label} returned {len(pooled)} numbers; with combine="pooled", return one')
        return Score(float(pooled), path, len(every))
    scored = [(pair.call, scores) for pair in pairs if len(scores := _scores(metric, pair.candidate, pair.eager))]
    if not scored:
        raise DeclarationError(f"{metric.label} has nothing to score, since {path} is empty on every call")
    worse = torch.min if metric.at_most is None else torch.max
    combined = worse if metric.combine == "worst" else torch.mean
    by_call = torch.stack([combined(scores) for _, scores in scored])
    worst = (by_call.isnan() | (by_call == worse(by_call))).nonzero()[0]
    has_direction = (metric.at_least is None) != (metric.at_most is None)
    everything = torch.cat([scores for _, scores in scored])
    return Score(float(combined(everything)), path, len(everything), scored[int(worst)][0] if has_direction else None)


def _values(outputs: Flat) -> Iterator[str]:
    """The paths of the tensors, numbers and text."""
    return (path for path, leaf in outputs.items() if path.startswith(ROOT) and isinstance(leaf, Tensor | int | str))


def _chosen_path(metric: Metric, eager: Sequence[Flat]) -> str:
    values = list(dict.fromkeys(path for call in eager for path in _values(call)))
    there = f"the outputs are {', '.join(values[:8])}{', ...' if values[8:] else ''}" if values else "there is none"
    if metric.output is None:
        found = list(dict.fromkeys(path for call in eager for path in call.tensors() if path in values)) or values
        if len(found) != 1:
            raise DeclarationError(f"{metric.label} must be told which output to score, with `output=`; {there}")
        return found[0]
    name = metric.output
    steps = (f"[{name!r}]", f".{name}")
    known = list(dict.fromkeys(path for call in eager for path in call if path.startswith(ROOT)))
    found = [path for path in known if path in (ROOT + steps[0], ROOT + steps[1])]
    found = found or [path for path in known if path == name]
    found = found or [path for path in known if isinstance(name, str) and path.endswith(steps)]
    if len(found) > 1:
        raise DeclarationError(f"{metric.label}: that could be {' or '.join(found[:4])}; give the whole path")
    if not (found and any(_is_under(path, found[0]) for path in values)):
        raise DeclarationError(f"{metric.label}: eager returns no such output; {there}")
    return found[0]


def _is_under(path: str, root: str) -> bool:
    return path == root or path.startswith((f"{root}.", f"{root}["))


def _pairs(root: str, candidate: Sequence[Flat], eager: Sequence[Flat]) -> Iterator[_Pair]:
    """A container stands for each value in it."""
    for number, (ours, theirs) in enumerate(zip(candidate, eager, strict=True), 1):
        paths = [path for path in _values(theirs) if _is_under(path, root)]
        for path in [root] if root in paths else paths:
            if not isinstance(ours.get(path), Tensor if isinstance(theirs[path], Tensor) else type(theirs[path])):
                raise IncomparableError(f"call {number} does not give {path} as eager does")
            yield _Pair(number, _given(ours[path]), _given(theirs[path]))


def _given(leaf: Tensor | int | str) -> Tensor | str:
    """A copy, since a user's function may write to it, and the other checks read the same record."""
    if isinstance(leaf, Tensor):
        copy = plain_tensor(leaf).clone()
        page_out(leaf)
        return copy
    return leaf if isinstance(leaf, str) else torch.tensor(leaf)


def _scores(metric: Metric, candidate: object, eager: object) -> Tensor:
    try:
        with torch.no_grad():
            returned = metric.function(candidate, eager)
    except IncomparableError:
        raise
    except DeclarationError as error:
        raise DeclarationError(f"{metric.label}: {error}") from None
    except Exception as error:
        raise DeclarationError(f"{metric.label} raised {first_line(error)}") from error
    try:
        return torch.as_tensor(returned, dtype=torch.float64).detach().cpu().reshape(-1)
    except (TypeError, ValueError, RuntimeError):
        raise DeclarationError(f"{metric.label} returned {returned!r:.60}; return a number, or a tensor") from None
