"""The graphs that the regions of one class share.

Each graph has a code object of its own, and so a dynamo cache of its own. That lets a recomputation ask for the very
graph that its forward ran, where a shared cache would give the last one used; and it lets us count graphs against
a limit without touching torch's.
"""

import itertools
import logging
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import FunctionType
from typing import Any

import torch

from torchqual._compat.dynamo import (
    default_recompile_limit,
    drop_graph,
    failed_guard,
    has_graph,
    tracing_settings,
    without_compiling,
)
from torchqual.recipes.regions.plan import Plan

Call = Callable[..., Any]

log = logging.getLogger("torchqual.regions")
_numbers = itertools.count()
_tracing = threading.RLock()


class NoGraph(Exception):
    """Raised before any of the user's code has run, so that the call can still be made eagerly."""


class Watched(NoGraph):
    """A dispatch mode asks to see every operator, which only an eager call can show it."""


class _NotCompiled(Exception):
    """Dynamo ran the entry as plain Python."""


def _enter(forward: Call, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    # Raised, since some torch versions turn a plain return from a skipped frame into an error of their own.
    if not torch.compiler.is_dynamo_compiling():
        raise _NotCompiled
    return forward(*args, **kwargs)


class Graph:
    def __init__(self) -> None:
        self.function = FunctionType(_enter.__code__.replace(co_name=f"region_{next(_numbers)}"), globals())
        self.run = without_compiling(self.function)
        """Raises `_NotCompiled` where the guards do not hold."""


class Graphs:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._graphs: list[Graph] = []
        self._warned: set[type[NoGraph]] = set()

    def __len__(self) -> int:
        return len(self._graphs)

    def call(self, first: Graph | None, *call: Any) -> tuple[Graph, Any]:
        """Run `(forward, args, kwargs)` on `first` if that fits, else on the oldest graph that does, or a new one."""
        tried = [first, *self._graphs] if first else [*self._graphs]
        for graph in tried:
            with suppress(_NotCompiled):
                return graph, graph.run(*call)
        with _tracing:
            if any(graph not in tried for graph in self._graphs):  # another thread has compiled meanwhile
                return self.call(first, *call)
            return self._compile(*call)

    def _compile(self, forward: Call, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Graph, Any]:
        # torch.compiler.reset() empties graphs; those no longer count.
        self._graphs = [graph for graph in self._graphs if has_graph(graph.function)]
        limit = self._plan.recompile_limit or default_recompile_limit()
        if len(self._graphs) >= limit:
            guard = failed_guard(self._graphs[-1].function, {"forward": forward, "args": args, "kwargs": kwargs})
            raise NoGraph(
                f"the recompile limit of {limit} is reached, and this guard of the newest graph fails: {guard}"
            )
        graph = Graph()
        try:
            with tracing_settings(self._plan.dynamic):
                return graph, torch.compile(graph.function, **self._plan.compile_kwargs)(forward, args, kwargs)
        except _NotCompiled:
            raise NoGraph("torch.compile is switched off, by a stance, a setting or the environment") from None
        finally:
            if has_graph(graph.function):  # also where the first run raised, as an early stop does
                self._graphs.append(graph)

    def report_fallback(self, region: str, reason: NoGraph) -> None:
        level = logging.INFO if type(reason) in self._warned else logging.WARNING
        log.log(level, "%s runs eagerly: %s", region, str(reason))
        self._warned.add(type(reason))

    def clear(self) -> None:
        while self._graphs:
            drop_graph(self._graphs.pop().function)
