"""A phase as it runs: its result so far, and the stage that it has reached."""

import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

import torch

from torchqual._util.devices import is_out_of_memory
from torchqual._util.errors import DeclarationError, UnsupportedTorchError, first_line
from torchqual._util.files import write_pickle
from torchqual.declare.declaration import Declaration, check_declaration
from torchqual.declare.subject import Subject
from torchqual.declare.variant import Variant
from torchqual.execute.head_start import await_first_call, await_reference
from torchqual.execute.job import Job
from torchqual.execute.result import PhaseResult
from torchqual.findings import Finding, Kind, Status
from torchqual.judge import Judgement
from torchqual.record.reference import Reference
from torchqual.record.replay import with_replay
from torchqual.trial.eager import Eager, LocalEager
from torchqual.trial.setup import Setup
from torchqual.trial.stages import Blame, Stage
from torchqual.trial.timing import PassError


def load_declaration(job: Job, declared: type[Declaration]) -> tuple[Subject, Variant]:
    return Subject(declared, torch.device(job.device), job.options), check_declaration(declared, job.variant)


def load_setup(job: Job, declared: type[Declaration]) -> Setup:
    subject, variant = load_declaration(job, declared)

    def references(whole: bool) -> tuple[Reference, Reference]:
        own = await_reference(job, whole=whole)
        return own, Reference.load(job.folders.exact_reference) if variant.lossy else own

    await_first_call(job)
    subject, is_recorded = with_replay(subject, job.folders.shared), job.reference.exists()
    # Only eager can show whether the inputs may require gradients, which a package is built for.
    reference, exact = references(is_recorded) if is_recorded or declared.gradients else (Reference.unknown(),) * 2
    subject = reference.settled(subject)
    return Setup(
        subject,
        variant,
        reference,
        LocalEager(subject, variant.step),
        exact,
        job.folders.own,
        all_kernels=job.all_kernels,
        awaited=None if is_recorded else references,
    )


@dataclass
class PhaseWork:
    job: Job
    wait_for_quiet: Callable[[], None]
    """Returns once nothing else is running, so that calls can be timed."""
    untouched_eager: Callable[[Job], AbstractContextManager[Eager]] | None = None
    """Makes eager sides out of reach of whatever the variant patches."""
    result: PhaseResult = field(default_factory=PhaseResult)
    declared: type[Declaration] = Declaration
    """With its fixtures, once those are set up."""
    stage: Stage = field(default=Stage("starting"))

    def enter(self, stage: Stage) -> None:
        self.stage = stage
        write_pickle(self.job.file("stage"), stage)

    def add(self, judgement: Judgement) -> None:
        """Saved at once, so that a later crash costs none of it."""
        result = self.result
        result.findings += judgement.findings
        result.caveats += judgement.caveats
        result.notes += judgement.notes
        result.completed |= judgement.completed
        self.save()

    def keep_meanwhile(self, judgement: Judgement) -> None:
        """It counts if the process ends before the next `save`."""
        so_far = replace(
            self.result, findings=[*self.result.findings, *judgement.findings], completed=judgement.completed
        )
        write_pickle(self.job.file("partial"), so_far)

    def save(self) -> None:
        write_pickle(self.job.file("partial"), self.result)

    def break_down(self, error: Exception) -> None:
        traceback.print_exception(error)
        self.result.short_of_memory |= is_out_of_memory(error)
        blame, kind = self.stage.blame, Kind.INTERNAL
        if isinstance(error, PassError):
            blame, kind = (Blame.VARIANT if error.side == "compiled" else Blame.TORCHQUAL), Kind.EAGER
        text = f"raised {first_line((kind is Kind.EAGER and error.__cause__) or error)}, while {self.stage.text}"
        if blame is Blame.NOBODY:
            self.result.notes.append(f"torchqual {text}")
        elif mistake := _caused_by(error, DeclarationError):
            self.result.breakdown = Finding(None, Kind.DECLARATION, str(mistake), status=Status.INCOMPLETE)
        elif blame is Blame.VARIANT and not _caused_by(error, UnsupportedTorchError):
            self.result.breakdown = Finding(None, Kind.ERROR, text)
        else:
            self.result.breakdown = Finding(None, kind, text, status=Status.INCOMPLETE)


def _caused_by(error: BaseException | None, cause: type[Exception]) -> BaseException | None:
    """Dynamo wraps what is raised inside it."""
    while error is not None and not isinstance(error, cause):
        error = error.__cause__
    return error
