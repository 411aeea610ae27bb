"""The checks on how long a variant takes."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torchqual.declare.declaration import Declaration
from torchqual.findings import CheckId, Finding, Kind, Phase, Remark, check
from torchqual.report.measured import Latency, Start


class TimedStart(NamedTuple):
    declared: type[Declaration]
    start: Start


class TimedCalls(NamedTuple):
    declared: type[Declaration]
    latency: Latency


@check(CheckId.COLD_START, Phase.BUILD)
def cold_start(timed: TimedStart) -> Iterable[Remark]:
    """Time to the first result, in a fresh process with empty caches."""
    return ()


@check(
    CheckId.WARM_START_BUDGET, Phase.WARM, applies=lambda declared: declared.declaration.max_warm_start_s is not None
)
def warm_start_budget(timed: TimedStart) -> Iterator[Remark]:
    """The warm start takes no longer than `max_warm_start_s`."""
    seconds, allowed = timed.start.seconds, timed.declared.max_warm_start_s
    if allowed is not None and seconds > allowed:
        yield Finding(
            CheckId.WARM_START_BUDGET, Kind.BUDGET, f"the warm start took {seconds:.3g} s, allowed {allowed:g} s"
        )


@check(CheckId.EAGER_LATENCY, Phase.WARM)
def eager_latency(timed: TimedCalls) -> Iterable[Remark]:
    """Time a call of the eager model: warmed, synchronised, in turns with the compiled one."""
    return ()


@check(CheckId.COMPILED_LATENCY, Phase.WARM)
def compiled_latency(timed: TimedCalls) -> Iterable[Remark]:
    """Time a call of the compiled model: warmed, synchronised, in turns with the eager one."""
    return ()


@check(CheckId.SPEEDUP_BUDGET, Phase.WARM, applies=lambda declared: declared.declaration.min_speedup is not None)
def speedup_budget(timed: TimedCalls) -> Iterator[Remark]:
    """The speed-up is at least `min_speedup`."""
    speedup, least = timed.latency.speedup, timed.declared.min_speedup
    if least is not None and speedup < least:
        text = f"the speed-up is {speedup:.3g}×, and must be at least {least:g}×"
        yield Finding(CheckId.SPEEDUP_BUDGET, Kind.BUDGET, text)
