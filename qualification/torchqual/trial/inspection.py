"""One more pass over the declared calls, in which the kernels are judged. It is never the one that is timed."""

import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from torchqual._util.errors import first_line
from torchqual._util.ranks import from_each_rank, on_any_rank
from torchqual.comparison.precision import TF32
from torchqual.findings import CheckId, Finding, Kind, Note, Status
from torchqual.judge import Judgement
from torchqual.judge.kernels import KernelEvidence, kernels, place_of
from torchqual.record.observe import ModelError, blaming_the_model, observe, shape_of
from torchqual.trial.choices.kinks import rests_on_flips
from torchqual.trial.kernels.inspector import Inspector
from torchqual.trial.setup import Setup, Started
from torchqual.trial.stages import Stage

FURTHER_SHAPES = 2
"""At how many of a sweep's shapes each graph is judged. Its first are an odd size and the least."""
LOCATED = (CheckId.STRUCTURE, CheckId.FINITE, CheckId.ERROR, CheckId.SIDE_EFFECTS, CheckId.GRADIENTS)


def inspect_kernels(setup: Setup, started: Started, judgement: Judgement) -> None:
    """Where the kernels are to be judged anyway, or where they may say how a wrong output came about."""
    if started.recording.error:
        return
    inspector, asked, precision = started.candidate.inspector, setup.kernels, setup.reference.precision
    wrong = next((each for each in judgement.failures if each.check in LOCATED and each.call), None)
    is_narrow = (precision.eps >= TF32.eps and precision is not TF32) or inspector.any_narrow
    is_coarse = rests_on_flips(judgement) or is_narrow
    inspector.in_force = (is_coarse if asked is None else asked) and bool(inspector.graphs or inspector.unmapped)
    failing = min(filter(None, from_each_rank(wrong.call if wrong else None)), default=None)
    # Where eager could not repeat a call, as with a full cache, compiled code might end the process.
    if inspector.graphs and asked is not False and (inspector.in_force or failing) and not setup.reference.eager.error:
        setup.keep(judgement)
        inspector.seeks_nan = any(each.kind is Kind.NON_FINITE for each in judgement.failures)
        try:
            with _measuring(inspector, setup.subject.device):
                _further_pass(setup, started, failing)
        except ModelError as error:
            judgement.add([Note(f"the pass in which kernels are judged ended early, with {error}")])
        except Exception as error:  # what the outputs showed still stands
            traceback.print_exception(error)
            text = f"raised {first_line(error)}, while judging the kernels; `kernels = False` leaves that out"
            judgement.add([Finding(CheckId.KERNELS, Kind.INTERNAL, text, status=Status.INCOMPLETE)])
            return
        inspector.allow_further_shapes(FURTHER_SHAPES)
    evidence = inspector.evidence()
    if wrong:
        judgement.findings[judgement.findings.index(wrong)] = replace(wrong, location=_location(evidence))
    judgement.run(kernels, evidence if inspector.has_verdict else KernelEvidence(opted_out=asked is False))


@contextmanager
def _measuring(inspector: Inspector, device: torch.device) -> Iterator[None]:
    began, held = time.perf_counter(), 0
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        held = torch.cuda.memory_allocated(device)
    yield
    inspector.seconds = time.perf_counter() - began
    if device.type == "cuda":
        inspector.peak_bytes = torch.cuda.max_memory_allocated(device) - held


def _further_pass(setup: Setup, started: Started, failing: int | None) -> None:
    candidate, graphs = started.candidate, started.candidate.inspector.graphs.values()
    _judge_calls(setup, started, _calls_to_repeat(setup, started, failing), failing)
    replaced = [graph.first_call for graph in graphs if graph.first_call and not graph.shapes]
    last = max(from_each_rank(max(replaced, default=0)))
    if last and candidate.inspector.in_force and not on_any_rank(candidate.inspector.wrong or setup.reference.stateful):
        with candidate.from_the_start():
            _judge_calls(setup, started, list(range(1, last + 1)), None)


def _judge_calls(setup: Setup, started: Started, numbers: list[int], failing: int | None) -> None:
    candidate, inspector = started.candidate, started.candidate.inspector

    @contextmanager
    def judging(position: int) -> Iterator[None]:
        number = numbers[position - 1]
        setup.progress(Stage(f"judging the kernels of call {number}"))
        with inspector.judging(call=number, every_run=number == failing):
            yield

    with candidate.running():
        with blaming_the_model():
            candidate.side.reset()
        calls = [started.calls[number - 1] for number in numbers]
        recording = observe(
            candidate.side, calls, plan=[], watch=candidate.watch, source=candidate.source, around_call=judging
        )
    if recording.error:
        raise ModelError(recording.error.text)


def _calls_to_repeat(setup: Setup, started: Started, failing: int | None) -> list[int]:
    """The first of each shape, and each that ran a graph for the first time. With state, all those before them too."""
    reference, inspector = setup.reference, started.candidate.inspector
    first_of_shape = {shape_of(call): call.number for call in reversed(reference.eager.calls)}.values()
    first_of_graph = (graph.first_call or 1 for graph in inspector.graphs.values())
    numbers = {*first_of_shape, *first_of_graph} if inspector.in_force else set()
    numbers = set().union(*from_each_rank(numbers), {failing} if failing else ())
    return list(range(1, max(numbers) + 1)) if setup.calls_depend_on_order else sorted(numbers)


def _location(evidence: KernelEvidence) -> str | None:
    figures = evidence.figures
    if figures and figures.wrong:
        return f"The error first appears in {place_of(figures.wrong[0])}"
    if figures and figures.judged and not (evidence.obstacles or evidence.unmapped):
        return f"Each of its {figures.total} kernels matches the graph that Inductor was given"
    return None
