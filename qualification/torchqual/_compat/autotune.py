"""Inductor's autotuner. A "kernel" is a CachingAutotuner; a "launcher" is one of its configs, compiled and loaded."""

import atexit
import copy
import os
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torchqual._compat.probe import Feature, available

Call = Callable[..., Any]
StoredResult = Mapping[str, int | str]
"""A tuning result as torch keeps it: block sizes, warps and stages by name, beside hashes."""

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


def read_record(record: Any) -> StoredResult | None:
    """The stored result, if it is readable and was chosen among the same candidates."""
    try:
        stored = record._read()
    except (OSError, ValueError, AssertionError):
        return None
    return stored if stored and stored.get("configs_hash") == record.configs_hash else None


def launcher_for(kernel: Any, stored: StoredResult) -> Any:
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


def _fields(config: Any) -> dict[str, int]:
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
    if not available(Feature.BUILD_SPEEDUPS):
        return nullcontext()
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
    from torch._inductor.runtime import triton_helpers
    from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path

    _set_triton_ptxas_path()
    os.environ.update(folders)
    # From torch 2.14 a worker sets up no GPU driver, which importing a kernel would otherwise do.
    with getattr(triton_helpers, "skip_gpu_driver_setup", nullcontext)():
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
    if not available(Feature.BUILD_SPEEDUPS):
        yield
        return
    from torch._inductor.async_compile import shutdown_compile_workers
    from torch._inductor.compile_worker.subproc_pool import SubprocPool

    start = SubprocPool.__init__

    def start_nicely(pool: Any, *args: Any, **kwargs: Any) -> None:
        start(pool, *args, **kwargs)
        os.setpriority(os.PRIO_PROCESS, pool.process.pid, min(19, os.getpriority(os.PRIO_PROCESS, 0) + niceness))

    atexit.unregister(shutdown_compile_workers)
    with patch.object(SubprocPool, "__init__", start_nicely):
        yield


def around_package_tuning(context: Callable[[], Any]) -> Any:
    """torch tunes a package's kernels in one block of generated code, which launches each on made-up arguments."""
    if not available(Feature.BUILD_SPEEDUPS):
        return nullcontext()
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen

    def inside(tune: Call, wrapper: Any) -> None:
        with context():
            tune(wrapper)

    return _around(PythonWrapperCodegen, "generate_and_run_autotune_block", inside)
