"""The start-up gate's worker process: build the package, and compare it with eager."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch

from torchqual._util.devices import release_memory, seed_everything
from torchqual._util.settings import apply_settings
from torchqual._util.tree import Flat, clone, snapshot
from torchqual.comparison import compare
from torchqual.declare.target import entry
from torchqual.declare.variant import capture
from torchqual.recipes.packages.aoti import build_package, packaged
from torchqual.recipes.packages.handle import Package
from torchqual.record.golden import Boundary, run_golden, working_dtype, working_precision


def validate(path: Path) -> dict[str, Any]:
    def fresh_model() -> Any:
        return torch.load(path, weights_only=False)["model"]

    job = torch.load(path, weights_only=False)
    apply_settings(job["settings"])
    calls, target, device = job["calls"], job["target"], job["device"]
    run = job["run"] or (lambda model, *args, **kwargs: entry(model, target)(*args, **kwargs))

    def record(model: Any) -> list[Flat]:
        seed_everything()
        return [
            Flat(snapshot(run(model, *args, **kwargs)) | snapshot([args, kwargs], "arguments afterwards"))
            for args, kwargs in clone(calls)
        ]

    args, kwargs = clone(calls[0])
    example = capture(job.pop("model"), lambda model: run(model, *args, **kwargs), target)
    started = time.time()
    built = build_package(fresh_model(), example, job["dynamic_shapes"], job["options"], job["cache"])
    result = {"package": str(built), "compile_s": time.time() - started, "reused": built.stat().st_mtime < started}

    model, boundary = fresh_model(), Boundary()
    with boundary.listening(model, target, device):
        eager = record(model)
    dtype = working_dtype(model, target, (example.args, example.kwargs))
    precision = working_precision(model, dtype, boundary, device)
    del model
    release_memory()
    golden, _ = run_golden(fresh_model, record, target, boundary, dtype, device, piped=job["run"] is not None)
    release_memory()
    compiled = record(packaged(fresh_model(), target, Package(built)))
    for index, (ours, theirs) in enumerate(zip(compiled, eager, strict=True)):
        truth = golden[index] if golden else None
        verdict = compare(ours, theirs, golden=truth, bounds=job["bounds"], precision=precision, device=device)
        if not verdict.passed:
            return {"failure": f"the package does not match eager on call {index + 1}: {verdict.reasons[0]}"}
    return result


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    with torch.no_grad():
        (folder / "result.json").write_text(json.dumps(validate(folder / "job.pt")))
