"""The eager and golden results of a declaration, computed once and shared by its variants."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from torchqual._compat.dynamo import compiler_imported
from torchqual._util import spill
from torchqual._util.devices import release_memory
from torchqual._util.ranks import on_any_rank
from torchqual._util.tree import Flat, has_storage
from torchqual.comparison import Bounds, Precision, compare
from torchqual.comparison.precision import FLOAT32, for_quantised_activations
from torchqual.declare.declaration import Declaration
from torchqual.declare.subject import Side, Step, Subject
from torchqual.declare.target import Arguments, weights_of
from torchqual.findings import Kind
from torchqual.record.bits import same_leaves
from torchqual.record.choices.modes import Guide
from torchqual.record.choices.steps import course_of
from torchqual.record.choices.tally import SiteResult, Tally
from torchqual.record.choices.trace import Hint
from torchqual.record.draws import Draws, record_draws
from torchqual.record.drift import differs_only_by_chance
from torchqual.record.evidence import Watch, holds_compiled_module
from torchqual.record.golden import Boundary, run_golden, working_dtype, working_precision
from torchqual.record.identity import Identity
from torchqual.record.observe import ModelError, StepsByCall, observe
from torchqual.record.quantisation import quantises_activations
from torchqual.record.recording import CallRecord, Recording
from torchqual.record.watching import following_eager, watch_again, watching_eager


@dataclass
class Reference:
    eager: Recording
    golden: Recording | None
    precision: Precision
    autocast: torch.dtype | None = None
    identity: Identity = field(default_factory=lambda: Identity({}, ""))
    second: Recording | None = None
    """Another run of eager, where it gave other bits."""
    unrepeatable: str | None = None
    stateful: bool = False
    """Whether a call's outputs, even after `reset`, depend on the calls before it."""
    drifts: bool = False
    """Whether a repeat does anything else than the first call. If not, it is judged against the first."""
    has_reset: bool = False
    draws: Draws | None = None
    """Eager under many seeds, where the target draws random numbers."""
    input_gradients: bool = False
    watched: bool = False
    stepwise: bool = False
    """Both as in `Subject`."""
    attention_drew: bool = False
    sites: list[SiteResult] = field(default_factory=list)
    """Where eager chooses, and how the choices that it was led to make stand against golden."""
    choices: dict[int, list[Hint]] = field(default_factory=dict)
    """Eager's, by call, where they were asked for."""
    ran_compiled: bool = False
    peak_bytes: int = 0
    why_no_golden: str | None = None
    notes: list[str] = field(default_factory=list)

    @classmethod
    def unknown(cls) -> "Reference":
        """Enough to build a candidate, though not to run it."""
        return cls(Recording(), None, FLOAT32)

    @property
    def random(self) -> bool:
        return any(call.random for call in self.eager.calls)

    @property
    def target_is_random(self) -> bool:
        return any(call.evidence.target_drew for call in self.eager.calls)

    @property
    def plan_for_golden(self) -> list[int]:
        return self.eager.plan if self.drifts else []

    def counterpart(self, recording: Recording | None, call: CallRecord) -> CallRecord | None:
        """The same call in one of this reference's recordings."""
        return recording.find(call.number, call.repeat if self.drifts else 0) if recording else None

    def beyond_rounding(self, one: Flat, other: Flat, bounds: Bounds | None) -> str | None:
        """The first output that differs between two runs of one side by more than rounding could."""
        share = bounds.mismatches if bounds else 0.0
        rounding = Bounds(relative_rms=self.precision.ceiling, mismatches=share, finite=False)
        found = () if same_leaves(one, other) else compare(one, other, bounds=rounding).mismatches
        return next((each.path for each in found if each.kind is not Kind.UNSEEN), None)

    def settled(self, subject: Subject) -> Subject:
        """The subject as it was recorded."""
        return replace(subject, input_gradients=self.input_gradients, watched=self.watched, stepwise=self.stepwise)

    def outline(self) -> "Reference":
        """Enough to run a candidate, though not to judge it."""
        repeats = [CallRecord(call.number, call.repeat) for call in self.eager.repeats]
        eager = Recording(repeats=repeats, error=self.eager.error, operators=self.eager.operators)
        return replace(self, eager=eager, golden=None, second=None, draws=None)

    def save(self, path: Path) -> None:
        spill.save(self, path)

    @staticmethod
    def load(path: Path) -> "Reference":
        return spill.load(path)


class Listener:
    """Hears how far the recording of a reference has come."""

    def around_call(self, number: int) -> AbstractContextManager[object]:
        """For each call of eager's first run."""
        return nullcontext()

    def outlined(self, outline: Reference) -> None:
        """Only golden is left."""


def record_reference(
    subject: Subject, step: Step = None, full: Reference | None = None, listener: Listener | None = None
) -> Reference:
    """Run eager twice and golden once. Only one model is on the device at a time.

    `full` is the reference without the lossy `step`, whose golden may serve again.
    """
    listener = listener or Listener()
    if not subject.declared.gradients:
        return _record(subject, step, listener, full.golden if full else None)
    try:
        return _record(replace(subject, input_gradients=True), step, listener)
    except ModelError as error:  # an input that is written to, or goes to NumPy, cannot require a gradient
        note = f"the inputs' gradients are not compared, since eager then raises {error}"
    release_memory()
    reference = _record(subject, step, listener)
    reference.notes.append(note)
    return reference


def golden_step(eager: Side, step: Step) -> Step:
    """The step that golden takes, if any.

    Quantised tensors cannot be cast up. Quantised activations can, but golden would round them too, and its distance
    from eager would be a few chance flips. So the golden of both is the full-precision model's.
    """
    weights = [weight for weight in weights_of(eager.model).values() if weight.is_floating_point()]
    castable = all(has_storage(weight) and weight.itemsize > 1 for weight in weights)
    return step if step and castable and not quantises_activations(eager) else None


def _record(subject: Subject, step: Step, listener: Listener, full_golden: Recording | None = None) -> Reference:
    on_gpu = subject.device.type == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(subject.device)
    side = subject.side(step)
    calls = side.calls()
    identity, compiled = Identity.of(side, calls), holds_compiled_module(side.model)
    for_golden = golden_step(side, step)
    reference, boundary, dtype = _eager(side, calls, count_operators=True, listener=listener)
    reference.identity, reference.input_gradients = identity, subject.input_gradients
    reference.peak_bytes = torch.cuda.max_memory_allocated(subject.device) if on_gpu else 0
    del side, calls
    release_memory()

    side = subject.side(step)
    calls = side.calls()
    identity.require(Identity.of(side, calls), "on two calls")
    with Watch().active() if compiler_imported() else nullcontext(Watch()) as watch:
        second = observe(side, calls, plan=(), watch=watch, like=reference.eager)
    reference.ran_compiled = compiled or any(call.evidence.entries.total() for call in second.calls)
    _note_repeatability(subject, reference, second)
    reference.stateful, reference.drifts = on_any_rank(reference.stateful), on_any_rank(reference.drifts)
    if reference.target_is_random and not on_any_rank(reference.stateful or reference.unrepeatable):
        reference.draws = record_draws(side, calls, first_seed=1)
    unchanged = [] if reference.stateful or reference.drifts else [side]
    del side, calls
    seen = watch_again(reference.eager, subject, step, unchanged, drifts=reference.drifts)
    reference.watched, reference.stepwise, reference.drifts = seen.watched, seen.stepwise, seen.drifts
    reference.attention_drew = any(call.trace and call.trace.attention_drew for call in reference.eager.calls)
    release_memory()
    if not seen.stepwise_for_choices:
        listener.outlined(reference.outline())

    if full_golden and not (for_golden or seen.watched or seen.stepwise):
        reference.golden = full_golden
        return reference
    subject = replace(subject, watched=seen.watched, stepwise=seen.stepwise)
    _add_golden(reference, lambda: subject.side(for_golden, golden=True), Side.calls, boundary, dtype, subject)
    release_memory()
    if seen.stepwise_for_choices and not on_any_rank(
        any(site.in_doubt and not site.in_target for site in reference.sites)
    ):
        reference.stepwise = False  # as with a scheduler that only looks up its time step
        for call in (*reference.eager.every, *(reference.golden.every if reference.golden else ())):
            call.steps = None
    return reference


def reference_for(
    eager: Side,
    golden: Callable[[], Side],
    calls: list[Arguments],
    plan: Sequence[int] | None = None,
    *,
    guides: Mapping[tuple[int, int], Guide] | None = None,
    instead: StepsByCall | None = None,
    free: bool = False,
    keep_choices: bool = False,
    around_eager: AbstractContextManager[object] | None = None,
) -> Reference:
    """Eager and golden for other calls than the declared ones. Raises ModelError if eager refuses them.

    With `guides` and `instead`, both follow a candidate. With `free`, golden makes its own choices where
    the candidate's are not known.
    """
    with around_eager or nullcontext():
        reference, boundary, dtype = _eager(eager, calls, plan=plan, guides=guides, instead=instead)
    reference.drifts |= bool(plan and guides)
    for trace in (call.trace for call in reference.eager.every if call.trace and free):
        trace.made = [each for each in trace.made if each.led or not each.in_target]
    traces = {call.number: call.trace for call in reference.eager.calls if call.trace and keep_choices}
    _add_golden(reference, golden, lambda _: calls, boundary, dtype, eager.subject, instead)
    in_doubt = {each.site for each in reference.sites if each.in_doubt}
    for number, kept in traces.items():
        reference.choices[number] = [each.as_hint for each in kept.made if each.key[0] in in_doubt]
    return reference


def _eager(
    side: Side,
    calls: list[Arguments],
    *,
    plan: Sequence[int] | None = None,
    count_operators: bool = False,
    guides: Mapping[tuple[int, int], Guide] | None = None,
    instead: StepsByCall | None = None,
    listener: Listener | None = None,
) -> tuple[Reference, Boundary, torch.dtype]:
    boundary, targets, device = Boundary(), side.subject.targets, side.subject.device
    dtype = working_dtype(side.model, targets, calls)
    watcher = watching_eager(side, guides) if side.subject.watched else None
    with boundary.listening(side.model, targets, device):
        recording = observe(
            side,
            calls,
            plan=plan,
            count_operators=count_operators,
            around_call=(listener or Listener()).around_call,
            watcher=watcher,
            instead=instead,
        )
    precision = working_precision(side.model, dtype, boundary, device)
    if (boundary.autocast or dtype).itemsize >= 4 and quantises_activations(side):
        precision = for_quantised_activations(precision)
    reference = Reference(recording, None, precision, boundary.autocast)
    reference.drifts = on_any_rank(not all(call.as_at_first for call in recording.repeats))
    reference.has_reset = side.subject.declared.reset is not Declaration.reset
    return reference, boundary, dtype


def _add_golden(
    reference: Reference,
    make: Callable[[], Side],
    calls: Callable[[Side], list[Arguments]],
    boundary: Boundary,
    dtype: torch.dtype,
    subject: Subject,
    instead: StepsByCall | None = None,
) -> None:
    sides: list[Side] = []
    eager = reference.eager

    def model() -> Any:
        sides.clear()
        sides.append(make())
        return sides[0].model

    def run(_: Any) -> Recording:
        side, tally = sides.pop(), Tally()
        watcher = following_eager(eager, tally) if subject.watched else None
        recording = observe(side, calls(side), plan=reference.plan_for_golden, watcher=watcher, instead=instead)
        reference.sites = tally.results()
        return recording

    def golden() -> tuple[Recording | None, str | None]:
        return run_golden(model, run, subject.targets, boundary, dtype, subject.device, piped=subject.piped)

    reference.golden, note = golden()
    pairs = zip(reference.golden.every if reference.golden else (), eager.every, strict=False)
    if on_any_rank(not instead and any(course_of(ours.steps) != course_of(theirs.steps) for ours, theirs in pairs)):
        # The pipeline chooses where no operator shows it, as in NumPy.
        instead = {(call.number, call.repeat): call.steps for call in eager.every}
        reference.golden, note = golden()
    for call in eager.every:
        call.trace = None
    if reference.golden is None:
        reference.why_no_golden = note
    elif note:
        reference.notes.append(note)


def _note_repeatability(subject: Subject, reference: Reference, second: Recording) -> None:
    beyond_rounding = functools.partial(reference.beyond_rounding, bounds=subject.declared.bounds)
    for number, (first, again) in enumerate(zip(reference.eager.calls, second.calls, strict=True), 1):
        if not (same_leaves(first.outputs, again.outputs) and same_leaves(first.gradients, again.gradients)):
            reference.second = second
        if not reference.unrepeatable and (path := beyond_rounding(again.outputs, first.outputs)):
            reference.unrepeatable = (
                f"eager is not repeatable: under one seed, two runs differ by more than rounding "
                f"in call {number}, {path}; look for a generator that is not seeded, a clock, "
                "or state that outlives the model"
            )
    if reference.second and not reference.unrepeatable:
        reference.notes.append("two runs of eager differ in their last bits, which counts as noise")
    eager = reference.eager
    reference.stateful = eager.error is not None or any(
        beyond_rounding(call.outputs, eager.calls[call.number - 1].outputs) for call in eager.repeats
    )
    if reference.drifts and reference.second and not reference.stateful and differs_only_by_chance(eager, second):
        reference.drifts = False
        for call in eager.repeats:
            call.gradients.clear()  # each set is as large as the model
