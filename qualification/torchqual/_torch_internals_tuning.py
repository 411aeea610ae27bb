"""The private torch names behind the autotune repair and the video recipes. Holds for torch 2.11 to 2.13.

Imports are inside the functions, because importing dynamo takes seconds.
"""

import atexit
import contextvars
import copy
import inspect
import os
import sys
import threading
import types
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

Call = Callable[..., Any]

KNOWN_VERSIONS = ((2, 11), (2, 12), (2, 13))

# Autotuning. A "kernel" is a CachingAutotuner; a "launcher" is one of its configs, compiled and loaded.

CHOOSE, DESCEND = "autotune_to_one_config", "_coordinate_descent_tuning"
"""The two methods of a kernel that time it."""


def autotuner_class() -> Any:
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    return CachingAutotuner


def tuning_record(kernel: Any) -> Any:
    """Where this kernel's result is kept in the cache folder now in use, or None with caches off."""
    from torch._inductor.codecache import get_path
    from torch._inductor.runtime.autotune_cache import AutotuneCache
    from torch._inductor.runtime.triton_heuristics import hash_configs

    if kernel.filename is None or kernel.inductor_meta.get("force_disable_caches"):
        return None
    source = Path(kernel.filename)
    # A restored kernel remembers the absolute path that it had on the machine that compiled it.
    if source.parent.name == source.stem[1:3]:
        source = Path(get_path(source.stem, "py")[2])
    # The hook was made for the fresh kernel's candidates, and is pickled with the kernel. There is none where the
    # second candidate appeared only after compiling.
    candidates = getattr(getattr(kernel.save_cache_hook, "__self__", None), "configs_hash", None)
    candidates = candidates or hash_configs([launcher.config for launcher in kernel.launchers])
    return AutotuneCache.create(kernel.inductor_meta, str(source), candidates)


def read_record(record: Any) -> dict[str, Any] | None:
    """The stored result, if it is readable and was chosen among the same candidates."""
    try:
        stored = record._read()
    except (OSError, ValueError, AssertionError):
        return None
    return stored if stored and stored.get("configs_hash") == record.configs_hash else None


def launcher_for(kernel: Any, stored: dict[str, Any]) -> Any:
    """The launcher for a stored result, compiled if need be. None if the result does not describe this kernel."""
    for launcher in kernel.launchers:
        if all(name in stored and stored[name] == value for name, value in _fields(launcher.config).items()):
            return launcher
    config = copy.deepcopy(kernel.launchers[0].config)
    # Only Inductor's own kernels are searched beyond their candidates.
    if kernel.custom_kernel or not _fields(config).keys() <= stored.keys():
        return None
    config.kwargs = {name: stored[name] for name in config.kwargs}
    config.num_warps, config.num_stages = stored["num_warps"], stored["num_stages"]
    if kernel.fn.fn is None:  # dropped when the kernel was pickled
        kernel.fn = kernel._reload_kernel().fn
    with kernel.lock:
        return kernel._precompile_config(config).make_launcher()


def _fields(config: Any) -> dict[str, Any]:
    return {**config.kwargs, "num_warps": config.num_warps, "num_stages": config.num_stages}


def before_each_trial(kernel: Any, prepare: Callable[[Any, Any], None]) -> Any:
    """A context in which the kernel's descent calls `prepare(candidate, best)` before it compiles a candidate."""
    trial = kernel.coordesc_tuner.compare_config

    def prepared(time: Call, candidate: Any, best: Any, *args: Any, **kwargs: Any) -> Any:
        prepare(candidate, best)
        return trial(time, candidate, best, *args, **kwargs)

    return patch.object(kernel.coordesc_tuner, "compare_config", prepared)


def upcoming_trials(kernel: Any, best: Any, *, all_directions: bool) -> list[Any]:
    """The configs that the descent will try from `best` if none is faster, by a dry run of torch's own search."""
    tuner, configs = copy.copy(kernel.coordesc_tuner), []

    def no_faster(time: Call, candidate: Any, *_: Any, **__: Any) -> tuple[bool, float]:
        configs.append(candidate)
        return False, 1.0

    tuner.compare_config = no_faster
    tuner.inductor_meta = {**tuner.inductor_meta, "coordinate_descent_check_all_directions": all_directions}
    tuner.autotune(None, best, 1.0)
    return configs


def before_each_compile(kernel: Any, prepare: Callable[[Any], None]) -> Any:
    """A context in which the kernel calls `prepare(config)` before it compiles one."""
    compile_config = kernel._precompile_config

    def prepared(config: Any) -> Any:
        prepare(config)
        return compile_config(config)

    return patch.object(kernel, "_precompile_config", prepared)


def upcoming_shrinks(kernel: Any, shrink: Call) -> list[Any]:
    """The configs that `shrink` will add for those compiled so far, by a dry run on a copy of the kernel."""
    twin, known = object.__new__(type(kernel)), len(kernel.compile_results)
    vars(twin).update(
        vars(kernel),
        compile_results=list(kernel.compile_results),
        _precompile_config=lambda config: types.SimpleNamespace(config=config, kernel=None),
        _make_launchers=lambda: None,
    )
    shrink(twin)
    return [result.config for result in twin.compile_results[known:]]


def around_shrinking(around: Call) -> Any:
    return _around(autotuner_class(), "_dynamic_scale_rblock", around)


def around_launches(around: Call) -> Any:
    return _around(autotuner_class(), "run", around)


def _around(kind: type, name: str, around: Call) -> Any:
    """A context in which this thread's calls of a method go to `around(method, self, ...)`."""
    method, thread = getattr(kind, name), threading.get_ident()

    def diverted(*args: Any, **kwargs: Any) -> Any:
        return around(method, *args, **kwargs) if threading.get_ident() == thread else method(*args, **kwargs)

    return patch.object(kind, name, diverted)


def config_key(config: Any) -> tuple[Any, ...]:
    return tuple(sorted(_fields(config).items()))


def compile_in_worker(kernel: Any, config: Any) -> Future[None] | None:
    """Have one of Inductor's workers put this config into Triton's cache. None where there are no workers."""
    from torch._inductor.async_compile import AsyncCompile

    if not (kernel.filename and os.path.isfile(kernel.filename) and AsyncCompile.use_process_pool()):
        return None
    folders = {name: os.environ[name] for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR") if name in os.environ}
    return AsyncCompile.process_pool().submit(_compile, kernel.filename, kernel.fn.__name__, config, folders)


def _compile(file: str, name: str, config: Any, folders: dict[str, str]) -> None:
    from torch._inductor.codecache import PyCodeCache
    from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path

    _set_triton_ptxas_path()
    os.environ.update(folders)
    getattr(PyCodeCache.load_by_key_path(Path(file).stem, file), name)._precompile_config(config)


def use_workers_assembler() -> str | None:
    """Select the ptxas that Inductor's compile workers select. Returns its path, or None for Triton's own."""
    from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path

    _set_triton_ptxas_path()
    # Triton remembers the first version that it saw, and puts that in its cache keys.
    version = getattr(sys.modules.get("triton.backends.nvidia.compiler"), "get_ptxas_version", None)
    if version is not None and hasattr(version, "cache_clear"):
        version.cache_clear()
    return os.environ.get("TRITON_PTXAS_PATH")


@contextmanager
def disposable_workers(niceness: int) -> Iterator[None]:
    """Compile workers that yield to the threads that feed them, and that the process does not wait for as it ends."""
    from torch._inductor.async_compile import shutdown_compile_workers
    from torch._inductor.compile_worker.subproc_pool import SubprocPool

    start = SubprocPool.__init__

    def start_nicely(pool: Any, *args: Any, **kwargs: Any) -> None:
        start(pool, *args, **kwargs)
        os.setpriority(os.PRIO_PROCESS, pool.process.pid, min(19, os.getpriority(os.PRIO_PROCESS, 0) + niceness))

    atexit.unregister(shutdown_compile_workers)
    with patch.object(SubprocPool, "__init__", start_nicely):
        yield


# AOTInductor


def around_package_tuning(context: Callable[[], Any]) -> Any:
    """torch tunes a package's kernels in one block of generated code, which launches each on made-up arguments."""
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen

    def inside(tune: Call, wrapper: Any) -> None:
        with context():
            tune(wrapper)

    return _around(PythonWrapperCodegen, "generate_and_run_autotune_block", inside)


@contextmanager
def compiler_probed_meanwhile() -> Iterator[None]:
    """torch tries each vector extension on the C++ compiler, in processes of their own, and only when it needs one."""
    from torch._inductor import cpu_vec_isa

    with ThreadPoolExecutor(1) as thread:
        probe = thread.submit(contextvars.copy_context().run, cpu_vec_isa.valid_vec_isa_list)
        with patch.object(cpu_vec_isa, "valid_vec_isa_list", probe.result):
            yield


def compile_without_constants(program: Any, path: Path, options: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Write a package that holds no constants, and return by name those that it must be given."""
    from torch._inductor.package import package_aoti

    outside = {
        "aot_inductor.package": True,
        "aot_inductor.package_constants_in_so": False,
        "aot_inductor.package_constants_on_disk_format": "pickle_weights",
    }
    # torch writes into the metadata, which must not be the global one.
    settings = {"aot_inductor.metadata": {}} | copy.deepcopy(options) | outside
    files: Any = torch._inductor.aot_compile(
        program.module(check_guards=False), *program.example_inputs, options=settings
    )
    package_aoti(str(path), [file for file in files if isinstance(file, str)])
    (weights,) = (file for file in files if not isinstance(file, str))
    constants = {}
    for name, (tensor, compiled_for) in weights.items():
        # The value may be a clone, made before tracing wrote to the buffer; the code assumes the original's strides.
        if tensor.layout == torch.strided and compiled_for.stride not in (None, tensor.stride()):
            tensor = tensor.new_empty_strided(tensor.shape, compiled_for.stride).copy_(tensor)
        constants[name] = tensor.detach()
    return constants


def forget_traced_graphs() -> None:
    """torch keeps the nodes of the last trace in a global table, and through them every weight of the model."""
    from torch.fx.experimental import proxy_tensor

    getattr(proxy_tensor, "_FAKE_TENSOR_ID_TO_PROXY_MAP_FOR_EXPORT", {}).clear()


# Dynamo


def uncompiled(target: Any) -> Any:
    """The module, method or function underneath any number of torch.compile calls."""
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
    for axis in axes:
        torch._dynamo.maybe_mark_dynamic(tensor, axis)


def graphs_compiled() -> int:
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"]


def never_falling_back() -> Any:
    """A context with room for many graphs a function, in which dynamo raises where it would go on eagerly."""
    from torch._dynamo import config

    limit = max(config.recompile_limit, config.accumulated_recompile_limit)
    return config.patch(recompile_limit=limit, fail_on_recompile_limit_hit=True, suppress_errors=False)
