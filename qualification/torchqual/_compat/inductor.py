"""Inductor's settings, counters and timers."""

import functools
import importlib
import itertools
import logging
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from torchqual._compat.caches import overrides
from torchqual._compat.logs import listen
from torchqual._compat.probe import Feature, available, require
from torchqual._compat.tensors import pytree

Call = Callable[..., Any]
COMPILER_MODULES = (
    "torch._dynamo",
    "torch._inductor.compile_fx",
    "torch._inductor.runtime.triton_heuristics",
    "torch.export.passes",
)


def import_compiler() -> None:
    """What a first compile, or a first hit in its caches, would import."""
    for name in COMPILER_MODULES:
        with suppress(ImportError):
            importlib.import_module(name)


@contextmanager
def precompiled_headers_in(folder: Path) -> Iterator[None]:
    """torch keeps them outside every cache folder, where an earlier run's would shorten a cold start."""
    if not available(Feature.HEADERS):
        yield
        return
    from torch._inductor import codecache

    with patch.multiple(codecache, _HEADER_DIR=str(folder), _HEADER_LOCK_DIR=str(folder / "locks")):
        yield


def inductor_settings(changes: dict[str, Any]) -> Any:
    """A context in which Inductor's configuration has these changes."""
    require(Feature.COMPILER_SETTINGS)
    from torch._inductor import config

    return config.patch(changes)


@contextmanager
def drawing_as_eager() -> Iterator[None]:
    """With eager's operators, and in eager's order, which torch 2.11 does not keep by itself."""
    require(Feature.COMPILER_SETTINGS)
    from torch._inductor import comms
    from torch._inductor.fx_passes import post_grad

    with ExitStack() as stack:
        stack.enter_context(inductor_settings({"fallback_random": True}))
        if not hasattr(post_grad, "_chain_random_ops_for_ordering"):
            stack.enter_context(inductor_settings({"reorder_for_locality": False}))
            chaining = functools.partial(_chain_draws, comms.decide_global_ordering_of_comms)
            stack.enter_context(patch.object(comms, "decide_global_ordering_of_comms", chaining))
        yield


def _chain_draws(chain_collectives: Call, nodes: list[Any], *args: Any) -> Any:
    """Each draw is made to wait for the one before it, as the scheduler's collectives are."""
    from torch._inductor.dependencies import WeakDep

    def draws(node: Any) -> bool:
        return torch.Tag.nondeterministic_seeded in getattr(getattr(node.node, "op_overload", None), "tags", ())

    for earlier, later in itertools.pairwise(filter(draws, nodes)):
        for name in earlier.get_buffer_names():
            later.add_fake_dep(WeakDep(name, mutating_buf=next(iter(later.get_buffer_names())), is_fake=True))
    return chain_collectives(nodes, *args)


@contextmanager
def eager_bernoulli() -> Iterator[None]:
    """Even with `fallback_random`, Inductor fuses it as a comparison, and so never stores the probabilities."""
    require(Feature.COMPILER_SETTINGS)
    from torch._inductor import graph
    from torch._inductor.decomposition import decompositions

    config: Any = torch.compiler.config
    table, operator = decompositions, torch.ops.aten.bernoulli.default
    with config.patch(cache_key_tag=f"{config.cache_key_tag} eager bernoulli"), ExitStack() as stack:
        if fused := table.pop(operator, None):
            stack.callback(table.update, {operator: fused})
        # Or, wherever `CI` is set, a check meant for torch's own tests refuses an operator that could be decomposed.
        stack.enter_context(patch.object(graph, "make_fallback", functools.partial(graph.make_fallback, warn=False)))
        yield


def inductor_fingerprint(options: dict[str, Any] | None = None) -> str:
    """The torch build, its patches, and each Inductor setting that can change generated code, with `options` on top."""
    require(Feature.CACHE_KEYS)
    require(Feature.COMPILER_SETTINGS)
    from torch._inductor import config
    from torch._inductor.codecache import torch_key

    settings = config.save_config_portable()
    settings.pop("aot_inductor.metadata", None)  # every package build writes to it
    # Custom passes are not portable, and one without a `uuid` could have changed unseen.
    names = vars(config)["_config"]
    settings |= {name: value for name in names if callable(value := getattr(config, name))}
    passes = [each for name in names if name.endswith("_pass") for each in pytree.tree_leaves(getattr(config, name))]

    def identity(value: Any) -> Any:
        return ((hasattr(value, "uuid") and value.uuid()) or uuid.uuid4()) if callable(value) else value

    chosen = pytree.tree_map(identity, [sorted((settings | dict(options or {})).items()), passes])
    return repr((torch_key().hex(), torch.compiler.config.cache_key_tag, overrides().keyed, chosen))


def changed_settings() -> dict[str, dict[str, Any]]:
    """By module, the compiler's settings that differ from their defaults."""
    if "torch._inductor.config" in sys.modules:
        require(Feature.COMPILER_SETTINGS)
    names = ("torch._dynamo.config", "torch._functorch.config", "torch._inductor.config")
    return {name: sys.modules[name]._get_dict(skip_default=True) for name in names if name in sys.modules}


def change_settings(changed: dict[str, dict[str, Any]]) -> None:
    for module, settings in changed.items():
        for name, value in settings.items():
            setattr(importlib.import_module(module), name, value)


def cuda_graphs_by_default() -> bool:
    require(Feature.COMPILER_SETTINGS)
    from torch._inductor import config

    return bool(config.triton.cudagraphs)


def options_of_mode(mode: str | None) -> dict[str, Any]:
    require(Feature.COMPILER_SETTINGS)
    from torch._inductor import list_mode_options

    return dict(list_mode_options(mode or "default"))


@functools.cache
def rewrite_cpp_kernels(rewrite: Callable[[str], str]) -> None:
    """From now on, pass the C++ of torch.compile through `rewrite`. Libraries are cached by the text that it gives."""
    if not available(Feature.CPU_KERNELS):
        return
    from torch._inductor.codecache import CppCodeCache

    load = vars(CppCodeCache)["load_async"].__func__

    @functools.wraps(load)
    def load_rewritten(cache: type, main_code: str, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("optimized_code"):
            kwargs["optimized_code"] = rewrite(kwargs["optimized_code"])
        return load(cache, rewrite(main_code), *args, **kwargs)

    CppCodeCache.load_async = classmethod(load_rewritten)  # type: ignore[assignment]


def cache_folder() -> Path:
    require(Feature.COMPILER_SETTINGS)
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return Path(cache_dir())


@contextmanager
def watch_inductor_graphs(around: Callable[[Call], Call]) -> Iterator[None]:
    """Wrap each entry into code that Inductor generated, also from its caches."""
    require(Feature.COMPILED_CODE)
    from torch._inductor.output_code import CompiledFxGraph

    with patch.object(CompiledFxGraph, "__call__", around(CompiledFxGraph.__call__)):
        yield


def cache_counters() -> dict[str, int]:
    """Only these counters are sound in a warm process: a cache hit replays the others from the cold one."""
    require(Feature.CACHE_COUNTERS)
    from torch._dynamo.utils import counters

    caches = {"graph": ("inductor", "fxgraph_cache"), "autograd": ("aot_autograd", "autograd_cache")}
    return {
        f"{name}_{event}": counters[group][f"{prefix}_{event}"]
        for name, (group, prefix) in caches.items()
        for event in ("hit", "miss", "bypass")
    }


@contextmanager
def watch_cache_bypasses(heard: Callable[[str], None]) -> Iterator[None]:
    require(Feature.CACHE_COUNTERS)
    with (
        listen("torch._inductor.codecache", logging.INFO, "Bypassing", heard),
        listen("torch._functorch._aot_autograd.autograd_cache", logging.INFO, "Bypassing", heard),
    ):
        yield


def watch_dropped_candidates(heard: Callable[[str], None]) -> Any:
    """A context that reports each max-autotune candidate that torch gave up waiting for."""
    if not available(Feature.DROPPED_CANDIDATES):
        return nullcontext()
    return listen("torch._inductor.select_algorithm", logging.WARNING, "as failed due to timeout", heard)


@contextmanager
def watch_kernel_timing(around: Callable[[Call], Call]) -> Iterator[None]:
    """Wrap everything through which Inductor times a kernel. The calls nest."""
    require(Feature.KERNEL_TIMERS)
    from torch._inductor.runtime import benchmarking
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    timers = [(CachingAutotuner, "bench")] + [
        (kind, name)
        for kind in vars(benchmarking).values()
        if isinstance(kind, type) and issubclass(kind, benchmarking.Benchmarker)
        for name in ("benchmark", "benchmark_cpu", "benchmark_gpu")
        if name in vars(kind)
    ]
    with ExitStack() as stack:
        for kind, name in timers:
            stack.enter_context(patch.object(kind, name, around(getattr(kind, name))))
        yield


def bisect_compiler(is_right: Callable[[], bool]) -> tuple[str, str | None, str | None] | None:
    """torch's own bisector: the first backend that is wrong, its subsystem and a detail."""
    if not available(Feature.BISECTOR):
        return None
    from torch._inductor.compiler_bisector import CompilerBisector

    result = CompilerBisector.do_bisect(is_right)
    return (result.backend, result.subsystem, result.debug_info) if result else None
