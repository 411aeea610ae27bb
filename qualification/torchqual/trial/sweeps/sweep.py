"""The sweep check: the declared space through the pipeline, and each artifact's own straight at the target."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from torchqual._util.hashing import hash_text
from torchqual.declare.runtime import Artifact, InputSpace
from torchqual.declare.space import Sweep
from torchqual.declare.subject import Route
from torchqual.declare.target import Arguments
from torchqual.findings import Caveat, CaveatKind, CheckId, Finding, Kind, Note, Phase, Remark, Status, check
from torchqual.trial.probe import Prober, why_no_further_inputs
from torchqual.trial.sweeps.points import landmarks, sized_input
from torchqual.trial.sweeps.search import Search
from torchqual.trial.trial import Trial

ID = CheckId.SWEEP
ARTIFACT_EXAMPLES = 6


@dataclass
class Sweeping:
    trial: Trial
    shared: Path | None = None
    """The reference's file, beside which variants share their references of swept inputs."""
    memory: Path | None = None
    """A folder that outlives the run, for failing inputs."""
    tried: list[str] = field(default_factory=list)
    filled: list[str] = field(default_factory=list)
    failing: Arguments | None = None


@check(ID, Phase.BUILD, applies=lambda declared: declared.declaration.sweep or declared.variant.dynamic)
def sweep(sweeping: Sweeping) -> Iterator[Remark]:
    """The checks above also hold across the declared inputs and a package's dynamic ranges."""
    setup = sweeping.trial.setup
    declared = setup.subject.declared.sweep
    dynamic = [(each, each.space) for each in sweeping.trial.artifacts if each.space and each.space.sizes]
    if not declared and not dynamic:
        if any(each.ranges for each in sweeping.trial.artifacts):
            yield Caveat(CaveatKind.NOT_SWEPT, "the package is not itself the target, so its ranges were not swept")
        else:
            yield Note("no dynamic range is known for this package, so there was nothing to sweep")
        return
    if why := why_no_further_inputs(setup.reference):
        if declared:
            yield Finding(ID, Kind.NOTHING_COMPARED, f"cannot compare further inputs: {why}", status=Status.INCOMPLETE)
        else:  # nobody asked for this sweep
            yield Caveat(CaveatKind.NOT_SWEPT, f"the package's dynamic ranges were not swept: {why}")
        return
    searches = [_declared_search(sweeping, declared)] if declared else []
    for search in searches + [_artifact_search(sweeping, *each, declared) for each in dynamic]:
        yield from _remarks(sweeping, search)
        if sweeping.failing:
            return


def _remarks(sweeping: Sweeping, search: Search) -> Iterator[Remark]:
    failure = search.run()
    sweeping.tried += search.tried
    sweeping.filled += search.filled
    if failure:
        sweeping.failing = failure.call
        text = f"{failure.finding.text} (the smallest failing input of seed {search.sweep.seed})"
        yield replace(failure.finding, check=ID, text=text)
    elif not search.tried:
        text = f"eager took none of the swept inputs: {next(iter(search.refusals), 'none was drawn')}"
        yield Finding(ID, Kind.NOTHING_COMPARED, text, status=Status.INCOMPLETE)
    elif search.spent:
        yield Note(f"the sweep stopped early: its {search.sweep.recompiles} recompiles were spent")
    if search.refusals:
        yield Note(f"eager refused {len(search.refusals)} swept inputs, such as {search.refusals[0]}")


def _shared(sweeping: Sweeping, space: Sweep) -> Path | None:
    declared = sweeping.trial.setup.subject.declared
    # A strategy may draw objects that no hash tells apart, and gradients would fill the disk.
    worthwhile = len(declared.variants or ()) > 1 and space.strategy is None and not declared.gradients
    return sweeping.shared if worthwhile else None


def _declared_search(sweeping: Sweeping, space: Sweep) -> Search:
    setup, started = sweeping.trial.setup, sweeping.trial.started
    first = started.candidate.side.declared_calls()[0]
    return Search(
        Prober(setup, started, Route(), _shared(sweeping, space)),
        space,
        functools.partial(sized_input, space, first, setup.subject.device),
        memory=sweeping.memory and sweeping.memory / "declared.pt",
    )


def _artifact_search(sweeping: Sweeping, artifact: Artifact, space: InputSpace, declared: Sweep | None) -> Search:
    examples, seed = (declared.examples, declared.seed) if declared else (ARTIFACT_EXAMPLES, 0)
    ranges = Sweep(sizes=space.sizes, make=space.call, examples=examples, seed=seed)
    return Search(
        Prober.at_target(sweeping.trial.setup, sweeping.trial.started, artifact.example, _shared(sweeping, ranges)),
        ranges,
        lambda point: space.call(dict(point.sizes)),
        base=landmarks(ranges)[0],
        accepts=space.accepts,
        memory=sweeping.memory and sweeping.memory / f"{hash_text(artifact.name)[:12]}.pt",
    )
