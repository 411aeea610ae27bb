"""Build, run and judge a variant in this process, as diagnosis does many times over."""

from dataclasses import dataclass

from torchqual import _torch_internals as internals
from torchqual.core.tree import clone
from torchqual.harness.candidate import Candidate, aligned_random
from torchqual.harness.declaration import Subject
from torchqual.harness.evidence import Watch
from torchqual.harness.judge import Judgement
from torchqual.harness.observe import Recording
from torchqual.harness.reference import Reference
from torchqual.recipes.variant import Variant


@dataclass
class Trial:
    candidate: Candidate
    recording: Recording
    judgement: Judgement
    watch: Watch


def run_trial(subject: Subject, variant: Variant, reference: Reference) -> Trial:
    internals.reset_compiler()
    subject = reference.settled(subject)
    example, side = subject.example(), subject.side()
    calls = side.calls()
    with aligned_random(reference), Watch().active() as watch:
        candidate = Candidate.build(side, variant, example)
        recording = candidate.observe(clone(calls), watch, repeat=True)
    return Trial(candidate, recording, candidate.judge(recording, reference, calls), watch)
