"""Every private torch name that torchqual touches. Holds for torch 2.11 to 2.13 unless a function says otherwise.

Imports are inside the functions, because importing dynamo takes seconds.
"""

import importlib
import logging
import sys
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.utils._pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode", "pytree"]

Call = Callable[..., Any]
EAGER_USERS_OF_DYNAMO = ("/torch/_higher_order_ops/", "/torch/nn/attention/")

# Settings and caches


def inductor_settings(changes: dict[str, Any]) -> Any:
    """A context in which Inductor's configuration has these changes."""
    from torch._inductor import config

    return config.patch(changes)


def inductor_fingerprint(options: dict[str, Any] | None = None) -> str:
    """The torch build, and every Inductor setting that can change generated code, with `options` on top."""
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

    return repr((torch_key().hex(), pytree.tree_map(identity, [sorted((settings | (options or {})).items()), passes])))


def changed_settings() -> dict[str, dict[str, Any]]:
    """By module, the compiler's settings that differ from their defaults."""
    names = ("torch._dynamo.config", "torch._functorch.config", "torch._inductor.config")
    return {name: sys.modules[name]._get_dict(skip_default=True) for name in names if name in sys.modules}


def change_settings(changed: dict[str, dict[str, Any]]) -> None:
    for module, settings in changed.items():
        for name, value in settings.items():
            setattr(importlib.import_module(module), name, value)


def cuda_graphs_by_default() -> bool:
    from torch._inductor import config

    return bool(config.triton.cudagraphs)


def cache_folder() -> Path:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return Path(cache_dir())


def version_of(tensor: torch.Tensor) -> int:
    """Counts in-place writes. Inference tensors keep no count."""
    return -1 if tensor.is_inference() else tensor._version


def writes_in_place(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def decomposition(operator: Any) -> Call | None:
    """The operator in terms of simpler ones."""
    from torch._decomp import decomposition_table

    return decomposition_table.get(operator)


# AOTInductor


def compile_package(program: Any, path: Path, options: dict[str, Any]) -> None:
    torch._inductor.aoti_compile_and_package(program, package_path=str(path), inductor_configs=dict(options))


def load_package(path: Path, device_index: int = -1) -> Any:
    # torch 2.11's loader uses this module without importing it.
    import torch._inductor.codecache

    return torch._inductor.aoti_load_package(str(path), device_index=device_index)


def load_package_directly(path: Path, device_index: int = -1) -> Any:
    """`load_package` first runs the C++ compiler for half a minute, only to warn about another kind of CPU."""
    from torch.export.pt2_archive._package import AOTICompiledModel

    return AOTICompiledModel(torch._C._aoti.AOTIModelPackageLoader(str(path), "model", False, 1, device_index))


def x86_extensions() -> list[str]:
    from torch._inductor.cpu_vec_isa import x86_isa_checker

    return x86_isa_checker()


def result_layout(loaded: Any) -> Any:
    return pytree.treespec_loads(loaded.loader.get_call_spec()[1])


def run_package(loaded: Any, tensors: list[torch.Tensor], layout: Any) -> Any:
    """Like calling `loaded`, without parsing its call specification each time."""
    return pytree.tree_unflatten(loaded.loader.boxed_run(list(tensors)), layout)


def storage_key(tensor: torch.Tensor) -> int:
    """Equal for a tensor and its views, also for the fake tensors of a traced graph."""
    return tensor.untyped_storage()._cdata


def nodes_of(graph: torch.fx.GraphModule) -> list[torch.fx.Node]:
    """Those of its subgraphs too."""
    return [node for each in graph.modules() if isinstance(each, torch.fx.GraphModule) for node in each.graph.nodes]


def written_storages(program: Any) -> set[int]:
    """The `storage_key` of everything that an exported program changes in place."""
    written = set()
    for node in nodes_of(program.graph_module):
        for index, parameter in enumerate(getattr(getattr(node.target, "_schema", None), "arguments", ())):
            if parameter.alias_info and parameter.alias_info.is_write:
                given = node.args[index] if index < len(node.args) else node.kwargs.get(parameter.name)
                values = [source.meta.get("val") for source in pytree.tree_leaves(given) if source is not None]
                written |= {storage_key(value) for value in values if isinstance(value, torch.Tensor)}
    return written


def is_pytree_node(kind: type) -> bool:
    return kind in pytree.SUPPORTED_NODES


# Watching calls


def compiler_imported() -> bool:
    """If not, nothing in this process can have been compiled."""
    return "torch._dynamo" in sys.modules or "torch._inductor" in sys.modules


def is_compiled_function(function: Any) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable") and not getattr(function, "_torchdynamo_disable", False)


def compiled_entry(module: Any) -> str | None:
    """The attribute through which a torch.compile'd module is entered, or None for any other object."""
    if not compiler_imported():
        return None
    if isinstance(module, torch._dynamo.OptimizedModule):
        return "forward"
    return "_compiled_call_impl" if getattr(module, "_compiled_call_impl", None) else None


def original_name(name: str) -> str:
    """A weight's name without what torch.compile and checkpoint wrappers add."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


@contextmanager
def watch_compiled_code(around: Callable[[str, Call], Call], on_compile: Callable[[], None]) -> Iterator[None]:
    """Wrap each entry into compiled code as `around(kind, entry)`: kind is dynamo, inductor or package."""
    from torch._dynamo.output_graph import OutputGraph
    from torch._inductor.output_code import CompiledFxGraph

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
        return around("dynamo", function)

    with ExitStack() as stack:
        stack.enter_context(patch.object(OutputGraph, "call_user_compiler", call_user_compiler))
        stack.enter_context(patch.object(CompiledFxGraph, "__call__", around("inductor", CompiledFxGraph.__call__)))
        for runner in vars(torch._C._aoti).values():
            for name in ("run", "boxed_run"):
                if isinstance(runner, type) and name in vars(runner):
                    stack.enter_context(patch.object(runner, name, around("package", getattr(runner, name))))
        yield


def graph_breaks() -> Counter[str]:
    """Graph breaks so far in this process, by reason."""
    from torch._dynamo.utils import counters

    reasons: Counter[str] = Counter()
    for text, count in counters["graph_break"].items():
        reasons[text.strip().split("\n")[0]] += count
    return reasons


def cache_counters() -> dict[str, int]:
    """Only these counters are sound in a warm process: a cache hit replays the others from the cold one."""
    from torch._dynamo.utils import counters

    caches = {"graph": ("inductor", "fxgraph_cache"), "autograd": ("aot_autograd", "autograd_cache")}
    return {
        f"{name}_{event}": counters[group][f"{prefix}_{event}"]
        for name, (group, prefix) in caches.items()
        for event in ("hit", "miss", "bypass")
    }


@contextmanager
def _listen(logger_name: str, level: int, marker: str, heard: Callable[[str], None]) -> Iterator[None]:
    logger = logging.getLogger(logger_name)
    own, shown = logger.level, logger.getEffectiveLevel()

    def listen(record: logging.LogRecord) -> bool:
        if marker in str(record.msg):
            heard(record.getMessage())
        return record.levelno >= shown

    logger.setLevel(min(level, shown))
    logger.addFilter(listen)
    try:
        yield
    finally:
        logger.removeFilter(listen)
        logger.setLevel(own)


@contextmanager
def watch_fallbacks(heard: Callable[[str], None]) -> Iterator[None]:
    """Report each frame that dynamo gives up on and leaves to eager, with the reason."""

    def limit(message: str) -> None:
        heard("; ".join(line.strip() for line in message.splitlines()[:2]))

    def suppressed(message: str) -> None:
        heard(f"compiling raised and suppress_errors hid it: {message.splitlines()[0].strip()}")

    frames = "torch._dynamo.convert_frame"
    with (
        _listen(frames, logging.WARNING, "hit config.", limit),
        _listen(frames, logging.WARNING, "WON'T CONVERT", suppressed),
        _listen("torchqual.regions", logging.INFO, "runs eagerly", heard),
    ):
        yield


@contextmanager
def watch_cache_bypasses(heard: Callable[[str], None]) -> Iterator[None]:
    with (
        _listen("torch._inductor.codecache", logging.INFO, "Bypassing", heard),
        _listen("torch._functorch._aot_autograd.autograd_cache", logging.INFO, "Bypassing", heard),
    ):
        yield


def watch_dropped_candidates(heard: Callable[[str], None]) -> Any:
    """A context that reports each max-autotune candidate that torch gave up waiting for."""
    return _listen("torch._inductor.select_algorithm", logging.WARNING, "as failed due to timeout", heard)


@contextmanager
def watch_kernel_timing(around: Callable[[Call], Call]) -> Iterator[None]:
    """Wrap everything through which Inductor times a kernel. The calls nest."""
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


@contextmanager
def watch_package_builds(around: Callable[[Call], Call]) -> Iterator[None]:
    from torch._inductor.codecache import AotCodeCompiler

    with patch.object(AotCodeCompiler, "compile", staticmethod(around(AotCodeCompiler.compile))):
        yield


def allocations(profile: Any) -> list[int]:
    """Bytes allocated, or if negative freed, in order, during a profile with `profile_memory`."""
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]


def operator_spans(profile: Any) -> list[tuple[str, int, int]]:
    """Name, start and end of each event of a finished autograd profile, without its slow Python parsing."""
    return [(event.name(), event.start_ns(), event.end_ns()) for event in profile.kineto_results.events()]


def is_compiler_span(name: str) -> bool:
    """Whether a profiler event is the compiler at work, whose operators run on fake tensors."""
    return name.endswith("(dynamo_timed)")


# Diagnosis


def reset_compiler() -> None:
    torch._dynamo.reset()


def recompile_limit(limit: int) -> Any:
    return torch._dynamo.config.patch(recompile_limit=limit)


def bisect_compiler(is_right: Callable[[], bool]) -> tuple[str, str | None, str | None] | None:
    """torch's own bisector: the first backend that is wrong, its subsystem and a detail."""
    from torch._inductor.compiler_bisector import CompilerBisector

    result = CompilerBisector.do_bisect(is_right)
    return (result.backend, result.subsystem, result.debug_info) if result else None
