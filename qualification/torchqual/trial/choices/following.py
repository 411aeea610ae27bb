"""Eager and golden once more, with the candidate's choices."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import Tensor

from torchqual._util.devices import release_memory
from torchqual._util.ranks import on_any_rank
from torchqual.declare.subject import Step, Subject
from torchqual.declare.target import Arguments
from torchqual.record.bits import same_bits
from torchqual.record.choices.hints import Hints
from torchqual.record.choices.modes import Guide
from torchqual.record.choices.steps import course_of
from torchqual.record.choices.trace import Hint, Site
from torchqual.record.observe import StepsByCall, observe
from torchqual.record.recording import CallRecord
from torchqual.record.reference import Reference, golden_step, reference_for
from torchqual.record.watching import watching_eager


@dataclass
class Lead:
    """What is known of the candidate's choices, by each call's number and repeat."""

    plan: list[int]
    hints: Mapping[tuple[int, int], list[Hint]] = field(default_factory=dict)
    steps: StepsByCall = field(default_factory=dict)
    sites: frozenset[Site] = frozenset()
    """Those of eager's that rounding reaches. The others must choose as in eager."""
    coarse: float = 0.0
    """A share of the scores that rounding never moves them by."""
    from_kernels: bool = False
    """Whether the candidate's kernels were read."""
    free: bool = False
    """Whether golden makes those of the target's choices itself that were not seen, so that flips count as noise."""
    keep_choices: bool = False
    step_by_step: bool = False
    """Whether each step starts from the candidate's own arguments, so that no error adds up."""


class Followed(NamedTuple):
    reference: Reference
    unwatched: int
    """How many discrete outputs the pipeline turns out otherwise, where no operator shows the choice."""


def follow(subject: Subject, step: Step, calls: list[Arguments], lead: Lead) -> Followed:
    """A pipeline is eager on both sides, so it makes the candidate's choices when it is given the candidate's results.

    Eager then makes those choices on results of its own, in which errors that add up over the steps still show.
    """
    guides = {
        call: Guide(Hints(hints, lead.coarse), lead.sites, stepwise=bool(lead.steps.get(call)))
        for call, hints in lead.hints.items()
    }

    def reference_with(instead: StepsByCall | None = None) -> Reference:
        release_memory()
        eager = subject.side(step)
        golden = functools.partial(subject.side, golden_step(eager, step), golden=True)
        return reference_for(
            eager,
            golden,
            calls,
            lead.plan,
            guides=guides,
            instead=instead,
            free=lead.free,
            keep_choices=lead.keep_choices,
        )

    if not any(lead.steps.values()):
        return Followed(reference_with(), 0)
    if lead.step_by_step:
        return Followed(reference_with(lead.steps), 0)
    side = subject.side(step)
    watcher = watching_eager(side, guides) if subject.watched else None
    led = observe(side, calls, plan=lead.plan, watcher=watcher, instead=lead.steps)
    del side, watcher
    for call in led.every:
        guides[call.number, call.repeat].pipeline = call.trace
    reference = reference_with()
    pairs = list(zip(reference.eager.every, led.every, strict=False))
    unwatched = sum(_discrete_differences(own, theirs) for own, theirs in pairs)
    if on_any_rank(any(course_of(own.steps) != course_of(theirs.steps) for own, theirs in pairs)):
        return Followed(reference_with(lead.steps), max(unwatched, 1))
    for theirs in [theirs for own, theirs in pairs if _discrete_differences(own, theirs)]:
        for recording in filter(None, (reference.eager, reference.golden)):
            if own := recording.find(theirs.number, theirs.repeat):
                own.outputs, own.devices, own.aliases = theirs.outputs, theirs.devices, theirs.aliases
    return Followed(reference, unwatched)


def _discrete_differences(one: CallRecord, other: CallRecord) -> int:
    def count(ours: Any, theirs: Any) -> int:
        if not (isinstance(ours, Tensor) and isinstance(theirs, Tensor) and ours.shape == theirs.shape):
            return int(not same_bits(ours, theirs))
        return 0 if ours.is_floating_point() or ours.is_complex() else int((ours != theirs).sum())

    return sum(count(one.outputs.get(path), other.outputs.get(path)) for path in one.outputs | other.outputs)


def as_declared(declared: Reference, again: Reference) -> Reference:
    """`again`'s calls, with all else that is known from the first recording of them."""
    eager = replace(declared.eager, calls=again.eager.calls, initial=again.eager.initial)
    if again.eager.repeats:
        eager = replace(eager, repeats=again.eager.repeats, attributes=again.eager.attributes)
    return replace(
        declared,
        eager=eager,
        golden=again.golden,
        why_no_golden=again.why_no_golden,
        sites=again.sites,
        drifts=again.drifts,
        second=None,
    )
