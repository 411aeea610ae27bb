"""Start-up and latency: what the caches did, and how long calls take."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from torchqual._compat.aoti import watch_package_builds
from torchqual._compat.inductor import cache_counters, watch_cache_bypasses, watch_kernel_timing
from torchqual._compat.profiler import allocations
from torchqual._util.devices import synchronize
from torchqual._util.tree import clone
from torchqual._util.turns import sharing_device, turn
from torchqual.declare.declaration import Arguments, Side
from torchqual.declare.target import Call, parameters_of
from torchqual.record.observe import call_with_gradients

WARM_UP, LEAST_ROUNDS, MOST_ROUNDS, SECONDS = 3, 7, 200, 2.0


@contextmanager
def timing_in_turns(lock_file: Path) -> Iterator[None]:
    """Builds that share a device time their kernels one at a time, so that a neighbour picks no winner for them."""

    def in_turn(function: Call) -> Call:
        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            with turn():
                return function(*args, **kwargs)

        return timed

    with sharing_device(lock_file), watch_kernel_timing(in_turn):
        yield


@contextmanager
def cache_evidence() -> Iterator[dict[str, Any]]:
    """Filled in as the block runs: kernels really timed, packages built, cache counters and torch's reasons."""
    evidence: dict[str, Any] = {"kernels_timed": 0, "packages_built": 0, "reasons": []}
    depth = 0

    def counting(key: str, function: Call) -> Call:
        @functools.wraps(function)
        def counted(*args: Any, **kwargs: Any) -> Any:
            nonlocal depth
            nests = key == "kernels_timed"
            evidence[key] += not (nests and depth)
            depth += nests
            try:
                return function(*args, **kwargs)
            finally:
                depth -= nests

        return counted

    before = cache_counters()
    with (
        watch_kernel_timing(functools.partial(counting, "kernels_timed")),
        watch_package_builds(functools.partial(counting, "packages_built")),
        watch_cache_bypasses(lambda reason: evidence["reasons"].append(reason.splitlines()[0][:300])),
    ):
        yield evidence
    evidence.update({name: count - before[name] for name, count in cache_counters().items()})
    evidence["reasons"] = list(dict.fromkeys(evidence["reasons"]))


def time_sides(
    sides: dict[str, Side], calls: list[Arguments], wait_for_quiet: Callable[[], None] = lambda: None
) -> dict[str, dict[str, Any]]:
    """Seconds a call for each side, from passes over all the inputs. The sides take turns, in alternating order."""
    for side, _ in itertools.product(sides.values(), range(WARM_UP)):
        with _beside_builds(side):
            _timed_pass(side, calls)
    peaks = {}
    for name, side in sides.items():
        with _beside_builds(side):
            peaks[name] = _peak_bytes(side, calls)
    wait_for_quiet()
    samples: dict[str, list[float]] = {name: [] for name in sides}
    deadline = time.perf_counter() + SECONDS
    for number in range(MOST_ROUNDS):
        for name in list(sides)[:: -1 if number % 2 else 1]:
            samples[name].append(_timed_pass(sides[name], calls))
        if number + 1 >= LEAST_ROUNDS and time.perf_counter() > deadline:
            break
    return {name: _summary(samples[name]) | {"peak_bytes": peaks[name]} for name in sides}


def latency_record(
    eager: dict[str, Any], compiled: dict[str, Any], cold_s: float, *, interleaved: bool
) -> dict[str, Any]:
    ratios = [one / other for one, other in zip(eager["samples_s"], compiled["samples_s"], strict=False)]
    low, _, high = statistics.quantiles(ratios)
    saved = eager["median_s"] - compiled["median_s"]
    return {
        "eager": eager,
        "compiled": compiled,
        "speedup": eager["median_s"] / compiled["median_s"],
        "speedup_quartiles": [low, high],
        "break_even_calls": int(cold_s // saved) + 1 if saved > 0 else None,
        "interleaved": interleaved,
    }


def _beside_builds(side: Side) -> AbstractContextManager[None]:
    return turn(alone=False) if side.subject.device.type == "cuda" else nullcontext()


def _summary(samples: list[float]) -> dict[str, Any]:
    low, median, high = statistics.quantiles(samples)
    return {"median_s": median, "iqr_s": high - low, "samples_s": samples}


def _prepared(side: Side, calls: list[Arguments]) -> list[Arguments]:
    side.declaration.reset(side.model)
    if side.declaration.gradients:
        for parameter in parameters_of(side.model).values():
            parameter.grad = None
    return clone(calls)


def _pass(side: Side, calls: list[Arguments]) -> None:
    for args, kwargs in calls:
        call_with_gradients(side, args, kwargs)
    synchronize(side.subject.device)


def _timed_pass(side: Side, calls: list[Arguments]) -> float:
    calls = _prepared(side, calls)
    synchronize(side.subject.device)
    started = time.perf_counter()
    _pass(side, calls)
    return (time.perf_counter() - started) / len(calls)


def _peak_bytes(side: Side, calls: list[Arguments]) -> int:
    """The most that a pass allocates through torch, beyond weights and inputs."""
    calls, device = _prepared(side, calls), side.subject.device
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        _pass(side, calls)
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        _pass(side, calls)
    return max(itertools.accumulate(allocations(profile), initial=0))
