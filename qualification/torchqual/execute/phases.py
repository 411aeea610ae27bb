"""One function for each phase of one variant."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

import pytest
import torch
from filelock import Timeout

from torchqual._compat.dynamo import reset_compiler
from torchqual._compat.inductor import watch_dropped_candidates
from torchqual._util.devices import frozen_heap, is_out_of_memory, is_usable, memory_errors, release_memory
from torchqual._util.ranks import on_any_rank
from torchqual._util.turns import device_lock, sharing_device
from torchqual.comparison.metrics import checked_metrics
from torchqual.declare.declaration import Declaration
from torchqual.declare.subject import Side, Step
from torchqual.declare.target import Arguments
from torchqual.execute.children.context import with_declaration
from torchqual.execute.job import Job
from torchqual.execute.references import record_in_child, record_missing
from torchqual.execute.result import PhaseResult
from torchqual.execute.work import PhaseWork, load_declaration, load_setup
from torchqual.explain.diagnose import diagnose
from torchqual.explain.figures import figures_of, is_comparable, kernel_figures, output_figures
from torchqual.explain.kernel_script import leave_kernel_script
from torchqual.explain.profile import profile_side
from torchqual.explain.reproduce import leave_reproduction
from torchqual.explain.slowdowns import SlowdownWatch
from torchqual.findings import Caveat, CaveatKind, CheckId, Finding, Kind, Note, Phase, Remark, Status
from torchqual.findings.ids import LATENCY_CHECKS
from torchqual.judge import Judgement
from torchqual.judge.lossy import Stepped, lossy_budget
from torchqual.judge.metrics import Scoring, metrics
from torchqual.record.reference import Reference, record_reference
from torchqual.report.measured import Latency, Profile, Startup, Swept
from torchqual.runtimes.freshness import never_stale
from torchqual.trial import speed
from torchqual.trial.rejections import rejected
from torchqual.trial.restart import ColdStart, Restart, carried_cache, restart
from torchqual.trial.setup import Setup, Started
from torchqual.trial.snapshots.check import Snapshotting, snapshot
from torchqual.trial.stages import Blame, Stage
from torchqual.trial.sweeps.sweep import Sweeping, sweep
from torchqual.trial.timing import PassError, latency_of, time_sides, timing_in_turns
from torchqual.trial.trial import Trial, judge_started

COLD_START, CACHE_ARTIFACTS = "cold.pt", "cache-artifacts.bin"
"""Not named after a phase, whose files a retry removes."""


def run_phase(work: PhaseWork) -> PhaseResult:
    work.enter(Stage("loading the declaration"))

    def run(declared: type[Declaration]) -> None:
        work.declared = declared
        try:
            PHASES[work.job.phase](work)
        except Exception as error:
            work.break_down(error)
        work.enter(Stage("finishing", Blame.NOBODY))

    try:
        with_declaration(work.job, run)
    except pytest.skip.Exception as error:
        work.result.breakdown = Finding(None, Kind.DECLARATION, str(error), status=Status.SKIPPED)
    except Exception as error:
        work.break_down(error)
    result = work.result
    result.measured.ranks = work.job.ranks
    latency, kernels = result.measured.latency, result.measured.kernels
    proved_less = (
        result.stopped or (latency and not latency.interleaved) or (kernels and kernels.judged < kernels.total)
    )
    result.short_of_memory |= bool(proved_less and memory_errors(torch.device(work.job.device)))
    return result


def record_ahead(work: PhaseWork) -> None:
    """Unless the pytest process got there first, or memory ran out, which may have cost the golden."""
    job = work.job
    subject, variant = load_declaration(job, work.declared)
    if job.needs_own_process:
        work.enter(Stage("running eager and golden"))
        work.result = record_in_child(job, subject, variant.step)
        return

    def record(step: Step, full: Reference | None) -> Reference | None:
        reference = record_reference(subject, step, full)
        return None if memory_errors(subject.device) else reference

    work.enter(Stage("running eager and golden"))
    with frozen_heap(), suppress(Timeout), sharing_device(device_lock(job.folders.own, subject.device)):
        record_missing(job.folders.exact_reference, job.reference, variant.step, record, timeout=0)


def build(work: PhaseWork) -> None:
    job, result = work.job, work.result
    dropped: list[str] = []
    with _compiling(work) as (setup, passed_over), watch_dropped_candidates(dropped.append):
        slowdowns = SlowdownWatch()
        with slowdowns.watching():
            started = setup.start()
        result.short_of_memory = bool(started.recording.error and started.recording.error.out_of_memory)
        if job.timed and Phase.ARTIFACTS in setup.subject.declared.carried_caches:
            _save_cache_artifacts(job)
        trial = judge_started(setup, started)
        judgement, cold = trial.judgement, ColdStart.of(started) if job.timed else None
        judgement.add(_build_remarks(job, started, dropped, passed_over))
        work.enter(Stage("gathering the figures"))
        result.measured = figures_of(trial, started)
        result.measured.slowdowns = slowdowns.figures()
        if cold and not started.recording.error:
            replace(cold, sound=not judgement.failures).save(job.folders.own / COLD_START)
            judgement.run(speed.cold_start, speed.TimedStart(setup.subject.declared, started.start))
        result.made_all_calls = not started.recording.error
        del started, cold
        work.add(judgement)
        _judge_lossy_step(work, setup)
        _judge_metrics(work, trial)
        is_sound = not on_any_rank(judgement.failures)
        if is_sound and CheckId.SNAPSHOT in job.checks:
            _judge_snapshot(work, trial)
        failing = _sweep(work, trial) if is_sound and CheckId.SWEEP in job.checks else None
        if failing or (judgement.failures and trial.started.recording.ran):
            work.enter(Stage("writing the reproduction", Blame.NOBODY))
            if trial.inspector.wrong:
                result.notes += leave_kernel_script(job.folders.failures, trial.inspector, setup.variant.settings)
            if failing or any(finding.kind is not Kind.KERNEL for finding in judgement.failures):
                result.notes += leave_reproduction(job.folders.failures, trial, failing)
        if is_sound and CheckId.REJECTED in job.checks:  # last, since one may leave the GPU unusable
            last = Judgement()
            last.run(rejected, trial)
            result.spoilt_device = not is_usable(setup.subject.device)
            work.add(last)


def start_again(work: PhaseWork) -> None:
    job, measured = work.job, work.result.measured
    if job.phase is Phase.ARTIFACTS and (artifacts := job.folders.own / CACHE_ARTIFACTS).exists():
        torch.compiler.load_cache_artifacts(artifacts.read_bytes())
    with _compiling(work) as (setup, _):
        later = Restart(setup, job.phase, ColdStart.load(job.folders.own / COLD_START), setup.start(watched=False))
        cold, warm, error = later.cold.start, later.warm.start, later.warm.recording.error
        work.result.short_of_memory = bool(error and error.out_of_memory)
        warm.same_bits = None if warm.packages_built else later.same_bits
        judgement = Judgement()
        judgement.run(restart if job.phase is Phase.WARM else carried_cache, later)
        if job.phase is Phase.FOLDER:
            measured.carried_folder = warm
        elif job.phase is Phase.ARTIFACTS:
            measured.carried_artifacts = warm
        elif not error:
            measured.startup = Startup(
                cold_s=cold.seconds, warm_s=warm.seconds, warm_retuned=warm.kernels_timed, cold=cold, warm=warm
            )
            if CheckId.WARM_START_BUDGET in job.checks:
                judgement.run(speed.warm_start_budget, speed.TimedStart(setup.subject.declared, warm))
        work.add(judgement)
        if measured.startup and job.checks & LATENCY_CHECKS:
            sides, calls = {"compiled": later.warm.candidate.side}, later.warm.calls
            hides_memory = any(
                each.own_memory for each in later.warm.candidate.watch.runtimes if each.name in later.cold.ran
            )
            del later  # which would keep the candidate alive where both sides do not fit
            measured.latency = _time_calls(work, setup, sides, calls, cold.seconds)
            measured.latency.memory_counted = not hides_memory
            judgement = Judgement()
            for check in (speed.eager_latency, speed.compiled_latency, speed.speedup_budget):
                judgement.run(check, speed.TimedCalls(setup.subject.declared, measured.latency))
            work.add(judgement)
            if job.profiled:
                _profile(work, setup, sides.get("compiled"), calls)


def find_the_cause(work: PhaseWork) -> None:
    with _compiling(work) as (setup, _):
        work.result.measured.diagnosis = diagnose(setup)


PHASES: dict[Phase, Callable[[PhaseWork], None]] = {
    Phase.REFERENCE: record_ahead,
    Phase.BUILD: build,
    Phase.WARM: start_again,
    Phase.FOLDER: start_again,
    Phase.ARTIFACTS: start_again,
    Phase.DIAGNOSE: find_the_cause,
}


@contextmanager
def _compiling(work: PhaseWork) -> Iterator[tuple[Setup, set[str]]]:
    """Yields the setup, and the libraries for whose sake a cache is passed over."""
    job = work.job
    setup = replace(load_setup(job, work.declared), progress=work.enter, keep=work.keep_meanwhile)
    with (
        ExitStack() as stack,
        frozen_heap(),  # or each collection between two models walks all that was imported
        timing_in_turns(device_lock(job.folders.own, setup.subject.device)),
        never_stale(began_empty=job.timed or job.phase is not Phase.BUILD) as passed_over,
    ):
        if work.untouched_eager and not (setup.variant.is_recipe or job.ranks):
            setup.eager = stack.enter_context(work.untouched_eager(job))
        yield setup, passed_over


def _save_cache_artifacts(job: Job) -> None:
    if artifacts := torch.compiler.save_cache_artifacts():
        (job.folders.own / CACHE_ARTIFACTS).write_bytes(artifacts[0])


def _build_remarks(job: Job, started: Started, dropped: list[str], passed_over: set[str]) -> Iterator[Remark]:
    if dropped:
        yield Note(
            f"max-autotune dropped {len(dropped)} of its candidates, which took too long to compile, so another build "
            "may choose other kernels; lower --qualify-jobs, or raise TORCHINDUCTOR_PRECOMPILATION_TIMEOUT_SECONDS"
        )
    if job.profiled and not job.checks & LATENCY_CHECKS:
        yield Note("--qualify-profile made no profile, since latency is not measured in this run")
    if passed_over:
        libraries = ", ".join(sorted(passed_over))
        yield Note(
            f"the graph was traced again, since torch's caches would not see a change to the code of {libraries}"
        )
    if started.start.packages_built and not any(job.folders.own.glob("package-*")):
        text = "this variant builds its package in every process; qualify the file that ships with package(path)"
        yield Caveat(CaveatKind.REBUILT_PACKAGE, text)


def _judge_lossy_step(work: PhaseWork, setup: Setup) -> None:
    if lossy := setup.variant.lossy:
        work.enter(Stage("judging the lossy step"))
        judgement, own, exact = Judgement(), setup.reference, setup.exact
        changed = own.identity.weights != exact.identity.weights
        stepped = Stepped(own.eager, exact.eager, lossy.budget, setup.subject.device, changes_weights=changed)
        judgement.run(lossy_budget, stepped)
        work.result.measured.lossy = [output_figures(each) for each in stepped.measured]
        work.result.measured.lossy_metrics = stepped.values or None
        work.add(judgement)


def _judge_metrics(work: PhaseWork, trial: Trial) -> None:
    declared = checked_metrics(trial.setup.subject.declared.metrics or ())
    if declared and is_comparable(trial):
        work.enter(Stage("computing the metrics"))
        judgement, scoring = Judgement(), Scoring(declared, trial.started.recording, trial.setup.exact.eager)
        judgement.run(metrics, scoring)
        work.result.measured.metrics = scoring.values
        work.add(judgement)


def _judge_snapshot(work: PhaseWork, trial: Trial) -> None:
    assert work.job.snapshot
    work.enter(Stage("working on the snapshot"))
    judgement, job = Judgement(), Snapshotting(trial, work.job.snapshot.path, work.job.snapshot.update)
    judgement.run(snapshot, job)
    work.result.measured.snapshot = job.figures
    work.add(judgement)


def _sweep(work: PhaseWork, trial: Trial) -> Arguments | None:
    """Returns the failing input."""
    work.enter(Stage("sweeping"))
    judgement, sweeping = Judgement(), Sweeping(trial, work.job.reference, work.job.folders.memory)
    judgement.run(sweep, sweeping)
    work.result.measured.sweep = Swept(tried=sweeping.tried + sweeping.filled)
    work.result.measured.kernels = kernel_figures(trial)
    work.add(judgement)
    return sweeping.failing


def _profile(work: PhaseWork, setup: Setup, compiled: Side | None, calls: list[Arguments]) -> None:
    if compiled is None:
        work.result.notes.append("--qualify-profile made no profile, since both sides do not fit the device at once")
        return
    work.enter(Stage("profiling", Blame.NOBODY))
    work.result.measured.profile = Profile(
        compiled=profile_side("compiled", compiled, calls, work.job.folders.own),
        eager=profile_side("eager", setup.subject.side(), calls, work.job.folders.own),
    )


def _time_calls(
    work: PhaseWork, setup: Setup, sides: dict[str, Side], calls: list[Arguments], cold_s: float
) -> Latency:
    def quiet() -> None:
        work.enter(Stage("waiting for an idle device"))
        work.wait_for_quiet()
        work.enter(Stage("timing", Blame.VARIANT_IF_FATAL))

    work.enter(Stage("warming up", Blame.VARIANT_IF_FATAL))
    try:
        timed = time_sides({"eager": setup.subject.side(), **sides}, calls, quiet)
        return latency_of(timed["eager"], timed["compiled"], cold_s, interleaved=True)
    except (PassError, torch.OutOfMemoryError) as error:
        if not is_out_of_memory(error):
            raise
    work.result.notes.append("both sides do not fit the device at once, so they were timed one after the other")
    release_memory()
    compiled = time_sides(sides, calls, quiet)["compiled"]
    sides.clear()
    reset_compiler()
    release_memory()
    return latency_of(time_sides({"eager": setup.subject.side()}, calls)["eager"], compiled, cold_s, interleaved=False)
