"""Cold against warm starts, latency and their budgets, with real Inductor builds."""

import json

import pytest
from filelock import FileLock, Timeout
from projects import UNTIMED, qualify_afresh, write

from torchqual.trial.timing import timing_in_turns

SUITE = """
def changing(model, example):
    salt = os.getpid() * 1e-15
    return torch.compile(lambda x: torch.addmm(model.bias, x, model.weight.T, beta=1 + salt))

def retuning(model, example):
    from torch._inductor.runtime.benchmarking import benchmarker
    benchmarker.benchmark_cpu(lambda: None, warmup=1, rep=1)
    compiled, drift = traced(model, example), 1e-7 * os.path.exists("started")
    open("started", "w").close()
    return lambda x: compiled(x) + drift

class Product(Net):
    "Needs no C++ compiler, which is most of a small build."
    def model(self, device):
        return nn.Linear(16, 16)

class Steady(Product):
    variants = {"steady": inductor()}
    carried_caches = ("folder", "artifacts")
    min_speedup, max_warm_start_s = 1e-6, 1e6

    def test_loaded(self, compiled):
        compiled(torch.ones(8, 16))
        counts = torch._dynamo.utils.counters["inductor"]
        assert (counts["fxgraph_cache_hit"], counts["fxgraph_cache_miss"]) == (1, 0)

class Changing(Product):
    variants = {"changing": changing}
    carried_caches = ("folder",)

class Backward(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, gradient: gradient * (1.01 if sys.argv[-1].endswith("warm.job") else 1))

class Training(Product):
    variants = {"training": lambda model, example: lambda x: Backward.apply(traced(model, example)(x))}
    gradients = True

class Retuning(Product):
    variants = {"retuning": retuning}
    min_speedup, max_warm_start_s = 1e6, 1e-6
"""


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    write(folder, SUITE)
    environment = {"TORCHINDUCTOR_CACHE_DIR": str(folder / "users-cache")}
    options = ["--benchmark-json=times.json", "--qualify-cache=gate", "-k", "not ((Changing or Training) and latency)"]
    return qualify_afresh(folder, *options, env=environment)


def test_inductor_restarts_from_its_cache_wherever_that_is_carried(ran):
    result = ran.result("steady")
    assert result.verdict == "qualified"
    assert (result.startup.cold.graph_miss, result.startup.warm_retuned) == (1, 0)
    for start in (result.startup.warm, result.carried_folder, result.carried_artifacts):
        assert (start.graph_hit, start.graph_miss, start.same_bits) == (1, 0, True)


def test_the_compiled_fixture_loads_what_the_child_built(ran):
    assert ran.check("steady", "loaded").status == "held"


def test_a_timed_run_warms_the_merge_gates_cache(ran):
    gate = qualify_afresh(ran.folder.parent, *UNTIMED, "--qualify-cache=gate", "-k", "Steady", report="gated")
    assert (gate.result("steady").build.graph_hit, gate.result("steady").build.graph_miss) == (1, 0)


def test_a_graph_that_changes_in_each_process_fails(ran):
    assert ran.check("changing", "error").status == "held"
    assert ran.kinds("changing") == {"restart": {"cache miss"}, "carried_cache": {"cache miss"}}


def test_timing_a_kernel_again_or_drifting_fails(ran):
    assert ran.kinds("retuning")["restart"] == {"re-tuned", "values"}
    assert ran.result("retuning").startup.warm_retuned == 1
    assert not ran.result("retuning").startup.warm.same_bits


def test_a_restart_with_other_gradients_fails(ran):
    assert ran.kinds("training") == {"restart": {"gradient"}}


def test_budgets_fail_as_ordinary_tests(ran):
    for name in ("speedup_budget", "warm_start_budget"):
        assert [ran.check(variant, name).status for variant in ("steady", "retuning")] == ["held", "failed"]


def test_the_times_go_through_pytest_benchmark(ran):
    medians = {
        each["name"]: each["stats"]["median"]
        for each in json.loads((ran.folder.parent / "times.json").read_text())["benchmarks"]
    }
    result = ran.result("steady")
    assert medians["test_cold_start[steady]"] == pytest.approx(result.startup.cold_s)
    assert medians["test_restart[steady]"] == pytest.approx(result.startup.warm_s)
    for side in ("eager", "compiled"):
        assert medians[f"test_{side}_latency[steady]"] == pytest.approx(getattr(result.latency, side).median_s)


def test_a_build_times_its_kernels_only_while_no_neighbour_does(tmp_path):
    from torch._inductor.runtime.benchmarking import benchmarker

    neighbour = FileLock(tmp_path / "lock", timeout=0)

    def kernel():
        with pytest.raises(Timeout):
            neighbour.acquire()

    with timing_in_turns(tmp_path / "lock"):
        benchmarker.benchmark_cpu(kernel, warmup=1, rep=1)
        with neighbour:
            assert neighbour.is_locked


def test_the_users_cache_is_untouched(ran):
    assert not [path for path in (ran.folder.parent / "users-cache").rglob("*") if path.is_file()]
