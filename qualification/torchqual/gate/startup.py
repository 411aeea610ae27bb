"""The start-up gate: compile and validate in a worker, and only then swap the service's model."""

import json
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
from torch import nn

from torchqual._util.devices import release_memory
from torchqual._util.errors import DeclarationError, GateError, first_line
from torchqual._util.process import log_tail, run_module
from torchqual._util.settings import read_settings
from torchqual._util.tree import as_calls, tensors_in
from torchqual.comparison import Bounds
from torchqual.declare.target import locate, weights_of
from torchqual.recipes.packages.aoti import signed_as
from torchqual.recipes.packages.handle import Package
from torchqual.recipes.stand_ins.weights import release_weights

SWITCH = "TORCHQUAL_GATE"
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


def startup_gate(
    model: Any,
    inputs: Iterable[Any],
    *,
    run: Callable[..., Any] | None = None,
    target: str = "forward",
    bounds: Bounds | None = None,
    dynamic_shapes: Any = None,
    options: Mapping[str, Any] | None = None,
    strict: bool = False,
    lease: Callable[[Callable[[], Any]], Callable[[], Any]] | None = None,
    cache: str | os.PathLike[str] | None = None,
    timeout: float | None = 3600,
    keep: Iterable[str] = (),
) -> GateResult:
    """Put an AOTInductor package in the place of `model`'s target, if it matches eager on `inputs`.

    `inputs`, `run(model, *args, **kwargs)`, `target` and `bounds` are as on a Qualification. If the worker fails, the
    model stays as it was, and with `strict` GateError is raised. `lease` decorates the step that needs the GPU. `keep`
    names weights of the target that the pipeline also uses directly. TORCHQUAL_GATE=0 turns the gate off.
    """
    if os.environ.get(SWITCH, "").strip().lower() in ("0", "off", "false", "no"):
        logger.info("back end: eager (%s is off)", SWITCH)
        return GateResult("eager", f"{SWITCH} is off")
    owner, name = locate(model, target)
    if isinstance(current := getattr(owner, name), Package):
        return GateResult("aoti", package=current.path, reused=True)
    calls, keep = as_calls(inputs), [keep] if isinstance(keep, str) else list(keep)
    known = [f"{weight}." for weight in weights_of(owner)]
    if unknown := [each for each in keep if not any(weight.startswith(f"{each}.") for weight in known)]:
        raise DeclarationError(f"`keep` names {unknown}, but the target has no such weight or submodule")
    devices = [tensor.device for tensor in (*weights_of(owner).values(), *tensors_in(calls).values())]
    device = next((each for each in devices if each.type != "cpu"), torch.device("cpu"))
    job = {
        "model": model,
        "calls": calls,
        "run": run,
        "target": target,
        "bounds": bounds,
        "dynamic_shapes": dynamic_shapes,
        "options": dict(options or {}),
        "cache": None if cache is None else Path(cache).resolve(),
        "device": device,
        "settings": read_settings(),
    }

    def build_and_validate() -> dict[str, Any]:
        return _run_worker(job, timeout)

    started = time.perf_counter()
    try:
        built = (lease(build_and_validate) if lease else build_and_validate)()
        if "failure" in built:
            raise GateError(built["failure"])
        handle = signed_as(Package(built["package"]), current)
        if lease is None:  # outside a lease there may be no GPU to load it on
            handle.load(device)
    except Exception as error:
        reason = str(error) if isinstance(error, GateError) else first_line(error)
        if strict:
            raise GateError(reason) from error
        logger.warning("back end: eager, after %.1f s: %s", time.perf_counter() - started, reason)
        return GateResult("eager", reason)

    try:
        setattr(owner, name, handle)
        # Other methods of the same module may need the weights that a method other than `forward` uses.
        released = release_weights(owner, keep) if name == "forward" and isinstance(owner, nn.Module) else 0
        release_memory()
    except Exception as error:
        raise GateError(f"the swap failed part-way, so the model must not be used: {first_line(error)}") from error
    logger.info(
        "back end: aoti, %s in %.1f s, validated on %d calls; released %.1f MiB of eager weights; package %s",
        "reused" if built["reused"] else "compiled",
        built["compile_s"],
        len(calls),
        released / 2**20,
        handle.path,
    )
    return GateResult("aoti", None, handle.path, built["reused"], built["compile_s"], released)


def _run_worker(job: dict[str, Any], timeout: float | None) -> dict[str, Any]:
    """Returns plain data, which a lease can carry out of its own process."""
    with tempfile.TemporaryDirectory(prefix="torchqual-gate-") as scratch:
        folder = Path(scratch)
        # cloudpickle also carries lambdas, and classes that a service defines in its main script.
        torch.save(job, folder / "job.pt", pickle_module=cloudpickle, pickle_protocol=4)
        fault = run_module("torchqual.gate.worker", folder, folder / "log", timeout=timeout)
        if fault or not (folder / "result.json").exists():
            return {"failure": f"the worker {fault or 'ended early'}\n{log_tail(folder / 'log', 20)}"}
        return json.loads((folder / "result.json").read_text())
