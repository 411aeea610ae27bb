"""A task's references, recorded in pytest's own process where that can be done."""

import functools
import inspect
import traceback
from collections.abc import Callable
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from torchqual._util import spill
from torchqual._util.devices import frozen_heap, memory_errors, own_random_state, release_memory
from torchqual._util.errors import DeclarationError, UnsupportedTorchError, first_line
from torchqual._util.turns import device_lock, sharing_device
from torchqual.declare.declaration import check_declaration
from torchqual.declare.subject import Step, Subject
from torchqual.declare.variant import apply_step
from torchqual.execute.head_start import Signals
from torchqual.execute.job import Job
from torchqual.execute.pool import Pool
from torchqual.execute.result import PhaseResult
from torchqual.execute.task import Task
from torchqual.findings import Finding, Kind, Status
from torchqual.record.observe import ModelError
from torchqual.record.reference import Reference, record_reference
from torchqual.record.replay import with_replay


def record_references(task: Task, subject: Subject, pool: Pool | None) -> PhaseResult | None:
    """What goes wrong here is returned, as the result of a build that need not be tried."""

    def record() -> None:
        step = check_declaration(task.declared, task.variant).step
        with FileLock(task.folders.shared / "lock"), own_random_state(subject.device):
            recording = functools.partial(_record, task, subject, pool)
            record_missing(task.folders.exact_reference, task.reference, step, recording)

    return _failure_of(record, subject)


def record_in_child(job: Job, subject: Subject, step: Step) -> PhaseResult:
    def one(step: Step, full: Reference | None) -> Reference:
        return record_reference(with_replay(subject, job.folders.shared), step, full)

    def record() -> None:
        with frozen_heap(), sharing_device(device_lock(job.folders.own, subject.device)):
            record_missing(job.folders.exact_reference, job.reference, step, one)

    result = _failure_of(record, subject) or PhaseResult()
    result.short_of_memory = bool(memory_errors(subject.device))
    return result


def record_missing(
    full: Path, own: Path, step: Step, record: Callable[[Step, Reference | None], Reference | None], timeout: float = -1
) -> None:
    """The full-precision reference, then the one after a variant's lossy `step`. `record` gives None to stop."""
    for path, applied in {full: None, own: step}.items():
        with FileLock(path.with_suffix(".lock"), timeout=timeout):
            if not path.exists():
                with spill.destined_for(path):
                    if (reference := record(applied, Reference.load(full) if applied else None)) is None:
                        return
                    reference.save(path)
        reference = None  # before the next is recorded


def _failure_of(record: Callable[[], None], subject: Subject) -> PhaseResult | None:
    def stopped(kind: Kind, text: str, status: Status = Status.INCOMPLETE, log: str = "") -> PhaseResult:
        return PhaseResult(breakdown=Finding(None, kind, text, status=status), log=log)

    try:
        record()
    except DeclarationError as error:
        return stopped(Kind.DECLARATION, str(error))
    except UnsupportedTorchError as error:
        return stopped(Kind.INTERNAL, str(error))
    except (Exception, SystemExit) as error:
        raised = _what_raised(error, subject)
        text = f"{raised}, so there is nothing to compare with"
        if not subject.declared.gradients and _raised_in_backward(error):
            text += "; set `gradients = True` on a class whose `run` calls `backward`"
        elif isinstance(error.__cause__, TypeError) and " argument" in str(error):
            text += (
                "; `run` is given each input whole, so define it to leave out a batch's labels, "
                "and put any fixtures of its own after a `*`"
            )
        return stopped(Kind.EAGER, text, log=traceback.format_exc(limit=-12))
    except pytest.skip.Exception as error:  # from `model` or `inputs`
        return stopped(Kind.DECLARATION, str(error), Status.SKIPPED)
    finally:
        release_memory()
    return None


def _what_raised(error: BaseException, subject: Subject) -> str:
    if isinstance(error, ModelError):
        return f"the eager side raised {error}" + (f" in call {error.call}" if error.call else "")
    running = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
    if apply_step.__code__ in running:
        return f"the lossy step raised {first_line(error)}"
    for member in ("golden", "model", "inputs"):
        if getattr(inspect.unwrap(getattr(subject.declared, member)), "__code__", None) in running:
            return f"`{member}` raised {first_line(error)}"
    return first_line(error)


def _raised_in_backward(error: BaseException) -> bool:
    frames = traceback.walk_tb((error.__cause__ or error).__traceback__)
    return any(frame.f_code is torch.autograd.backward.__code__ for frame, _ in frames)


def _record(task: Task, subject: Subject, pool: Pool | None, step: Step, full: Reference | None) -> Reference:
    """Beside the running builds, and again without them if memory ran out, which may have cost the golden."""
    with sharing_device(device_lock(task.folders.own, subject.device)):
        notes = []
        if pool and pool.busy:
            is_own = step is check_declaration(task.declared, task.variant).step
            before, signals = memory_errors(subject.device), Signals(task.reference, subject.device, pool.room, is_own)
            alone = pool.all_ahead  # a build that has started ahead leaves the device alone until it is signalled
            try:
                replayed = with_replay(subject, task.folders.shared)
                reference = record_reference(replayed, step, full, signals)
                if memory_errors(subject.device) == before or (alone and not signals.sent):
                    return reference
                del reference
            except RuntimeError as error:  # which is how CUDA's libraries run out of memory too
                if alone and not signals.sent:
                    raise
                notes.append(f"beside a build, {_what_raised(error, subject)}; alone it did not")
            release_memory()
            pool.call_off()
            pool.drain()
        reference = record_reference(with_replay(subject, task.folders.shared), step, full)
        reference.notes += notes
        return reference
