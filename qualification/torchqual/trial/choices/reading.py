"""What a candidate shows of its choices: its results, and the buffers of its kernels."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from torchqual._util.ranks import on_any_rank
from torchqual._util.tree import has_storage
from torchqual.declare.target import Arguments
from torchqual.judge.sides import has_steps
from torchqual.record.choices.trace import Hint
from torchqual.record.observe import ModelError, blaming_the_model, observe
from torchqual.record.recording import CallRecord, Recording
from torchqual.record.reference import Reference
from torchqual.trial.candidate import Candidate
from torchqual.trial.choices.following import Lead
from torchqual.trial.choices.graph_run import ChoiceRun, is_whole

COARSE = 4
"""Times the precision's ceiling on noise."""


def lead_of(candidate: Candidate, recording: Recording, calls: list[Arguments], reference: Reference) -> Lead:
    varies = on_any_rank(reference.drifts or not all(call.as_at_first for call in recording.repeats))
    plan = reference.eager.plan if varies else []
    records = {(call.number, call.repeat): call for call in recording.every[: len(calls) + len(plan)]}
    sites = frozenset(each.site for each in reference.sites if each.in_doubt)
    hints = {place: list(_in_results(call)) for place, call in records.items()}
    # Where eager could not repeat a call, as with a full cache, compiled code might end the process.
    readable = bool(candidate.inspector.graphs) and not reference.eager.error
    repeatable = reference.has_reset or not reference.stateful
    if on_any_rank(readable and any(each.in_doubt and each.in_target for each in reference.sites)):
        graphs = [each for each in candidate.inspector.graphs.values() if each.first_call]
        runs = [each.runs for each in graphs]
        draws = repeatable and any(site.of_parameters for site in sites)
        read = _read_kernels(candidate, calls, plan, draws=draws)
        is_declared = reference.eager.operators is not None
        if (
            plan
            and is_declared
            and on_any_rank(any(each.runs == before for each, before in zip(graphs, runs, strict=True)))
        ):
            with candidate.from_the_start():
                read = _read_kernels(candidate, calls, plan, draws=draws)
        hints = {place: found + read.get(place, []) for place, found in hints.items()}
    eager = reference.eager.calls
    steps = {place: call.steps for place, call in records.items() if has_steps(call, eager[call.number - 1])}
    from_kernels = readable and repeatable and not candidate.inspector.unmapped
    return Lead(plan, hints, steps, sites, COARSE * reference.precision.ceiling, from_kernels)


def _in_results(call: CallRecord) -> Iterator[Hint]:
    for tensors in (call.outputs.tensors(), call.written.tensors(), *(step.results for step in call.steps or ())):
        for tensor in filter(has_storage, tensors.values()):
            is_float = tensor.is_floating_point() and tensor.itemsize > 1
            if (tensor == tensor.round()).all() if is_float else is_whole(tensor.dtype):
                yield Hint(tensor)


def _read_kernels(
    candidate: Candidate, calls: list[Arguments], plan: list[int], *, draws: bool
) -> dict[tuple[int, int], list[Hint]]:
    hints: dict[tuple[int, int], list[Hint]] = {}
    made: Counter[int] = Counter()

    @contextmanager
    def reading(number: int) -> Iterator[None]:
        found = hints[number, made[number]] = []
        made[number] += 1
        with candidate.inspector.reading(lambda pieces: ChoiceRun(pieces, found, draws=draws)):
            yield

    with candidate.running(), suppress(ModelError):
        with blaming_the_model():
            candidate.side.reset()
        observe(candidate.side, calls, plan=plan, watch=candidate.watch, source=candidate.source, around_call=reading)
    return hints
