"""One run of an operator that chooses: its scores, its result, and how far from right another result would be."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

SCORES = "scores"
FLOOR_OF_PARAMETERS = 16
"""Last places of fp32. Each parameter is judged, tie or not, so it gets the rule's floor for an output."""


class Scores(NamedTuple):
    values: Tensor
    sizes: Tensor
    """Of the terms behind each value, on which its rounding depends."""


class Gaps(NamedTuple):
    """For each differing element: how far golden's scores would have to move for that result to be right."""

    gaps: Tensor
    sizes: Tensor
    places: Tensor
    """Flat indices into the result."""


class Fit(NamedTuple):
    """Another result, without the parts that no rounding could explain."""

    chosen: Tensor
    kept: float
    """The share of it that rounding could explain."""
    regret: float


def widened(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.float64 if tensor.dtype == torch.float64 else torch.float32)


class Choice(ABC):
    chosen: Tensor
    """The discrete part of the operator's own result."""
    shape: tuple[int, ...]
    """Of the scores."""
    eps: float
    """The last place of their dtype."""
    free_ties = False
    """Whether torch leaves it open which way an exact tie falls."""

    @abstractmethod
    def scores(self) -> dict[str, Scores]: ...

    @abstractmethod
    def gaps(self, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """And their sizes, both shaped as `chosen`."""

    def axes(self) -> dict[int, int]:
        """The lengths of those on which one line of scores holds all that decides a result, counted from the last."""
        return {}

    def result(self, chosen: Tensor) -> Any:
        """What the operator returns, had it chosen so."""
        return torch.empty_like(self.chosen).copy_(chosen)

    def as_golden(self, chosen: Tensor, eps: float) -> Tensor:
        """What golden chooses, given eager's choice and the last place of eager's scores."""
        return chosen

    def accepts(self, chosen: Tensor) -> bool:
        return chosen.shape == self.chosen.shape

    def flips(self, chosen: Tensor, own: Tensor) -> tuple[int, dict[str, Gaps]]:
        """How many choices differ between the two, and how far those of `chosen` are from right."""
        places = differing(chosen, own).reshape(-1).nonzero()[:, 0]
        gaps, sizes = (each.reshape(-1)[places] for each in self.gaps(chosen))
        return len(places), {SCORES: Gaps(gaps, sizes, places)}

    def on_a_plateau(self, chosen: Tensor, eps: float) -> Tensor | None:
        """Where the scores are exact, as ReLU's zeros are, so that a small gap says nothing. `eps` is eager's."""
        return None

    def fit(self, hint: Tensor, tolerance: Callable[[Tensor], Tensor]) -> Fit:
        gaps, sizes = self.gaps(hint)
        near = gaps <= tolerance(sizes)
        chosen = torch.where(self._whole_rows(hint, near), hint.to(self.chosen.dtype), self.chosen)
        return Fit(chosen, float(near.float().mean()), float(torch.where(near, gaps, tolerance(sizes)).mean()))

    def _whole_rows(self, hint: Tensor, near: Tensor) -> Tensor:
        return near


def differing(one: Tensor, other: Tensor) -> Tensor:
    return (one != other) & ~(one.isnan() & other.isnan())


def _is_exact(scores: Tensor) -> Tensor:
    """A score that golden has computed hardly ever fits into so few bits."""
    return scores == scores.bfloat16()


def _distance(one: Tensor, other: Tensor) -> Tensor:
    return torch.where(one == other, 0, (one - other).abs().nan_to_num(math.inf, math.inf))


@dataclass
class Ranking(Choice):
    """The indices of the largest, the smallest or all scores, in order."""

    given: Tensor
    axis: int | None
    own: Any
    in_order: bool = True
    free_ties: bool = False

    def __post_init__(self) -> None:
        self.chosen = self.own if isinstance(self.own, Tensor) else self.own[1]
        self.shape, self.eps = tuple(self.given.shape), torch.finfo(self.given.dtype).eps
        if self.axis is None or not self.given.ndim:
            self.given, self.axis = self.given.reshape(-1), 0

    def scores(self) -> dict[str, Scores]:
        return {SCORES: Scores(self.given, self.given)}

    def axes(self) -> dict[int, int]:
        return {self._axis % self.given.ndim - self.given.ndim: self.given.shape[self._axis]}

    def result(self, chosen: Tensor) -> Any:
        indices = super().result(chosen)
        if isinstance(self.own, Tensor):
            return indices
        return torch.empty_like(self.own[0]).copy_(self._gathered(indices).reshape(indices.shape)), indices

    def gaps(self, chosen: Tensor) -> tuple[Tensor, Tensor]:
        theirs, ours = widened(self._gathered(chosen)), widened(self._gathered(self.chosen))
        if not self.in_order:
            ours = torch.empty_like(ours).scatter_(self._axis, theirs.argsort(self._axis), ours.sort(self._axis)[0])
        gaps = _distance(theirs, ours).reshape(chosen.shape).masked_fill(chosen == self.chosen, 0)
        return gaps, torch.maximum(theirs.abs(), ours.abs()).reshape(chosen.shape)

    def on_a_plateau(self, chosen: Tensor, eps: float) -> Tensor | None:
        if self.free_ties:
            return None
        indices = self._with_axis(chosen)
        if indices.shape[self._axis] == 1:
            return self.gaps(chosen)[0] == 0
        # In a stable order one tie moves all the equal scores behind it, so only neighbours that are swapped count.
        scores = self._gathered(chosen)
        falls = indices.diff(dim=self._axis, prepend=indices.narrow(self._axis, 0, 1)) < 0
        return (falls & (scores == scores.roll(1, self._axis))).reshape(chosen.shape)

    @property
    def _axis(self) -> int:
        return self.axis or 0

    def _with_axis(self, indices: Tensor) -> Tensor:
        shape = list(self.given.shape)
        shape[self._axis] = -1
        return indices.reshape(shape).long()

    def _gathered(self, indices: Tensor) -> Tensor:
        return self.given.gather(self._axis, self._with_axis(indices).clamp(0, self.given.shape[self._axis] - 1))

    def _whole_rows(self, hint: Tensor, near: Tensor) -> Tensor:
        indices = self._with_axis(hint)
        valid = (self._with_axis(near) > 0) & (indices >= 0) & (indices < self.given.shape[self._axis])
        distinct = (indices.sort(self._axis)[0].diff(dim=self._axis) > 0).all(self._axis, keepdim=True)
        return (valid.all(self._axis, keepdim=True) & distinct).expand_as(indices).reshape(hint.shape)


@dataclass
class Threshold(Choice):
    """A comparison of two numbers."""

    left: Tensor
    right: Tensor | float
    chosen: Tensor

    def __post_init__(self) -> None:
        floats = [each for each in (self.left, self.right) if isinstance(each, Tensor) and each.is_floating_point()]
        self.shape, self.eps = tuple(self.chosen.shape), max(torch.finfo(each.dtype).eps for each in floats)

    def scores(self) -> dict[str, Scores]:
        left = widened(self.left)
        right = widened(self.right) if isinstance(self.right, Tensor) else left.new_tensor(float(self.right))
        return {SCORES: Scores(left - right, torch.maximum(left.abs(), right.abs()))}

    def axes(self) -> dict[int, int]:
        return dict(enumerate(self.shape, -len(self.shape)))

    def gaps(self, chosen: Tensor) -> tuple[Tensor, Tensor]:
        values, sizes = self.scores()[SCORES]
        gaps = torch.where(chosen == self.chosen, 0, values.abs().nan_to_num(math.inf, math.inf))
        return gaps.masked_fill((chosen != 0) & (chosen != 1), math.inf), sizes

    def on_a_plateau(self, chosen: Tensor, eps: float) -> Tensor | None:
        operands = [each for each in (self.left, self.right) if isinstance(each, Tensor)]
        return (self.left == self.right) | (_is_exact(operands[0]) & _is_exact(operands[-1]))


Interval = Callable[[Tensor], tuple[Tensor, Tensor]]


@dataclass
class Rounding(Choice):
    """Each score falls into one of a row of intervals."""

    given: Tensor
    interval: Interval
    """The least and the greatest score that give a result."""
    chosen: Tensor

    def __post_init__(self) -> None:
        self.shape, self.eps = tuple(self.given.shape), torch.finfo(self.given.dtype).eps

    def scores(self) -> dict[str, Scores]:
        return {SCORES: Scores(self.given, self.given)}

    def axes(self) -> dict[int, int]:
        return dict(enumerate(self.shape, -len(self.shape)))

    def gaps(self, chosen: Tensor) -> tuple[Tensor, Tensor]:
        scores = widened(self.given)
        results = chosen.to(scores.dtype)
        least, greatest = self.interval(results)
        gaps = torch.maximum(least - scores, scores - greatest).clamp_min(0).nan_to_num(math.inf, math.inf)
        gaps = gaps.masked_fill(results != results.round(), math.inf)
        return gaps.masked_fill(~differing(chosen, self.chosen), 0), scores.abs()

    def on_a_plateau(self, chosen: Tensor, eps: float) -> Tensor | None:
        """In fp32, the candidate's division may miss any other exact score by a last place where golden never does."""
        return _is_exact(self.given) if eps > torch.finfo(torch.float32).eps else self.given == 0

    def as_golden(self, chosen: Tensor, eps: float) -> Tensor:
        """Past the whole numbers that eager's dtype can hold, its result has been rounded like any other."""
        return torch.where(chosen.abs() < 2 / eps, chosen, self.chosen) if chosen.is_floating_point() else chosen


class Remainder(Rounding):
    """The choice is the whole quotient, which the result does not show."""

    def __init__(self, dividend: Tensor, divisor: Tensor | float, interval: Interval, own: Tensor) -> None:
        self.divisor, self.own = widened(divisor) if isinstance(divisor, Tensor) else divisor, own
        quotients = ((widened(dividend) - own) / self.divisor).round()
        super().__init__(widened(dividend) / self.divisor, interval, quotients)
        self.eps = torch.finfo(own.dtype).eps

    def result(self, chosen: Tensor) -> Any:
        return torch.empty_like(self.own).copy_(self.own + ((self.chosen - chosen) * self.divisor).nan_to_num(0))


class Search(Rounding):
    """Each score's place among sorted edges, which rounding may reach too."""

    def __init__(self, given: Tensor, edges: Tensor, chosen: Tensor) -> None:
        super().__init__(given, self._between, chosen)
        self.edges = edges

    def scores(self) -> dict[str, Scores]:
        both = torch.cat([widened(each).reshape(-1) for each in (self.given, self.edges)])
        return {SCORES: Scores(both, both)}

    def axes(self) -> dict[int, int]:
        return {}

    def _between(self, result: Tensor) -> tuple[Tensor, Tensor]:
        edges = torch.nn.functional.pad(self.edges.to(result), (1, 1), value=math.inf)
        edges[..., 0] = -math.inf
        index = result.long().clamp(0, self.edges.shape[-1])
        least, greatest = (edges[at] if edges.ndim == 1 else edges.gather(-1, at) for at in (index, index + 1))
        return least.masked_fill(index != result, math.inf), greatest


@dataclass
class Draw(Choice):
    """A random choice. Only a side that drew from the other's very probabilities can tell that it is right."""

    chosen: Tensor

    def __post_init__(self) -> None:
        self.shape, self.eps = tuple(self.chosen.shape), 0.0

    def scores(self) -> dict[str, Scores]:
        return {}

    def gaps(self, chosen: Tensor) -> tuple[Tensor, Tensor]:
        gaps = torch.where(chosen == self.chosen, 0.0, math.inf)
        return gaps, torch.zeros_like(gaps)

    def flips(self, chosen: Tensor, own: Tensor) -> tuple[int, dict[str, Gaps]]:
        return int((chosen != own).sum()), {}


@dataclass
class Parameters(Choice):
    """How the probabilities or rates of a draw were rounded. Given those and the stream, the draw is exact."""

    chosen: Tensor

    def __post_init__(self) -> None:
        floor = FLOOR_OF_PARAMETERS if self.chosen.itemsize > 2 else 1
        self.shape, self.eps = tuple(self.chosen.shape), floor * torch.finfo(self.chosen.dtype).eps

    def scores(self) -> dict[str, Scores]:
        return {SCORES: Scores(self.chosen, self.chosen)}

    def accepts(self, chosen: Tensor) -> bool:
        """Not a mask, whose zeros would fit most of a filtered distribution."""
        return chosen.is_floating_point() and chosen.shape == self.chosen.shape

    def gaps(self, chosen: Tensor) -> tuple[Tensor, Tensor]:
        own = widened(self.chosen)
        return _distance(chosen.to(own.dtype), own), own.abs()
