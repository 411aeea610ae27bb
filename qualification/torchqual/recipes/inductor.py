"""The `inductor` recipe: torch.compile on the target."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from torchqual._compat.inductor import cuda_graphs_by_default, inductor_settings, options_of_mode, rewrite_cpp_kernels
from torchqual._util.tree import replace_tensors, tensors_in
from torchqual.declare.target import Call
from torchqual.declare.variant import Example, Variant
from torchqual.recipes.cpu_kernels import raising_safely
from torchqual.recipes.stand_ins.lending import lending_stand_in
from torchqual.recipes.tuning.autotune import reuse_autotuning

_default_options: ContextVar[Mapping[str, Any] | None] = ContextVar("default_options", default=None)


def inductor(*, copy_outputs: bool = True, **compile_kwargs: Any) -> Variant:
    """`torch.compile(target, **compile_kwargs)`.

    CUDA graphs overwrite their outputs on the next call, so those are copied unless `copy_outputs` is false.
    """
    graphs = uses_cuda_graphs(compile_kwargs)

    def build(model: Any, example: Example) -> Any:
        replace = functools.partial(_compiled, _with_default_options(compile_kwargs), copy_outputs)
        return lending_stand_in(model, example.target, replace)

    return Variant(build, reuses_outputs=graphs and not copy_outputs, settings={"recipe": "inductor", **compile_kwargs})


def _compiled(compile_kwargs: Mapping[str, Any], copy_outputs: bool, target: Call) -> Call:
    reuse_autotuning()
    rewrite_cpp_kernels(raising_safely)
    function = torch.compile(target, **compile_kwargs)
    if copy_outputs and (uses_cuda_graphs(compile_kwargs) or cuda_graphs_by_default()):
        return copying_outputs(function)
    return function


@contextmanager
def default_options(options: Mapping[str, Any]) -> Iterator[None]:
    """Recipes that are applied in the block compile with these Inductor options, unless their own say otherwise."""
    token = _default_options.set({**(_default_options.get() or {}), **options})
    try:
        with inductor_settings(dict(options)):  # for packages, which compile at once
            yield
    finally:
        _default_options.reset(token)


def _with_default_options(compile_kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
    defaults = _default_options.get()
    if not defaults or compile_kwargs.get("backend", "inductor") != "inductor":
        return compile_kwargs
    # torch takes a mode or options, but not both.
    options = {**defaults, **options_of_mode(compile_kwargs.get("mode")), **(compile_kwargs.get("options") or {})}
    return {**compile_kwargs, "mode": None, "options": options}


def uses_cuda_graphs(compile_kwargs: Mapping[str, Any]) -> bool:
    return bool(
        compile_kwargs.get("mode") in ("reduce-overhead", "max-autotune")
        or compile_kwargs.get("backend") == "cudagraphs"
        or (compile_kwargs.get("options") or {}).get("triton.cudagraphs")
    )


def copying_outputs(function: Call) -> Call:
    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        given = {id(tensor): tensor for tensor in tensors_in((args, kwargs)).values()}
        result = function(*args, **kwargs)
        return replace_tensors(lambda out: out.clone() if out.is_cuda and id(out) not in given else out, result)

    return call
