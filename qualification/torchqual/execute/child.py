"""The child process: one phase of one variant. It writes findings, notes and figures as JSON."""

import gc
import os
import pickle
import sys
import traceback
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from filelock import Timeout

from torchqual._compat.autotune import disposable_workers
from torchqual._compat.dynamo import graph_breaks, reset_compiler
from torchqual._compat.inductor import change_settings, watch_dropped_candidates
from torchqual._util.devices import memory_errors, release_memory
from torchqual._util.errors import DeclarationError, first_line
from torchqual._util.hashing import hash_file
from torchqual._util.settings import apply_settings
from torchqual._util.tree import clone
from torchqual._util.turns import device_lock, sharing_device
from torchqual.comparison import OutputComparison, compare
from torchqual.declare.declaration import Arguments, Subject, check_declaration
from torchqual.declare.target import locate
from torchqual.execute.job import Job
from torchqual.explain.picture import picture
from torchqual.judge.judge import Finding, Judgement
from torchqual.record.evidence import Watch
from torchqual.record.observe import CallRecord, Recording
from torchqual.record.reference import Identity, Reference, Step, record_missing, record_reference, with_replay
from torchqual.report.files import read_json, write_json
from torchqual.runtimes.freshness import never_stale
from torchqual.trial import restart
from torchqual.trial.candidate import Candidate, aligned_random
from torchqual.trial.timing import cache_evidence, latency_record, time_sides, timing_in_turns

MOST_OUTPUTS = 200
ARTIFACTS = "cache-artifacts.bin"
"""Not named after its phase, whose files a retry removes."""
WORKERS_NICENESS = 10
"""Side by side, builds have many times more workers than cores, which would starve the one that is timing kernels."""
SLACK_NICENESS = 3
"""Halves a share of the cores. A longer build's last, serial steps then fall beside the others' compiling."""


class Phase:
    def __init__(self, job: Job) -> None:
        self.job, self.folder = job, Path(job.folder)
        self.findings: list[Finding] = []
        self.notes: list[str] = []
        self.record: dict[str, Any] = {}
        self.watch = Watch()
        self.passed_over: set[str] = set()
        self.dropped: list[str] = []

    def stage(self, text: str) -> None:
        self.job.file("stage").write_text(text)

    def run(self) -> None:
        job = self.job
        self.stage("loading the model")
        device = torch.device(job.device)
        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)
        kind = job.declaration()
        gc.freeze()  # or each collection between two models walks all that was imported
        apply_settings(job.settings)
        change_settings(pickle.loads(bytes.fromhex(job.compiler)))
        self.variant = check_declaration(kind, job.variant)
        if job.phase == "reference":
            self.record_reference(Subject(kind, device, job.options))
            return
        self.reference = Reference.load(Path(job.reference))
        self.subject = self.reference.settled(with_replay(Subject(kind, device, job.options), Path(job.shared)))
        with (
            aligned_random(self.reference),
            timing_in_turns(device_lock(self.folder, device)),
            disposable_workers(WORKERS_NICENESS + SLACK_NICENESS * job.slack),
            never_stale(began_empty=job.timed or job.phase != "build") as self.passed_over,
        ):
            if job.phase == "build":
                with self.watch.active(), watch_dropped_candidates(self.dropped.append):
                    self.build()
            elif job.phase == "diagnose":
                from torchqual.explain.diagnose import diagnose

                self.record["diagnosis"] = diagnose(self.subject, self.variant, self.reference, self.stage)
            else:
                self.restart()

    def record_reference(self, subject: Subject) -> None:
        """Unless the pytest process got there first, or memory ran out, which may have cost the golden."""

        def record(step: Step, full: Reference | None) -> Reference | None:
            reference = record_reference(subject, step, full)
            return None if memory_errors(subject.device) else reference

        step = self.variant.lossy.step if self.variant.lossy else None
        self.stage("running eager and golden")
        with suppress(Timeout), sharing_device(device_lock(self.folder, subject.device)):
            record_missing(Path(self.job.unquantised), Path(self.job.reference), step, record, timeout=0)

    def start(self) -> tuple[Candidate, list[Arguments], Recording, dict[str, Any]]:
        """Build the variant and make the declared calls, as a starting service would."""
        self.example = self.subject.example(self.folder)
        release_memory()
        side = self.subject.side()
        calls = side.calls()
        self.identity = Identity.of(side, calls)
        Reference.load(Path(self.job.unquantised)).identity.require(self.identity, "in two processes")
        self.stage("compiling")
        with cache_evidence() as caches:
            candidate = Candidate.build(side, self.variant, self.example)
            recording = candidate.observe(
                clone(calls), self.watch, repeat=True, progress=lambda at: self.stage(f"compiling and running {at}")
            )
        caches["seconds"] = candidate.build_s + (recording.calls[0].seconds if recording.calls else 0.0)
        return candidate, calls, recording, caches

    def build(self) -> None:
        job, breaks = self.job, graph_breaks()
        candidate, calls, recording, caches = self.start()
        breaks = graph_breaks() - breaks
        kinds = sorted({kind for call in recording.calls for kind in call.evidence.entries})
        if job.timed:
            outputs = [CallRecord(call.outputs) for call in recording.calls]
            torch.save(Recording(outputs, repeat=recording.repeat), self.folder / "cold.pt")
            if "artifacts" in self.subject.kind.carried_caches and (artifacts := torch.compiler.save_cache_artifacts()):
                (self.folder / ARTIFACTS).write_bytes(artifacts[0])
        self.stage("comparing")
        judgement = candidate.judge(recording, self.reference, calls)
        self.findings += judgement.findings
        self.notes += self.reference.notes + judgement.notes + self._build_notes(kinds, caches)
        expected, eager = self.reference.eager.eager_operators.total(), recording.eager_operators.total()
        self.record |= {
            "calls": len(calls),
            "calls_made": len(recording.calls),
            "precision": self.reference.precision.name,
            "evidence": {
                "ran": kinds,
                "graphs": self.watch.graphs,
                "recompiles": sum(call.evidence.graphs for call in recording.calls[1:]),
                "graph_breaks": breaks.total(),
                "break_reasons": list(breaks)[:10],
                "eager_operators": [eager, expected],
            },
            "build": caches,
            "outputs": _outputs(judgement),
            "output_paths": list(
                {path: None for call in self.reference.eager.calls for path in call.outputs.tensors()}
            ),
            "picture": picture(judgement, recording, self.reference),
            "provenance": {
                "weights": self.identity.all_weights,
                "inputs": self.identity.inputs,
                "packages": [{"path": str(path), "sha256": hash_file(path)} for path in self._packages(candidate)],
            },
        }
        if self.variant.lossy:
            self._lossy()
        failing = None
        if job.sweep and not judgement.failures:
            from torchqual.trial.sweep import run_sweeps

            self.save()
            self.stage("sweeping")
            swept = run_sweeps(candidate, self.reference, self.example, self.watch, Path(job.reference))
            self.findings += swept.findings
            self.notes += swept.notes
            self.record["sweep"], failing = {"tried": swept.tried}, swept.failing
        if failing or (judgement.failures and recording.calls and kinds):
            from torchqual.explain.reproduce import leave_reproduction

            self.save()  # exporting the model may crash, and must not cost the findings
            self.stage("writing the reproduction")
            self.notes += leave_reproduction(
                Path(job.failures), candidate, judgement, recording, self.reference, calls, failing
            )

    def _build_notes(self, kinds: list[str], caches: dict[str, Any]) -> list[str]:
        notes = []
        if kinds == ["dynamo"]:
            notes.append("the graphs ran on a back end other than Inductor")
        outputs = [leaf for call in self.reference.eager.calls for leaf in call.outputs.tensors().values()]
        if self.subject.piped and not any(leaf.is_floating_point() or leaf.is_complex() for leaf in outputs):
            notes.append(
                "`run` returns no floating-point value, so errors can hide; `replay = True` compares the model's own"
            )
        if self.reference.random:
            notes.append(
                "the model draws random numbers, so it was compiled with fallback_random=True to follow eager's streams"
            )
        if self.dropped:
            notes.append(
                f"max-autotune dropped {len(self.dropped)} of its candidates, which took too long to compile, so "
                "another build may choose other kernels; lower --qualify-jobs, or raise "
                "TORCHINDUCTOR_PRECOMPILATION_TIMEOUT_SECONDS"
            )
        if self.passed_over:
            notes.append(
                f"the graph was traced again, since torch's caches would not see a change to the code of "
                f"{', '.join(sorted(self.passed_over))}"
            )
        if caches["packages_built"] and not list(self.folder.glob("package-*")):
            notes.append(
                "this variant builds its own package, again in every process; "
                "qualify the file that ships with package(path)"
            )
        return notes

    def _packages(self, candidate: Candidate) -> list[Path]:
        handle = getattr(*locate(candidate.side.model, self.example.target))
        handles = [each for each in getattr(handle, "packages", [handle]) if hasattr(each, "contract")]
        if any(each.contract is None for each in handles):
            self.notes.append(
                "torchqual did not build this package, so it has no input contract and was called unchecked"
            )
        return [each.path for each in handles]

    def _lossy(self) -> None:
        assert self.variant.lossy
        full = Reference.load(Path(self.job.unquantised))
        self.record["lossy"] = []
        for number, (stepped, exact) in enumerate(zip(self.reference.eager.calls, full.eager.calls, strict=True), 1):
            found = compare(
                stepped.outputs, exact.outputs, bounds=self.variant.lossy.budget, device=self.subject.device
            )
            text = "the lossy step alone, in eager: {0.path}: {0.detail}"
            self.findings += [
                Finding("lossy_budget", each.kind, text.format(each), number) for each in found.mismatches
            ]
            self.record["lossy"] += [_output("lossy_budget", number, output) for output in found.outputs]

    def restart(self) -> None:
        job = self.job
        check = "restart" if job.phase == "warm" else "carried_cache"
        start = {
            "warm": "the warm start",
            "folder": "the start from a moved cache",
            "artifacts": "the start from cache artifacts",
        }[job.phase]
        if job.phase == "artifacts" and (self.folder / ARTIFACTS).exists():
            torch.compiler.load_cache_artifacts((self.folder / ARTIFACTS).read_bytes())
        candidate, calls, recording, warm = self.start()
        built = read_json(self.folder / "build.json")["record"]
        cold = built["build"]
        if warm["packages_built"]:
            self.notes.append(f"{start} built the package again, so its time is not that of loading one")
        else:
            self.findings += restart.cache_findings(check, start, cold, warm, "inductor" in built["evidence"]["ran"])
            before = torch.load(self.folder / "cold.pt", weights_only=False, mmap=True)
            self.findings += restart.output_findings(check, start, before, recording, self.reference)
            warm["same_bits"] = restart.same_outputs(before, recording)
        if job.phase != "warm":
            self.record[f"carried_{job.phase}"] = warm
            return
        self.record["startup"] = {
            "cold_s": cold["seconds"],
            "warm_s": warm["seconds"],
            "warm_retuned": warm["kernels_timed"],
            "cold": cold,
            "warm": warm,
        }
        if job.latency and not recording.error:
            self.save()
            self.stage("warming up")
            del recording
            sides = {"compiled": candidate.side}
            del candidate
            self._latency(sides, calls, cold["seconds"])

    def _latency(self, sides: dict[str, Any], calls: list[Arguments], cold_s: float) -> None:
        def quiet() -> None:
            self.stage("waiting for an idle device")
            self.job.wait_for_quiet()
            self.stage("timing")

        try:
            timed = time_sides({"eager": self.subject.side(), **sides}, calls, quiet)
        except torch.OutOfMemoryError:
            timed = {}
        if not (interleaved := bool(timed)):
            self.notes.append("both sides do not fit the device at once, so they were timed one after the other")
            release_memory()
            timed = time_sides(sides, calls, quiet)
            sides.clear()
            reset_compiler()
            release_memory()
            timed |= time_sides({"eager": self.subject.side()}, calls)
        self.record["latency"] = latency_record(timed["eager"], timed["compiled"], cold_s, interleaved=interleaved)

    def save(self, **extra: Any) -> None:
        findings = [{"check": each.check, "status": each.status, "message": str(each)} for each in self.findings]
        write_json(self.job.file("json"), {"findings": findings, "notes": self.notes, "record": self.record, **extra})


def _output(check: str, call: int, output: OutputComparison) -> dict[str, Any]:
    figures = {name: value for name, value in asdict(output).items() if name != "octaves"}
    return {"check": check, "call": call, **figures, "used": output.nearest.used if output.nearest else 0.0}


def _outputs(judgement: Judgement) -> list[dict[str, Any]]:
    """In order, but of very many only those nearest their limits."""
    outputs = [_output(*entry) for entry in judgement.measured]
    nearest = sorted(range(len(outputs)), key=lambda index: -outputs[index]["used"])[:MOST_OUTPUTS]
    return [outputs[index] for index in sorted(nearest)]


def main(path: Path) -> None:
    phase = Phase(Job.load(path))
    try:
        phase.run()
    except DeclarationError as error:
        phase.save(broke={"status": "incomplete", "message": f"declaration: {error}"})
    except Exception as error:
        traceback.print_exc()
        stage = phase.job.file("stage").read_text()
        phase.save(broke={"status": "failed", "message": f"error: raised {first_line(error)}, while {stage}"})
    else:
        phase.save(broke=None, memory_errors=memory_errors(torch.device(phase.job.device)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    # Exit handlers must run, to remove extracted packages; a thread that the variant left must not keep us waiting.
    import atexit

    atexit._run_exitfuncs()
    os._exit(0)
