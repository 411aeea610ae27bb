"""Sides that run as two processes on gloo."""

import threading

import psutil
import pytest
from manual import example
from projects import UNTIMED, qualify, write

from torchqual.execute.children import ranks
from torchqual.execute.job import Folders, Job, Location
from torchqual.execute.result import PhaseResult
from torchqual.findings import CheckId, Finding, Kind, Phase

SUITE = """
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

def on_rank_1(fault):
    def build(model, example):
        with open("pids.log", "a") as log:
            print(os.getpid(), file=log)
        model[1].forward = torch.compile(lambda x: nn.functional.gelu(x), backend="eager")
        model[1].register_forward_hook(lambda _, args, y: fault(y) if distributed.get_rank() else y)
        return model
    return build

class Sharded(Net):
    ranks, gradients = 2, True
    variants = {"sharded": on_rank_1(lambda y: y), "wrong": on_rank_1(lambda y: y * 1.0001)}

    def model(self, device):
        return fully_shard(super().model(device), mesh=init_device_mesh("cpu", (2,)))

    def inputs(self, device):
        return [torch.randn(2, 8, 16)[distributed.get_rank()]]

class Split(Net):
    ranks = 2
    variants = {"split": traced, "crash": on_rank_1(lambda y: os.abort())}

    def model(self, device):
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        return parallelize_module(super().model(device), init_device_mesh("cpu", (2,)), plan)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("project")


@pytest.fixture(scope="module")
def ran(folder):
    write(folder, SUITE)
    (folder / "test_manual.py").write_text(example("pytest.md", "DataParallel"))
    return qualify(folder, *UNTIMED, "--qualify-timeout=300", children=True)


@pytest.mark.parametrize("variant", ["jit", "sharded", "split"])
def test_each_kind_of_parallel_model_qualifies_against_golden(ran, variant):
    assert (ran.verdicts[variant], ran.result(variant).ranks) == ("qualified", 2)
    assert "no_golden" not in ran.caveats(variant)


def test_an_output_that_is_wrong_on_one_rank_is_put_on_it(ran):
    assert {each.rank for each in ran.check("wrong", "error").findings} == {1}


def test_one_ranks_crash_fails_its_variant_and_leaves_no_process(ran, folder):
    assert [(each.kind, each.rank) for each in ran.findings("crash")] == [("crash", 1)]
    assert not any(psutil.pid_exists(int(pid)) for pid in (folder / "pids.log").read_text().split())


@pytest.mark.parametrize(
    "result",
    [
        PhaseResult(findings=[Finding(CheckId.COMPILED_CODE_RAN, Kind.ERROR, "raised")]),
        PhaseResult(breakdown=Finding(None, Kind.TIMEOUT, "timed out")),
    ],
    ids=["raised", "hung"],
)
def test_a_rank_that_waits_for_a_broken_one_is_ended(result, tmp_path, monkeypatch):
    def run(job, stop):
        job.file("log").touch()
        if job.rank.number:
            return result
        assert stop.wait(60)
        return PhaseResult(breakdown=Finding(None, Kind.CRASH, "was cancelled"))

    monkeypatch.setattr(ranks, "GRACE_S", 0.1)
    folders = Folders(*[tmp_path] * 3)
    job = Job(Phase.BUILD, Location([], []), "v", frozenset(), "cpu", {}, b"", {}, folders, tmp_path / "reference")
    merged = ranks.run_ranks(job, 2, threading.Event(), run)
    assert [(each.kind, each.rank, each.failed) for each in merged.stopped] == [(result.stopped[0].kind, 1, True)]
    assert not merged.made_all_calls
