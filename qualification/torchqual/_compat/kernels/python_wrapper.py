"""torch.compile's generated Python. Its map and its stops are comments, so what ships runs as it always does.

To observe it, its calling functions are defined once more, beside the very kernels that it has loaded and tuned.
"""

import ast
import functools
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from torchqual._compat.inductor import watch_inductor_graphs
from torchqual._compat.kernels.maps import MARK, GraphObserver, KernelMap, KernelObserver, decode, encode
from torchqual._util.errors import first_line

Call = Callable[..., Any]
MAP = "\n# torchqual kernel map "
ALIGNMENT = 16
ALLOCATORS = ("empty_strided", "empty_strided_cpu", "empty_strided_cuda")

_modules: dict[int, "_Module"] = {}
"""By the id of a CompiledFxGraph. An attribute of one would go into torch's caches."""


def can_observe(graph: Any) -> bool:
    return not graph.fx_wrapper


def with_map(code: str, graph: KernelMap) -> str:
    return f"{code}{MAP}{encode(graph)}\n"


def keeping_the_module(post_compile: Call, compiled: Any, *args: Any, **kwargs: Any) -> Any:
    """After this method, the generated function is hidden inside CUDA graphs and other wrappers."""
    names = getattr(compiled.current_callable, "__globals__", {})
    if id(compiled) not in _modules and "extern_kernels" in names:
        _modules[id(compiled)] = _Module(compiled.source_code, names)
        weakref.finalize(compiled, _modules.pop, id(compiled))
    return post_compile(compiled, *args, **kwargs)


@contextmanager
def observing_graphs(observer: KernelObserver) -> Iterator[None]:
    def around(call: Call) -> Call:
        @functools.wraps(call)
        def observed(compiled: Any, inputs: Sequence[Any]) -> Any:
            module = _modules.get(id(compiled))
            observer.ran(module.map if module else None)
            run = module.observe(inputs, observer) if module and observer.wanted else None
            results = call(compiled, inputs)
            if run:
                follower, observed_results = run
                follower.compare_runs(observed_results, results)
            return results

        return observed

    with watch_inductor_graphs(around):
        yield


def _filled_with_nan(allocate: Call) -> Call:
    """Memory that a kernel leaves unwritten often still holds the right values, from the call before."""

    def filled(*args: Any, **kwargs: Any) -> Tensor:
        tensor = allocate(*args, **kwargs)
        if tensor.is_floating_point():
            tensor.untyped_storage().fill_(0xFF)
        return tensor

    return filled


class _Module:
    def __init__(self, code: str, names: dict[str, Any]) -> None:
        self.code, self.names = code, names

    @functools.cached_property
    def map(self) -> KernelMap | None:
        _, found, text = self.code.rpartition(MAP)
        return decode(text.strip()) if found else None

    @functools.cached_property
    def _callers(self) -> Any:
        code = re.sub(rf"(?m)^( +)# {MARK} ([1-9]\d*)$", r"\1torchqual_see(\2, locals())", self.code)
        body: list[ast.stmt] = [
            each
            for each in ast.parse(code).body
            if isinstance(each, ast.FunctionDef | ast.ClassDef)
            or (isinstance(each, ast.Assign) and ast.unparse(each.targets[0]) in ("runner", "call"))
        ]
        return compile(ast.Module(body, []), self.names.get("__file__", "<inductor>"), "exec")

    def observe(self, inputs: Sequence[Any], observer: KernelObserver) -> tuple[GraphObserver, Sequence[object]] | None:
        """One more run, which leaves the inputs and the random streams as they were."""
        if not (graph := self.map) or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            return None
        from torch._inductor.utils import clone_preserve_strides

        def own_copy(name: str, value: Any) -> Any:
            # torch aligns the inputs outside the generated function.
            is_tensor = isinstance(value, Tensor) and value.layout == torch.strided
            needed = is_tensor and (name in graph.overwritten or value.data_ptr() % ALIGNMENT)
            return clone_preserve_strides(value.detach()) if needed else value

        given = self.names | dict(zip(graph.inputs, inputs, strict=True))
        if not (follower := observer.begin(graph, given)):
            return None
        devices = {each.device for each in inputs if isinstance(each, Tensor) and each.is_cuda}
        try:
            own = {
                each.variable: own_copy(each.variable, given.get(each.variable)) for each in graph.stops[0].sightings
            }
            names = self.names | {name: own[name] for name in own.keys() - graph.inputs}
            names |= {name: _filled_with_nan(names[name]) for name in ALLOCATORS if name in names}
            names["torchqual_see"] = follower.see
            follower.see(0, own)
            try:
                exec(self._callers, names)
                with torch.random.fork_rng(devices), torch.no_grad():
                    results = names["call"]([own[name] for name in graph.inputs])
            finally:
                names.clear()  # its functions point back at it, which would keep the copies until a collection
        except Exception as error:  # if the kernels are at fault, the run that follows raises too
            follower.abandon(f"the observed run raised {first_line(error)}")
            return None
        follower.finish(results)
        return follower, results
