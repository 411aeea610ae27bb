"""Evidence from watching calls: whether compiled code ran, and what still ran eagerly."""

import functools
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from torchqual._compat.aoti import watch_package_runs
from torchqual._compat.dynamo import compiled_entry, is_compiled_function, watch_dynamo_graphs, watch_fallbacks
from torchqual._compat.inductor import watch_inductor_graphs
from torchqual._compat.profiler import is_compiler_span, operator_spans
from torchqual.declare.target import Call, intercept, locate, modules_of

SPAN = "torchqual::compiled"
# Wrappers allocate, copy and view for reasons of their own, so these say nothing about where the model ran.
HOUSEKEEPING = ("empty", "clone", "copy_", "contiguous", "detach", "to", "_to_copy", "view", "permute", "alias")


@dataclass
class Evidence:
    """Of one call of the pipeline."""

    entries: Counter[str] = field(default_factory=Counter)
    """Entries into compiled code, by kind."""
    graphs: int = 0
    """Graphs compiled during it."""
    target_calls: int = 0
    eager_target_calls: list[int] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)


class Watch:
    """Collects Evidence. It must be active while the variant is built, to see the graphs that are compiled then."""

    def __init__(self) -> None:
        self.current = Evidence()
        self.graphs = 0
        self.profiling = False

    @contextmanager
    def active(self) -> Iterator["Watch"]:
        def compiled() -> None:
            self.graphs += 1
            self.current.graphs += 1

        with (
            watch_dynamo_graphs(functools.partial(self._counting, "dynamo"), compiled),
            watch_inductor_graphs(functools.partial(self._counting, "inductor")),
            watch_package_runs(functools.partial(self._counting, "package")),
            watch_fallbacks(lambda reason: self.current.fallbacks.append(reason)),
        ):
            yield self

    def begin_call(self) -> Evidence:
        # A frame that fell back while the variant was built stays eager in every call.
        self.current = Evidence(fallbacks=list(self.current.fallbacks))
        return self.current

    def _counting(self, kind: str, function: Call) -> Call:
        @functools.wraps(function, updated=())
        def counted(*args: Any, **kwargs: Any) -> Any:
            self.current.entries[kind] += 1
            with torch.profiler.record_function(SPAN) if self.profiling else nullcontext():
                return function(*args, **kwargs)

        return counted

    @contextmanager
    def each_target_call(self, model: Any, target: str, *, training: bool) -> Iterator[None]:
        """Note the target's calls that enter no compiled code, where that needs no change to what is compiled."""

        def tap(method: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            evidence, before = self.current, self.current.entries.total()
            result = method(*args, **kwargs)
            evidence.target_calls += 1
            if evidence.entries.total() == before and (torch.is_grad_enabled() or not training):
                evidence.eager_target_calls.append(evidence.target_calls)
            return result

        owner, name = locate(model, target)
        above = [model, *(_follow(model, target.split(".")[:depth]) for depth in range(1, target.count(".") + 2))]
        traced = any(_is_compiled(node) for node in above if node is not owner and isinstance(node, torch.nn.Module))
        with ExitStack() as stack:
            if not traced and (name == "forward" or not _is_compiled(owner)):
                stack.enter_context(intercept(owner, compiled_entry(owner) or name, tap))
            yield

    @contextmanager
    def eager_operators(self, into: Counter[str]) -> Iterator[None]:
        """Count the outermost operators that run outside compiled code."""
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces itself on stderr
        self.profiling = True
        try:
            with torch.autograd.profiler.profile() as profile:
                yield
        finally:
            self.profiling = False
        covered = 0
        for name, start, end in sorted(operator_spans(profile), key=lambda span: (span[1], -span[2])):
            operator = name.startswith("aten::")
            if start >= covered and (operator or name == SPAN or is_compiler_span(name)):
                covered = end
                if operator and name.removeprefix("aten::") not in HOUSEKEEPING:
                    into[name] += 1


def holds_compiled_module(model: Any) -> bool:
    return any(_is_compiled(layer) for module in modules_of(model).values() for layer in module.modules())


def _is_compiled(module: Any) -> bool:
    return bool(compiled_entry(module)) or is_compiled_function(vars(module).get("forward"))


def _follow(node: Any, names: list[str]) -> Any:
    return functools.reduce(getattr, names, node)
