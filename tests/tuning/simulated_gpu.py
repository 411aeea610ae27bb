"""Kernels for torch's real autotuner, with loading and timing simulated."""

import dataclasses
import math
import pickle
from types import SimpleNamespace

from torch._inductor.codecache import PyCodeCache, StaticAutotunerFuture
from torch._inductor.runtime import triton_compat
from torch._inductor.runtime.hints import DeviceProperties, HeuristicType
from torch._inductor.runtime.triton_heuristics import CachingAutotuner, StaticTritonCompileResult, cached_autotune
from torch._inductor.triton_bundler import TritonBundler

H100 = DeviceProperties("cuda", 0, 132, 90, 9, 65536, 2048, 1024, 32)


@dataclasses.dataclass(eq=False)
class PlainConfig:
    kwargs: dict
    num_warps: int = 4
    num_stages: int = 1


Config = triton_compat.Config if triton_compat.HAS_TRITON else PlainConfig


class Source:
    """What the autotuner reads of a Triton function."""

    __name__, src, used_global_vals, __globals__ = "kernel", "", None, None

    def __init__(self):
        self.fn = lambda XBLOCK: None

    def repr(self, _):
        return "kernel"


def launcher_of(config):
    def launcher(*args, stream):
        return {**config.kwargs, "num_warps": config.num_warps}

    vars(launcher).update(config=config, n_regs=64, n_spills=0, shared=0, cache_hash="0", store_cubin=False)
    return launcher


class Binary(StaticTritonCompileResult):
    def __init__(self, config):
        self.config, self.kernel = config, SimpleNamespace(hash="00", n_regs=64)

    def make_launcher(self):
        return launcher_of(self.config)


class Timed(CachingAutotuner):
    """`fastest` is the block size that wins. Changing it between starts stands for timing noise."""

    fastest, timings = 512, 0

    def get_device_interface(self):
        return SimpleNamespace(exchange_device=lambda index: index, maybe_exchange_device=lambda index: index)

    def bench(self, launcher, *args, **kwargs):
        self.timings += 1
        block = launcher.config.kwargs.get("R0_BLOCK", launcher.config.kwargs["XBLOCK"])
        return 1 + abs(math.log2(block / self.fastest)) + abs(launcher.config.num_warps - 4)


class Simulated(Timed):
    def _precompile_config(self, config):
        assert self.fn.fn is not None, "a pickled kernel must be reloaded before it compiles"
        if config.kwargs["XBLOCK"] > 2**20:
            raise RuntimeError("out of resources")
        return Binary(config)


def fresh(blocks=(128, 256), *, descent=True, reduction=False, kind=Simulated, source=None, triton_meta=(), **meta):
    """A kernel as its generated module defines it."""
    configs = [{"XBLOCK": 1, "R0_BLOCK": block} if reduction else {"XBLOCK": block} for block in blocks]
    return cached_autotune(
        {"x": 2**20, "r0_": 4096} if reduction else {"x": 2**20},
        [Config(each, num_warps=4, num_stages=1) for each in configs],
        triton_meta={"device": H100, "signature": {}, **dict(triton_meta)},
        heuristic_type=HeuristicType.REDUCTION if reduction else HeuristicType.POINTWISE,
        filename=PyCodeCache.write("# a kernel")[1],
        inductor_meta={"coordinate_descent_tuning": descent, **meta},
        caching_autotuner_cls=kind,
    )(source or Source())


def compile_graph(**kernel):
    """The kernel, and what the graph cache stores of it: that happens before it is tuned."""
    made = fresh(**kernel)
    TritonBundler.begin_compile()
    try:
        made.precompile(static_triton_bundle_key="key")
        return made, pickle.dumps(TritonBundler.collect_static_autotuners()[0][0].kernel)
    finally:
        TritonBundler.end_compile()


def restore(stored, reload=fresh):
    """The kernel as a graph-cache hit gives it."""
    future = StaticAutotunerFuture(pickle.loads(stored))
    future.static_autotuner.restore_after_unpickle(None)
    future.reload_kernel_from_src = reload
    return future.result()


def launch(kernel, fastest=512):
    kernel.fastest = fastest
    return kernel.run(stream=0), kernel.timings
