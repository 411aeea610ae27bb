"""Inductor's generated code, and its caches."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from torchqual._compat.inductor import watch_inductor_graphs
from torchqual._compat.kernels.python_wrapper import observing_graphs
from torchqual.declare.runtime import Observer, Runtime
from torchqual.findings import Kind
from torchqual.report.measured import Start

REPAIR = "call torchqual.reuse_autotuning() before compiling, as the built-in recipes do"
CHANGING = "; the graph or its settings differ between processes, as with a baked-in id, time or random number"


class InductorRuntime(Runtime):
    name = "inductor"

    @contextmanager
    def watching(self, observer: Observer) -> Iterator[None]:
        with (
            observing_graphs(observer.kernels) if observer.kernels else nullcontext(),
            watch_inductor_graphs(functools.partial(observer.counted, self.name)),
        ):
            yield

    def cache_variables(self, folder: Path) -> dict[str, str]:
        return {"TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"), "TRITON_CACHE_DIR": str(folder / "triton")}

    def restart_faults(self, cold: Start, warm: Start, ran: set[str]) -> Iterator[tuple[Kind, str]]:
        why = f"; torch says: {warm.reasons[0]}" if warm.reasons else ""
        if warm.graph_miss:
            yield Kind.CACHE_MISS, f"missed the graph cache {warm.graph_miss} times, allowed 0{why or CHANGING}"
        elif warm.graph_bypass:
            yield Kind.CACHE_BYPASS, f"bypassed the graph cache {warm.graph_bypass} times, allowed 0{why}"
        elif self.name in ran and not warm.graph_hit:
            yield Kind.CACHE_MISS, f"never hit the graph cache; are Inductor's caches turned off?{why}"
        if warm.kernels_timed:
            counts = f"{warm.kernels_timed} times (cold: {cold.kernels_timed})"
            yield Kind.RETUNED, f"timed kernels {counts}, allowed 0; {REPAIR}"
