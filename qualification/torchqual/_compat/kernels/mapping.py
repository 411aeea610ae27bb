"""Has Inductor put a kernel map into the code that it generates. The kernels themselves stay as they are."""

import functools
import logging
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from torch.fx import Node

from torchqual._compat.caches import around_cache_keys
from torchqual._compat.kernels import cpp_wrapper, python_wrapper
from torchqual._compat.kernels.maps import FORMAT
from torchqual._compat.probe import Feature, available

Call = Callable[..., Any]
log = logging.getLogger(__name__)
_active: list["_Hooks"] = []


@contextmanager
def mapping_kernels() -> Iterator[None]:
    if _active or not available(Feature.KERNEL_MAPS):
        yield
        return
    from torch._inductor import compile_fx, ir
    from torch._inductor.graph import GraphLowering
    from torch._inductor.output_code import CompiledFxGraph
    from torch._inductor.scheduler import Scheduler

    hooks = _Hooks()
    with ExitStack() as stack:
        for owner, name, around in (
            (compile_fx, "_recursive_joint_graph_passes", hooks.joint_passes),
            (compile_fx, "_recursive_post_grad_passes", hooks.post_grad_passes),
            (GraphLowering, "run_node", hooks.run_node),
            (GraphLowering, "codegen", hooks.codegen),
            (Scheduler, "enter_context", hooks.enter_node),
            (Scheduler, "free_buffers", hooks.free_buffers),
            (CompiledFxGraph, "post_compile", python_wrapper.keeping_the_module),
        ):
            stack.enter_context(patch.object(owner, name, _diverted(getattr(owner, name), around)))
        copy = staticmethod(_diverted(ir.ExternKernel.copy_input, hooks.copy_input))
        stack.enter_context(patch.object(ir.ExternKernel, "copy_input", copy))
        # An entry without a map is of no use here.
        stack.enter_context(around_cache_keys(lambda *_: f"format {FORMAT}", "kernel_map"))
        _active.append(hooks)
        stack.callback(_active.pop)
        yield


def _diverted(function: Call, around: Call) -> Call:
    @functools.wraps(function)
    def diverted(*args: Any, **kwargs: Any) -> Any:
        return around(function, *args, **kwargs)

    return diverted


class _Hooks:
    def __init__(self) -> None:
        self.mappers: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self.stops: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self.in_passes = False

    @contextmanager
    def _never_breaking(self, module: Any) -> Iterator[None]:
        """A graph that cannot be mapped still compiles, and is then reported as one that cannot be observed."""
        try:
            yield
        except Exception:
            log.warning("torchqual could not map this graph's kernels", exc_info=True)
            self.mappers.pop(module, None)
            self.stops.pop(module, None)

    def joint_passes(self, passes: Call, module: Any, *args: Any, **kwargs: Any) -> Any:
        """A graph for training is cut in two after these passes, and a frozen one gets other inputs."""
        from torch._inductor import config

        if kwargs.get("skip_invoke_subgraph") or config.freezing:
            return passes(module, *args, **kwargs)
        return self.post_grad_passes(passes, module, *args, **kwargs)

    def post_grad_passes(self, passes: Call, module: Any, *args: Any, **kwargs: Any) -> Any:
        from torchqual._compat.kernels.lowering import Mapper
        from torchqual._compat.kernels.steps import WrittenGraph

        if self.in_passes:  # a subgraph
            return passes(module, *args, **kwargs)
        if module not in self.mappers or not self.mappers[module].follows(module):
            with self._never_breaking(module):
                self.mappers[module] = Mapper(WrittenGraph(module))
        mapper = self.mappers.get(module)

        def replacing(replace: Call, old: Node, /, *args: Any, **kwargs: Any) -> Any:
            new = args[0] if args else kwargs.get("replace_with")
            if mapper and old.graph is module.graph and isinstance(new, Node):
                mapper.replaced[old.name] = new.name
            return replace(old, *args, **kwargs)

        with (
            patch.object(self, "in_passes", True),
            patch.object(Node, "replace_all_uses_with", _diverted(Node.replace_all_uses_with, replacing)),
        ):
            return passes(module, *args, **kwargs)

    def run_node(self, run: Call, graph: Any, node: Node) -> Any:
        before = len(graph.operations)
        result = run(graph, node)
        if (mapper := self.mappers.get(graph.module)) and node.graph is graph.module.graph:
            with self._never_breaking(graph.module):
                mapper.note_lowered(graph, node, result, before)
        return result

    def copy_input(self, copy: Call, source: Any) -> Any:
        copied, graph = copy(source), _current_graph()
        if mapper := self.mappers.get(graph.module):
            with self._never_breaking(graph.module):
                mapper.note_copy(graph, source, copied)
        return copied

    def codegen(self, generate: Call, graph: Any) -> Any:
        from torchqual._compat.kernels.lowering import Stops

        module, language = graph.module, cpp_wrapper if graph.cpp_wrapper else python_wrapper
        if (mapper := self.mappers.get(module)) and mapper.follows(module) and language.can_observe(graph):
            with self._never_breaking(module):
                self.stops[module] = Stops(mapper, graph)
        try:
            generated = generate(graph)
            if stops := self.stops.get(module):
                with self._never_breaking(module):
                    generated[0].value = language.with_map(generated[0].value, stops.finish())
        finally:
            # Both point back at the module, and through it at the weights.
            self.stops.pop(module, None)
            self.mappers.pop(module, None)
        return generated

    def enter_node(self, enter: Call, scheduler: Any, node: Any) -> Any:
        if stops := self._stops_of(scheduler):
            with self._never_breaking(stops.graph.module):
                stops.note_node(node)
        return enter(scheduler, node)

    def free_buffers(self, free: Call, scheduler: Any) -> Any:
        if stops := self._stops_of(scheduler):
            with self._never_breaking(stops.graph.module):
                stops.note_kernels(scheduler)
        return free(scheduler)

    def _stops_of(self, scheduler: Any) -> Any:
        graph = _current_graph()
        return self.stops.get(graph.module) if graph.scheduler is scheduler else None


def _current_graph() -> Any:
    from torch._inductor.virtualized import V

    return V.graph
