"""Keeps the compile workers busy while kernels are tuned. What is tried, and in which order, stays torch's."""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch

from torchqual._compat.autotune import (
    around_launches,
    before_each_compile,
    before_each_trial,
    compile_in_worker,
    config_key,
    upcoming_shrinks,
    upcoming_trials,
)
from torchqual._compat.probe import Feature, available
from torchqual.declare.target import Call

PATIENCE_S = 60
"""For a worker, after which this process compiles the candidate itself."""
MOST_SET_ASIDE = 12

Started = dict[Any, Future[None] | None]


class _SetAside(Exception):
    def __init__(self, compiling: Future[None]) -> None:
        self.compiling = compiling


_may_set_aside = ContextVar("may_set_aside", default=False)


def descend_with_workers(descend: Call, kernel: Any, *args: Any, **kwargs: Any) -> Any:
    """torch's coordinate descent, with its next candidates compiled ahead."""
    if not available(Feature.BUILD_SPEEDUPS):
        return descend(kernel, *args, **kwargs)
    started: Started = vars(kernel).pop("torchqual_started", {})

    def prepare(candidate: Any, best: Any) -> None:
        for all_directions in (False, True):
            if config_key(candidate) not in started:
                _start(kernel, upcoming_trials(kernel, best, all_directions=all_directions), started)
        compiling = started.get(config_key(candidate))
        if compiling and not compiling.done() and _may_set_aside.get():
            kernel.torchqual_started = started
            raise _SetAside(compiling)
        _wait_for(compiling)

    with before_each_trial(kernel, prepare):
        return descend(kernel, *args, **kwargs)


def is_set_aside(kernel: Any) -> bool:
    return "torchqual_started" in vars(kernel)


def shrink_with_workers(shrink: Call, kernel: Any) -> None:
    """torch adds a candidate with a smaller block for each one that takes many registers."""
    started: Started = {}

    def prepare(candidate: Any) -> None:
        if config_key(candidate) not in started:
            _start(kernel, upcoming_shrinks(kernel, shrink), started)
        _wait_for(started.get(config_key(candidate)))

    with before_each_compile(kernel, prepare):
        shrink(kernel)


def _start(kernel: Any, configs: list[Any], started: Started) -> None:
    for config in configs:
        if config_key(config) not in started:
            started[config_key(config)] = compile_in_worker(kernel, config)


def _wait_for(compiling: Future[None] | None) -> None:
    # A worker's failure needs no handling: torch compiles the candidate again, and meets it there.
    wait(filter(None, [compiling]), timeout=PATIENCE_S)


@dataclass
class _Launches:
    """A descent that would wait for a worker is set aside. It starts over later, on the timings that it has."""

    aside: dict[Future[None], Callable[[bool], None]] = field(default_factory=dict)

    def launch(self, run: Call, kernel: Any, *args: Any, **kwargs: Any) -> None:
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)]
        if is_set_aside(kernel):
            self.finish(0)
        # Later kernels may write to the same buffers, so one that could read an index there cannot wait.
        if not all(each.is_floating_point() or each.dtype == torch.bool for each in tensors):
            run(kernel, *args, **kwargs)
            return
        device = next((each.device for each in tensors if each.is_cuda), None)
        self._try(
            torch.cuda.device(device) if device else nullcontext(), functools.partial(run, kernel, *args, **kwargs)
        )
        self.finish(MOST_SET_ASIDE if _has_room(device) else 0)

    def finish(self, leaving: int) -> None:
        while self.aside:
            crowded = len(self.aside) > leaving
            ready, _ = wait(self.aside, PATIENCE_S if crowded else 0, FIRST_COMPLETED)
            if not (ready or crowded):
                return
            oldest = next(each for each in self.aside if each in ready or not ready)
            self.aside.pop(oldest)(bool(ready))

    def _try(self, on_device: Any, run: Callable[[], Any], may_set_aside: bool = True) -> None:
        token = _may_set_aside.set(may_set_aside)
        try:
            with on_device:
                run()
        except _SetAside as waiting:
            self.aside[waiting.compiling] = functools.partial(self._try, on_device, run)
        finally:
            _may_set_aside.reset(token)


def _has_room(device: torch.device | None) -> bool:
    """A kernel that is set aside keeps its arguments."""
    if device is None:
        return True
    free, total = torch.cuda.mem_get_info(device)
    cap = total * torch.cuda.get_per_process_memory_fraction(device)
    return 2 * torch.cuda.memory_allocated(device) < min(free, cap / 2)


@contextmanager
def side_by_side() -> Iterator[None]:
    """For launches whose results nobody reads, as when a package is tuned."""
    launches = _Launches()
    with around_launches(launches.launch):
        yield
        launches.finish(0)
