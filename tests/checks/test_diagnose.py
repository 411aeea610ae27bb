"""Diagnosis and the stand-alone script, on faults that are planted in the compiler's own stages."""

import runpy
import traceback

import pytest
from projects import UNTIMED, forked, qualify, write

# Products need no C++ compiler, so the many builds of a diagnosis stay quick.
PLANT = """
import torch
from torch._inductor import config

def drop_bias(graph):
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.addmm.default):
        if node.meta["val"].shape[1] == 7:
            node.kwargs = {"beta": 0}

config.post_grad_custom_post_pass = drop_bias
"""

SUITE = """
import plant

class Buried(Net):
    variants = {"jit": inductor()}

    def model(self, device):
        wrong = nn.Sequential(nn.Linear(16, 7), nn.Linear(7, 16))
        return nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16), wrong, nn.Linear(16, 16))

class Own(Net):
    variants = {"own": off_by(1.0)}

    def model(self, device):
        return nn.Linear(16, 16)
"""


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    write(folder, SUITE)
    (folder / "plant.py").write_text(PLANT)
    return qualify(folder, *UNTIMED, "--qualify-diagnose")


def test_the_stage_and_the_submodule_are_named(ran):
    diagnosis = ran.result("jit").diagnosis
    assert (diagnosis.stage, diagnosis.submodule) == ("Inductor", "2.0")
    assert diagnosis.summary in ran.output


def test_a_fault_of_the_variants_own_is_not_blamed_on_torch(ran):
    assert ran.result("own").diagnosis.stage is None


def test_the_script_reproduces_the_fault_with_torch_alone(ran):
    script = ran.folder / ran.result("jit").failure_folder / "reproduce.py"
    assert "torchqual" not in script.read_text()

    planted, clean = (forked(run_script, prelude, script, cwd=ran.folder)[0] for prelude in (PLANT, ""))
    assert (planted, clean) == (1, 0)


def run_script(prelude, script):
    """A crash must not look like the script's own verdict."""
    exec(prelude, {})
    try:
        runpy.run_path(str(script))
    except Exception:
        traceback.print_exc()
    return 2
