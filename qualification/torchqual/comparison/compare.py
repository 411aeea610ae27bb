"""`compare`: structure, finiteness and error, for each output of a nested result."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from torchqual._util.spill import page_out
from torchqual._util.tree import Flat, drained, flatten, plain_tensor
from torchqual._util.tree.tensors import as_real
from torchqual.comparison import channels, rule
from torchqual.comparison.bounds import Bounds
from torchqual.comparison.measure import Measurement, extremes, fits_at_once, measure, parts
from torchqual.comparison.precision import Precision, effective_precision, for_averages
from torchqual.comparison.results import Comparison, Mismatch, OutputComparison
from torchqual.comparison.spread import position
from torchqual.comparison.structure import structure_mismatches
from torchqual.findings import Basis, Kind, Limit

MOST_FLIPPED = 0.1
"""Of an output's integers. With more wrong, a choice is no longer recognised in it, and must not pass as unseen."""
FEW_ELEMENTS = 2**15
"""The host compares so many in less time than it would wait for a GPU."""
BASES = {
    Basis.RULE: "from golden",
    Basis.DIRECT: "from eager, by the default limits",
    Basis.BOUNDS: "from eager, by the declared bounds",
    Basis.EXACT: "of the elements",
}


def compare(
    candidate: Any,
    eager: Any,
    *,
    golden: Any = None,
    bounds: Bounds | None = None,
    precision: Precision | torch.dtype | None = None,
    draws: Sequence[tuple[Any, Any]] = (),
    scale: float = 0.0,
    device: torch.device | None = None,
    resampled: bool = False,
    flips: bool = False,
) -> Comparison:
    """Judge `candidate` against `eager`. A mismatch is returned, never raised.

    golden: eager's result at a higher precision. Eager's distance from it is the noise that sets the limits.
    precision: what the model computes in, where that is coarser than its outputs.
    draws: more samples of the noise, for outputs that miss a limit, as (eager, golden) pairs; without golden,
        as pairs of eager runs.
    scale: the size of the terms behind outputs that may cancel to almost nothing, such as gradients.
    device: where to compute large outputs; by default where the candidate is.
    resampled: whether a miss is judged again with `draws`, so that small outputs need no floor against luck.
    flips: whether golden made choices of its own. Integers may then differ about as often as its own do.
    """
    if not isinstance(bounds, Bounds | None):
        raise TypeError(f"bounds must be a Bounds, such as Bounds(mean=0.002), not {bounds!r}")
    ours, theirs, truth, *drawn = _flattened(candidate, eager, golden, *(side for pair in draws for side in pair))
    samples = list(zip(drawn[::2], drawn[1::2], strict=True))
    judge = _Judge(bounds or Bounds(), precision, scale, device, resampled, flips)
    judge.mismatches += structure_mismatches(ours, theirs)
    for path, expected in theirs.tensors().items():
        actual = ours.get(path)
        if isinstance(actual, Tensor):
            pairs = [(drawn.get(path), its_golden.get(path)) for drawn, its_golden in samples]
            judge.tensor(path, plain_tensor(actual), plain_tensor(expected), truth.get(path), pairs)
            page_out(actual, expected, truth.get(path), *itertools.chain(*pairs))
    return Comparison(tuple(judge.mismatches), tuple(judge.outputs), tuple(judge.notes))


def _flattened(*results: Any) -> list[Flat]:
    """A result that is given twice is drained once."""
    distinct = {id(result): result for result in results}
    flats = {key: flatten(drained(result)) for key, result in distinct.items()}
    return [flats[id(result)] for result in results]


def _real(tensor: Tensor) -> Tensor:
    return torch.atleast_1d(as_real(tensor))


def _dtype(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _first(mask_of: Any, device: torch.device, *tensors: Tensor) -> tuple[int, tuple[int, ...]]:
    """How many elements `mask_of(*blocks)` marks, and where the first is."""
    total, first = 0, None
    for block, values in parts(device, *tensors):
        mask = mask_of(*values)
        total += (count := int(mask.count_nonzero()))
        if count and first is None:
            first = position(int(mask.to(torch.uint8).argmax()), mask.shape, block)
    return total, first or ()


@dataclass
class _Judge:
    bounds: Bounds
    precision: Precision | torch.dtype | None
    scale: float
    device: torch.device | None
    resampled: bool
    flips: bool
    mismatches: list[Mismatch] = field(default_factory=list)
    outputs: list[OutputComparison] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def tensor(self, path: str, actual: Tensor, expected: Tensor, golden: Any, draws: list[tuple[Any, Any]]) -> None:
        differences = [
            Mismatch(kind, path, f"{ours}, but eager gives {theirs}")
            for kind, ours, theirs in (
                (Kind.SHAPE, list(actual.shape), list(expected.shape)),
                (Kind.DTYPE, _dtype(actual), _dtype(expected)),
            )
            if ours != theirs
        ]
        if differences:
            self.mismatches += differences
            return
        strides = zip(actual.shape, actual.stride(), expected.stride(), strict=True)
        if any(size > 1 and ours != theirs for size, ours, theirs in strides):
            self.notes.append(f"{path}: strides {actual.stride()}, but eager gives {expected.stride()}")
        output = OutputComparison(path, tuple(expected.shape), _dtype(expected))
        is_quicker_here = actual.is_cpu and expected.is_cpu and expected.numel() <= FEW_ELEMENTS
        device = actual.device if is_quicker_here else self.device or actual.device
        if not expected.numel():
            self.notes.append(f"{path}: is empty, so it cannot show a fault")
        elif expected.is_floating_point() or expected.is_complex():
            output = self._floats(output, _real(actual), _real(expected), golden, draws, device)
        else:
            output = self._integers(output, _real(actual), _real(expected), golden, device)
        self.outputs.append(output)
        broken = sorted((limit for limit in output.limits if not limit.held), key=lambda limit: -limit.used)
        if broken:
            self.mismatches.append(Mismatch(Kind.VALUES, path, _explain(broken, output)))

    def _integers(
        self, output: OutputComparison, actual: Tensor, expected: Tensor, golden: Any, device: torch.device
    ) -> OutputComparison:
        count, first = _first(torch.ne, device, actual, expected)
        allowed = max(self.bounds.mismatches, _share_of_flips(golden, expected, device) if self.flips else 0.0)
        share = Limit("mismatches", count / expected.numel(), allowed, Basis.EXACT, str(list(first)))
        span = extremes(
            expected.double() if expected.dtype in (torch.uint16, torch.uint32, torch.uint64) else expected, device
        )
        self._note_constant(output.path, span[0] == span[1], expected)
        if not count:
            return replace(output, limits=(replace(share, where=""),))
        apart = measure(actual.double(), expected.double(), None, device, span, True).difference
        return replace(output, mean=apart.mean, p99=apart.p99, max=apart.max, worst=first, limits=(share,))

    def _floats(
        self,
        output: OutputComparison,
        actual: Tensor,
        expected: Tensor,
        golden: Any,
        draws: list[tuple[Any, Any]],
        device: torch.device,
    ) -> OutputComparison:
        if fits_at_once(expected.numel(), device):  # or each pass would copy them there again
            actual, expected = actual.to(device), expected.to(device)
            golden = plain_tensor(golden).to(device) if isinstance(golden, Tensor) else golden
        path, span = output.path, extremes(expected, device)
        finite = all(map(math.isfinite, (*span, *extremes(actual, device))))
        if not finite:
            self._non_finite(path, actual, expected, device)
        truth = _usable_golden(golden, expected, device)
        measured = measure(actual, expected, truth, device, span, finite)
        self._note_constant(path, measured.constant, expected)
        # A few elements may be exact by luck, or because they average the rounding away.
        exact = (
            expected.numel() >= 100 and measured.noise is not None and measured.noise.rms <= 1e-6 * measured.size.rms
        )
        precision = effective_precision(expected.dtype, self.precision, exact=exact)
        if self.resampled and measured.noise and expected.numel() < 100 and expected.dtype == torch.float32:
            precision = for_averages(precision)

        def by_rule(samples: list[Measurement]) -> list[Limit]:
            noises = rule.rounding_noise([measured, *samples], precision, self.scale) if measured.noise else []
            believed = [each for each in (measured, *samples) if any(each.noise is noise for noise in noises)]
            if not believed or believed[0] is not measured:
                return []
            whole = rule.rule_limits(measured, noises, precision, expected.dtype, self.scale)
            return whole + channels.rule_limits(believed, precision, expected.dtype, resampled=self.resampled)

        limits, samples = by_rule([]), []
        if not (limits and all(limit.held for limit in limits)):
            samples = [sample for pair in draws if (sample := _measure_draw(*pair, expected, device))]
            limits = by_rule(samples)
        if not (ruled := bool(limits)):
            repeats = [] if measured.noise else rule.rounding_noise([measured, *samples], precision, self.scale)
            defaults = rule.direct_limits(measured, repeats, precision, expected.dtype, self.scale)
            limits = (
                [] if self.bounds.limits else defaults + channels.direct_limits(measured, precision, expected.dtype)
            )
            if self.flips and not all(limit.held for limit in limits):
                capped = _at_the_ceiling(measured, precision, expected.dtype, self.scale)
                if capped and all(limit.held for limit in capped):
                    limits, ruled = capped, True
        if not ruled:
            by = "the declared bounds" if self.bounds.limits else f"the default limits for {precision.name}"
            self.notes.append(f"{path}: {_why_direct(measured, golden)}, so it is judged against eager, by {by}")
        limits += rule.bounds_limits(measured, self.bounds)
        apart = measured.difference
        spreads = {"candidate": measured.error, "eager": measured.noise} if ruled else {"candidate": apart}
        return replace(
            output,
            mean=apart.mean,
            p99=apart.p99,
            max=apart.max,
            worst=measured.worst_difference[: len(output.shape)],
            rms=measured.eager_rms,
            noise=measured.noise.mean if ruled and measured.noise else None,
            limits=tuple(limits),
            sensitivity=rule.sensitivity(measured, limits),
            octaves={side: spread.octaves for side, spread in spreads.items() if spread},
        )

    def _non_finite(self, path: str, actual: Tensor, expected: Tensor, device: torch.device) -> None:
        def differ(ours: Tensor, theirs: Tensor) -> Tensor:
            return ~(ours.isfinite() & theirs.isfinite()) & (ours != theirs) & ~(ours.isnan() & theirs.isnan())

        count, at = _first(differ, device, actual, expected)
        kind = Kind.NON_FINITE if count else Kind.NON_FINITE_IN_BOTH
        if count:
            detail = (
                f"the candidate has {float(actual[at]):.6g} at {list(at)} where eager has {float(expected[at]):.6g}"
            )
        elif self.bounds.finite:
            count, at = _first(lambda values: ~values.isfinite(), device, expected)
            detail = f"both sides have {float(expected[at])} at {list(at)}; Bounds(finite=False) admits that"
        else:
            return
        self.mismatches.append(Mismatch(kind, path, f"{detail} ({count} of {expected.numel()} elements, allowed 0)"))

    def _note_constant(self, path: str, constant: bool, expected: Tensor) -> None:
        if constant and expected.numel() > 1:
            value = expected[(0,) * expected.ndim].item()
            self.notes.append(
                f"{path}: is {'constant' if value else 'all zero'} in eager, so it can hardly show a fault"
            )


def _at_the_ceiling(measured: Measurement, precision: Precision, dtype: torch.dtype, scale: float) -> list[Limit]:
    """The rule for noise that flips have taken over the ceiling, with no more room than noise just under it gives."""
    if not measured.noise or not 0 < measured.noise.rms <= rule.GROSS * measured.size.rms:
        return []
    share = precision.ceiling * measured.size.rms / measured.noise.rms
    limits = rule.rule_limits(measured, [measured.noise], precision, dtype, scale)
    limits += channels.rule_limits([measured], precision, dtype, resampled=False)
    return [replace(limit, allowed=share * limit.allowed) for limit in limits]


def _share_of_flips(golden: Any, expected: Tensor, device: torch.device) -> float:
    if not (isinstance(golden, Tensor) and (golden := _real(plain_tensor(golden))).shape == expected.shape):
        return 0.0
    count, _ = _first(torch.ne, device, golden, expected)
    share = rule.most_flips(count) / expected.numel()
    return share if count and share <= MOST_FLIPPED else 0.0


def _usable_golden(golden: Any, expected: Tensor, device: torch.device) -> Tensor | None:
    if not isinstance(golden, Tensor):
        return None
    golden = _real(plain_tensor(golden))
    if golden.shape != expected.shape or not golden.is_floating_point():
        return None
    if all(map(math.isfinite, extremes(golden, device))):
        return golden
    spoilt, _ = _first(lambda truth, theirs: ~truth.isfinite() & theirs.isfinite(), device, golden, expected)
    return None if spoilt else golden


def _measure_draw(drawn: Any, golden: Any, expected: Tensor, device: torch.device) -> Measurement | None:
    if not isinstance(drawn, Tensor) or (drawn := _real(plain_tensor(drawn))).shape != expected.shape:
        return None
    truth, span = _usable_golden(golden, drawn, device), extremes(drawn, device)
    return None if truth is None else measure(drawn, drawn, truth, device, span, all(map(math.isfinite, span)))


def _why_direct(measured: Measurement, golden: Any) -> str:
    if measured.noise:
        share = measured.noise.rms / measured.size.rms if measured.size.rms else math.inf
        return f"eager is too far from golden for rounding (relative RMS {share:.2g})"
    return "there is no golden" if golden is None else "golden has another shape or is not finite"


def _explain(broken: list[Limit], output: OutputComparison) -> str:
    worst, others = broken[0], [limit.statistic for limit in broken[1:]]
    where = worst.where or str(list(output.worst))
    is_share = worst.basis == Basis.EXACT
    found, allowed = (f"{100 * each:.3g}%" if is_share else f"{each:.3g}" for each in (worst.measured, worst.allowed))
    text = f"{worst.statistic} {found} {BASES[worst.basis]}, allowed {allowed}" + (
        "" if not output.shape else f", {'first' if is_share else 'worst'} at {where}"
    )
    return text + (f" (also over: {', '.join(dict.fromkeys(others))})" if others else "")
