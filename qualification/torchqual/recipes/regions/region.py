"""The forward that stands in for one region's own."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from torchqual._compat.checkpoint import (
    current_checkpoint,
    guards_blind_to_modes,
    in_backward,
    is_early_stop,
    replace_recomputation,
    watching_mode,
)
from torchqual._util.errors import RecompileLimitError, first_line
from torchqual.recipes.inductor import copying_outputs
from torchqual.recipes.regions.bookkeeping import Bookkeeping
from torchqual.recipes.regions.diagnostics import Diagnostics, Event
from torchqual.recipes.regions.graphs import Graph, Graphs, NoGraph, Watched
from torchqual.recipes.regions.plan import Plan


@dataclass
class Visit:
    """A region's calls within one checkpoint: the graph that each ran on, or None for eager."""

    graphs: list[Graph | None] = field(default_factory=list)
    replayed: WeakKeyDictionary[Any, int] = field(default_factory=WeakKeyDictionary)

    def replay(self, recomputation: Any) -> Graph | None:
        position = self.replayed.get(recomputation, 0)
        self.replayed[recomputation] = position + 1
        # A forward that ran before the regions were installed left no record, and was eager.
        return self.graphs[position] if position < len(self.graphs) else None


class Region:
    def __init__(
        self, name: str, module: nn.Module, plan: Plan, graphs: Graphs, diagnostics: Diagnostics, handle: Any
    ) -> None:
        self.name, self.plan, self.handle = name, plan, handle
        self.closed = False
        self.__signature__ = inspect.signature(module.forward)
        self._forward, self._graphs, self._diagnostics = module.forward, graphs, diagnostics
        self._bookkeeping = Bookkeeping(name, module, plan.bookkeeping)
        self._visits: WeakKeyDictionary[Any, Visit] = WeakKeyDictionary()

    # Disabled, so that a later torch.compile of the whole model cannot trace the counting.
    @torch.compiler.disable
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.closed:  # someone wrapped this forward, and still calls it
            return self._forward(*args, **kwargs)
        checkpoint, recomputation = current_checkpoint()
        phase = "recompute" if recomputation or in_backward() else "forward"
        event = Event(self.name, phase, torch.is_grad_enabled(), "attempted")
        self._diagnostics.record(event)
        try:
            if not event.grad:
                result = self._forward(*args, **kwargs)
            elif recomputation:
                result = self._recompute(event, self._visit(checkpoint).replay(recomputation), args, kwargs)
            else:
                result = self._first_run(event, self._visit(checkpoint), args, kwargs)
        except BaseException as error:
            self._record_error(event, error)
            raise
        self._diagnostics.record(replace(event, outcome="returned"))
        return result

    def _visit(self, checkpoint: Any) -> Visit:
        return self._visits.setdefault(checkpoint, Visit()) if checkpoint else Visit()

    def _first_run(self, event: Event, visit: Visit, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        try:
            if mode := watching_mode():
                raise Watched(f"the dispatch mode {mode} must see every operator")
            graph, result = self._run_compiled(None, args, kwargs)
        except NoGraph as reason:
            if self.plan.on_limit == "raise" and not isinstance(reason, Watched):
                raise RecompileLimitError(
                    f"{self.name}: {reason}. Name what varies in dynamic= or bookkeeping=, "
                    "raise recompile_limit, or set on_limit='eager'"
                ) from None
            self._graphs.report_fallback(self.name, reason)
            cause = str(reason)
        else:
            visit.graphs.append(graph)
            return result
        visit.graphs.append(None)
        return self._fall_back(event, cause, args, kwargs)

    def _recompute(self, event: Event, graph: Graph | None, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        """Compiled and eager forwards save different tensors, so a recomputation must do as its forward did."""
        if graph is None:
            return self._fall_back(event, "its forward ran eagerly", args, kwargs)
        try:
            # A mode that was entered only for the backward would break the guards of the forward's graph.
            with guards_blind_to_modes():
                return self._run_compiled(graph, args, kwargs)[1]
        except NoGraph as reason:
            raise RecompileLimitError(
                f"{self.name} ran compiled, so it cannot be recomputed eagerly, but {reason}. "
                "Something that it reads changed after the forward; if that is a log, name it in bookkeeping="
            ) from None

    def _run_compiled(self, first: Graph | None, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Graph, Any]:
        with self._bookkeeping.swapped(args, kwargs) as arguments:
            graph, result = self._graphs.call(first, self._forward, *arguments)
        if self.plan.cuda_graphs:
            return graph, copying_outputs(lambda *_: result)(args, kwargs)
        return graph, result

    def _fall_back(self, event: Event, cause: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        self._diagnostics.record(replace(event, outcome="fallback", error=cause))
        return self._forward(*args, **kwargs)

    def _record_error(self, event: Event, error: BaseException) -> None:
        if is_early_stop(error):
            self._diagnostics.record(replace(event, outcome="early_stop"))
            return
        try:
            self._diagnostics.record(replace(event, outcome="failed", error=first_line(error)))
        except Exception as second:
            error.add_note(f"on_event also failed: {first_line(second)}")

    def close(self) -> None:
        self.closed = True
        for checkpoint, visit in list(self._visits.items()):
            if any(visit.graphs):
                replace_recomputation(checkpoint, _closed_too_early)
        self._visits.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model, such as an average of its weights, gets the plain forward bound to itself."""
        return _identity, (self._forward,)


def _identity(value: Any) -> Any:
    return value


def _closed_too_early(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError("the regions were closed between a compiled forward and its backward; close them afterwards")
