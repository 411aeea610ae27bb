"""The global switches and the cache keys on a real GPU."""

import os
import subprocess
import sys

import pytest
import torch
from torch.nn.functional import conv2d

from torchqual._compat.inductor import cache_counters
from torchqual._compat.patches import patches
from torchqual._compat.settings import apply_settings, read_settings, without_tf32
from torchqual.runtimes.freshness import never_stale

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(autouse=True)
def defaults():
    before = read_settings()
    yield before
    apply_settings(before)


def test_reading_the_settings_does_not_initialise_cuda():
    """A service may read them outside its lease of a GPU."""
    code = "import torch, torchqual._compat.settings as s; s.read_settings(); assert not torch.cuda.is_initialized()"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


def test_fp16_accumulation_is_carried_and_changes_the_product(defaults):
    x = torch.randn(2048, 2048, device="cuda", dtype=torch.float16)
    usual = x @ x
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    narrow, carried = x @ x, read_settings()
    apply_settings(defaults)
    assert torch.equal(x @ x, usual)
    apply_settings(carried)
    assert torch.equal(x @ x, narrow)
    assert not torch.equal(narrow, usual)


@pytest.mark.parametrize("interface", ["older", "newer"])
def test_without_tf32_products_and_convolutions_are_exact(interface):
    if interface == "older":
        torch.set_float32_matmul_precision("high")
    else:
        torch.backends.fp32_precision = "tf32"
    x = torch.randn(64, 64, 32, 32, device="cuda")

    def errors():
        functions = (lambda x: x.view(2048, -1) @ x.view(2048, -1), lambda x: conv2d(x, x[:, :, :3, :3]))
        return [float((each(x) - each(x.double())).norm() / each(x.double()).norm()) for each in functions]

    with without_tf32():
        assert not torch.backends.cudnn.allow_tf32
        assert max(errors()) < 2e-5
    assert min(errors()) > 1e-4


def test_generating_gpu_code_does_not_look_like_a_patch(tmp_path, monkeypatch):
    """Or the keys would change under a cold start, and a warm one would miss."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    x = torch.randn(64, 64, device="cuda", requires_grad=True)

    def start():
        torch._dynamo.reset()
        before = cache_counters()
        with never_stale(began_empty=False) as passed_over:
            torch.compile(lambda x: (x @ x).softmax(-1).tanh().sum())(x).backward()
        return {name: count - before[name] for name, count in cache_counters().items()}, passed_over

    start()
    counts, passed_over = start()
    assert (counts["autograd_hit"], counts["graph_miss"], passed_over, patches()) == (1, 0, set(), set())
