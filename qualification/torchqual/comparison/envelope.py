"""The rule for one kernel's buffer, where each element has a noise of its own. docs/kernels.md explains it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchqual._util.sampling import sample_step
from torchqual._util.tree.tensors import as_real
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
NUDGE = 2**-6
"""The share by which a step is scaled, to see what that does to the buffer."""
UNLIKE = 0.02
"""Of the elements. A kernel that keeps fp32 throughout parts from the wide run in far fewer."""


@dataclass(frozen=True)
class Rounding:
    last: float
    """The share of an element that its last rounding may change it by, twice over."""
    least: float
    gain: float
    """The error of scale that is always allowed."""
    may_agree: bool = False
    """Whether all elements may err the same way, as they do in a polynomial for erf."""


class Envelope:
    """How far rounding can take each element. It only widens with further shaken runs, so they stop once it holds.

    It keeps a sample of the elements, and all that are more than a last place from both references.
    """

    def __init__(self, actual: Tensor, written: Tensor, wide: Tensor, rounding: Rounding) -> None:
        actual, written, wide = map(_real, (actual, written, wide))
        self.rounding, self.shape, self.dtype = rounding, actual.shape, actual.dtype
        self.working = torch.float32 if max(wide.itemsize, 4) == 4 and actual.is_floating_point() else torch.float64
        sample = torch.arange(0, actual.numel(), sample_step(actual.numel(), SAMPLE), device=actual.device)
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
        typical = size[:: sample_step(len(size), 4096)].median()
        # Each element counts about equally, however large.
        self.weights = wide.sign().nan_to_num_(0) * wide.isfinite() / (size + typical + 1e-30)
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

    def is_unlike_both(self) -> bool:
        """Whether a 16-bit buffer has neither the piece's roundings nor its last rounding alone."""
        if self.dtype not in (torch.float16, torch.bfloat16):
            return False
        actual, written, rounded = (
            each[: self.sampled] for each in (self.actual, self.written, self.wide.to(self.dtype))
        )
        return float(((actual != written) & (actual != rounded) & ~written.isnan()).float().mean()) > UNLIKE

    def step_limit(self, nudged: Tensor) -> tuple[Limit, float]:
        """The error of scale in one step that fits the buffer best, and how much of its error that explains."""

        def weighted(values: Tensor) -> Tensor:
            return (values[: self.sampled] * self.weights).nan_to_num_(0, 0, 0).clamp_(-1, 1)

        effect = weighted(self._kept(_real(nudged).to(self.wide.device)) - self.wide) / NUDGE
        size, rounded = effect.square().sum().clamp_min(1e-30), self.wide.to(self.dtype).to(self.working)
        parts, own = (weighted(each - rounded) * effect / size for each in (self.actual, self.written))
        # One rounding that all elements share passes, and so does what hardly changes the buffer.
        unit, share = torch.finfo(self.dtype).eps, float((size * self.sampled).sqrt() / self.total)
        least = max(unit / 2, unit / 16 / share)
        allowed = least + float(2 * own.sum().abs() + DEVIATIONS * self._chance(parts))
        measured = abs(float(parts.sum()))
        return Limit("gain", measured, allowed, Basis.RULE), measured * float(size.sqrt())

    def _chance(self, parts: Tensor) -> Tensor:
        """The standard deviation of their sum, if rounding made them. Equal elements, as in padding, round alike."""
        _, groups = self.wide[: self.sampled].abs().nan_to_num_(0).unique(return_inverse=True)
        return torch.zeros_like(parts).index_add_(0, groups, parts).square().sum().sqrt()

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
        chance = self._chance(gains) if final else gains.square().sum().sqrt()
        shaken = torch.stack(self.shaken_gains).square().mean().sqrt() if final else 0.0
        own = self._gains(self.written, rounded).sum().abs()
        allowed = self.rounding.gain + float(2 * own + DEVIATIONS * (chance + shaken))
        if final and self.rounding.may_agree:
            allowed += float(self._gains(self.wide + self.reach / SHAKE, self.wide).abs().sum())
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
    return torch.atleast_1d(as_real(tensor))


def _distance(actual: Tensor, written: Tensor, wide: Tensor) -> Tensor:
    """From the nearer reference: a kernel may round as the graph does, or keep its precision."""
    nearer = torch.fmin((actual - written).abs_(), (actual - wide).abs_()).nan_to_num_(math.inf, math.inf)
    return nearer.masked_fill_((actual == written) | (actual == wide) | written.isnan(), 0)


def _shares(errors: Tensor, allowed: Tensor) -> Tensor:
    return (errors / allowed).nan_to_num_(0, math.inf)
