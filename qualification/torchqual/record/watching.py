"""Which runs are watched, and what a first look at a declaration finds."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

from torchqual._compat.tensors import FORWARD_HOOKS
from torchqual._util.devices import release_memory
from torchqual._util.ranks import on_any_rank
from torchqual._util.tree import Branch
from torchqual.declare.subject import Side, Step, Subject
from torchqual.declare.target import locate
from torchqual.record.choices.modes import EagerChoices, GoldenChoices, Guide
from torchqual.record.choices.tally import Tally
from torchqual.record.choices.trace import Trace
from torchqual.record.evidence import Watch
from torchqual.record.observe import ModelError, Watcher, observe
from torchqual.record.quantisation import quantises_activations
from torchqual.record.recording import CallRecord, Recording


def watching_eager(side: Side, guides: Mapping[tuple[int, int], Guide] | None = None) -> Watcher:
    rounding = not quantises_activations(side)

    def watcher(record: CallRecord, watch: Watch) -> EagerChoices:
        record.trace, guide = Trace(), (guides or {}).get((record.number, record.repeat))
        return EagerChoices(record.trace, lambda: watch.in_target, guide, rounding=rounding)

    return watcher


def following_eager(eager: Recording, tally: Tally) -> Watcher:
    @contextmanager
    def watcher(record: CallRecord, watch: Watch) -> Iterator[None]:
        call = record.number, record.repeat
        theirs = eager.find(*call)
        mode = GoldenChoices((theirs and theirs.trace) or Trace(), lambda: watch.in_target, tally, call)
        with mode:
            yield
        mode.finish()

    return watcher


class Seen(NamedTuple):
    watched: bool
    stepwise: bool
    stepwise_for_choices: bool
    """Whether only the pipeline's choices speak for it, which golden may yet show to be exact."""
    drifts: bool


def watch_again(eager: Recording, subject: Subject, step: Step, unchanged: list[Side], *, drifts: bool) -> Seen:
    """Adds traces and steps to `eager`, from a further run: under a dispatch mode, torch may take other paths.

    `unchanged` may hold a side that its calls have left as it was. It is taken out, so that it can be freed.
    """
    can_step = subject.piped and not subject.declared.gradients
    stepwise = can_step and (len(subject.targets) > 1 or any(map(_returns_more_than_floats, eager.calls)))
    plain = None if stepwise else _run(subject, step, unchanged, eager, plan=eager.plan if drifts else [])
    traces = [call.trace for call in plain.every if call.trace] if plain else []
    for_choices = can_step and any(not made.in_target for trace in traces for made in trace.made)
    unchanged.clear()
    stepped = None
    if stepwise or for_choices:
        stepped = _run(replace(subject, stepwise=True), step, [], eager, plan=eager.plan)
    recording = stepped or plain or Recording()
    for ours, theirs in zip(recording.every, eager.every, strict=False):
        theirs.trace, theirs.steps = ours.trace, ours.steps
        theirs.as_at_first &= ours.as_at_first or not stepped  # labels may hide that the model has state
    watched = any(call.trace and (call.trace.made or call.trace.draws) for call in recording.every)
    stepwise = any(call.steps for call in recording.calls)
    drifts |= on_any_rank(stepwise and not all(call.as_at_first for call in recording.repeats))
    return Seen(watched, stepwise, for_choices, drifts)


def _run(subject: Subject, step: Step, unchanged: list[Side], like: Recording, plan: list[int]) -> Recording | None:
    for watched in (True, False) if subject.stepwise else (True,):
        with suppress(ModelError):  # some operators refuse to be watched
            return _observed(_as_new(subject, step, unchanged), like, plan, watched=watched)
    return None


def _observed(side: Side, like: Recording, plan: list[int], *, watched: bool) -> Recording | None:
    if side.subject.stepwise and _has_hooks(side):
        return None
    watcher = watching_eager(side) if watched else None
    return observe(side, side.calls(), plan=plan, watcher=watcher, like=like, keep_gradients=False)


def _as_new(subject: Subject, step: Step, unchanged: list[Side]) -> Side:
    if not unchanged:
        release_memory()
        return subject.side(step)
    unchanged[0].reset()
    return unchanged.pop()


def _returns_more_than_floats(call: CallRecord) -> bool:
    """What has left torch, as an array or a list, may have been through choices that no operator shows."""
    leaves = {path: leaf for path, leaf in call.outputs.items() if leaf is not None and not isinstance(leaf, Branch)}
    return any(
        path not in call.devices or not (leaf.is_floating_point() or leaf.is_complex()) for path, leaf in leaves.items()
    )


def _has_hooks(side: Side) -> bool:
    """One variant has a module's hooks inside its target, and another outside, so their results cannot be paired."""
    places = (locate(side.model, target) for target in side.subject.targets)
    return any(name == "forward" and vars(owner).get(hooks) for owner, name in places for hooks in FORWARD_HOOKS)
