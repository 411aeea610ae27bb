"""Ties inside a derivative, such as a ReLU's input that is zero but for rounding.

A flip there leaves the output alone, and changes gradients by thousands of times their noise. In fp32 a call has so
few such ties that eager often flips none. They are found by rounding the same call too much, one way and then the
other: whatever is smooth cancels between the two, and each tie flips in one of them.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from torchqual._util.ranks import on_any_rank
from torchqual._util.tree import has_storage
from torchqual.comparison.precision import FLOAT32, for_flipped_ties
from torchqual.findings import Caveat, CaveatKind, CheckId
from torchqual.judge import Judgement, Sides, judge
from torchqual.judge.sides import listed
from torchqual.record.reference import Reference

CEILING = for_flipped_ties(FLOAT32).ceiling


def has_rare_flips(reference: Reference) -> bool:
    """In a coarser precision they are common, so every sample of the noise has its share of them."""
    return bool(reference.golden) and reference.precision.eps == FLOAT32.eps


def may_be_flips(found: Judgement, sides: Sides) -> bool:
    if not has_rare_flips(sides.reference):
        return False
    paths = _wrong_gradients(found)
    outputs = (each.output for each in found.measured if each.check is CheckId.GRADIENTS)
    is_small = any(each.mean <= CEILING * each.rms for each in outputs if each.path in paths)
    return on_any_rank(is_small) and not on_any_rank(not all(each.numeric for each in found.failures))


def judge_flips(found: Judgement, sides: Sides, calls: Collection[int]) -> Judgement:
    """`sides` has the opposite samples of those calls. `found` stands unless flips explain all that is wrong there."""
    paths = _wrong_gradients(found)
    if not on_any_rank(shows_flips(sides.noise, paths)):
        return found
    again = judge(replace(sides, gradient_ties=True))
    if on_any_rank(any(each.call in calls for each in again.failures)):
        return found
    again.reference = found.reference
    again.add([ties_caveat(paths)])
    return again


def ties_caveat(paths: Collection[str]) -> Caveat:
    text = f"{listed(paths, 1) or 'on another rank'}: a derivative such as ReLU's has near ties on these inputs"
    return Caveat(CaveatKind.GRADIENT_TIES, f"{text}, so flips count as noise, in which a small fault could hide")


def _wrong_gradients(found: Judgement) -> list[str]:
    return list(dict.fromkeys(each.path for each in found.failures if each.check is CheckId.GRADIENTS and each.path))


def shows_flips(noise: Sequence[Reference], paths: Collection[str]) -> bool:
    """Whether two opposite samples fail to cancel. Without that they would only be a looser limit."""
    for one, other in zip(noise[::2], noise[1::2], strict=False):
        for up, down in zip(_errors(one, paths), _errors(other, paths), strict=False):
            if up.shape == down.shape and 2 * (up + down).norm() > (up - down).norm():
                return True
    return False


def _errors(sample: Reference, paths: Collection[str]) -> Iterator[Tensor]:
    for eager, golden in zip(sample.eager.every, sample.golden.every if sample.golden else (), strict=False):
        for path in paths:
            ours, truth = eager.gradients.get(path), golden.gradients.get(path)
            if ours is not None and truth is not None and has_storage(ours) and has_storage(truth):
                yield ours - truth
