"""Tuning with the compile workers, against torch's real search. Real Triton compiles for an H100 need no GPU."""

import json
import os
import subprocess
import sys
from concurrent.futures import Future
from contextlib import suppress

import pytest
import simulated_gpu as gpu
import torch
from test_autotune import KERNEL, cache, needs_triton, pytestmark  # noqa: F401
from torch._inductor import cpu_vec_isa

from torchqual import reuse_autotuning
from torchqual._compat.autotune import autotuner_class, config_key
from torchqual.recipes.packages.package_build import building_packages
from torchqual.recipes.tuning import descents


class Logged(gpu.Simulated):
    def bench(self, launcher, *args, **kwargs):
        self.log.append((self.fastest, config_key(launcher.config)))
        return super().bench(launcher, *args, **kwargs)


def kernels(log, count):
    made = [gpu.fresh(kind=Logged, force_disable_caches=True) for _ in range(count)]
    for number, kernel in enumerate(made):
        kernel.log, kernel.fastest = log, 2 ** (number + 1)
    return made


@pytest.fixture
def slow_workers(monkeypatch):
    """They finish one candidate, the oldest, each time that somebody waits for them."""
    queue = []

    def wait(futures, timeout, *_):
        futures = list(futures)
        while timeout and futures and not any(each.done() for each in futures):
            queue.pop(0).set_result(None)
        return {each for each in futures if each.done()}, None

    monkeypatch.setattr(descents, "compile_in_worker", lambda *_: queue.append(Future()) or queue[-1])
    monkeypatch.setattr(descents, "wait", wait)


def timings_of(log, kernel):
    return [config for fastest, config in log if fastest == kernel.fastest]


@pytest.mark.parametrize("count", [3, descents.MOST_SET_ASIDE + 2])
def test_descents_side_by_side_time_the_same_candidates_once_and_choose_the_same(slow_workers, count):
    stock, ours = [], []
    expected = [kernel.run(stream=0) for kernel in kernels(stock, count)]
    reuse_autotuning()
    with descents.side_by_side():
        for kernel in (tuned := kernels(ours, count)):
            kernel.run(torch.ones(1), stream=0)
    assert ours != stock
    assert [timings_of(ours, kernel) for kernel in tuned] == [timings_of(stock, kernel) for kernel in tuned]
    assert [kernel.run(stream=0) for kernel in tuned] == expected
    assert len(ours) == len(stock)


def test_a_kernel_that_may_read_indices_is_not_set_aside(slow_workers):
    reuse_autotuning()
    (kernel,) = kernels([], 1)
    with descents.side_by_side():
        kernel.run(torch.ones(1), torch.zeros(1, dtype=torch.int64), stream=0)
        assert kernel.launchers[0].config.found_by_coordesc


def test_a_worker_that_never_answers_stops_no_descent(monkeypatch):
    monkeypatch.setattr(descents, "compile_in_worker", lambda *_: Future())
    monkeypatch.setattr(descents, "PATIENCE_S", 0.001)
    reuse_autotuning()
    with descents.side_by_side():
        for kernel in (tuned := kernels([], 2)):
            kernel.run(stream=0)
    assert [kernel.launchers[0].config.kwargs["XBLOCK"] for kernel in tuned] == [2, 4]


def test_the_workers_get_each_smaller_block_before_torch_compiles_it(monkeypatch):
    def candidates():
        kernel = gpu.fresh((512, 2048), reduction=True, force_disable_caches=True)
        kernel.precompile()
        return [launcher.config.kwargs["R0_BLOCK"] for launcher in kernel.launchers]

    stock, ahead = candidates(), []
    monkeypatch.setattr(descents, "compile_in_worker", lambda _, config: ahead.append(config.kwargs["R0_BLOCK"]))
    with building_packages({"cpp.cxx": "unused"}):
        assert candidates() == stock
    assert ahead == stock[2:] != []


def test_building_packages_leaves_torch_as_it_was():
    reuse_autotuning()
    before = dict(vars(autotuner_class())), cpu_vec_isa.valid_vec_isa_list
    with suppress(KeyError), building_packages({}):
        chosen = cpu_vec_isa.pick_vec_isa()
        raise KeyError
    assert (dict(vars(autotuner_class())), cpu_vec_isa.valid_vec_isa_list) == before
    assert chosen == cpu_vec_isa.pick_vec_isa()


GENERATED = """
import simulated_gpu as gpu
from torch._inductor.runtime import triton_helpers
triton_helpers.set_driver_to_gpu = lambda: None
gpu.StaticTritonCompileResult.make_launcher = lambda result: gpu.launcher_of(result.config)
meta = {"signature": {"pointer": "*fp32", "XBLOCK": "constexpr"}, "constants": {}, "configs": [{}]}
double = gpu.fresh(kind=gpu.Timed, source=double, triton_meta=meta)
double.filename = __file__
"""
BUILD = """
import json, sys, types
import triton
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import PyCodeCache
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.utils import IndentedBuffer
from torchqual.recipes.packages.package_build import building_packages

AsyncCompile.wait_pool_ready()
alone, *kernels = [PyCodeCache.load(sys.argv[1].replace("2 *", f"{factor} *")).double for factor in (2, 3, 4)]
alone.inductor_meta["coordinate_descent_check_all_directions"] = True
wrapper = types.SimpleNamespace(kernel_autotune_defs=IndentedBuffer(), kernel_autotune_calls=IndentedBuffer())
wrapper.kernel_autotune_defs.writeline("from __main__ import kernels, AsyncCompile; async_compile = AsyncCompile()")
wrapper.kernel_autotune_calls.writeline("for kernel in kernels: kernel.run(stream=0)")
hits = []
with building_packages({"cpp.cxx": "unused"}):
    for kernel, fastest in zip((alone, *kernels), json.loads(sys.argv[2])):
        kernel.precompile()
        kernel.fastest = fastest
    triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
    alone.run(stream=0)
    PythonWrapperCodegen.generate_and_run_autotune_block(wrapper)
print(json.dumps([[(kernel.run(stream=0), kernel.timings) for kernel in (alone, *kernels)], hits]))
"""


@needs_triton
def test_the_workers_compile_every_candidate_and_each_search_is_that_of_stock_torch():
    """One kernel is tuned as under torch.compile, and two as in a package."""
    fastest, stock = [256, 256, 512], []
    for number, block in enumerate(fastest):
        kernel = gpu.fresh(force_disable_caches=True, coordinate_descent_check_all_directions=number == 0)
        stock.append(list(gpu.launch(kernel, block)))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TORCHINDUCTOR_COMPILE_THREADS": "2"}
    command = [sys.executable, "-c", BUILD, KERNEL + GENERATED, json.dumps(fastest)]
    ours, hits = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    assert ours == stock
    # Each kernel's first two candidates were compiled before anything listened.
    assert len(hits) >= sum(timings - 2 for _, timings in stock)
    assert all(hits)
