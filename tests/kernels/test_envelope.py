"""The rule for one buffer, on tensors alone."""

import pytest
import torch

from torchqual.comparison import envelope
from torchqual.comparison.envelope import MOST_SAMPLES, SHAKE, Envelope, Rounding

UNIT = 2**-7
BF16 = Rounding(UNIT, 1e-38, UNIT / 128)


def broken(actual, wide, noise=0.0, written=None, rounding=BF16):
    """`noise` is what the roundings inside the piece may move an element by."""
    generator = torch.Generator().manual_seed(1)
    found = Envelope(actual, wide.to(actual.dtype) if written is None else written, wide, rounding)
    for _ in range(MOST_SAMPLES // 2):
        drawn = SHAKE * noise * (2 * torch.rand(wide.shape, generator=generator) - 1)
        for sign in (1, -1):
            found.widen((wide + sign * drawn).to(wide.dtype))
    return {limit.statistic: limit for limit in found.limits(final=True) if not limit.held}


@pytest.fixture
def wide():
    torch.manual_seed(0)
    return torch.randn(128, 256) * torch.logspace(-4, 2, 256)


def test_rounding_passes(wide):
    noise = UNIT / 2 * wide.abs()
    assert not broken(wide.bfloat16(), wide)
    assert not broken((wide + noise * (2 * torch.rand_like(wide) - 1)).bfloat16(), wide, noise)


def test_one_small_element_is_judged_at_its_own_size(wide):
    actual = wide.clone()
    actual[5, 0] *= 1.03
    assert broken(actual.bfloat16(), wide)["max"].where == "[5, 0]"


def test_errors_that_no_single_element_shows_fail_on_average(wide):
    noise = UNIT / 2 * wide.abs()
    assert set(broken((wide + 8 * noise * (2 * torch.rand_like(wide) - 1)).bfloat16(), wide, noise)) == {"mean"}


def test_a_scale_far_below_the_last_place_fails(wide):
    assert set(broken((wide * 1.0005).bfloat16(), wide)) == {"gain"}


def test_equal_elements_that_round_alike_are_no_error_of_scale():
    wide = torch.full((4096,), 1 + UNIT / 2 - 1e-7)
    assert not broken(torch.full_like(wide, 1 + UNIT).bfloat16(), wide)


def test_a_library_that_rounds_much_as_written_may_do_so_compiled(wide):
    one, other = ((wide * (1 + 0.05 * torch.randn_like(wide))).bfloat16() for _ in range(2))
    assert broken(one, wide)
    assert not broken(one, wide, written=other)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_passes_only_where_the_graph_has_it(wide, value):
    actual = wide.bfloat16()
    actual[1, 2] = value
    assert broken(actual, wide)["max"].where == "[1, 2]"
    wide[1, 2] = value
    assert not broken(actual, wide)


def test_a_wide_run_that_breaks_down_excuses_nothing(wide):
    written = wide.bfloat16()
    found = Envelope(2 * written, written, torch.full_like(wide, torch.nan), BF16)
    assert not any(limit.held for limit in found.limits(final=False))


def test_an_integer_may_differ_only_where_a_shaken_run_does():
    wide, actual = torch.tensor([1, 2, 3]), torch.tensor([1, 7, 3])
    for shaken, passes in (([1, 4, 3], True), ([0, 2, 3], False)):
        found = Envelope(actual, wide, wide, Rounding(0, 0, 0))
        found.widen(torch.tensor(shaken))
        assert all(limit.held for limit in found.limits(final=True)) is passes


def test_an_element_outside_the_sample_is_judged(wide, monkeypatch):
    monkeypatch.setattr(envelope, "SAMPLE", 100)
    actual = wide.t().contiguous().t().bfloat16()
    actual[77, 5] = 0
    assert broken(actual, wide)["max"].where == "[77, 5]"
