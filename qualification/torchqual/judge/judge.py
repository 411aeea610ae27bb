"""Checks 1 to 6: a candidate's recording against the reference's."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch

from torchqual._util.tree import Flat
from torchqual.comparison import Bounds, Comparison, OutputComparison, compare
from torchqual.comparison.precision import FLOAT8, Precision, for_long_sums
from torchqual.declare.variant import Variant
from torchqual.record.observe import CallRecord, Recording
from torchqual.record.reference import Reference
from torchqual.record.state import SAMPLED, sample_of

CHECK_OF_KIND = dict.fromkeys(("structure", "shape", "dtype"), "structure")
CHECK_OF_KIND |= dict.fromkeys(("non-finite", "non-finite in both"), "finite")
ADMIT_NON_FINITE = Bounds(finite=False)


@dataclass(frozen=True)
class Finding:
    check: str
    kind: str
    text: str
    call: int | None = None
    """Counted from 1."""
    status: str = "failed"
    numeric: bool = False
    """Whether it rests on a comparison of values."""

    def __str__(self) -> str:
        return f"{self.kind}: {'' if self.call is None else f'call {self.call}, '}{self.text}"


@dataclass
class Judgement:
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    measured: list[tuple[str, int, OutputComparison]] = field(default_factory=list)
    """Check, call and figures of everything compared by value."""

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.status == "failed"]


def judge(
    candidate: Recording,
    reference: Reference,
    variant: Variant,
    bounds: Bounds | None,
    device: torch.device,
    *,
    gradients: bool,
    draws: Sequence[Reference] = (),
    resampled: bool = False,
) -> Judgement:
    """`draws` are references for slightly different inputs: more samples of eager's noise. See `compare`."""
    work = _Judge(candidate, reference, variant, variant.bounds or bounds, device, draws, resampled)
    for index in range(len(candidate.calls)):
        work.outputs(index)
        work.side_effects(index)
        if gradients:
            work.gradients(index)
    found = [*_compiled_code(candidate, reference), *work.parameters(), *work.after_reset(), *work.result.findings]
    if candidate.error:
        found.insert(0, Finding("compiled_code_ran", "error", f"raised {candidate.error}", len(candidate.calls) + 1))
    if reference.unrepeatable:
        unproved = ("error", "gradients") if gradients else ("error",)
        found += [Finding(check, "unrepeatable", reference.unrepeatable, status="incomplete") for check in unproved]
    elif not any(_has_values(call.outputs) for call in reference.eager.calls) and not work.result.measured:
        found.append(
            Finding(
                "error",
                "no output",
                "no call returns anything to compare; return the result from `run`",
                status="incomplete",
            )
        )
    work.result.findings = [
        explained for finding in found if (explained := _explained(finding, found, candidate, reference))
    ]
    work.result.notes = list(dict.fromkeys(work.result.notes))
    return work.result


def _typical_size(tensor: torch.Tensor) -> float:
    """The RMS, of a large tensor from a sample."""
    return float(sample_of(tensor, 2**18).double().nan_to_num(0, 0, 0).square().mean().sqrt())


def _has_values(outputs: Flat) -> bool:
    return any(isinstance(leaf, torch.Tensor | int | str | bytes) for leaf in outputs.values())


def _compiled_code(candidate: Recording, reference: Reference) -> Iterator[Finding]:
    def finding(text: str, call: int | None = None) -> Finding:
        return Finding("compiled_code_ran", "not compiled", text, call)

    if reference.ran_compiled:
        yield Finding(
            "compiled_code_ran", "reference", "the eager side ran compiled code; `model` must return the eager model"
        )
    for number, call in enumerate(candidate.calls, 1):
        evidence = call.evidence
        if evidence.fallbacks:
            yield finding(f"fell back to eager: {evidence.fallbacks[0]}", number)
            return
        if not evidence.entries:
            yield finding(
                "no torch.compile graph or AOTInductor package ran; "
                "return the compiled model, and compile the method that is called",
                number,
            )
            return
        if missed := evidence.eager_target_calls:
            yield finding(
                f"{len(missed)} of the target's {evidence.target_calls} calls ran eagerly, first number {missed[0]}",
                number,
            )
            return
    expected = reference.eager.eager_operators
    if expected and candidate.repeat is not None and expected <= candidate.eager_operators:
        yield finding(f"compiled code ran, but so did all {expected.total()} of the eager model's operators")


class _Judge:
    def __init__(
        self,
        candidate: Recording,
        reference: Reference,
        variant: Variant,
        bounds: Bounds | None,
        device: torch.device,
        draws: Sequence[Reference],
        resampled: bool,
    ) -> None:
        self.candidate, self.reference, self.variant = candidate, reference, variant
        self.bounds, self.device, self.draws, self.resampled = bounds, device, draws, resampled
        self.packaged = any(call.evidence.entries["package"] for call in candidate.calls)
        self.result = Judgement()

    def compare(
        self,
        check: str,
        index: int,
        part: Callable[[Recording, CallRecord], Flat],
        bounds: Bounds | None,
        scale: float = 0.0,
        precision: Precision | None = None,
    ) -> Comparison:
        def of(recording: Recording) -> Flat:
            return part(recording, recording.calls[index])

        def usable(recording: Recording | None) -> Recording | None:
            return recording if recording and index < len(recording.calls) else None

        reference, golden = self.reference, usable(self.reference.golden)
        pairs = [(draw.eager, draw.golden) for draw in self.draws if draw.golden and usable(draw.golden) and golden]
        pairs += [(reference.second, golden or reference.eager)] if reference.second else []
        comparison = compare(
            of(self.candidate),
            of(reference.eager),
            golden=of(golden) if golden else None,
            bounds=bounds,
            precision=precision or reference.precision,
            draws=[(of(drawn), of(truth)) for drawn, truth in pairs],
            scale=scale,
            device=self.device,
            resampled=self.resampled and check == "error",
        )
        self.result.measured += [(check, index + 1, output) for output in comparison.outputs]
        return comparison

    def add(self, check: str, kind: str, text: str, index: int, *, numeric: bool = False) -> None:
        self.result.findings.append(Finding(check, kind, text, index + 1, numeric=numeric))

    def add_all(self, check: str, kind: str, comparison: Comparison, index: int) -> None:
        for each in comparison.mismatches:
            self.add(check, kind, f"{each.path}: {each.kind}: {each.detail}", index, numeric=each.kind == "values")

    def outputs(self, index: int) -> None:
        ours, theirs = self.candidate.calls[index], self.reference.eager.calls[index]
        # An output may be what is left after its inputs cancel; only further draws can show that this is rounding.
        scale = theirs.input_rms / 8 if self.draws else 0.0
        comparison = self.compare("error", index, lambda _, call: call.outputs, self.bounds, scale)
        self.result.notes += comparison.notes
        for each in comparison.mismatches:
            check = CHECK_OF_KIND.get(each.kind, "error")
            self.add(check, each.kind, f"{each.path}: {each.detail}", index, numeric=check == "error")
        for path, device in theirs.devices.items():
            if ours.devices.get(path, device) != device:
                self.add("structure", "device", f"{path}: on {ours.devices[path]}, but eager gives {device}", index)

    def side_effects(self, index: int) -> None:
        ours, theirs = self.candidate.calls[index], self.reference.eager.calls[index]
        for path in sorted(ours.written.keys() ^ theirs.written.keys()):
            who = (
                "the candidate wrote to it, and eager did not"
                if path in ours.written
                else "eager wrote to it, and the candidate did not"
            )
            self.add("side_effects", "mutation", f"{path}: {who}", index)
        if both := [path for path in theirs.written if path in ours.written]:
            written = self.compare(
                "side_effects", index, lambda _, call: Flat({p: call.written.get(p) for p in both}), ADMIT_NON_FINITE
            )
            self.add_all("side_effects", "mutation", written, index)
        self.state(index)
        for path, shared in ours.aliases.items():
            expected = theirs.aliases.get(path, [])
            # A wrapper renames weights, and a lossy step or a layout change replaces them.
            if extra := [name for name in shared if name.split(" ")[0] != "weight" and name not in expected]:
                self.add(
                    "side_effects", "aliasing", f"{path}: shares memory with {extra[0]}, and eager's does not", index
                )
            elif shared and not expected:
                self.add(
                    "side_effects", "aliasing", f"{path}: shares memory with {shared[0]}, and eager's does not", index
                )
            elif expected and not shared:
                self.result.notes.append(f"{path}: is a copy, where eager's shares memory with {expected[0]}")
        for path in ours.overwritten:
            if self.variant.reuses_outputs:
                self.result.notes.append(f"{path}: is overwritten by later calls, as the variant declares")
            elif path not in theirs.overwritten:
                cure = "copy it, or declare Variant(..., reuses_outputs=True)"
                self.add("side_effects", "aliasing", f"{path}: is overwritten by a later call; {cure}", index)

    def state(self, index: int) -> None:
        ours, theirs = self.candidate.calls[index], self.reference.eager.calls[index]
        # Where a gradient is only rounding, Adam makes a whole step of it. So a trained weight is judged by its
        # gradient, and buffers that have seen such steps only coarsely.
        trained = [name for name in theirs.state if name.startswith(SAMPLED)]
        one_sided = theirs.gradients.keys() ^ ours.gradients.keys()
        names = [
            name
            for name in theirs.state | ours.state
            if not (name in trained and name in ours.state)
            and f"gradient of {name.removeprefix(SAMPLED)}" not in one_sided
        ]
        precision = FLOAT8 if trained and index else None
        if self.packaged and (hidden := [name for name in names if name not in ours.state]):
            self.result.notes.append(f"state inside the package is not observed: {', '.join(hidden[:5])}")
            names = [name for name in names if name in ours.state]
        if names:
            start = self.candidate.initial | self.reference.eager.initial

            def state(_: Recording, call: CallRecord) -> Flat:
                return Flat({name: call.state.get(name, start[name]) for name in names})

            found = self.compare("side_effects", index, state, ADMIT_NON_FINITE, precision=precision)
            self.add_all("side_effects", "state", found, index)

    def after_reset(self) -> Iterator[Finding]:
        if not self.reference.resets or self.candidate.repeat is None:
            return
        if path := self.reference.beyond_rounding(self.candidate.repeat, self.candidate.calls[0].outputs, self.bounds):
            cure = "; a package keeps its own buffers, so pass the state in and out" if self.packaged else ""
            text = f"{path}: after `reset`, the first input gives another result, and in eager the same{cure}"
            yield Finding("side_effects", "state", text)

    def parameters(self) -> Iterator[Finding]:
        ours, theirs = self.candidate.changed_parameters, self.reference.eager.changed_parameters
        if ours and not theirs:
            yield Finding("side_effects", "state", f"parameter {ours[0]}: the candidate changed it, and eager did not")
        elif theirs and not ours and not self.packaged and not self.candidate.error:
            yield Finding(
                "side_effects", "state", f"parameter {theirs[0]}: eager changed it, and the candidate did not"
            )

    def gradients(self, index: int) -> None:
        ours, theirs = self.candidate.calls[index].gradients, self.reference.eager.calls[index].gradients
        if not theirs:
            if not any(call.gradients for call in self.reference.eager.calls) and index == 0:
                text = "eager leaves no gradient; let `run` return results that require grad, or call `backward` itself"
                self.result.findings.append(Finding("gradients", "gradient", text, status="incomplete"))
            if not ours:
                return
        # One side may give None where the other gives zeros.
        zeros = {name: value.new_zeros(()).expand_as(value) for name, value in (ours | theirs).items()}
        sizes = sorted(_typical_size(value) for value in theirs.values() if value.numel())
        finite = Bounds(finite=self.bounds.finite if self.bounds else True)
        scale = sizes[len(sizes) // 2] if sizes else 0.0
        precision = for_long_sums(self.reference.precision)
        comparison = self.compare(
            "gradients", index, lambda _, call: Flat(zeros | call.gradients), finite, scale, precision
        )
        self.add_all("gradients", "gradient", comparison, index)


def _explained(finding: Finding, found: list[Finding], candidate: Recording, reference: Reference) -> Finding | None:
    """Name the likely cause where only a later call is wrong, and withdraw what randomness could explain."""
    if finding.call is None or finding.call > len(candidate.calls) or finding.check == "compiled_code_ran":
        return finding
    calls, index = reference.eager.calls, finding.call - 1
    if finding.numeric and reference.unrepeatable:
        return None
    if finding.numeric and any(
        calls[i].random != candidate.calls[i].random for i in range(index + 1) if calls[i].random
    ):
        text = (
            "the model draws random numbers, and the candidate draws them from another stream than eager, so values "
            "cannot be compared; pass the noise in as an input, or call .eval() if this is dropout"
        )
        return replace(finding, kind="random", text=text, status="incomplete")
    if index == 0 or any(other.call == 1 and other.kind == finding.kind for other in found):
        return finding
    first, call = calls[0], calls[index]
    strides = [
        path
        for path, (shape, stride) in call.layouts.items()
        if path in first.layouts and _order(shape, stride) != _order(*first.layouts[path])
    ]
    scalars = [path for path, value in call.scalars.items() if value != first.scalars.get(path)]
    shapes = [path for path, (shape, _) in call.layouts.items() if shape != first.layouts.get(path, (None,))[0]]
    causes = [
        f"aliasing, as {' and '.join(call.overlapping[0])} overlap in memory"
        if call.overlapping != first.overlapping and call.overlapping
        else "",
        f"layout, as {strides[0]} has other strides" if strides else "",
        "state, as eager's result depends on earlier calls" if reference.stateful or call.state else "",
        f"a stale graph on a later call, as {(scalars + shapes)[0]} is dynamic" if scalars + shapes else "",
        "a fault that only this shape shows" if shapes else "",
    ]
    otherwise = "a stale graph on a later call, or a fault that only this input shows"
    cause = "; or ".join(filter(None, causes)) or otherwise
    return replace(finding, text=f"{finding.text}. Call 1 is right; likely cause: {cause}")


def _order(shape: tuple[int, ...], stride: tuple[int, ...]) -> tuple[tuple[int, ...], bool]:
    """The axes' order in memory, and whether the innermost is dense."""
    order = sorted(range(len(shape)), key=lambda axis: -stride[axis])
    return tuple(order), not order or stride[order[-1]] == 1
