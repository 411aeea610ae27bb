"""The start-up gate's worker process: build the package, and put it before the suite's own judge."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from torchqual._compat.settings import apply_settings
from torchqual._util.devices import release_memory
from torchqual._util.errors import DeclarationError
from torchqual._util.files import write_pickle
from torchqual.declare.declaration import Declaration
from torchqual.declare.subject import Subject
from torchqual.declare.target import locate, modules_of, weights_of
from torchqual.declare.variant import Example, Store, apply_step
from torchqual.findings import CaveatKind, CheckId, Finding, Kind, Status
from torchqual.gate.copies import Copies, EagerInTurn, SteppedSubject
from torchqual.gate.job import GateJob, Validated
from torchqual.gate.swap import Handle, handle_of, swap
from torchqual.judge import Judgement
from torchqual.judge.lossy import Stepped, lossy_budget
from torchqual.recipes.packages.package_build import packages_kept_in
from torchqual.recipes.packages.shipping import ship
from torchqual.recipes.stand_ins.weights import release_weights
from torchqual.record.recording import CallRecord
from torchqual.record.reference import record_reference
from torchqual.trial.probe import Prober, RefusedError, why_no_further_inputs
from torchqual.trial.setup import Setup
from torchqual.trial.trial import Trial, run_trial


def validate(folder: Path) -> Validated:
    job: GateJob = torch.load(folder / "job.pt", weights_only=False)
    apply_settings(job.settings)
    copies = Copies(folder / "model.pt")
    try:
        return _validate(job, copies)
    except DeclarationError as error:
        return Validated(findings=[Finding(None, Kind.DECLARATION, str(error), status=Status.INCOMPLETE)])


def _validate(job: GateJob, copies: Copies) -> Validated:
    if job.recipe.needs and (lacking := job.recipe.needs.lacking(job.device)):
        raise DeclarationError(f"the recipe {lacking}")
    subject, swapping = Subject(_declaration_of(job, copies), job.device), Swapping(job, copies)
    variant = replace(job.recipe, build=swapping.build)
    reference = exact = record_reference(subject)
    if not any(_returns_a_value(call) or call.written for call in exact.eager.calls):
        # The judge would be content with the model's buffers, but a service lives on the results.
        text = "no call returns anything to compare; return the result from `run`"
        return Validated(findings=[Finding(CheckId.ERROR, Kind.NOTHING_COMPARED, text, status=Status.INCOMPLETE)])
    cost = Judgement()
    if lossy := variant.lossy:
        variant = replace(variant, lossy=replace(lossy, step=_within_target(lossy.step, job.target)))
        subject = SteppedSubject.of(subject, variant.step)
        reference = record_reference(subject, variant.step, exact)
        cost.run(lossy_budget, Stepped(reference.eager, exact.eager, lossy.budget, job.device))
        if cost.findings:
            return Validated(findings=cost.findings)
    setup = Setup.here(subject, variant, reference, exact)
    setup.eager = EagerInTurn(setup.subject, variant.step, copies)
    trial = run_trial(setup)
    judgement = trial.judgement
    judgement.add(cost.caveats)
    if not judgement.findings:
        judgement.add(_hidden_by_the_pipeline(trial))
    if not judgement.findings:
        for path, built in Store(setup.store).shipments().items():
            ship(built, path)
    # A random model is built a second time, only to compare values. The first package is the one that ships.
    return swapping.built[0]._replace(findings=judgement.findings, caveats=judgement.caveats)


def _returns_a_value(call: CallRecord) -> bool:
    return any(isinstance(leaf, torch.Tensor | int | str | bytes) for leaf in call.outputs.values())


def _hidden_by_the_pipeline(trial: Trial) -> Iterator[Finding]:
    """A `run` that returns only a label or a status says little about the target, whose own result is then judged."""
    discrete = any(caveat.kind is CaveatKind.DISCRETE_OUTPUTS for caveat in trial.judgement.caveats)
    if discrete and not why_no_further_inputs(trial.setup.reference):
        example, prober = trial.started.example, Prober.at_target(trial.setup, trial.started)
        with suppress(RefusedError):
            if finding := prober.probe("the target's first call", (example.args, example.kwargs)):
                yield finding


def _declaration_of(job: GateJob, copies: Copies) -> type[Declaration]:
    class Gated(Declaration):
        target, bounds, kernels = job.target, job.bounds, job.kernels

        def model(self, device: torch.device) -> Any:
            return copies.fresh()

        def golden(self, device: torch.device) -> Any:
            copies.release_eager()
            return copies.fresh()

        def inputs(self, device: torch.device) -> Iterable[Any]:
            return [dict(kwargs) if kwargs else args for args, kwargs in job.calls]

    if (pipeline := job.run) is not None:
        Gated.run = lambda self, model, /, *args, **kwargs: pipeline(model, *args, **kwargs)
    return Gated


@dataclass
class Swapping:
    """Applies the recipe for its package alone, and gives the judge the model that the service will have."""

    job: GateJob
    copies: Copies
    built: list[Validated] = field(default_factory=list)

    def build(self, source: Any, example: Example) -> Any:
        started = time.time()
        path = self._package(source, example)
        self.built.append(Validated(path, time.time() - started, reused=path.stat().st_mtime < started))
        handle = handle_of(path)
        self.copies.spare(source)
        _release_all_but_state(source, example.target, handle)
        model = self.copies.fresh()
        self.copies.spare(model)
        swap(model, example.target, handle, self.job.keep)
        self.copies.handles.append(handle)
        release_memory()
        return model

    def _package(self, source: Any, example: Example) -> Path:
        with packages_kept_in(self.job.cache):
            built = self.job.recipe.build(source, example)
        handle = built if isinstance(built, Handle) else getattr(*locate(built, example.target))
        if not isinstance(handle, Handle):
            raise DeclarationError("the gate needs a recipe that makes a package, such as aoti() or fp8(buckets(...))")
        return handle.path


def _release_all_but_state(source: Any, target: str, handle: Handle) -> None:
    """The judge reads from the recipe's model what the package's state started as."""
    state = handle.state() or {}
    needed = {id(weight) for name, weight in weights_of(locate(source, target)[0]).items() if name in state}
    for module in modules_of(source).values():
        release_weights(module, [name for name, weight in weights_of(module).items() if id(weight) in needed])


def _within_target(step: Callable[[Any], Any], target: str) -> Callable[[Any], Any]:
    """The service gets only the package, so the rest of its pipeline keeps the parameters that it has."""

    def layers(model: Any) -> set[torch.nn.Module]:
        return {layer for root in modules_of(model).values() for layer in root.modules()}

    def confined(model: Any) -> Any:
        outside = layers(model) - layers(locate(model, target)[0])
        before = [(layer, name, each) for layer in outside for name, each in layer.named_parameters(recurse=False)]
        model = apply_step(step, model, (target,))
        for layer, name, parameter in before:
            setattr(layer, name, parameter)
        return model

    return confined


if __name__ == "__main__":
    write_pickle(Path(sys.argv[1], "result"), validate(Path(sys.argv[1])))
