"""Triton kernels, templates, CUDA graphs and packages under observation."""

import pytest
import torch
from kernel_toys import assert_all_judged, figures, in_backward, scaled, spoilt, transformer
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from trials import declare, kinds, trial

from fixtures.kernel_faults import FAULTS
from torchqual import aoti, inductor
from torchqual._compat.inductor import watch_kernel_timing
from torchqual.findings import CheckId, Kind
from torchqual.plugin.environment import resolve_device
from torchqual.runtimes.freshness import never_stale
from torchqual.trial import inspection

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
TEMPLATES = {"max_autotune": True, "max_autotune_gemm_backends": "TRITON", "test_configs.max_mm_configs": 2}


@pytest.fixture
def cuda():
    return resolve_device("cuda")


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_found_in_its_block(cuda, fault):
    found = trial(transformer(cuda), spoilt(FAULTS[fault]), cuda)
    assert kinds(found.judgement) == {(CheckId.KERNELS, Kind.KERNEL)}
    assert figures(found).wrong[0].modules[0].startswith("blocks.1")


@pytest.mark.parametrize("backend", ["CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION"])
def test_each_attention_library_is_judged(cuda, backend):
    # torch's own cache keys leave the choice out.
    with sdpa_kernel([getattr(SDPBackend, backend), SDPBackend.MATH]), never_stale(began_empty=False):
        assert_all_judged(trial(transformer(cuda), inductor(), cuda))
        wrong = figures(trial(transformer(cuda), spoilt(FAULTS["attention scale 5% off"]), cuda)).wrong
    assert backend.lower() in wrong[0].operators[0]


def test_templates_are_judged_as_they_were_tuned(cuda, monkeypatch):
    timed, further_pass = [], inspection._further_pass

    def counting(*args):
        with watch_kernel_timing(lambda timer: lambda *given, **named: timed.append(1) or timer(*given, **named)):
            further_pass(*args)

    monkeypatch.setattr(inspection, "_further_pass", counting)
    correct = trial(transformer(cuda), inductor(options=TEMPLATES | {"triton.cudagraphs": True}), cuda)
    assert_all_judged(correct)
    assert not timed
    assert not correct.inspector.evidence().other_bits
    (wrong,) = figures(trial(transformer(cuda), spoilt(scaled(), options=TEMPLATES), cuda)).wrong
    assert wrong.modules[0] == "blocks.1.down"
    assert any(name.startswith("triton_tem") for name in wrong.kernels)


def test_a_backward_kernel_is_judged_under_cuda_graphs(cuda):
    declared, graphs = transformer(cuda, gradients=True), {"triton.cudagraphs": True}
    assert_all_judged(trial(declared, inductor(options=graphs), cuda))
    assert figures(trial(declared, spoilt(in_backward, options=graphs), cuda)).wrong[0].modules[0] == "blocks.1.down"


def test_a_fault_inside_a_package_is_found(cuda):
    found = trial(transformer(cuda), spoilt(scaled(), recipe=aoti), cuda)
    assert figures(found).wrong[0].modules == ["blocks.1.down"]


def test_a_bias_that_rounds_alike_in_every_pixel_is_no_fault_of_the_mean_after_it(cuda):
    def model():
        return nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU()).to(cuda, torch.float16)

    declared = declare(model, lambda: [torch.randn(2, 3, 64, 64).clamp(min=0).to(cuda, torch.float16)])
    assert_all_judged(trial(declared, inductor(), cuda))
