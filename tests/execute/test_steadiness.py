"""Which rounds of a timing count."""

import random
import statistics

import pytest
from trials import CPU, Net

from torchqual.declare.subject import Subject
from torchqual.trial import steadiness, timing


def rounds_on_a_host(paces, seed=0):
    """Eager waits for the host once that is slow, and the compiled side hardly does. The true speed-up is 1.4."""
    noise = random.Random(seed)
    return [[max(14, 10 * pace) * noise.uniform(1, 1.02), (9.8 + pace / 5) * noise.uniform(1, 1.02)] for pace in paces]


def speedup(rounds):
    eager, compiled = map(statistics.median, zip(*rounds, strict=True))
    return eager / compiled


def test_a_slow_host_does_not_flatter_the_speedup():
    rounds = rounds_on_a_host([2.5] * 30 + [1] * 15 + [2] * 40)
    assert speedup(rounds) > 1.9
    assert not steadiness.is_steady(rounds)
    assert speedup(steadiness.undisturbed(rounds, 7)) == pytest.approx(1.4, rel=0.01)
    low, high = steadiness.interval(1.4, [speedup([part]) for part in steadiness.by_part(rounds)])
    assert low < 1.4 < 1.9 < high


def test_a_still_host_keeps_every_round_and_gives_a_narrow_interval():
    rounds = rounds_on_a_host([1] * 40)
    assert steadiness.is_steady(rounds)
    assert steadiness.undisturbed(rounds, 7) == rounds
    low, high = steadiness.interval(speedup(rounds), [speedup([part]) for part in steadiness.by_part(rounds)])
    assert low < speedup(rounds_on_a_host([1] * 40, seed=1)) < high < 1.1 * low


@pytest.mark.parametrize(("slow", "made"), [(0, 10), (8, 16)])
def test_an_unsteady_timing_goes_on(monkeypatch, slow, made):
    times = iter([2.0] * slow + [1.0] * 100)
    monkeypatch.setattr(timing, "MOST_ROUNDS", 10)
    monkeypatch.setattr(timing.Passes, "time", lambda self: next(times))
    side = Subject(Net, CPU).side()
    (timed,) = timing.time_sides({"eager": side}, side.calls()).values()
    assert (timed.median_s, len(timed.samples_s) + timed.disturbed, timed.disturbed) == (1.0, made, slow)
