"""Build, run and judge a variant in this process, as diagnosis does many times over."""

from dataclasses import dataclass

from torchqual._compat.dynamo import reset_compiler
from torchqual._util.tree import clone
from torchqual.declare.declaration import Subject
from torchqual.declare.variant import Variant
from torchqual.judge.judge import Judgement
from torchqual.record.evidence import Watch
from torchqual.record.observe import Recording
from torchqual.record.reference import Reference
from torchqual.trial.candidate import Candidate, aligned_random


@dataclass
class Trial:
    candidate: Candidate
    recording: Recording
    judgement: Judgement
    watch: Watch


def run_trial(subject: Subject, variant: Variant, reference: Reference) -> Trial:
    reset_compiler()
    subject = reference.settled(subject)
    example, side = subject.example(), subject.side()
    calls = side.calls()
    with aligned_random(reference), Watch().active() as watch:
        candidate = Candidate.build(side, variant, example)
        recording = candidate.observe(clone(calls), watch, repeat=True)
    return Trial(candidate, recording, candidate.judge(recording, reference, calls), watch)
