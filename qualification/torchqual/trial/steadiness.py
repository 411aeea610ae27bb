"""Which rounds of a timing count. On a shared machine a core can run at half its speed for seconds on end.

That slows eager, which launches each kernel from Python, more than compiled code, and so flatters the speed-up.
A disturbance only ever adds time, so the quick rounds are the true ones.
"""

import itertools
import statistics
from collections.abc import Sequence

Rounds = Sequence[Sequence[float]]
"""For each round, the seconds of each side."""
STEADY = 1.05
PARTS = 4
DRIFT = 1.03
"""What two processes differ by on a still machine."""


def is_steady(rounds: Rounds) -> bool:
    return 2 * len(undisturbed(rounds, least=0)) >= len(rounds)


def undisturbed(rounds: Rounds, least: int) -> Rounds:
    """Those in which every side is near its own quickest tenth, or else the `least` that come nearest."""
    floors = [sorted(side)[len(side) // 10] or 1e-12 for side in zip(*rounds, strict=True)]
    slowdowns = [max(time / floor for time, floor in zip(each, floors, strict=True)) for each in rounds]
    limit = max([STEADY, *sorted(slowdowns)[:least]])
    return [each for each, slowdown in zip(rounds, slowdowns, strict=True) if slowdown <= limit]


def by_part(rounds: Rounds) -> Rounds:
    """The medians that each quarter of the timing would have given by itself."""
    edges = [len(rounds) * number // PARTS for number in range(PARTS + 1)]
    parts = (undisturbed(rounds[start:end], least=2) for start, end in itertools.pairwise(edges))
    return [[statistics.median(side) for side in zip(*part, strict=True)] for part in parts]


def interval(speedup: float, by_parts: Sequence[float]) -> tuple[float, float]:
    return min(speedup, *by_parts) / DRIFT, max(speedup, *by_parts) * DRIFT
