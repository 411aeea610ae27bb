"""Evidence from watching calls: whether compiled code ran, and what still ran eagerly."""

import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from torchqual._compat.dynamo import compiled_entry, is_compiled_function
from torchqual._compat.kernels.maps import KernelObserver
from torchqual._compat.profiler import is_backward_span, is_compiled_backward_span, is_compiler_span, operator_spans
from torchqual._util.devices import random_position
from torchqual.declare.target import Call, intercept, locate, modules_of
from torchqual.record.choices.steps import StepRecorder
from torchqual.record.recording import CallEvidence, Operators
from torchqual.runtimes import new_runtimes

COMPILED_SPAN, TARGET_SPAN = "torchqual::compiled", "torchqual::target"
# Wrappers allocate, copy and view for reasons of their own, so these say nothing about where the model ran.
HOUSEKEEPING = (
    *("empty", "clone", "copy_", "contiguous", "detach", "to", "_to_copy", "view", "permute", "alias"),
    *("resolve_conj", "resolve_neg", "lift_fresh"),  # on the way to NumPy and back
)


class Watch:
    """Collects evidence. It must be active while the variant is built, to see the graphs that are compiled then."""

    def __init__(self, kernels: KernelObserver | None = None) -> None:
        self.kernels = kernels
        self.runtimes = new_runtimes()
        self.current = CallEvidence()
        self.graphs = 0
        self.profiling = self.in_target = False
        self.steps: StepRecorder | None = None

    @contextmanager
    def active(self) -> Iterator["Watch"]:
        with ExitStack() as stack:
            for runtime in self.runtimes:
                stack.enter_context(runtime.watching(self))
            yield self

    def counted(self, runtime: str, entry: Call) -> Call:
        @functools.wraps(entry, updated=())
        def counted(*args: Any, **kwargs: Any) -> Any:
            self.current.entries[runtime] += 1
            with self._span(COMPILED_SPAN):
                return entry(*args, **kwargs)

        return counted

    def compiled(self) -> None:
        self.graphs += 1
        self.current.graphs += 1

    def fell_back(self, reason: str) -> None:
        self.current.fallbacks.append(reason)

    def begin_call(self) -> CallEvidence:
        # A frame that fell back while the variant was built stays eager in every call.
        self.current = CallEvidence(fallbacks=list(self.current.fallbacks))
        return self.current

    def kept_state(self) -> Mapping[str, torch.Tensor] | None:
        """The weights that the runtimes keep themselves, or None if one may hide some."""
        kept: dict[str, torch.Tensor] = {}
        for runtime in self.runtimes:
            if (state := runtime.state()) is None:
                return None
            kept |= state
        return kept

    @contextmanager
    def each_target_call(
        self, model: Any, targets: Sequence[str], *, training: bool, draws_on: torch.device | None = None
    ) -> Iterator[None]:
        """Note the targets' calls that enter no compiled code, where that needs no change to what is compiled.

        With `draws_on`, also whether a target draws random numbers there.
        """

        def tap(target: str, method: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if torch.compiler.is_compiling():  # as a part of another target
                return method(*args, **kwargs)
            evidence, before, outermost = self.current, self.current.entries.total(), not self.in_target
            given = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)]
            evidence.target_shapes.add(tuple(tuple(each.shape) for each in given if not each.is_nested))
            position = draws_on and not self.profiling and random_position(draws_on)
            self.in_target = True
            try:
                with self._span(TARGET_SPAN):
                    result = method(*args, **kwargs)
            finally:
                self.in_target = not outermost
            if draws_on and position:
                evidence.target_drew |= random_position(draws_on) != position
            evidence.target_calls[target] += 1
            if evidence.entries.total() == before and (torch.is_grad_enabled() or not training):
                evidence.eager_target_calls.setdefault(target, []).append(evidence.target_calls[target])
            return self.steps.heard(target, args, kwargs, result) if self.steps and outermost else result

        with ExitStack() as stack:
            for target in targets:
                if place := _where_to_listen(model, target):
                    stack.enter_context(intercept(*place, functools.partial(tap, target)))
            yield

    @contextmanager
    def counting_operators(self) -> Iterator[Operators]:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces itself on stderr
        operators, self.profiling = Operators(), True
        try:
            with torch.autograd.profiler.profile() as profile:
                yield operators
        finally:
            self.profiling = False
        covered = target_ends = 0
        for name, start, end in sorted(operator_spans(profile), key=lambda span: (span[1], -span[2])):
            operator = name.startswith("aten::")
            compiled = name == COMPILED_SPAN or is_compiler_span(name) or is_compiled_backward_span(name)
            if name == TARGET_SPAN or is_backward_span(name):
                target_ends = max(target_ends, end)
            elif start >= covered and (operator or compiled):
                covered = end
                if operator and name.removeprefix("aten::") not in HOUSEKEEPING:
                    operators.counts[name] += 1
                    operators.in_target += start < target_ends

    def _span(self, name: str) -> AbstractContextManager[object]:
        return torch.profiler.record_function(name) if self.profiling else nullcontext()


def _where_to_listen(model: Any, target: str) -> tuple[Any, str] | None:
    """None where the listener would be traced, as a part of something larger that is compiled."""
    owner, name = locate(model, target)
    steps = target.split(".")
    above = [functools.reduce(getattr, steps[:depth], model) for depth in range(len(steps) + 1)]
    if any(_is_compiled(node) for node in above if node is not owner and isinstance(node, torch.nn.Module)):
        return None
    if name == "forward":
        return owner, compiled_entry(owner) or name
    is_wrapper = compiled_entry(owner) == "forward"  # what it compiles calls the methods of the module inside
    return (owner, name) if is_wrapper or not _is_compiled(owner) else None


def holds_compiled_module(model: Any) -> bool:
    return any(_is_compiled(layer) for module in modules_of(model).values() for layer in module.modules())


def _is_compiled(module: Any) -> bool:
    return bool(compiled_entry(module)) or is_compiled_function(vars(module).get("forward"))
