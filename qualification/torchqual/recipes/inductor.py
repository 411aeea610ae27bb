"""The `inductor` recipe: torch.compile on the target."""

import functools
from typing import Any

import torch

from torchqual._compat.inductor import cuda_graphs_by_default
from torchqual._util.tree import replace_tensors, tensors_in
from torchqual.declare.target import Call
from torchqual.declare.variant import Example, Variant
from torchqual.recipes.stand_ins.lending import lending_stand_in
from torchqual.recipes.tuning.autotune import reuse_autotuning


def inductor(*, copy_outputs: bool = True, **compile_kwargs: Any) -> Variant:
    """`torch.compile(target, **compile_kwargs)`.

    CUDA graphs overwrite their outputs on the next call, so those are copied unless `copy_outputs` is false.
    """
    graphs = uses_cuda_graphs(compile_kwargs)

    def build(model: Any, example: Example) -> Any:
        reuse_autotuning()

        def compiled(target: Call) -> Call:
            function = torch.compile(target, **compile_kwargs)
            copy = copy_outputs and (graphs or cuda_graphs_by_default())
            return copying_outputs(function) if copy else function

        return lending_stand_in(model, example.target, compiled)

    return Variant(build, reuses_outputs=graphs and not copy_outputs, settings={"recipe": "inductor", **compile_kwargs})


def uses_cuda_graphs(compile_kwargs: dict[str, Any]) -> bool:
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
