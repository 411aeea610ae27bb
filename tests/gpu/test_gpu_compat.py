"""The global switches on a real GPU."""

import os
import subprocess
import sys

import pytest
import torch
from torch.nn.functional import conv2d

from torchqual._compat.settings import apply_settings, read_settings, without_tf32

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
