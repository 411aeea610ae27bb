"""The private torch names that regional compilation touches. Holds for torch 2.11 to 2.13.

Imports are inside the functions, because importing dynamo takes seconds.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn

Call = Callable[..., Any]

# Wrappers


def unwrap(module: nn.Module) -> tuple[nn.Module, bool]:
    """The module inside any checkpoint, offload and FSDP wrappers, and whether one of them checkpoints it."""
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointWrapper

    checkpointed = False
    while True:
        checkpointed |= isinstance(module, CheckpointWrapper)
        children = module._modules
        inner = children.get("_checkpoint_wrapped_module", children.get("_fsdp_wrapped_module"))
        if inner is None:
            return module, checkpointed
        module = inner


def is_compiled(module: nn.Module) -> bool:
    """By `torch.compile(module)`, by `module.compile()`, or by compiling its forward."""
    from torch._dynamo import OptimizedModule

    forward = module.forward
    return (
        isinstance(module, OptimizedModule)
        or module._compiled_call_impl is not None
        or (hasattr(forward, "_torchdynamo_orig_callable") and not getattr(forward, "_torchdynamo_disable", False))
    )


# Activation checkpointing


def current_checkpoint() -> tuple[Any, Any]:
    """The innermost running non-reentrant checkpoint, and a token for this recomputation of it. Each may be None.

    Torch names a checkpoint only in the closures of its saved-tensor hooks.
    """
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    pack = inspect.unwrap(hooks[0]) if hooks else None
    if not inspect.isfunction(pack) or pack.__module__ != "torch.utils.checkpoint":
        return None, None
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    if "target_frame_ref" in cells:
        return cells["target_frame_ref"].cell_contents(), pack
    return cells["frame"].cell_contents, None


def replace_recomputation(checkpoint: Any, function: Call) -> None:
    checkpoint.recompute_fn = function


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_early_stop(error: BaseException) -> bool:
    """Checkpointing raises this to end a recomputation once it has every saved tensor."""
    from torch.utils.checkpoint import _StopRecomputationError

    return isinstance(error, _StopRecomputationError)


# Dynamo


def default_recompile_limit() -> int:
    return torch._dynamo.config.recompile_limit


def without_compiling(function: Call) -> Call:
    """Runs the function's graph where its guards hold, and its plain code elsewhere."""
    return torch._dynamo.run(function)


def has_graph(function: Call) -> bool:
    return bool(torch._dynamo.eval_frame._debug_get_cache_entry_list(function.__code__))


def drop_graph(function: Call) -> None:
    torch._dynamo.eval_frame.reset_code(function.__code__)


def failed_guard(function: Call, arguments: dict[str, Any]) -> str:
    """The first guard of the function's graph that these arguments break."""
    for entry in torch._dynamo.eval_frame._debug_get_cache_entry_list(function.__code__):
        guards: Any = entry.guard_manager
        parts = [part.split("#")[0].strip() for part in guards.check_verbose(arguments).verbose_code_parts]
        # All guards on symbolic sizes are reported together, those that hold too.
        for part in parts:
            with suppress(Exception):
                if len(parts) > 1 and eval(part, {**guards.global_scope, **guards.closure_vars, "L": arguments}):
                    continue
            return part
    return "unknown"


@contextmanager
def tracing_settings(dynamic_fields: Sequence[str]) -> Iterator[None]:
    """How a region is traced. On 2.11 these settings are shared by all threads."""
    from torch.fx.experimental import _config as shapes

    def step(name: str) -> str:
        return rf"(\._modules|\._buffers|\.__dict__)?(\.{name}|\['{name}'\])"

    compiler: Any = torch.compiler.config
    patterns = [".*" + "".join(map(step, field.split("."))) + r"(\[\d+\])*$" for field in dynamic_fields]
    with (
        compiler.patch(dynamic_sources=",".join(filter(None, [compiler.dynamic_sources, *patterns]))),
        # Blocks share graphs, so what tells two blocks apart must be guarded under FSDP too.
        torch._dynamo.config.patch(skip_fsdp_guards=False, suppress_errors=False),
        # A symbolic float can go stale on a cache hit, and one in a norm's epsilon gets the region traced twice.
        torch._dynamo.config.patch(specialize_float=True),
        # Sizes that are equal in the first sample by chance would be assumed equal for good.
        shapes.patch(use_duck_shape=False),  # type: ignore[attr-defined]
    ):
        yield
