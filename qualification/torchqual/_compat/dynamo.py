"""Dynamo: what is compiled, its guards and its limits."""

import inspect
import logging
import sys
import types
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from torchqual._compat.logs import listen
from torchqual._compat.probe import Feature, require

Call = Callable[..., Any]


EAGER_USERS_OF_DYNAMO = ("/torch/_higher_order_ops/", "/torch/nn/attention/")


def compiler_imported() -> bool:
    """If not, nothing in this process can have been compiled."""
    return "torch._dynamo" in sys.modules or "torch._inductor" in sys.modules


def is_compiled_function(function: Any) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable") and not getattr(function, "_torchdynamo_disable", False)


def compiled_entry(module: Any) -> str | None:
    """The attribute through which a torch.compile'd module is entered, or None for any other object."""
    if not compiler_imported():
        return None
    require(Feature.DYNAMO)
    if isinstance(module, torch._dynamo.OptimizedModule):
        return "forward"
    return "_compiled_call_impl" if getattr(module, "_compiled_call_impl", None) else None


def original_name(name: str) -> str:
    """A weight's name without what torch.compile and checkpoint wrappers add."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


@contextmanager
def watch_dynamo_graphs(around: Callable[[Call], Call], on_compile: Callable[[], None]) -> Iterator[None]:
    """Wrap each graph that dynamo hands to a back end, whichever that is."""
    require(Feature.COMPILED_CODE)
    from torch._dynamo.output_graph import OutputGraph

    backend = OutputGraph.call_user_compiler

    def call_user_compiler(*args: Any, **kwargs: Any) -> Call:
        function: Any = backend(*args, **kwargs)
        # torch.cond, flex attention and their like go through dynamo in eager too.
        if any(folder in args[0].co_fields["co_filename"] for folder in EAGER_USERS_OF_DYNAMO):
            return function
        on_compile()
        # Dynamo compiles a lazy graph module through its `forward`, which it recognises by identity.
        if hasattr(module := getattr(function, "__self__", function), "force_recompile"):
            module.force_recompile(module)
            function = module if function is module else module.forward
        return around(function)

    with patch.object(OutputGraph, "call_user_compiler", call_user_compiler):
        yield


def graph_breaks() -> Counter[str]:
    """Graph breaks so far in this process, by reason."""
    require(Feature.FALLBACKS)
    from torch._dynamo.utils import counters

    reasons: Counter[str] = Counter()
    for text, count in counters["graph_break"].items():
        reasons[text.strip().split("\n")[0]] += count
    return reasons


@contextmanager
def watch_fallbacks(heard: Callable[[str], None]) -> Iterator[None]:
    """Report each frame that dynamo gives up on and leaves to eager, with the reason."""
    require(Feature.FALLBACKS)

    def limit(message: str) -> None:
        heard("; ".join(line.strip() for line in message.splitlines()[:2]))

    def suppressed(message: str) -> None:
        heard(f"compiling raised and suppress_errors hid it: {message.splitlines()[0].strip()}")

    frames = "torch._dynamo.convert_frame"
    with (
        listen(frames, logging.WARNING, "hit config.", limit),
        listen(frames, logging.WARNING, "WON'T CONVERT", suppressed),
    ):
        yield


def reset_compiler() -> None:
    require(Feature.DYNAMO)
    torch._dynamo.reset()


def recompile_limit(limit: int) -> Any:
    require(Feature.DYNAMO)
    return torch._dynamo.config.patch(recompile_limit=limit)


def is_compiled(module: nn.Module) -> bool:
    """By `torch.compile(module)`, by `module.compile()`, or by compiling its forward."""
    require(Feature.DYNAMO)
    from torch._dynamo import OptimizedModule

    forward = module.forward
    return (
        isinstance(module, OptimizedModule)
        or module._compiled_call_impl is not None
        or (hasattr(forward, "_torchdynamo_orig_callable") and not getattr(forward, "_torchdynamo_disable", False))
    )


def default_recompile_limit() -> int:
    require(Feature.DYNAMO)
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
    require(Feature.REGIONS)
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


def uncompiled(target: Any) -> Any:
    """The module, method or function underneath any number of torch.compile calls."""
    require(Feature.DYNAMO)
    from torch._dynamo import OptimizedModule

    if isinstance(target, OptimizedModule):
        return uncompiled(target._orig_mod)
    if inspect.ismethod(target):
        function = uncompiled(target.__func__)
        return target if function is target.__func__ else types.MethodType(function, target.__self__)
    # functools.wraps copies these attributes to wrappers that are not compiled; the id tells them apart.
    own = getattr(target, "_torchdynamo_wrapper_id", id(target)) == id(target)
    if own and hasattr(target, "_torchdynamo_orig_callable") and not getattr(target, "_torchdynamo_disable", False):
        return uncompiled(target._torchdynamo_orig_callable)
    return target


def prefer_dynamic(tensor: torch.Tensor, axes: tuple[int, ...]) -> None:
    """Give each axis a symbol of its own, even where two have the same size."""
    require(Feature.DYNAMO)
    for axis in axes:
        torch._dynamo.maybe_mark_dynamic(tensor, axis)


def graphs_compiled() -> int:
    require(Feature.FALLBACKS)
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"]


def never_falling_back() -> Any:
    """A context with room for many graphs a function, in which dynamo raises where it would go on eagerly."""
    require(Feature.DYNAMO)
    from torch._dynamo import config

    limit = max(config.recompile_limit, config.accumulated_recompile_limit)
    return config.patch(recompile_limit=limit, fail_on_recompile_limit_hit=True, suppress_errors=False)
