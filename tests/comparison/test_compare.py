import copy
import dataclasses
import functools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from torchqual import Bounds, compare
from torchqual.findings import Basis, Kind

seeded = settings(max_examples=40, derandomize=True, database=None, deadline=None)
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@functools.cache
def results(dtype):
    """A correct candidate, which rounds in other places than eager does, then eager and golden: [1, 3, T, H, W]."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        layers = [nn.Conv3d(3, 8, 3, padding=1), nn.SiLU(), nn.Conv3d(8, 8, 1), nn.Tanh(), nn.Conv3d(8, 3, 1)]
        model, video = nn.Sequential(*layers).to(dtype), torch.randn(1, 3, 5, 32, 48).to(dtype)
        high = torch.float64 if dtype == torch.float32 else torch.float32
        wide = copy.deepcopy(model).to(high)
        fused = wide[2:](wide[:2](video.to(high)).to(dtype).to(high)).to(dtype)
        return fused, model(video), wide(video.to(high))


def missed(found):
    """The limits that the only output broke, by statistic."""
    (output,) = found.outputs
    return {limit.statistic: limit for limit in output.limits if not limit.held}


def bases(found):
    return {limit.basis for output in found.outputs for limit in output.limits}


def added(tensor, where, amount):
    changed = tensor.double()
    changed[where] += amount
    return changed.to(tensor.dtype)


# `noise` is eager's RMS distance from golden, or the last place where that is larger.
FAULTS = {
    "patch": lambda out, noise: added(out, np.s_[0, 1, 2, 9:13, 9:13], 30 * noise),
    "wild element": lambda out, noise: added(out, np.s_[0, 1, 2, 9, 9], 200 * noise),
    "row": lambda out, noise: added(out, np.s_[..., 7, :], 10 * noise),
    "last column": lambda out, noise: added(out, np.s_[..., -1], 10 * noise),
    "bias": lambda out, noise: added(out, ..., 2 * noise),
    "noise": lambda out, noise: added(out, ..., 5 * noise * torch.randn(out.shape, generator=torch.Generator())),
    "biased frame": lambda out, noise: added(out, np.s_[:, :, 3], 4 * noise),
    "shift": lambda out, noise: out.roll(1, -1),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_other_rounding_passes_with_and_without_golden(dtype):
    candidate, eager, golden = results(dtype)
    assert not torch.equal(candidate, eager)
    assert compare(candidate, eager, golden=golden).passed
    direct = compare(candidate, eager)
    assert direct.passed
    assert bases(direct) == {Basis.DIRECT}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_planted_fault_fails(dtype, fault):
    candidate, eager, golden = results(dtype)
    noise = float((eager.double() - golden).square().mean().sqrt())
    if dtype == torch.float32:
        noise = max(noise, 8 * 2**-23 * float(golden.abs().mean()))
    (mismatch,) = compare(FAULTS[fault](candidate, noise), eager, golden=golden).mismatches
    assert (mismatch.kind, mismatch.path) == (Kind.VALUES, "output")


def test_a_failure_says_where():
    candidate, eager, golden = results(torch.bfloat16)
    found = compare(added(candidate, np.s_[0, 1, 2, 9, 30], 1), eager, golden=golden)
    assert missed(found)["max"].where == "[0, 1, 2, 9, 30]"
    assert found.outputs[0].worst == (0, 1, 2, 9, 30)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("sign", [1, -1])
def test_the_reported_sensitivity_is_honest(dtype, sign):
    candidate, eager, golden = results(dtype)
    least = compare(candidate, eager, golden=golden).outputs[0].sensitivity
    for where, amount in ((..., least["bias"]), (np.s_[0, 0, 0, 3, 3], least["local"])):
        assert not compare(added(candidate, where, 1.5 * sign * amount), eager, golden=golden).passed


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("spoilt", [(0,), (1,), (0, 1)], ids=["candidate", "eager", "both"])
def test_non_finite_values_fail(value, spoilt):
    sides = [torch.arange(40.0), torch.arange(40.0)]
    for side in spoilt:
        sides[side][7] = value
    assert compare(*sides).mismatches[0].kind is (Kind.NON_FINITE_IN_BOTH if len(spoilt) == 2 else Kind.NON_FINITE)
    assert compare(*sides, bounds=Bounds(finite=False)).passed == (len(spoilt) == 2)


def test_a_mask_hides_no_fault():
    eager = torch.randn(8, 32).masked_fill(torch.rand(8, 32) < 0.5, torch.finfo(torch.float32).min)
    assert not compare(eager + 0.1, eager).passed
    assert not compare(eager + 0.1, eager, golden=eager.double()).passed


@dataclasses.dataclass
class Result:
    logits: object
    extra: object = None


X = torch.linspace(1, 2, 6).view(2, 3)


@pytest.mark.parametrize(
    ("candidate", "eager", "kind", "path"),
    [
        (X[None], X, Kind.SHAPE, "output"),
        (X.double(), X, Kind.DTYPE, "output"),
        ([X], (X,), Kind.STRUCTURE, "output"),
        ((X,), (X, X), Kind.STRUCTURE, "output[1]"),
        ({"a": X, "b": X}, {"a": X}, Kind.STRUCTURE, "output['b']"),
        (Result(X), Result(X, X), Kind.STRUCTURE, "output.extra"),
        (Result(X, 3), Result(X, 4), Kind.VALUES, "output.extra"),
        (X.numpy(), X, Kind.STRUCTURE, "type(output)"),
        (X.numpy() + 1, X.numpy(), Kind.VALUES, "output"),
        ({"loss": 1.5}, {"loss": 1.25}, Kind.VALUES, "output['loss']"),
        (torch.tensor([1, 2]), torch.tensor([1, 3]), Kind.VALUES, "output"),
    ],
)
def test_differences_are_named_by_path(candidate, eager, kind, path):
    assert compare(eager, copy.deepcopy(eager)).passed
    (mismatch,) = compare(candidate, eager).mismatches
    assert (mismatch.kind, mismatch.path) == (kind, path)


def test_a_reason_says_where_what_was_measured_and_what_was_allowed():
    (reason,) = compare(added(X, (0, 0), 0.5), X, bounds=Bounds(max=0.25)).reasons
    assert reason == "values: output: max 0.5 from eager, by the declared bounds, allowed 0.25, worst at [0, 0]"


def test_bounds_hold_beside_the_rule():
    candidate, eager, golden = results(torch.bfloat16)
    (limit,) = missed(compare(candidate, eager, golden=golden, bounds=Bounds(mean=1e-7))).values()
    assert (limit.basis, limit.allowed) == (Basis.BOUNDS, 1e-7)
    assert not compare(candidate + 0.05, eager, golden=golden, bounds=Bounds(mean=1)).passed


def test_a_share_of_integer_mismatches_can_be_admitted():
    eager = torch.arange(100)
    assert compare(eager.clamp(max=98), eager, bounds=Bounds(mismatches=0.01)).passed
    assert not compare(eager.clamp(max=97), eager, bounds=Bounds(mismatches=0.01)).passed


def test_an_eager_far_from_golden_is_no_licence():
    eager = torch.linspace(1, 2, 1000)
    found = compare(eager + 0.1, eager, golden=eager.double() + 1)
    assert not found.passed
    assert bases(found) == {Basis.DIRECT}


@pytest.mark.parametrize(
    ("output", "note"), [(torch.zeros(9), "all zero"), (torch.ones(9), "constant"), (torch.ones(0, 3), "empty")]
)
def test_an_output_that_cannot_show_a_fault_gets_a_note(output, note):
    found = compare(output, output, golden=output.double())
    assert found.passed
    assert note in found.notes[0]


@pytest.mark.parametrize("wrong", [{"mean": -1}, {"p99": math.nan}, {"max": "1"}, {"mismatches": 1}, {"mean": True}])
def test_wrong_bounds_are_refused_by_name(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        Bounds(**wrong)


def test_deep_nesting_is_refused():
    deep = functools.reduce(lambda inner, _: [inner], range(100), X)
    with pytest.raises(ValueError, match="nested more than 64"):
        compare(deep, deep)


def test_blocks_give_the_figures_of_one_piece(monkeypatch):
    candidate, eager, golden = results(torch.bfloat16)
    faulty = added(candidate, np.s_[0, 2, 4, 20:24, 40:44], 0.1)
    whole = compare(faulty, eager, golden=golden).outputs[0]
    monkeypatch.setattr("torchqual.comparison.measure.block_size", lambda device: 2048)
    split = compare(faulty, eager, golden=golden).outputs[0]
    assert "[0, 2, 4, 20:24, 40:44]" in [limit.where for limit in split.limits]
    assert [limit.used for limit in split.limits] == pytest.approx([limit.used for limit in whole.limits], rel=1e-4)


def test_past_two_to_the_22_the_p99_is_within_one_per_cent_and_strict():
    apart = torch.rand(2**22 + 64, generator=torch.Generator().manual_seed(0)).view(-1, 64)
    found, exact = compare(apart, torch.zeros_like(apart)), np.quantile(apart.numpy(), 0.99)
    assert exact <= found.p99 <= 1.01 * exact
    assert found.mean == pytest.approx(float(apart.double().mean()), rel=1e-5)


@seeded
@given(st.lists(st.integers(1, 19), max_size=4), st.sampled_from(DTYPES), st.integers(0, 99))
def test_figures_agree_with_numpy(shape, dtype, seed):
    one, other = torch.randn(2, *shape, generator=torch.Generator().manual_seed(seed)).to(dtype)
    found, apart = compare(one, other), (one.double() - other.double()).abs().numpy()
    expected = apart.mean(), np.quantile(apart, 0.99), apart.max()
    assert (found.mean, found.p99, found.max) == pytest.approx(expected, rel=1e-4)


@seeded
@given(st.lists(st.integers(1, 19), max_size=3), st.integers(-30, 30), st.integers(0, 99))
def test_the_verdict_does_not_depend_on_the_scale(shape, exponent, seed):
    golden = (1 + torch.rand(shape, generator=torch.Generator().manual_seed(seed)).double()) * 10.0**exponent
    eager = golden.float()
    assert compare(eager.nextafter(2 * eager), eager, golden=golden).passed
    assert not compare(eager * 1.001, eager, golden=golden).passed


def sensitive_tokens(seed):
    """A few tokens are far off, above all in one channel, as in a bf16 Whisper encoder. Each run has its own."""
    generator = torch.Generator().manual_seed(seed)
    noise = 0.01 * torch.randn(1500, 384, generator=generator)
    for row in torch.randint(0, 700, (6,), generator=generator):
        noise[row] *= 20
        noise[row, 17] = 4
    return noise


def flipped_pixels(seed):
    noise = torch.zeros(1500 * 384)
    noise[torch.randint(0, noise.numel(), (5,), generator=torch.Generator().manual_seed(seed))] = 4
    return noise.view(1500, 384)


@pytest.mark.parametrize("noise", [sensitive_tokens, flipped_pixels])
def test_outliers_of_the_kind_that_eager_has_pass_wherever_they_fall(noise):
    golden = torch.randn(1500, 384, generator=torch.Generator().manual_seed(0))
    for seed in range(1, 20, 2):
        assert compare((golden + noise(seed)).bfloat16(), (golden + noise(seed + 1)).bfloat16(), golden=golden).passed


@pytest.mark.parametrize(
    ("where", "amount", "statistic", "named"),
    [
        (np.s_[801, 90], 10, "lone element", "[801, 90]"),
        (np.s_[801:805, 90:94], 1, "solid patch", "[801:805, 90:94]"),
    ],
)
def test_eagers_outliers_hide_no_stray_write(where, amount, statistic, named):
    golden = torch.randn(1500, 384, generator=torch.Generator().manual_seed(0))
    candidate = golden + sensitive_tokens(1)
    candidate[where] += amount
    found = compare(candidate.bfloat16(), (golden + sensitive_tokens(2)).bfloat16(), golden=golden)
    assert missed(found)[statistic].where == named


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
@pytest.mark.parametrize("stray", [0.0, 1e-30, 1e9], ids=["in the window", "below it", "above it"])
def test_counting_in_a_window_gives_the_figures_of_counting_every_bin(monkeypatch, device, stray):
    golden = torch.randn(5, 1024, 1024, generator=torch.Generator().manual_seed(0)).to(device)
    golden[0, :100] = 0
    eager, candidate = golden.bfloat16(), (golden * 1.002).bfloat16()
    candidate[0, :100] = stray
    found = []
    for windowed in (True, False):
        monkeypatch.setattr("torchqual.comparison.measure.counts_in_window", lambda *_, answer=windowed: answer)
        found.append(compare(candidate, eager, golden=golden))
    assert found[0].outputs == found[1].outputs


def test_noise_that_flips_take_over_the_ceiling_gives_the_room_of_the_ceiling_and_no_more():
    torch.manual_seed(0)
    golden = torch.randn(100, 200)

    def off_by(share):
        return (golden + share * torch.randn_like(golden)).bfloat16()

    def passes(candidate, eager, flips=True):
        return compare(off_by(candidate), off_by(eager), golden=golden, flips=flips).passed

    assert [passes(0.12, 0.09), passes(0.12, 0.12), passes(0.12, 0.3)] == [True] * 3
    assert [passes(0.25, 0.3), passes(0.01, 0.7), passes(0.12, 0.12, flips=False)] == [False] * 3


def test_a_noisy_gradient_may_have_the_tail_of_its_own_noise():
    torch.manual_seed(0)
    golden = torch.randn(20_000)
    golden[:3] = 30

    def noisy(sign):
        values = golden * (1 + 0.02 * torch.randn_like(golden))
        values[:3] += sign * 12
        return values.bfloat16()

    eager, candidate = noisy(1), noisy(0.5)
    assert compare(candidate, eager, golden=golden, scale=1.0).passed
    candidate[7] += 40
    assert not compare(candidate, eager, golden=golden, scale=1.0).passed
