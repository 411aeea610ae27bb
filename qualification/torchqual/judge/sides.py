"""The recordings that the checks look at, and the one way in which they compare a part of a call."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchqual._util.tree import Flat
from torchqual.comparison import Bounds, Comparison, Mismatch, Precision, compare
from torchqual.findings import CheckId, Finding, Kind, Status
from torchqual.judge.judgement import Measurement
from torchqual.record.bits import sample_of
from torchqual.record.choices.steps import course_of, stacked
from torchqual.record.recording import CallRecord, Recording
from torchqual.record.reference import Reference


@dataclass
class Sides:
    candidate: Recording
    reference: Reference
    device: torch.device
    bounds: Bounds | None = None
    reuses_outputs: bool = False
    training: bool = False
    noise: Sequence[Reference] = ()
    """References for slightly different inputs: more samples of eager's noise. See `compare`."""
    sampled_calls: Sequence[int] = ()
    """The numbers of the calls in each of those, in order."""
    resampled: bool = False
    flips: bool = False
    """As in `compare`, for the outputs."""
    gradient_ties: bool = False
    """Whether `noise` shows the ties in derivatives."""
    counts: Callable[[Finding], bool] | None = None
    """For a candidate with random numbers of its own: whether chance cannot explain a finding."""
    measured: list[Measurement] = field(default_factory=list, init=False)

    def pairs(self) -> Iterator[tuple[CallRecord, CallRecord]]:
        """Each call of the candidate with eager's, unless both only repeat what they did at first."""
        for ours in self.candidate.every:
            theirs = self.reference.counterpart(self.reference.eager, ours)
            if theirs and not (ours.as_at_first and (theirs.as_at_first or not theirs.repeat)):
                yield ours, theirs

    @functools.cached_property
    def outputs(self) -> list[tuple[CallRecord, Comparison]]:
        """One comparison serves the checks of structure, finiteness and error."""
        found = []
        for ours, theirs in self.pairs():
            # An output may be what is left after its inputs cancel; only further draws can show that this is rounding.
            scale = theirs.input_rms / 8 if self.noise else 0.0
            found.append((ours, self.compare(CheckId.ERROR, ours, lambda call: call.outputs, self.bounds, scale)))
            if has_steps(ours, theirs):
                # The declared limits are in the units of what `run` returns. A mask's -inf may never get that far.
                bounds = Bounds(mismatches=self.bounds.mismatches if self.bounds else 0.0, finite=False)
                found.append((ours, self.compare(CheckId.ERROR, ours, lambda call: stacked(call.steps or ()), bounds)))
        return found

    def output_findings(self, check: CheckId, kinds: Iterable[Kind]) -> Iterator[Finding]:
        for call, comparison in self.outputs:
            yield from (mismatch_finding(check, call, each) for each in comparison.mismatches if each.kind in kinds)

    def compare(
        self,
        check: CheckId,
        ours: CallRecord,
        part: Callable[[CallRecord], Flat],
        bounds: Bounds | None,
        scale: float = 0.0,
        precision: Precision | None = None,
    ) -> Comparison:
        reference = self.reference
        eager, golden = reference.counterpart(reference.eager, ours), reference.counterpart(reference.golden, ours)
        assert eager
        samples = self.samples(ours) if golden else []
        pairs = [*samples, (reference.counterpart(reference.second, ours), golden or eager)]
        comparison = compare(
            part(ours),
            part(eager),
            golden=part(golden) if golden else None,
            bounds=bounds,
            precision=precision or reference.precision,
            draws=[(part(drawn), part(truth)) for drawn, truth in pairs if drawn and truth],
            scale=scale,
            device=self.device,
            resampled=self.resampled and check is CheckId.ERROR,
            # Golden cannot follow the choices inside a derivative, such as ReLU's.
            flips=check is CheckId.GRADIENTS or (self.flips and check is CheckId.ERROR),
        )
        self.measured += [Measurement(check, ours.number, ours.repeat, output) for output in comparison.outputs]
        return comparison

    def samples(self, ours: CallRecord) -> list[tuple[CallRecord | None, CallRecord | None]]:
        if ours.number not in self.sampled_calls:
            return []
        call = CallRecord(self.sampled_calls.index(ours.number) + 1, ours.repeat)
        return [(each.counterpart(each.eager, call), each.counterpart(each.golden, call)) for each in self.noise]


def has_steps(ours: CallRecord, theirs: CallRecord) -> bool:
    """A variant may replace more than the target, and then call that in a way of its own."""
    return bool(ours.steps and theirs.steps) and course_of(ours.steps)[0] == course_of(theirs.steps)[0]


def typical_size(values: Iterable[object]) -> float:
    """The median of the tensors' RMS. One of them that cancels to nothing is measured against it."""
    floats = (each for each in values if isinstance(each, Tensor) and (each.is_floating_point() or each.is_complex()))
    samples = (sample_of(each, 2**18).abs().double().nan_to_num(0, 0, 0) for each in floats if each.numel())
    sizes = sorted(size for each in samples if (size := float(each.square().mean().sqrt())))
    return sizes[len(sizes) // 2] if sizes else 0.0


def finding_in(call: CallRecord, check: CheckId, kind: Kind, path: str | None, text: str, **more: Any) -> Finding:
    return Finding(check, kind, text, call=call.number, repeat=call.repeat, path=path, **more)


def mismatch_finding(check: CheckId, call: CallRecord, mismatch: Mismatch, kind: Kind | None = None) -> Finding:
    """`kind` replaces that of a difference in values, in a check that is not about outputs."""
    numeric = mismatch.kind is Kind.VALUES
    status = Status.INCOMPLETE if mismatch.kind is Kind.UNSEEN else Status.FAILED
    kind = kind if kind and numeric else mismatch.kind
    return finding_in(call, check, kind, mismatch.path, mismatch.detail, status=status, numeric=numeric)


def listed(names: Iterable[str], most: int = 3) -> str:
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
