"""The start-up gate: compile and validate in a worker, and only then swap the service's model."""

import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from torchqual._compat.settings import read_settings
from torchqual._util.devices import release_memory
from torchqual._util.errors import DeclarationError, GateError, first_line
from torchqual._util.files import read_pickle
from torchqual._util.processes import log_tail, run_module
from torchqual._util.tree import as_calls, tensors_in
from torchqual.comparison import Bounds
from torchqual.declare.target import locate, weights_of
from torchqual.declare.variant import Example, Variant
from torchqual.findings import Caveat, Finding, Kind
from torchqual.gate.job import GateJob, Validated
from torchqual.gate.swap import Handle, handle_of, swap
from torchqual.recipes.packages.aoti import aoti

SWITCH = "TORCHQUAL_GATE"
# The worker has the lease's real GPU. If it imports `spaces`, as a model's module may, that must not emulate one.
OUTSIDE_SPACES = {"SPACES_ZERO_GPU": "false"}
logger = logging.getLogger("torchqual.gate")


@dataclass(frozen=True)
class GateResult:
    backend: str
    """aoti or eager."""
    reason: str | None = None
    """Why the model stayed eager."""
    package: Path | None = None
    reused: bool = False
    compile_s: float = 0.0
    released_bytes: int = 0
    caveats: tuple[Caveat, ...] = ()
    """Why the validation is weaker than it could be."""
    findings: tuple[Finding, ...] = ()
    """What the worker found, where that is why the model stayed eager."""


def startup_gate(
    model: Any,
    inputs: Iterable[Any],
    *,
    recipe: Variant | Callable[[Any, Example], Any] | None = None,
    run: Callable[..., Any] | None = None,
    target: str = "forward",
    bounds: Bounds | None = None,
    kernels: bool | None = None,
    dynamic_shapes: Any = None,
    options: Mapping[str, Any] | None = None,
    strict: bool = False,
    lease: Callable[[Callable[[], Any]], Callable[[], Any]] | None = None,
    cache: str | os.PathLike[str] | None = None,
    timeout: float | None = 3600,
    keep: Iterable[str] = (),
) -> GateResult:
    """Put an AOTInductor package in the place of `model`'s target, if it matches eager on `inputs`.

    `recipe` is any recipe that makes a package; by default `aoti(dynamic_shapes, options)`. `inputs`,
    `run(model, *args, **kwargs)`, `target`, `bounds` and `kernels` are as on a Qualification. If the worker fails, the
    model stays as it was, and with `strict` GateError is raised. `lease` decorates the step that needs the GPU. `keep`
    names weights of the target that the pipeline also uses directly. TORCHQUAL_GATE=0 turns the gate off.
    """
    if os.environ.get(SWITCH, "").strip().lower() in ("0", "off", "false", "no"):
        logger.info("back end: eager (%s is off)", SWITCH)
        return GateResult("eager", f"{SWITCH} is off")
    owner, name = locate(model, target)
    if isinstance(current := getattr(owner, name), Handle):
        return GateResult("aoti", package=current.path, reused=True)
    if recipe is not None and (dynamic_shapes is not None or options is not None):
        raise DeclarationError("give `dynamic_shapes` and `options` to the recipe, and not to the gate as well")
    variant = aoti(dynamic_shapes, options) if recipe is None else Variant(recipe)
    calls, keep = as_calls(inputs), [keep] if isinstance(keep, str) else list(keep)
    known = [f"{weight}." for weight in weights_of(owner)]
    if unknown := [each for each in keep if not any(weight.startswith(f"{each}.") for weight in known)]:
        raise DeclarationError(f"`keep` names {unknown}, but the target has no such weight or submodule")
    devices = [tensor.device for tensor in (*weights_of(owner).values(), *tensors_in(calls).values())]
    device = next((each for each in devices if each.type != "cpu"), torch.device("cpu"))
    cache_folder = None if cache is None else Path(cache).resolve()
    job = GateJob(calls, run, target, bounds, variant, keep, cache_folder, device, read_settings(), kernels)

    def build_and_validate() -> Validated:
        return _run_worker(model, job, timeout)

    started, built = time.perf_counter(), Validated()
    try:
        built = (lease(build_and_validate) if lease else build_and_validate)()
        if built.findings or built.package is None:
            raise GateError(f"the package was not validated: {built.findings[0]}")
        handle = handle_of(built.package)
        if lease is None:  # outside a lease there may be no GPU to load it on
            handle.load(device)
    except Exception as error:
        reason = str(error) if isinstance(error, GateError) else first_line(error)
        if strict:
            raise GateError(reason) from error
        logger.warning("back end: eager, after %.1f s: %s", time.perf_counter() - started, reason)
        return GateResult("eager", reason, findings=tuple(built.findings))

    try:
        released = swap(model, target, handle, keep)
        release_memory()
    except Exception as error:
        raise GateError(f"the swap failed part-way, so the model must not be used: {first_line(error)}") from error
    logger.info(
        "back end: aoti, %s in %.1f s, validated on %d calls; released %.1f MiB of eager weights; package %s",
        "reused" if built.reused else "compiled",
        built.compile_s,
        len(calls),
        released / 2**20,
        handle.path,
    )
    for caveat in built.caveats:
        logger.warning("validated with a caveat: %s", caveat)
    return GateResult("aoti", None, handle.path, built.reused, built.compile_s, released, tuple(built.caveats))


def _run_worker(model: Any, job: GateJob, timeout: float | None) -> Validated:
    with tempfile.TemporaryDirectory(prefix="torchqual-gate-") as scratch:
        folder = Path(scratch)
        # cloudpickle also carries lambdas, and classes that a service defines in its main script.
        for name, value in (("model.pt", model), ("job.pt", job)):
            torch.save(value, folder / name, pickle_module=cloudpickle, pickle_protocol=4)
        fault = run_module("torchqual.gate.worker", folder, folder / "log", timeout=timeout, environment=OUTSIDE_SPACES)
        if fault or not (folder / "result").exists():
            last, tail = log_tail(folder / "log", 1), log_tail(folder / "log", 20)
            text = f"the worker {fault or 'ended early'}: {last}\n{tail}"
            return Validated(findings=[Finding(None, Kind.CRASH, text)])
        return read_pickle(folder / "result")
