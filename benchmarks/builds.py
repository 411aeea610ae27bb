"""Cold builds with and without the recipes' repairs, and what qualifying costs over a bare script.

Every figure comes from a fresh process with empty caches, one at a time. With `--together` the stock build, which
mostly keeps one core busy, runs beside the others, and times its calls once they are done. With `--only overhead`,
it is the script and the qualification that run together.

`--only calls` compares the two sides' calls without the wait for stock's compiles. A first build fills Triton's cache
with the candidates, as stock's own assembler makes them. Stock then times them and chooses for itself.
"""

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from torchqual._util.processes import run_module
from torchqual.declare.declaration import Declaration
from torchqual.declare.subject import Side, Subject
from torchqual.plugin.environment import resolve_device
from torchqual.recipes.tuning.autotune import SWITCH
from torchqual.record.calling import call_with_gradients
from torchqual.trial.candidate import Candidate
from torchqual.trial.timing import time_sides, timing_in_turns

# By name, since a type checker knows these files as top-level modules.
vae, transformer = (importlib.import_module(f"qualification.test_video_{name}") for name in ("vae", "transformer"))
SYSTEMS: dict[str, tuple[Any, Any]] = {
    "decoder": (vae.VAEDecode, vae.VAEDecode.variants["static"]),
    "tuned-fp8": (transformer.VideoTransformer, transformer.VideoTransformer.variants["fp8-tuned"]),
}


def build(job: Path) -> None:
    """In the child: time to the first result, then the latency of the stand-in and of the bare compiled call."""
    given = json.loads(job.read_text())
    device = resolve_device(given["device"])
    kind, variant = SYSTEMS[given["system"]]
    subject = Subject(kind, device, {"size": "smoke" if device.type == "cpu" else "full"})
    side, example = subject.side(), subject.example()
    calls, building = side.calls(), time.perf_counter()
    job.with_name("building").touch()
    with timing_in_turns(Path(given["lock"])) if given["lock"] else nullcontext():
        side = Candidate.build(side, variant, example, watched=False).side
        call_with_gradients(side, calls[0]).sum().item()
    result = {"cold_s": time.perf_counter() - building, "after_first_s": time.perf_counter()}
    sides = {"stand-in": side}
    if given["system"] == "decoder":
        sides["bare"] = _bare(side)
        calls = [((args[0].contiguous(memory_format=torch.channels_last_3d),), {}) for args, _ in calls]
    job.with_name("built").touch()
    while not job.with_name("go").exists():
        time.sleep(0.1)
    timed = time_sides(sides, calls[:1])
    result |= {name: each.median_s for name, each in timed.items()}
    result["after_first_s"] = time.perf_counter() - result["after_first_s"]
    job.write_text(json.dumps(result))


def _bare(side: Side) -> Side:
    """The decoder's compiled function without the recipe around it."""

    class Bare(Declaration):
        def run(self, model: Any, latent: torch.Tensor) -> Any:
            return model._decode.functions["static"](latent)

    return Side(Bare(), side.model, side.subject)


def _empty_caches(folder: str) -> dict[str, str]:
    return {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor", "TRITON_CACHE_DIR": f"{folder}/triton"}


def cold(
    system: str,
    repaired: bool,
    args: argparse.Namespace,
    quiet: Callable[[], bool],
    *,
    label: str | None = None,
    variables: dict[str, str] | None = None,
    lock: str | None = None,
    on_built: Callable[[], None] = lambda: None,
) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        job, log, started = Path(folder, "job"), Path(folder, "log"), time.perf_counter()
        job.write_text(json.dumps({"system": system, "device": args.device, "lock": lock}))
        environment = _empty_caches(folder) | {SWITCH: str(int(repaired))} | (variables or {})

        def built() -> bool:
            if quiet():
                job.with_name("go").touch()
            if ready := job.with_name("built").exists():
                on_built()
            return ready

        fault = run_module("benchmarks.builds", job, log, timeout=args.limit, environment=environment, paused=built)
        if fault and not fault.timed_out:
            raise RuntimeError(log.read_text())
        if fault:  # the limit also counted the imports and loading the model
            result = {"cold_s": args.limit - (job.with_name("building").stat().st_mtime - job.stat().st_mtime)}
        else:
            result = json.loads(job.read_text())
        result["script_s"] = time.perf_counter() - started - result.get("after_first_s", 0)
    latency = f"{result['stand-in'] * 1e3:.4g} ms a call" if "stand-in" in result else "stopped at the limit"
    label = label or f"{'repaired' if repaired else 'stock'}: cold build"
    print(f"{label} {result['cold_s']:.0f} s, {latency}", flush=True)
    return result


def compare_calls(args: argparse.Namespace) -> None:
    """The sides take turns to time kernels. An unprimed stock build could not: it compiles inside its turn."""
    assembler = {}
    if resolve_device(args.device).type == "cuda":
        assembler["TRITON_PTXAS_PATH"] = importlib.import_module("triton").knobs.nvidia.ptxas.path
    built, done = threading.Event(), threading.Event()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as beside:
        primed, lock = {"TRITON_CACHE_DIR": f"{folder}/triton"}, f"{folder}/device.lock"
        cold(args.system, True, args, lambda: True, label="priming:", variables=primed | assembler)
        options: dict[str, Any] = {"label": "stock: primed build", "variables": primed, "on_built": built.set}
        stock = beside.submit(cold, args.system, False, args, done.is_set, lock=lock, **options)
        stock.add_done_callback(lambda _: built.set())
        try:
            if not args.together:
                built.wait()
            ours = cold(args.system, True, args, built.is_set, lock=lock)
        finally:
            done.set()
        _print_calls(ours, stock.result())


def _print_calls(ours: dict[str, float], stock: dict[str, float]) -> None:
    if "stand-in" in stock and "stand-in" in ours:
        print(f"a call takes {ours['stand-in'] / stock['stand-in']:.3f}× as long")


def qualifying(args: argparse.Namespace) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "pytest", "qualification/test_video_vae.py::VAEDecode", "-m", "not benchmark"]
        command += [f"--qualify-report={folder}/report", f"--qualify-device={resolve_device(args.device)}"]
        started = time.perf_counter()
        subprocess.run(command, env=os.environ | _empty_caches(folder), check=True, capture_output=True)
        return time.perf_counter() - started


def overhead(script: dict[str, float], seconds: float) -> None:
    print(f"the stand-in takes {script['stand-in'] / script['bare']:.3f}× the bare compiled call", flush=True)
    print(f"a script takes {script['script_s']:.0f} s", flush=True)
    print(f"qualifying takes {seconds:.0f} s, {seconds / script['script_s']:.2f}× a script", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("system", choices=list(SYSTEMS))
    parser.add_argument("--device")
    parser.add_argument("--limit", type=float, default=1800, help="seconds; a build that is stopped is a lower bound")
    parser.add_argument("--together", action="store_true", help="on a machine with cores to spare")
    parser.add_argument("--only", choices=("stock", "repaired", "overhead", "calls"), help="leave out the rest")
    args = parser.parse_args()
    if args.only == "overhead" and args.system != "decoder":
        parser.error("the overhead is measured on the decoder")
    if args.only == "overhead":
        with ThreadPoolExecutor(1) as beside:
            running = beside.submit(qualifying, args)
            if not args.together:
                running.result()
            script = cold(args.system, True, args, running.done)
        if "bare" in script:
            overhead(script, running.result())
        return
    if args.only == "calls":
        compare_calls(args)
        return
    if args.only:
        cold(args.system, args.only == "repaired", args, lambda: True)
        return
    done = threading.Event()
    with ThreadPoolExecutor(1) as beside:
        building = beside.submit(cold, args.system, False, args, lambda: done.is_set() or not args.together)
        try:
            if not args.together:
                building.result()
            ours = cold(args.system, True, args, lambda: True)
            if "bare" in ours:
                overhead(ours, qualifying(args))
        finally:
            done.set()
    stock = building.result()
    print(f"the cold build is {stock['cold_s'] / ours['cold_s']:.2f}× as fast")
    _print_calls(ours, stock)


if __name__ == "__main__":
    build(Path(sys.argv[1])) if sys.argv[1:] and Path(sys.argv[1]).is_absolute() else main()
