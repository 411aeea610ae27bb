"""The comparison's kernel against the plain path, on a GPU or in Triton's interpreter."""

import dataclasses

import pytest
import torch

from torchqual import compare
from torchqual.comparison import fused, fused_kernel

SHAPES = {"planes": (2, 2, 70, 134), "one plane": (134, 262)}


def sides(shape, dtype, device):
    """With a black bar, and a patch that is wrong."""
    golden = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    golden[..., :9, :] = 0
    eager, candidate = (golden * (1 + 1e-6)).to(dtype), (golden * (1 + torch.finfo(dtype).eps / 2)).to(dtype)
    candidate.view(-1, *shape[-2:])[-1, 60:64, 40:44] += 3 + torch.arange(16).view(4, 4)
    wide = torch.float64 if dtype is torch.float32 else torch.float32
    return [each.to(device) for each in (candidate, eager, golden.to(wide))]


def figures(candidate, eager, golden, device):
    (output,) = compare(candidate, eager, golden=golden, device=torch.device(device)).outputs
    limits = [dataclasses.astuple(limit) for limit in output.limits]
    numbers = [output.mean, output.p99, output.max, output.rms, output.noise]
    places = [(limit.statistic, limit.where) for limit in output.limits]
    highest = {side: max(counts.items()) for side, counts in output.octaves.items() if side == "candidate"}
    return numbers + [each for limit in limits for each in limit[1:3]], (places, output.worst, highest)


def force_kernel(patch):
    patch.setattr("torchqual.comparison.spread.EXACT_P99", 0)
    patch.setattr(fused.Kernel, "suits", lambda *_: fused.Kernel.trusted)
    patch.setattr(fused.Kernel, "trusted", True)


def assert_same_figures(tensors, device, *, by_kernel=True):
    with pytest.MonkeyPatch.context() as patch:
        force_kernel(patch)
        if by_kernel:
            patch.setattr("torchqual.comparison.measure._gather", None)
        found = figures(*tensors, device)
        assert fused.Kernel.trusted
    with pytest.MonkeyPatch.context() as patch:
        force_kernel(patch)
        fused.Kernel.trusted = False
        wanted = figures(*tensors, device)
    assert found[1] == wanted[1], (found[1], wanted[1])
    assert found[0] == pytest.approx(wanted[0], rel=1e-3), (found[0], wanted[0])


def assert_a_misleading_sample_changes_nothing(tensors, device):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fused, "TAIL", 0.001)
        assert_same_figures(tensors, device, by_kernel=False)


def assert_a_wrong_kernel_is_set_aside(tensors, device):
    real, launched = fused_kernel.reduce_patches, []

    class Blind:
        def __getitem__(self, grid):
            def launch(candidate, eager, *rest, **options):
                real[grid](eager, eager, *rest, **options)
                launched.append(grid)

            return launch

    with pytest.MonkeyPatch.context() as patch:
        force_kernel(patch)
        patch.setattr(fused_kernel, "reduce_patches", Blind())
        assert not compare(*tensors[:2], golden=tensors[2], device=torch.device(device)).passed
        assert launched
        assert not fused.Kernel.trusted
