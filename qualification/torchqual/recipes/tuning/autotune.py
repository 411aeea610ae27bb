"""Autotune reuse: a warm start adopts the stored tuning results, and times nothing.

torch looks for a stored result while it loads a kernel, and misses it in several ways (docs/torch.md lists them).
The repair looks again at the last moment, when a kernel is about to be timed. That one place serves fresh, restored
and worker-compiled kernels alike, and costs nothing once a kernel is tuned.

A cold start gains too: the workers compile the candidates, which torch would compile here, one after the other.
"""

import functools
import logging
import os
import threading
from dataclasses import dataclass, field
from typing import Any

from torchqual._compat.autotune import (
    CHOOSE,
    DESCEND,
    autotuner_class,
    launcher_for,
    read_record,
    tuning_record,
    use_workers_assembler,
)
from torchqual._compat.probe import Feature, available, shortfall
from torchqual._util.switches import read_switch
from torchqual.declare.target import Call
from torchqual.recipes.tuning.descents import descend_with_workers, is_set_aside

SWITCH = "TORCHQUAL_AUTOTUNE_REUSE"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AutotuneReuse:
    """What `reuse_autotuning` did."""

    active: bool
    message: str

    def __str__(self) -> str:
        return self.message


@dataclass
class _State:
    wanted: bool = True
    originals: dict[str, Call] = field(default_factory=dict)
    last: AutotuneReuse | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


_state = _State()


def reuse_autotuning(enabled: bool | None = None) -> AutotuneReuse:
    """Install the repair for this process, unless it was turned off. Call it before anything compiles.

    False removes it, and keeps recipes from installing it until a call with True. TORCHQUAL_AUTOTUNE_REUSE=0
    outranks both.
    """
    if not isinstance(enabled, bool | None):
        raise TypeError(f"reuse_autotuning takes True, False or nothing, not {enabled!r}")
    with _state.lock:
        if enabled is not None:
            _state.wanted = enabled
        if not read_switch(SWITCH, default=True):
            result = _remove(f"{SWITCH}={os.environ[SWITCH]}")
        elif not _state.wanted:
            result = _remove("reuse_autotuning(False) was called")
        elif not available(Feature.AUTOTUNE_REUSE):
            result = _remove(shortfall(Feature.AUTOTUNE_REUSE))
        else:
            result = _install()
        if result != _state.last:
            log.info("%s", result)
        _state.last = result
        return result


def _install() -> AutotuneReuse:
    if _state.originals and _state.last:
        return _state.last
    assembler = use_workers_assembler()
    autotuner = autotuner_class()
    for name, wrap in ((CHOOSE, _choosing), (DESCEND, _descending)):
        _state.originals[name] = getattr(autotuner, name)
        setattr(autotuner, name, wrap(_state.originals[name]))
    shared = f"; this process and its compile workers both use {assembler}" if assembler else ""
    return AutotuneReuse(True, f"autotune reuse is on: kernels adopt their stored tuning results{shared}")


def _remove(reason: str) -> AutotuneReuse:
    while _state.originals:
        setattr(autotuner_class(), *_state.originals.popitem())
    return AutotuneReuse(False, f"autotune reuse is off: {reason}")


def _choosing(choose: Call) -> Call:
    @functools.wraps(choose)
    def adopt_or_choose(kernel: Any, *args: Any, **kwargs: Any) -> None:
        if launcher := _stored_launcher(kernel, after_descent=False):
            kernel.launchers = [launcher]
            return
        choose(kernel, *args, **kwargs)
        # From 2.13, torch stores this choice as if the descent that follows had already confirmed it.
        kernel.torchqual_just_timed = True

    return adopt_or_choose


def _descending(descend: Call) -> Call:
    @functools.wraps(descend)
    def adopt_or_descend(kernel: Any, start: Any, *args: Any, **kwargs: Any) -> Any:
        just_timed = vars(kernel).pop("torchqual_just_timed", False)
        launcher = None if just_timed or is_set_aside(kernel) else _stored_launcher(kernel, after_descent=True)
        return launcher or descend_with_workers(descend, kernel, start, *args, **kwargs)

    return adopt_or_descend


def _stored_launcher(kernel: Any, after_descent: bool) -> Any:
    """The launcher that an earlier tuning chose, or None."""
    try:
        return _adopt(kernel, after_descent)
    except Exception as error:
        # Tuning again gives a right answer too, and the restart check counts it.
        log.warning("the stored tuning result of %s is unusable, so it is tuned again: %s", kernel.filename, error)
        return None


def _adopt(kernel: Any, after_descent: bool) -> Any:
    record = tuning_record(kernel)
    if record is None:
        return None
    kernel.save_cache_hook = record.save  # so that a result found later is saved in the same place
    stored = read_record(record)
    descended = bool(stored and stored.get("found_by_coordesc"))
    if stored is None or (after_descent and not descended):
        return None
    launcher = launcher_for(kernel, stored)
    if launcher:
        launcher.config.found_by_coordesc = descended
    return launcher
