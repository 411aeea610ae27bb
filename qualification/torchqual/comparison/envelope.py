"""The rule for one kernel's buffer, where each element has a noise of its own. docs/kernels.md explains it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchqual.comparison.measure import block_size
from torchqual.findings import Basis, Limit

SHAKE = 16
"""How much a shaken run exaggerates each rounding. Nearly every tie that rounding could flip, it does flip."""
MOST_SAMPLES = 24
ELEMENT, MEAN = 1.5, 1 / SHAKE
"""Of the furthest that any shaken run moves an element: what that element may be off by, and all on average."""
AS_WRITTEN = 4.0, 2.0
"""Multiples of the worst and the mean error of the piece as written, where a library rounds more than is expected."""
DEVIATIONS = 6
SAMPLE = 2**21


@dataclass(frozen=True)
class Rounding:
    last: float
    """The share of an element that its last rounding may change it by, twice over."""
    least: float
    gain: float
    """The error of scale that is always allowed."""


class Envelope:
    """How far rounding can take each element. It only widens with further shaken runs, so they stop once it holds.

    It keeps a sample of the elements, and all that are more than a last place from both references.
    """

    def __init__(self, actual: Tensor, written: Tensor, wide: Tensor, rounding: Rounding) -> None:
        actual, written, wide = map(_real, (actual, written, wide))
        self.rounding, self.shape, self.dtype = rounding, actual.shape, actual.dtype
        self.working = torch.float32 if max(wide.itemsize, 4) == 4 and actual.is_floating_point() else torch.float64
        # An odd step, so that it does not keep to the same few columns.
        sample = torch.arange(0, actual.numel(), actual.numel() // SAMPLE | 1, device=actual.device)
        self.sampled = len(sample)
        self.places = (
            sample if self.sampled == actual.numel() else torch.cat([sample, *self._suspects(actual, written, wide)])
        )
        self.actual, self.written, self.wide = map(self._kept, (actual, written, wide))
        self.wide = torch.where(self.wide.isnan(), self.written, self.wide)
        self.error = _distance(self.actual, self.written, self.wide)
        self.last_place = self._last_place(self.wide)
        self.reach = torch.zeros_like(self.error)
        self.shaken_gains: list[Tensor] = []
        wide = self.wide[: self.sampled]
        size = wide.abs().nan_to_num_(0, 0, 0)
        # Each element counts about equally, however large.
        self.weights = (
            wide.sign().nan_to_num_(0) * wide.isfinite() / (size + size[:: len(size) // 4096 | 1].median() + 1e-30)
        )
        self.total = (self.weights.abs() * size).sum().clamp_min(1e-30)

    def widen(self, shaken: Tensor) -> None:
        kept = self._kept(_real(shaken))
        moved = torch.where(kept == self.wide, 0, (kept - self.wide).abs_().nan_to_num_(math.inf, math.inf))
        if not self.dtype.is_floating_point:  # a choice in doubt may fall on any of its rivals
            moved = torch.where(moved > 0, math.inf, moved)
        self.reach = torch.maximum(self.reach, moved)
        self.shaken_gains.append(self._gains(kept, self.wide).sum() / SHAKE)

    def limits(self, *, final: bool) -> list[Limit]:
        """Only the `final` ones, after every shaken run, also make room for what those cannot show."""
        own = _distance(self.written, self.wide, self.wide) if final and self.dtype.is_floating_point else None
        limits = [self._element_limit(own)]
        if self.dtype.is_floating_point:
            limits += [self._mean_limit(own), self._gain_limit(final)]
        return limits

    def _element_limit(self, own: Tensor | None) -> Limit:
        allowed = self.last_place + ELEMENT * self.reach
        shares = _shares(self.error, allowed)
        room = 1.0 if own is None else max(1.0, AS_WRITTEN[0] * float(_shares(own, allowed).nan_to_num_(0, 0).max()))
        worst = shares.argmax()
        measured, limit, place = torch.stack(
            [self.error[worst].double(), allowed[worst].double(), self.places[worst].double()]
        ).tolist()
        where = [int(each) for each in torch.unravel_index(torch.tensor(int(place)), self.shape)]
        return Limit("max", measured, room * limit, Basis.RULE, str(where))

    def _mean_limit(self, own: Tensor | None) -> Limit:
        allowed = (self.last_place / 2 + MEAN * self.reach)[: self.sampled]

        def mean_share(errors: Tensor) -> float:
            # A flipped tie is as far off as a shaken run takes it, and no further.
            return float(_shares(errors[: self.sampled], allowed).clamp_max_(ELEMENT / MEAN).mean())

        room = max(1.0, AS_WRITTEN[1] * mean_share(own) if own is not None else 0.0) * (1 + 8 / math.sqrt(self.sampled))
        measured, share = float(self.error[: self.sampled].nan_to_num(0, 0).mean()), mean_share(self.error)
        return Limit("mean", measured, measured * room / share if share else 0.0, Basis.RULE)

    def _gain_limit(self, final: bool) -> Limit:
        """Rounding errors cancel over many elements, so a wrong scale shows even where it is far below a last place."""
        rounded = self.wide.to(self.dtype).to(self.working)
        gains = self._gains(self.actual, rounded)
        chance = gains
        if final:  # equal elements, as in padding, round alike
            _, groups = self.wide[: self.sampled].abs().nan_to_num_(0).unique(return_inverse=True)
            chance = torch.zeros_like(gains).index_add_(0, groups, gains)
        shaken = torch.stack(self.shaken_gains).square().mean().sqrt() if final else 0.0
        own = self._gains(self.written, rounded).sum().abs()
        allowed = self.rounding.gain + float(2 * own + DEVIATIONS * (chance.square().sum().sqrt() + shaken))
        return Limit("gain", abs(float(gains.sum())), allowed, Basis.RULE)

    def _gains(self, values: Tensor, reference: Tensor) -> Tensor:
        return ((values - reference)[: self.sampled] * self.weights).nan_to_num_(0, 0, 0).clamp_(-1, 1) / self.total

    def _last_place(self, wide: Tensor) -> Tensor:
        return wide.abs().nan_to_num_(0, 0, 0).mul_(self.rounding.last).add_(self.rounding.least)

    def _suspects(self, *tensors: Tensor) -> list[Tensor]:
        size = block_size(tensors[0].device)
        blocks = zip(*(each.reshape(-1).split(size) for each in tensors), strict=True)
        found = []
        for index, block in enumerate(blocks):
            actual, written, wide = (each.to(self.working) for each in block)
            found.append((_distance(actual, written, wide) > self._last_place(wide)).nonzero()[:, 0] + index * size)
        return found

    def _kept(self, tensor: Tensor) -> Tensor:
        if self.sampled == tensor.numel():
            return tensor.reshape(-1).to(self.working)
        return (
            (tensor.half() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor)
            .take(self.places)
            .to(self.working)
        )


def _real(tensor: Tensor) -> Tensor:
    return torch.atleast_1d(torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor)


def _distance(actual: Tensor, written: Tensor, wide: Tensor) -> Tensor:
    """From the nearer reference: a kernel may round as the graph does, or keep its precision."""
    nearer = torch.fmin((actual - written).abs_(), (actual - wide).abs_()).nan_to_num_(math.inf, math.inf)
    return nearer.masked_fill_((actual == written) | (actual == wide) | written.isnan(), 0)


def _shares(errors: Tensor, allowed: Tensor) -> Tensor:
    return (errors / allowed).nan_to_num_(0, math.inf)
