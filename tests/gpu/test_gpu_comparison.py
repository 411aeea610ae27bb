"""A comparison on a GPU gives the verdict and the figures that it gives on the host."""

import pytest
import torch

from torchqual import compare

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("with_golden", [True, False], ids=["golden", "no golden"])
@pytest.mark.parametrize("lost", [True, False], ids=["scores lost", "correct"])
def test_channels_are_judged_as_on_the_host(lost, with_golden):
    logits = torch.randn(2, 20_000, 8, generator=torch.Generator().manual_seed(0))
    pixels = torch.tensor([640.0] * 4 + [1.0] * 4)
    golden, eager = logits.sigmoid() * pixels, logits.bfloat16().sigmoid() * pixels.bfloat16()
    candidate = golden.bfloat16()
    if lost:
        candidate[..., 4:] = 0
    host, gpu = (
        compare(candidate, eager, golden=golden if with_golden else None, device=torch.device(device))
        for device in ("cpu", "cuda")
    )
    assert host.passed == gpu.passed == (not lost)
    used = [limit.used for limit in host.outputs[0].limits]
    assert [limit.used for limit in gpu.outputs[0].limits] == pytest.approx(used, rel=0.02)


@pytest.mark.parametrize(
    "holder",
    [
        lambda y: (row for row in y),
        lambda y: {y, y + 1},
        torch.Tensor.to_sparse,
        lambda y: torch.nested.nested_tensor([y[:1], y[1:]], layout=torch.jagged),
        lambda y: (y, torch.cuda.Stream(), torch.cuda.Event(), torch.Generator("cuda")),
    ],
    ids=["generator", "set", "sparse", "jagged", "beside tools"],
)
def test_values_on_a_gpu_are_opened(holder):
    values = torch.linspace(1, 2, 12, device="cuda").view(3, 4)
    assert compare(holder(values.clone()), holder(values)).passed
    assert not compare(holder(values * 1.1), holder(values)).passed


@pytest.mark.parametrize(
    ("shape", "dtype", "held_on"),
    [
        ((2, 2, 70, 134), torch.bfloat16, "cuda"),
        ((262, 66), torch.float32, "cuda"),
        ((1, 256, 128256), torch.bfloat16, "cpu"),
        ((160, 720, 1280), torch.float16, "cuda"),
    ],
)
def test_the_fused_kernel_gives_the_plain_figures(shape, dtype, held_on):
    from fused_cases import assert_same_figures, sides

    assert_same_figures(sides(shape, dtype, held_on), "cuda")


def test_a_wrong_fused_kernel_is_set_aside():
    from fused_cases import assert_a_wrong_kernel_is_set_aside, sides

    assert_a_wrong_kernel_is_set_aside(sides((2, 2, 70, 134), torch.bfloat16, "cuda"), "cuda")
