"""Kernels in a whole pytest run: the option, the report, and the script that a failure leaves."""

import subprocess
import sys

import pytest
from projects import UNTIMED, qualify, write

from torchqual.findings import Status

# A lowering with a real fault, in a file that the script can be run beside.
BUG = """
import torch
from torch._inductor import lowering
lowering.lowerings[torch.ops.aten.erf.default] = lowering.lowerings[torch.ops.aten.tanh.default]
"""
SOURCE = """
class Good(Net):
    variants = {"good": inductor()}

class Bad(Net):
    variants = {"bad": inductor()}

    def model(self, device):
        import bug
        return super().model(device)
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    write(folder, SOURCE)
    (folder / "bug.py").write_text(BUG)
    return folder


def test_the_option_adds_fp32_and_a_baseline_notices_its_loss(project):
    asked = qualify(project, *UNTIMED, "-k", "Good", "--qualify-kernels", report="asked")
    assert asked.check("good", "kernels").status is Status.HELD
    assert asked.result("good").kernels.judged == asked.result("good").kernels.total == 3
    assert "--qualify-kernels" in asked.result("good").rerun

    plain = qualify(project, *UNTIMED, "-k", "Good", "--qualify-baseline=asked/qualification.json")
    assert (plain.check("good", "kernels").status, plain.result("good").kernels) == (Status.NOT_MEASURED, None)
    assert plain.kinds("good") == {"baseline": {"baseline"}}


def test_a_wrong_kernel_leaves_a_script_that_needs_torch_alone(project):
    ran = qualify(project, *UNTIMED, "-k", "Bad")
    result = ran.result("bad")
    assert result.kernels.wrong[0].modules == ["1"]
    assert result.kernels.wrong[0].kernels[-1] in result.reason
    assert result.kernels.wrong[0].kernels[0] in (ran.folder / "qualification.html").read_text()

    script = (ran.folder / result.failure_folder / "kernel.py").resolve()
    harness = f"""
import runpy, sys, unittest.mock, torch._inductor.config
sys.modules["torchqual"] = None
torch._inductor.config.fx_graph_cache = False
def status():
    torch.compiler.reset()
    try:
        runpy.run_path({str(script)!r})
    except SystemExit as end:
        return end.code
def statuses():
    with_inputs = status()
    with unittest.mock.patch("torch.load", lambda file: None):
        return [with_inputs, status()]
sound = statuses()
import bug
assert (sound, statuses()) == ([0, 0], [1, 1])
"""
    subprocess.run([sys.executable, "-c", harness], cwd=project, check=True)
