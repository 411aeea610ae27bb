"""A small channel beside large ones is judged at its own scale, and a correct one raises no alarm."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from trials import declare, judged, planted, traced

from torchqual import Bounds, compare
from torchqual.findings import Kind

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
LAYOUTS = {
    "B,N,C": lambda y: y.view(2, 300, 8),
    "B,C,N": lambda y: y.view(2, 300, 8).mT.contiguous(),
    "N,C,H,W": lambda y: y.view(2, 15, 20, 8).permute(0, 3, 1, 2),
    "three rows": lambda y: y[:3],
    "interleaved": lambda y: y.view(-1),
}


def sides(function, dtype, rows=600, seed=0):
    """A candidate that rounds once, as a fused kernel does, then eager and golden."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, 16, generator=generator).to(dtype)
    weight = (torch.randn(16, 8, generator=generator) / 6).to(dtype)
    golden = function(x.double() @ weight.double())
    return golden.to(dtype), function(x @ weight), golden


def detections(z, pixels=640):
    return torch.cat([z[:, :4].sigmoid() * pixels, z[:, 4:].sigmoid()], -1)


def with_scores(output, change, columns=slice(4, None)):
    changed = output.clone()
    changed[:, columns] = change(output[:, columns])
    return changed


@pytest.mark.parametrize("with_golden", [True, False], ids=["golden", "no golden"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_lost_scores_fail_in_any_layout(dtype, layout, with_golden):
    pixels = 1e7 if dtype == torch.float32 else 640
    candidate, eager, golden = sides(lambda z: detections(z, pixels), dtype)
    arranged = LAYOUTS[layout]
    truth = arranged(golden) if with_golden else None
    assert compare(arranged(candidate), arranged(eager), golden=truth).passed
    (mismatch,) = compare(arranged(with_scores(candidate, torch.zeros_like)), arranged(eager), golden=truth).mismatches
    assert mismatch.kind is Kind.VALUES


@pytest.mark.parametrize(
    "fault",
    [
        lambda scores: scores * 1.05,
        lambda scores: scores.roll(1, 0),
        lambda scores: scores.index_fill(0, torch.tensor(7), 0),
    ],
    ids=["5% too large", "of another box", "one lost"],
)
def test_a_subtler_fault_is_found_in_its_channel(fault):
    candidate, eager, golden = sides(detections, torch.bfloat16)
    (output,) = compare(with_scores(candidate, fault, slice(6, 7)), eager, golden=golden).outputs
    assert [limit.where for limit in output.limits if not limit.held] == ["[:, 6]"]


@pytest.mark.parametrize("rows", [1, 600])
def test_a_score_without_peers_is_judged_too(rows):
    candidate, eager, golden = sides(lambda z: detections(z)[:, :5], torch.bfloat16, rows)
    lost = with_scores(candidate, torch.zeros_like)
    # One sample of one number's noise proves nothing, unless the caller is ready to take more.
    assert compare(candidate, eager, golden=golden, resampled=rows == 1).passed
    assert not compare(lost, eager, golden=golden, resampled=rows == 1).passed


def test_blocks_give_the_figures_of_one_piece(monkeypatch):
    candidate, eager, golden = sides(detections, torch.bfloat16)
    whole = compare(candidate, eager, golden=golden).outputs[0].limits[-1]
    monkeypatch.setattr("torchqual.comparison.measure.block_size", lambda device: 256)
    split = compare(candidate, eager, golden=golden).outputs[0].limits[-1]
    assert whole.statistic.startswith("channel")
    assert (split.where, split.used) == (whole.where, pytest.approx(whole.used, rel=1e-4))


def test_declared_bounds_replace_the_channel_limits_without_golden():
    candidate, eager, _ = sides(detections, torch.bfloat16)
    assert compare(with_scores(candidate, torch.zeros_like), eager, bounds=Bounds(max=8)).passed


AWKWARD = {
    "dead": lambda z: z[:, :1] * 0,
    "nearly dead": lambda z: (z[:, :4] - 1.5).relu(),
    "constant": lambda z: z[:, :1] * 0 + 0.3,
    "cancelling": lambda z: (z * 640 - (z * 640).mean(-1, keepdim=True)).sum(-1, keepdim=True),
    "a residue's size": lambda z: (z * 3 / 3 - z).abs(),
    "saturating": lambda z: 1 - (4 * z).tanh().square(),
    "tiny": lambda z: z * 1e-7,
    "a tail": lambda z: F.gelu(z - 3),
    "masked": lambda z: z[:, :1] * 0 - 1e4,
}


@pytest.mark.parametrize("channel", AWKWARD)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_correct_awkward_channel_passes(dtype, channel):
    for seed, rows in enumerate([1, 3, 40, 600]):
        candidate, eager, golden = sides(
            lambda z: torch.cat([detections(z), AWKWARD[channel](z)], -1), dtype, rows, seed
        )
        assert compare(candidate, eager, golden=golden).passed
        assert compare(candidate, eager, precision=dtype).passed


@pytest.mark.parametrize("rows", [torch.ones(1, 1), torch.linspace(0.5, 2, 50)[:, None]], ids=["one row", "rank one"])
def test_a_channel_that_is_small_by_chance_passes(rows):
    """Eager happens to get it right, and the candidate is as far off as both are on the others."""
    truth = torch.tensor([1.3, -0.7, 0.9, 2.1, 0.02])
    eager = truth + torch.tensor([4e-3, -3e-3, 5e-3, 2e-3, 1e-5])
    candidate = truth + torch.tensor([-2e-3, 4e-3, 3e-3, -5e-3, 4e-3])
    assert compare((rows * candidate).bfloat16(), (rows * eager).bfloat16(), golden=rows * truth).passed
    candidate[-1] = 0.005
    assert compare((rows * candidate).bfloat16(), (rows * eager).bfloat16()).passed


class Head(nn.Linear):
    def forward(self, x):
        return detections(super().forward(x))


@pytest.mark.parametrize("rows", [1, 50])
def test_a_qualification_sees_one_wrong_score(rows):
    kind = declare(lambda: Head(16, 5).bfloat16(), lambda: [torch.randn(rows, 16).bfloat16() for _ in range(2)])
    assert not judged(kind, traced).findings
    findings = judged(kind, planted(lambda f, x: with_scores(f(x), lambda scores: scores * 0.7))).findings
    assert {(each.check, each.kind) for each in findings} == {("error", Kind.VALUES)}


def test_the_gradient_of_a_small_channel_is_judged_at_its_scale():
    def fault(compiled, x):
        boxes, scores = compiled(x).split(4, -1)
        return torch.cat([boxes, scores.detach()], -1)

    kind = declare(lambda: Head(16, 8).bfloat16(), lambda: [torch.randn(50, 16).bfloat16()], gradients=True)
    assert not judged(kind, traced).findings
    assert {each.check for each in judged(kind, planted(fault)).findings} == {"gradients"}


@pytest.mark.parametrize("lost", [True, False])
def test_without_golden_long_channels_of_one_distribution_are_no_multiples_of_each_other(lost):
    logits = torch.randn(2, 20_000, 8, generator=torch.Generator().manual_seed(0))
    pixels = torch.tensor([640.0] * 4 + [1.0] * 4)
    candidate = (logits.sigmoid() * pixels * torch.tensor([1.0] * 4 + [not lost] * 4)).bfloat16()
    assert compare(candidate, logits.bfloat16().sigmoid() * pixels.bfloat16()).passed != lost
