"""The comparison's GPU kernel, in Triton's interpreter. tests/gpu runs the same cases on a GPU."""

import os
import subprocess
import sys

import pytest

CASES = """
import torch
from fused_cases import *

for shape, dtype in zip(SHAPES.values(), (torch.float16, torch.float32)):
    assert_same_figures(sides(shape, dtype, "cpu"), "cpu")
assert_a_misleading_sample_changes_nothing(sides((64, 64), torch.float16, "cpu"), "cpu")
assert_a_wrong_kernel_is_set_aside(sides((64, 64), torch.float16, "cpu"), "cpu")
"""


@pytest.mark.internals  # only the newest torch brings Triton to CI
def test_the_kernel_gives_the_plain_figures_and_a_wrong_one_is_set_aside():
    pytest.importorskip("triton", "3.7", reason="needs a Triton whose interpreter works with NumPy 2.4")
    variables = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.run([sys.executable, "-c", CASES], env=variables).returncode == 0
