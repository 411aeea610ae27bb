"""Build a variant as it is declared, run it, and judge all of it that the declared inputs should reach."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torchqual._compat.dynamo import reset_compiler
from torchqual._util.ranks import on_any_rank
from torchqual.declare.runtime import Artifact
from torchqual.declare.target import locate
from torchqual.findings import Caveat, CaveatKind, CheckId, Finding, Kind, Note, Remark, Status
from torchqual.judge import Judgement, judge
from torchqual.judge.distribution import wrong_distributions
from torchqual.judge.sides import has_steps
from torchqual.record.draws import MOST_INPUTS, SEEDS, Place, record_draws
from torchqual.record.observe import ModelError
from torchqual.record.recording import Recording
from torchqual.trial.choices.following import Lead, as_declared
from torchqual.trial.choices.kinks import rests_on_flips
from torchqual.trial.inspection import inspect_kernels
from torchqual.trial.kernels.inspector import Inspector
from torchqual.trial.probe import Prober, RefusedError, why_no_further_inputs
from torchqual.trial.setup import Setup, Started
from torchqual.trial.stages import Blame, Stage


@dataclass
class Trial:
    setup: Setup
    started: Started
    """The build whose values were compared: for a random model, one that follows eager's streams."""
    judgement: Judgement
    inspector: Inspector
    """Of the build that ships, unless only the other one had its kernels judged."""

    @property
    def artifacts(self) -> list[Artifact]:
        return artifacts_of(self.started)


def artifacts_of(started: Started) -> list[Artifact]:
    candidate, found = started.candidate, []
    for example in started.example.parts.values() or [started.example]:
        target = getattr(*locate(candidate.side.model, example.target))
        reached = (each for runtime in candidate.watch.runtimes for each in runtime.artifacts(target, example))
        found.append([replace(each, example=example) for each in reached])
    return [max(alike, key=lambda each: bool(each.space)) for alike in zip(*found, strict=True)]


def run_trial(setup: Setup) -> Trial:
    reset_compiler()
    return judge_started(setup, setup.start())


def judge_started(setup: Setup, started: Started) -> Trial:
    if setup.reference.random and not started.recording.error:
        trial = _judge_random(setup, started)
    else:
        trial = Trial(
            setup,
            started,
            setup.judge(started.recording, started.calls, started.candidate),
            started.candidate.inspector,
        )
        inspect_kernels(setup, started, trial.judgement)
    ran = started.recording.ran
    for runtime in started.candidate.watch.runtimes:
        trial.judgement.add(runtime.remarks(ran) if runtime.name in ran else ())
    trial.judgement.add(_pipeline_remarks(setup, trial.started.recording))
    if not on_any_rank(trial.judgement.findings):
        trial.judgement.add(_unreached_artifacts(trial))
    return trial


def _pipeline_remarks(setup: Setup, recording: Recording) -> Iterator[Remark]:
    yield from map(Note, setup.reference.notes)
    calls = setup.reference.eager.calls
    compared = [leaf for call in calls for part in (call.outputs, call.gradients) for leaf in part.tensors().values()]
    has_floats = any(leaf.is_floating_point() or leaf.is_complex() for leaf in compared)
    if setup.subject.piped and not (has_floats or all(map(has_steps, recording.calls, calls))):
        text = "`run` returns only discrete values, and the target's own could not be recorded, so errors can hide"
        yield Caveat(CaveatKind.DISCRETE_OUTPUTS, text)


def _judge_random(setup: Setup, started: Started) -> Trial:
    """Compiled code draws other numbers than eager. So a second build, which is made to follow eager's streams,
    answers for the values, and the one that ships for all that does not depend on the numbers drawn.
    """
    reference, draws = setup.reference, setup.reference.draws or {}
    suspect = judge(setup.sides(started.recording)).findings
    follows_eager = not any(each.kind is Kind.RANDOM for each in suspect) and not (
        reference.target_is_random and any(each.numeric or each.kind is Kind.SHAPE for each in suspect)
    )
    # A pipeline that samples uses more or fewer numbers once a tie has flipped.
    follows_eager |= reference.stepwise and not reference.target_is_random
    follows_eager = not on_any_rank(not follows_eager)

    def counts(finding: Finding) -> bool:
        place = Place(finding.call or 0, finding.path or "", finding.check is CheckId.GRADIENTS)
        if finding.kind is Kind.CHOICE:
            return bool(draws) and not any(each.varies for each in draws.values())
        if finding.kind is Kind.SHAPE:
            drawn = draws.get(place._replace(call=min(place.call, MOST_INPUTS)))
            return drawn is None or drawn.samples is not None
        return not finding.numeric or (place in draws and not draws[place].varies)

    shipped = setup.judge(started.recording, started.calls, started.candidate, counts=None if follows_eager else counts)
    if draws and not on_any_rank(shipped.failures):
        shipped.add(_distribution(setup, started))
    inspect_kernels(setup, started, shipped)
    inspector = started.candidate.inspector
    if follows_eager:
        return Trial(setup, started, shipped, inspector)
    if on_any_rank(shipped.failures):
        wrong = {(finding.call, finding.path) for finding in shipped.failures if finding.numeric}
        shipped.measured = [each for each in shipped.measured if (each.call, each.output.path) in wrong]
        return Trial(setup, started, shipped, inspector)
    reset_compiler()
    aligned = setup.start(aligned=True)
    route = aligned.candidate.side.subject.route
    plain = None
    if route.plain_attention:
        plain = as_declared(
            reference, setup.eager.following(aligned.calls, route, Lead(reference.eager.plan)).reference
        )
    judgement = setup.judge(aligned.recording, aligned.calls, aligned.candidate, plain)
    if rests_on_flips(judgement) and not on_any_rank(inspector.in_force):
        inspect_kernels(setup, aligned, judgement)
        inspector = aligned.candidate.inspector
    judgement.findings = [
        replace(finding, text=f"{finding.text}, with both sides drawing the same random numbers")
        if finding.numeric and finding.failed
        else finding
        for finding in judgement.findings
    ]
    how = f"its distribution over {SEEDS} seeds" if draws else "not its distribution, which needs a model without state"
    text = (
        "the model draws random numbers, so values were compared on a second build with fallback_random=True; "
        f"of the build that ships, structure, finiteness and side effects were judged, and {how}"
    )
    of_kernels = [each for each in shipped.caveats if each.kind is CaveatKind.KERNELS_NOT_JUDGED]
    judgement.add([*shipped.findings, Caveat(CaveatKind.RANDOM_DRAWS, text), *of_kernels])
    judgement.completed |= shipped.completed & {CheckId.KERNELS}
    return Trial(setup, aligned, judgement, inspector)


def _distribution(setup: Setup, started: Started) -> Iterator[Finding]:
    setup.progress(Stage("running under other seeds", Blame.VARIANT_IF_FATAL))
    try:
        with started.candidate.running():
            drawn = record_draws(started.candidate.side, started.calls, first_seed=1 + SEEDS)
    except ModelError as error:
        yield Finding(CheckId.COMPILED_CODE_RAN, Kind.ERROR, f"under another seed it raised {error}")
        return
    setup.progress(Stage("comparing"))
    yield from wrong_distributions(drawn, setup.reference.draws or {}, setup.reference.precision)


def _unreached_artifacts(trial: Trial) -> Iterator[Finding]:
    """A bucket that no input reaches is called at its own sizes."""
    for artifact in [each for each in trial.artifacts if not each.ran]:
        why = why_no_further_inputs(trial.setup.reference)
        if artifact.space and not why:
            sizes = {name: choices[len(choices) // 2] for name, choices in artifact.space.sizes.items()}
            prober = Prober.at_target(trial.setup, trial.started, artifact.example)
            try:
                finding = prober.probe(f"the {artifact.name}", artifact.space.call(sizes))
            except RefusedError as error:
                why = str(error)
            else:
                if finding:
                    yield replace(finding, point=f"the {artifact.name}, which no input reaches")
                    continue
        if not any(each.ran for each in trial.artifacts if each.path == artifact.path):
            text = f"no input reaches the {artifact.name}; add one" + (
                f", since none could be made: {why}" if why else ""
            )
            yield Finding(CheckId.COMPILED_CODE_RAN, Kind.NEVER_RUN, text, status=Status.INCOMPLETE)
