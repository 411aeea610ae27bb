"""One variant with its reference: how it is started, and how a recording of it is judged."""

import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from torchqual._compat.dynamo import graph_breaks
from torchqual._util.devices import release_memory
from torchqual._util.hashing import hash_tensors
from torchqual._util.ranks import from_each_rank, on_any_rank
from torchqual.declare.subject import Route, Subject
from torchqual.declare.target import Arguments, weights_of
from torchqual.declare.variant import Example, Variant
from torchqual.findings import Basis, CheckId, Finding, Note
from torchqual.judge import Judgement, Sides, judge
from torchqual.record.identity import Identity
from torchqual.record.recording import Recording
from torchqual.record.reference import Reference
from torchqual.report.measured import Start
from torchqual.trial.candidate import Candidate
from torchqual.trial.choices import kinks
from torchqual.trial.choices.reading import lead_of
from torchqual.trial.choices.ties import judge_following, judge_unwatched, must_follow, ties_of
from torchqual.trial.eager import NOISE_DRAWS, Eager, LocalEager
from torchqual.trial.stages import Blame, Progress, Stage, silent
from torchqual.trial.timing import CacheUse

HOPELESS = 100
"""Past this many times its limit, no further sample of the noise could excuse an error."""
MANY_ELEMENTS = 2**24


@dataclass
class Started:
    """A candidate that has made the declared calls, as a starting service would."""

    candidate: Candidate
    example: Example
    calls: list[Arguments]
    identity: Identity
    weights: dict[str, str]
    """The hash of each, before the variant was applied."""
    recording: Recording
    start: Start
    graph_breaks: dict[str, int]


@dataclass
class Setup:
    subject: Subject
    variant: Variant
    reference: Reference
    eager: Eager
    exact: Reference
    """Without the variant's lossy step."""
    store: Path
    """Where the variant's packages are noted. Nothing is shipped from a trial."""
    progress: Progress = silent
    all_kernels: bool = False
    """Whether kernels are judged at every precision, unless the class says otherwise."""
    keep: Callable[[Judgement], None] = lambda judgement: None
    """Is given what has been found so far, before a step that could end the process."""
    awaited: Callable[[bool], tuple[Reference, Reference]] | None = None
    """While they are being recorded, it waits for `reference` and `exact`: the whole of them, or else an outline."""
    _scratch: tempfile.TemporaryDirectory[str] | None = field(default=None, repr=False)

    @classmethod
    def here(cls, subject: Subject, variant: Variant, reference: Reference, exact: Reference | None = None) -> "Setup":
        """With everything in this process."""
        subject, scratch = reference.settled(subject), tempfile.TemporaryDirectory(prefix="torchqual-")
        eager = LocalEager(subject, variant.step)
        return cls(subject, variant, reference, eager, exact or reference, Path(scratch.name), _scratch=scratch)

    @property
    def kernels(self) -> bool | None:
        """None leaves it to the precision."""
        declared = self.subject.declared.kernels
        return (self.all_kernels or None) if declared is None else declared

    @property
    def calls_depend_on_order(self) -> bool:
        return self.reference.stateful or self.reference.has_reset or self.subject.declared.gradients

    def start(self, *, watched: bool = True, aligned: bool = False) -> Started:
        self.progress(Stage("loading the model"))
        store = self.store / "aligned" if aligned else self.store
        store.mkdir(exist_ok=True)
        example = self.subject.example(store)
        release_memory()
        plain = aligned and self.reference.attention_drew
        unfused = aligned and any(each.site.operator == "bernoulli" for each in self.reference.sites)
        side = replace(self.subject, route=replace(self.subject.route, plain_attention=plain)).side()
        calls = side.calls()
        identity, caches, breaks = Identity.of(side, calls), CacheUse(), graph_breaks()
        weights = hash_tensors(weights_of(side.model))
        if not self.awaited:
            self._require(identity)
        with caches.watching():
            self.progress(Stage("compiling", Blame.VARIANT))
            candidate = Candidate.build(
                side, self.variant, example, watched=watched, aligned=aligned, unfused_bernoulli=unfused
            )
            if self.awaited:
                self._await(whole=False)
                self._require(identity)
                candidate.side.subject = self.reference.settled(side.subject)
            self.progress(Stage("preparing to record"))
            recording = candidate.observe(calls, self.reference, self.progress)
        self._await(whole=True)
        self.progress(Stage("comparing"))
        seconds = candidate.build_s + (recording.calls[0].seconds if recording.calls else 0.0)
        start = caches.start(seconds)
        return Started(candidate, example, calls, identity, weights, recording, start, graph_breaks() - breaks)

    def _require(self, identity: Identity) -> None:
        if self.exact is not self.reference or not self.variant.lossy:
            self.exact.identity.require(identity, "for eager and for the variant")

    def _await(self, *, whole: bool) -> None:
        if self.awaited:
            self.progress(Stage(f"waiting for {'golden' if whole else 'eager'}"))
            self.reference, self.exact = self.awaited(whole)
            self.subject, self.awaited = self.reference.settled(self.subject), None if whole else self.awaited
            if isinstance(self.eager, LocalEager):
                self.eager = LocalEager(self.subject, self.variant.step)

    def sides(self, recording: Recording, reference: Reference | None = None) -> Sides:
        declared = self.subject.declared
        return Sides(
            recording,
            reference or self.reference,
            self.subject.device,
            bounds=self.variant.bounds or declared.bounds,
            reuses_outputs=self.variant.reuses_outputs,
            training=declared.gradients,
            resampled=True,
        )

    def judge(
        self,
        recording: Recording,
        calls: list[Arguments],
        candidate: Candidate,
        reference: Reference | None = None,
        *,
        counts: Callable[[Finding], bool] | None = None,
        resample: bool = True,
    ) -> Judgement:
        """Against eager, or where that fails or the target draws, against one that makes the candidate's choices."""
        sides, route = replace(self.sides(recording, reference), counts=counts), candidate.side.subject.route

        def settled(first: Judgement, sides: Sides) -> Judgement:
            return self._resampled(first, sides, calls, route) if resample else first

        first = judge(sides)
        first.ties = ties_of(sides.reference)
        if on_any_rank(must_follow(first, sides, self.subject.stepwise)):
            self.progress(Stage("reading the candidate's choices", Blame.VARIANT_IF_FATAL))
            lead = lead_of(candidate, recording, calls, sides.reference)
            self.progress(Stage("following the candidate's choices"))
            found = judge_following(first, sides, lead, lambda lead: self.eager.following(calls, route, lead), settled)
        else:
            found = settled(first, sides)
        # A pipeline can be followed exactly, whatever it chooses with.
        return found if self.subject.stepwise else judge_unwatched(found, sides, settled)

    def _resampled(self, first: Judgement, sides: Sides, calls: list[Arguments], route: Route) -> Judgement:
        """Where a limit is only just missed, eager's noise is sampled again before the verdict stands.

        One sample can be small by luck, above all for tiny outputs and for errors that all elements share.
        """
        reference = sides.reference
        wrong = {(finding.call, finding.path) for finding in first.failures if finding.numeric}
        missed = [
            (each, limit)
            for each in first.measured
            for limit in each.output.limits
            if not limit.held and (each.call, each.output.path) in wrong
        ]
        in_doubt = any(
            limit.basis is Basis.DIRECT or (limit.basis is Basis.RULE and limit.used < HOPELESS) for _, limit in missed
        )
        in_doubt = on_any_rank(in_doubt and reference.golden)
        if not (in_doubt or kinks.may_be_flips(first, sides)):
            return first
        doubted = frozenset(each.output.path for each, _ in missed if each.check is CheckId.GRADIENTS)
        numbers = sorted(set().union(*from_each_rank({each.call for each, _ in missed})))
        in_a_repeat = on_any_rank(reference.drifts and any(each.repeat for each, _ in missed))

        def sampled(wanted: list[int], *, ties: bool = False) -> Sides:
            plan = reference.eager.plan if in_a_repeat else []
            if in_a_repeat or self.calls_depend_on_order:
                wanted = list(range(1, (len(calls) if in_a_repeat else wanted[-1]) + 1))
            noise = self.eager.noise([calls[number - 1] for number in wanted], route, plan, doubted, ties)
            enough = sum(each.golden is not None for each in noise) >= NOISE_DRAWS / 2
            return replace(sides, noise=noise, sampled_calls=wanted, resampled=enough)

        def judged(wanted: list[int]) -> Judgement:
            found = first
            if in_doubt:
                found = judge(more := sampled(wanted))
                found.add([Note(f"eager's noise was also sampled on {len(more.noise)} slightly changed inputs")])
                del more
            if kinks.may_be_flips(found, sides):
                found = kinks.judge_flips(found, sampled(wanted, ties=True))
            found.ties = first.ties
            return found

        # The samples are twelve more recordings, and one call that is still wrong settles the verdict.
        sizes = {(each.call, each.output.path): math.prod(each.output.shape) for each, _ in missed}
        if on_any_rank(len(numbers) > 1 and not in_a_repeat and sum(sizes.values()) > MANY_ELEMENTS):
            second = judged(numbers[:1])
            if on_any_rank(any(each.call == numbers[0] for each in second.failures)):
                return second
        return judged(numbers)
