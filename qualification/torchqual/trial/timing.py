"""Start-up and latency: what the caches did, and how long calls take."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from torchqual._compat.aoti import watch_package_builds
from torchqual._compat.inductor import cache_counters, watch_cache_bypasses, watch_kernel_timing
from torchqual._compat.profiler import allocations
from torchqual._util.devices import synchronize
from torchqual._util.ranks import on_any_rank
from torchqual._util.tree import clone, drained
from torchqual._util.turns import sharing_device, turn
from torchqual.declare.subject import Side
from torchqual.declare.target import Arguments, Call, parameters_of
from torchqual.record.calling import call_with_gradients
from torchqual.report.measured import Latency, Start, Timing
from torchqual.trial import steadiness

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


@dataclass
class CacheUse:
    """Filled in while `watching`: kernels really timed, packages built, cache counters and torch's reasons."""

    kernels_timed: int = 0
    packages_built: int = 0
    reasons: list[str] = field(default_factory=list)
    counters: dict[str, int] = field(default_factory=dict)
    _timing: bool = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        before = cache_counters()
        with (
            watch_kernel_timing(self._counting_timings),
            watch_package_builds(self._counting_builds),
            watch_cache_bypasses(lambda reason: self.reasons.append(reason.splitlines()[0][:300])),
        ):
            yield
        self.counters = {name: count - before[name] for name, count in cache_counters().items()}

    def start(self, seconds: float) -> Start:
        return Start(
            seconds=seconds,
            kernels_timed=self.kernels_timed,
            packages_built=self.packages_built,
            reasons=list(dict.fromkeys(self.reasons)),
            same_bits=None,
            **self.counters,
        )

    def _counting_timings(self, time_kernel: Call) -> Call:
        @functools.wraps(time_kernel)
        def counted(*args: Any, **kwargs: Any) -> Any:
            if self._timing:  # torch's timers call each other
                return time_kernel(*args, **kwargs)
            self.kernels_timed, self._timing = self.kernels_timed + 1, True
            try:
                return time_kernel(*args, **kwargs)
            finally:
                self._timing = False

        return counted

    def _counting_builds(self, build: Call) -> Call:
        @functools.wraps(build)
        def counted(*args: Any, **kwargs: Any) -> Any:
            self.packages_built += 1
            return build(*args, **kwargs)

        return counted


class PassError(RuntimeError):
    """A side raised while it was timed. Its own error is the cause."""

    def __init__(self, side: str) -> None:
        super().__init__(f"the {side} side raised while it was timed")
        self.side = side


def time_sides(
    sides: dict[str, Side], calls: list[Arguments], wait_for_quiet: Callable[[], None] = lambda: None
) -> dict[str, Timing]:
    """Seconds a call for each side, from passes over all the inputs. The sides take turns, in alternating order."""
    passes = [Passes(name, side, calls) for name, side in sides.items()]
    for each in passes:
        each.warm_up()
    wait_for_quiet()
    rounds: list[list[float]] = []

    def go_on(seconds: float, most: int, enough: Callable[[], bool]) -> None:
        deadline = time.perf_counter() + seconds
        while len(rounds) < LEAST_ROUNDS or not (
            len(rounds) >= most or on_any_rank(time.perf_counter() > deadline) or not on_any_rank(not enough())
        ):
            step = -1 if len(rounds) % 2 else 1
            rounds.append([each.time() for each in passes[::step]][::step])

    go_on(SECONDS, MOST_ROUNDS, lambda: False)
    go_on(2 * SECONDS, 3 * MOST_ROUNDS, lambda: steadiness.is_steady(rounds))
    kept, parts = steadiness.undisturbed(rounds, LEAST_ROUNDS), steadiness.by_part(rounds)
    timings = {}
    for index, each in enumerate(passes):
        samples = [times[index] for times in kept]
        low, median, high = statistics.quantiles(samples)
        timings[each.name] = Timing(
            median_s=median,
            iqr_s=high - low,
            samples_s=samples,
            peak_bytes=each.peak_bytes,
            disturbed=len(rounds) - len(kept),
            quarters_s=[times[index] for times in parts],
        )
    return timings


def latency_of(eager: Timing, compiled: Timing, cold_s: float, *, interleaved: bool) -> Latency:
    ratios = [one / other for one, other in zip(eager.samples_s, compiled.samples_s, strict=False)]
    low, _, high = statistics.quantiles(ratios)
    saved, speedup = eager.median_s - compiled.median_s, eager.median_s / compiled.median_s
    quarters = [one / other for one, other in zip(eager.quarters_s, compiled.quarters_s, strict=True)]
    return Latency(
        eager=eager,
        compiled=compiled,
        speedup=speedup,
        speedup_interval=steadiness.interval(speedup, quarters),
        speedup_quartiles=(low, high),
        break_even_calls=int(cold_s // saved) + 1 if saved > 0 else None,
        interleaved=interleaved,
    )


class Passes:
    """One side's passes over all the inputs."""

    def __init__(self, name: str, side: Side, calls: list[Arguments]) -> None:
        self.name, self.side, self.calls, self.device = name, side, calls, side.subject.device
        self.peak_bytes = 0
        self.lazy = False
        """Whether a result has to be drained, which is too slow to do for nothing."""

    def warm_up(self) -> None:
        for number in range(WARM_UP):
            with self._beside_builds():
                self.run(self.prepared(), probing=number == 0)
        with self._beside_builds():
            self.peak_bytes = self._peak_bytes()

    def time(self) -> float:
        calls = self.prepared()
        synchronize(self.device)
        started = time.perf_counter()
        self.run(calls)
        return (time.perf_counter() - started) / len(calls)

    def _beside_builds(self) -> AbstractContextManager[None]:
        return turn(alone=False) if self.device.type == "cuda" else nullcontext()

    def prepared(self) -> list[Arguments]:
        self.side.declaration.reset(self.side.model)
        if self.side.declaration.gradients:
            for parameter in parameters_of(self.side.model).values():
                parameter.grad = None
        return clone(self.calls)

    def run(self, calls: list[Arguments], *, probing: bool = False) -> None:
        try:
            for call in calls:
                result = call_with_gradients(self.side, call, drain=self.lazy)
                if probing:
                    with torch.no_grad():
                        self.lazy |= drained(result) is not result
                del result
            synchronize(self.device)
        except Exception as error:
            raise PassError(self.name) from error

    def _peak_bytes(self) -> int:
        """The most that a pass allocates through torch, beyond weights and inputs."""
        calls = self.prepared()
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
            before = torch.cuda.memory_allocated(self.device)
            self.run(calls)
            return torch.cuda.max_memory_allocated(self.device) - before
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            self.run(calls)
        return max(itertools.accumulate(allocations(profile), initial=0))
