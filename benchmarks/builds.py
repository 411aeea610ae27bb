"""Cold builds with and without the recipes' repairs, and what qualifying costs over a bare script.

Every figure comes from a fresh process with empty caches, one at a time unless `--together` is given.
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from torchqual import TUNED, buckets, fp8, orientations, vae3d
from torchqual.core.process import run_module
from torchqual.harness.candidate import Candidate
from torchqual.harness.declaration import Declaration, Side, Subject
from torchqual.harness.environment import resolve_device
from torchqual.harness.observe import call_with_gradients
from torchqual.harness.timing import time_sides
from torchqual.recipes.autotune import SWITCH

# By name, since a type checker knows these files as top-level modules.
vae, transformer = (importlib.import_module(f"qualification.test_video_{name}") for name in ("vae", "transformer"))
SYSTEMS: dict[str, tuple[Any, Any]] = {
    "decoder": (vae.VAEDecode, vae3d()),
    "tuned-fp8": (transformer.VideoTransformer, fp8(buckets(orientations("hidden_states"), transformer.FRAMES, TUNED))),
}


def build(job: Path) -> None:
    """In the child: time to the first result, then the latency of the stand-in and of the bare compiled call."""
    given = json.loads(job.read_text())
    device = resolve_device(given["device"])
    kind, variant = SYSTEMS[given["system"]]
    subject = Subject(kind, device, {"size": "smoke" if device.type == "cpu" else "full"})
    side, example = subject.side(), subject.example()
    calls, building = side.calls(), time.perf_counter()
    side = Candidate.build(side, variant, example).side
    call_with_gradients(side, *calls[0]).sum().item()
    result = {"cold_s": time.perf_counter() - building, "after_first_s": time.perf_counter()}
    sides = {"stand-in": side} | ({"bare": _bare(side)} if given["system"] == "decoder" else {})
    timed = time_sides(
        sides, [((args[0].contiguous(memory_format=torch.channels_last_3d),), {}) for args, _ in calls[:1]]
    )
    result |= {name: statistics.median(each["samples_s"]) for name, each in timed.items()}
    result["after_first_s"] = time.perf_counter() - result["after_first_s"]
    job.write_text(json.dumps(result))


def _bare(side: Side) -> Side:
    """The decoder's compiled function without the recipe around it."""

    class Bare(Declaration):
        def run(self, model: Any, latent: torch.Tensor) -> Any:
            return model._decode.functions["static"](latent)

    return Side(Bare(), side.model, side.subject, direct=False)


def _empty_caches(folder: str) -> dict[str, str]:
    return {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor", "TRITON_CACHE_DIR": f"{folder}/triton"}


def cold(system: str, repaired: bool, args: argparse.Namespace) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        job, log, started = Path(folder, "job"), Path(folder, "log"), time.perf_counter()
        job.write_text(json.dumps({"system": system, "device": args.device}))
        environment = _empty_caches(folder) | {SWITCH: str(int(repaired))}
        fault = run_module("benchmarks.builds", job, log, timeout=args.limit, environment=environment)
        if fault and "timed out" not in fault:
            raise RuntimeError(log.read_text())
        result = {"cold_s": args.limit} if fault else json.loads(job.read_text())
        return result | {"script_s": time.perf_counter() - started - result.get("after_first_s", 0)}


def qualifying(args: argparse.Namespace) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "pytest", "qualification/test_video_vae.py::VAEDecode", "-m", "not benchmark"]
        command += [f"--qualify-report={folder}/report", f"--qualify-device={resolve_device(args.device)}"]
        started = time.perf_counter()
        subprocess.run(command, env=os.environ | _empty_caches(folder), check=True, capture_output=True)
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("system", choices=list(SYSTEMS))
    parser.add_argument("--device")
    parser.add_argument("--limit", type=float, default=1800, help="seconds; a build that is stopped is a lower bound")
    parser.add_argument("--together", action="store_true", help="side by side, on a machine with cores to spare")
    args = parser.parse_args()
    with ThreadPoolExecutor(3 if args.together else 1) as pool:
        builds = [pool.submit(cold, args.system, repaired, args) for repaired in (False, True)]
        gate = pool.submit(qualifying, args) if args.system == "decoder" else None
        stock, ours = (each.result() for each in builds)
    for name, result in (("stock", stock), ("repaired", ours)):
        latency = f"{result['stand-in'] * 1e3:.4g} ms a call" if "stand-in" in result else "stopped at the limit"
        print(f"{name}: cold build {result['cold_s']:.0f} s, {latency}")
    print(f"the cold build is {stock['cold_s'] / ours['cold_s']:.2f}× as fast")
    if gate and "bare" in ours:
        print(f"the stand-in takes {ours['stand-in'] / ours['bare']:.3f}× the bare compiled call")
        ratio = gate.result() / ours["script_s"]
        print(f"qualifying takes {gate.result():.0f} s, {ratio:.2f}× a script that compiles and calls")


if __name__ == "__main__":
    build(Path(sys.argv[1])) if sys.argv[1:] and Path(sys.argv[1]).is_absolute() else main()
