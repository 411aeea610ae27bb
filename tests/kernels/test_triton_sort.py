"""Triton sorts short rows itself, and puts ties in another order than torch does."""

import importlib.util
import os
import subprocess
import sys

import pytest

CASES = """
import interpreted_triton
import torch
from kernel_toys import assert_all_judged, figures
from torchqual import inductor
from trials import declare, trial

def grouped(x, experts):
    order = experts.sort().indices
    back = torch.empty_like(order).index_put((order,), torch.arange(len(order)))
    return (x[order // 2] * 2 @ x.T).relu()[back]

def shifted(graph):
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.mul.Tensor):
        node.update_arg(1, 2.1)

declared = declare(lambda: grouped, lambda: [(torch.randn(32, 8), torch.randint(8, (64,)))], kernels=True)
assert_all_judged(trial(declared, inductor()))
assert figures(trial(declared, inductor(options={"post_grad_custom_post_pass": shifted}))).wrong
"""


@pytest.mark.internals  # only the newest torch brings Triton to CI
@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
def test_what_follows_a_sort_is_judged_in_the_kernels_own_order():
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
    assert subprocess.run([sys.executable, "-c", CASES], env=variables).returncode == 0
