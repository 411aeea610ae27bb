"""The start-up gate's worker process: build the package, and put it before the suite's own judge."""

import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from torchqual._util.files import write_pickle
from torchqual._util.settings import apply_settings
from torchqual.declare.declaration import Declaration
from torchqual.declare.subject import Subject
from torchqual.declare.variant import Example, Variant
from torchqual.gate.job import GateJob, Validated
from torchqual.recipes.packages.aoti import build_package, packaged
from torchqual.recipes.packages.handle import Package
from torchqual.record.reference import record_reference
from torchqual.trial.setup import Setup
from torchqual.trial.trial import run_trial


def declaration_of(job: GateJob, model_file: Path) -> type[Declaration]:
    class Gated(Declaration):
        target, bounds = job.target, job.bounds

        def model(self, device: torch.device) -> Any:
            return torch.load(model_file, weights_only=False)

        def inputs(self, device: torch.device) -> Iterable[Any]:
            return [dict(kwargs) if kwargs else args for args, kwargs in job.calls]

    if (pipeline := job.run) is not None:
        Gated.run = lambda self, model, /, *args, **kwargs: pipeline(model, *args, **kwargs)
    return Gated


def validate(folder: Path) -> Validated:
    job: GateJob = torch.load(folder / "job.pt", weights_only=False)
    apply_settings(job.settings)
    built: list[Validated] = []

    def build(model: Any, example: Example) -> Any:
        started = time.time()
        path = build_package(model, example, job.dynamic_shapes, job.options, job.cache)
        built.append(Validated(package=path, compile_s=time.time() - started, reused=path.stat().st_mtime < started))
        return packaged(model, example.target, Package(path))

    subject = Subject(declaration_of(job, folder / "model.pt"), job.device)
    judgement = run_trial(Setup.here(subject, Variant(build), record_reference(subject))).judgement
    # A random model is built a second time, only to compare values. The first package is the one that ships.
    return built[0]._replace(findings=judgement.findings, caveats=judgement.caveats)


if __name__ == "__main__":
    write_pickle(Path(sys.argv[1], "result"), validate(Path(sys.argv[1])))
