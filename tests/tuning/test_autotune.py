"""The autotune repair, against torch's real autotuner, search and cache files.

Only the GPU is simulated: loading a kernel, and how long it takes. Where Triton is installed, the last tests also
compile for real, for an H100, which needs no GPU.
"""

import json
import logging
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from other_torch import probed_afresh, without
from simulated_gpu import Config, Timed, compile_graph, fresh, launch, launcher_of, restore
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime import autotune_cache, triton_compat, triton_heuristics
from torch._inductor.runtime.triton_heuristics import CachingAutotuner, StaticTritonCompileResult
from torch.compiler._cache import CacheArtifactManager

from torchqual import Example, inductor, reuse_autotuning
from torchqual.recipes.tuning import autotune, descents

OLD_TORCH = torch.__version__ < "2.12"
pytestmark = pytest.mark.internals
needs_triton = pytest.mark.skipif(not triton_compat.HAS_TRITON, reason="Triton is not installed")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache, and a process in which nobody has called the repair."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.delenv(autotune.SWITCH, raising=False)
    monkeypatch.setattr(autotune_cache, "Config", Config)
    before = autotune._state.wanted, bool(autotune._state.originals)
    reuse_autotuning(False)
    autotune._state.wanted = True
    yield tmp_path / "cache"
    monkeypatch.undo()
    reuse_autotuning(before[1])
    autotune._state.wanted = before[0]


def same_kernel_in_two_graphs(cache, monkeypatch):
    """The second graph stores the kernel with the one config that the first one chose."""
    kernel = {"blocks": (1024, 2048), "reduction": True}
    chosen, _ = launch(compile_graph(**kernel)[0])
    second, stored = compile_graph(**kernel)
    launch(second)
    return chosen, restore(stored)


def one_candidate_then_descent(cache, monkeypatch):
    kernel, stored = compile_graph(blocks=(128,))
    return launch(kernel)[0], restore(stored)


def descent_confirms_a_candidate(cache, monkeypatch):
    kernel, stored = compile_graph(blocks=(256, 512))
    return launch(kernel)[0], restore(stored)


def a_candidate_does_not_compile(cache, monkeypatch):
    """The restored kernel has fewer candidates than the fresh one, and so another `configs_hash`."""
    kernel, stored = compile_graph(blocks=(64, 128, 256))
    survivor = pickle.loads(stored)
    del survivor.compile_results[0]
    return launch(kernel)[0], restore(pickle.dumps(survivor))


def reduction_gains_a_candidate(cache, monkeypatch):
    """Inductor halves the block of a kernel that uses many registers, times both, and stores nothing."""
    kernel, stored = compile_graph(blocks=(1024,), reduction=True, descent=False)
    return launch(kernel)[0], restore(stored)


def cache_moved(cache, monkeypatch):
    kernel, stored = compile_graph()
    chosen, _ = launch(kernel)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(cache.rename(cache.with_name("moved"))))
    return chosen, restore(stored)


def cache_carried_as_artifacts(cache, monkeypatch):
    with CacheArtifactManager.with_fresh_cache():
        kernel, stored = compile_graph()
        chosen, _ = launch(kernel)
        artifacts, _ = torch.compiler.save_cache_artifacts()
    shutil.rmtree(cache)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(cache.with_name("container")))
    torch.compiler.load_cache_artifacts(artifacts)
    return chosen, restore(stored)


STOCK_RETUNES = {
    same_kernel_in_two_graphs: True,
    one_candidate_then_descent: OLD_TORCH,
    descent_confirms_a_candidate: OLD_TORCH,
    a_candidate_does_not_compile: True,
    reduction_gains_a_candidate: torch.__version__ < "2.14",
    cache_moved: True,
    cache_carried_as_artifacts: True,
}


@pytest.mark.parametrize("restart", STOCK_RETUNES)
def test_a_warm_start_times_nothing_and_launches_what_the_cold_one_did(restart, cache, monkeypatch):
    assert reuse_autotuning().active
    chosen, warm = restart(cache, monkeypatch)
    assert launch(warm, fastest=2048) == (chosen, 0)


@pytest.mark.parametrize("restart", STOCK_RETUNES)
def test_without_the_repair_a_warm_start_tunes_again_where_the_docs_say_so(restart, cache, monkeypatch):
    chosen, warm = restart(cache, monkeypatch)
    launched, timings = launch(warm, fastest=2048)
    assert (timings > 0) == STOCK_RETUNES[restart]
    if restart is cache_moved:
        assert launched != chosen


def test_a_cold_start_tunes_exactly_as_it_does_without_the_repair(cache):
    stock = launch(compile_graph()[0])
    shutil.rmtree(cache)
    reuse_autotuning()
    assert launch(compile_graph()[0]) == stock
    assert stock[0]["XBLOCK"] == 512  # not a candidate: only the descent finds it


def test_two_graphs_compiled_before_either_ran_agree():
    reuse_autotuning()
    first, second = compile_graph()[0], compile_graph()[0]
    chosen, _ = launch(first)
    assert launch(second, fastest=64) == (chosen, 0)


def test_a_result_chosen_among_other_candidates_is_not_adopted():
    reuse_autotuning()
    launch(compile_graph(blocks=(128, 256), descent=False)[0])
    assert launch(compile_graph(blocks=(128, 256, 512), descent=False)[0]) == ({"XBLOCK": 512, "num_warps": 4}, 3)


def test_with_caches_off_nothing_is_adopted():
    reuse_autotuning()
    launch(compile_graph()[0])
    assert launch(compile_graph(force_disable_caches=True)[0])[1] > 0


@pytest.mark.parametrize(
    "damage",
    [
        lambda stored: "{",
        lambda stored: json.dumps({name: value for name, value in stored.items() if name != "XBLOCK"}),
        lambda stored: json.dumps(stored | {"XBLOCK": 2**30}),
    ],
    ids=["cut short", "field missing", "does not compile"],
)
def test_a_damaged_result_is_tuned_again_and_replaced(damage, cache):
    reuse_autotuning()
    kernels = [compile_graph()[0] for _ in range(3)]
    chosen, timings = launch(kernels[0])
    (file,) = cache.rglob("*.best_config")
    file.write_text(damage(json.loads(file.read_text())))
    assert launch(kernels[1]) == (chosen, timings)
    assert launch(kernels[2]) == (chosen, 0)


def test_a_kernel_first_tuned_after_a_move_is_saved_in_the_new_folder(cache, monkeypatch):
    reuse_autotuning()
    _, stored = compile_graph()
    moved = cache.rename(cache.with_name("moved"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(moved))
    launch(restore(stored))
    assert len(list(moved.rglob("*.best_config"))) == 1
    assert not cache.exists()


def test_it_installs_once_and_comes_off_again():
    stock = dict(vars(CachingAutotuner))
    first = reuse_autotuning()
    patched = dict(vars(CachingAutotuner))
    assert (reuse_autotuning(), dict(vars(CachingAutotuner))) == (first, patched)
    assert patched != stock
    assert "is on" in str(first)
    assert not reuse_autotuning(False).active
    assert dict(vars(CachingAutotuner)) == stock


def test_recipes_install_it_unless_it_was_turned_off():
    stock = CachingAutotuner.autotune_to_one_config
    recipe = inductor(backend="eager")
    assert CachingAutotuner.autotune_to_one_config is stock
    recipe(torch.nn.ReLU(), Example())
    assert CachingAutotuner.autotune_to_one_config is not stock
    reuse_autotuning(False)
    recipe(torch.nn.ReLU(), Example())
    assert CachingAutotuner.autotune_to_one_config is stock
    assert reuse_autotuning(True).active


def test_the_environment_outranks_the_argument(monkeypatch):
    monkeypatch.setenv(autotune.SWITCH, "0")
    assert str(reuse_autotuning(True)) == "autotune reuse is off: TORCHQUAL_AUTOTUNE_REUSE=0"
    monkeypatch.setenv(autotune.SWITCH, "nope")
    with pytest.raises(ValueError, match="TORCHQUAL_AUTOTUNE_REUSE='nope': set it to 1 or 0"):
        reuse_autotuning()
    with pytest.raises(TypeError, match="True, False or nothing"):
        reuse_autotuning("off")


def test_it_works_on_a_torch_of_any_version_that_has_the_names(cache, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "3.1.0.dev20290101+cu150")
    with probed_afresh():
        assert reuse_autotuning().active
    chosen, warm = cache_moved(cache, monkeypatch)
    assert launch(warm, fastest=2048) == (chosen, 0)


def test_on_a_torch_that_lacks_a_name_it_changes_nothing_and_says_so_once(caplog):
    before = dict(vars(CachingAutotuner)), dict(os.environ)
    with without(autotune_cache.AutotuneCache, "_read"), caplog.at_level(logging.WARNING):
        results = reuse_autotuning(), reuse_autotuning()
    assert not any(result.active for result in results)
    assert (dict(vars(CachingAutotuner)), dict(os.environ)) == before
    assert ["AutotuneCache._read" in record.getMessage() for record in caplog.records] == [True]


def test_it_still_adopts_results_where_the_workers_cannot_help(cache, monkeypatch):
    with without(AsyncCompile, "process_pool"):
        monkeypatch.setattr(descents, "compile_in_worker", pytest.fail)
        assert reuse_autotuning().active
        chosen, warm = cache_moved(cache, monkeypatch)
        assert launch(warm, fastest=2048) == (chosen, 0)


KERNEL = """
import triton
import triton.language as tl

@triton.jit
def double(pointer, XBLOCK: tl.constexpr):
    places = pointer + tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)
    tl.store(places, 2 * tl.load(places))
"""


@needs_triton
def test_a_restored_triton_kernel_is_reloaded_and_compiled_for_the_stored_result(cache, monkeypatch):
    monkeypatch.setattr(triton_heuristics.triton_helpers, "set_driver_to_gpu", lambda: None)
    monkeypatch.setattr(StaticTritonCompileResult, "make_launcher", lambda result: launcher_of(result.config))
    meta = {"signature": {"pointer": "*fp32", "XBLOCK": "constexpr"}, "constants": {}, "configs": [{}]}
    real = {"kind": Timed, "source": PyCodeCache.load(KERNEL).double, "triton_meta": meta}
    reuse_autotuning()
    kernel, stored = compile_graph(**real)
    chosen, _ = launch(kernel)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(cache.rename(cache.with_name("moved"))))
    assert launch(restore(stored, lambda: fresh(**real)), fastest=64) == (chosen, 0)
    assert chosen["XBLOCK"] == 512


COMPILE = """
import sys, triton
from torch._inductor.codecache import PyCodeCache
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource, make_backend

target = GPUTarget("cuda", 90, 32)
{before}
source = ASTSource(PyCodeCache.load(sys.argv[1]).double, dict(pointer="*fp32", XBLOCK="constexpr"), dict(XBLOCK=128))
print(triton.compile(source, target=target).hash)
"""


@needs_triton
@pytest.mark.skipif(not Path(torch.__file__).with_name("bin").joinpath("ptxas").exists(), reason="torch has no ptxas")
def test_the_parent_finds_what_a_compile_worker_built(monkeypatch):
    monkeypatch.delenv("TRITON_PTXAS_PATH", raising=False)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))

    def cache_key(before):
        command = [sys.executable, "-c", COMPILE.format(before=before), KERNEL]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout

    worker = cache_key("import torch._inductor.compile_worker.__main__")
    assert cache_key("make_backend(target).hash(); import torchqual; torchqual.reuse_autotuning()") == worker
    if OLD_TORCH:
        assert cache_key("") != worker
