"""Ties inside a derivative, such as a ReLU's input that is zero but for rounding.

A flip there leaves the output alone, and changes gradients by far more than rounding. So the same call is made again
with other rounding, one way and then the other, to see what its own ties can do. In fp32 it has so few that eager often
flips none. In a coarser precision it has so many that the noise of a deep model's gradients is over the ceiling.
"""

import statistics
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchqual._util.ranks import on_any_rank
from torchqual._util.tree import has_storage
from torchqual.comparison.precision import FLOAT32, for_flipped_ties
from torchqual.findings import Caveat, CaveatKind, CheckId, Finding
from torchqual.judge import Judgement, Sides, judge
from torchqual.judge.sides import listed
from torchqual.record.recording import CallRecord
from torchqual.record.reference import Reference

NOISY = 1 / 8
"""Of the ceiling. In a coarser precision than fp32, a gradient with less noise has no flips to speak of."""
FURTHER = 2
"""Than any sample is from eager, that the candidate may be."""
SIZE_ROOM, LEAST_SIZE_ROOM = 6, 0.25
"""A gradient's norm may be off by this many times the most that a sample's is, or by this share of their noise."""
ANGLE_ROOM = 4
"""Times the range of the samples' cosines with golden."""
LEAST_SLICE = 8


def has_rare_flips(reference: Reference) -> bool:
    return reference.precision.eps == FLOAT32.eps


def may_be_flips(found: Judgement, sides: Sides) -> bool:
    paths, ceiling = _wrong_gradients(found), for_flipped_ties(sides.reference.precision).ceiling
    outputs = [each.output for each in found.measured if each.check is CheckId.GRADIENTS and each.output.path in paths]
    if not has_rare_flips(sides.reference):
        least = NOISY * sides.reference.precision.ceiling
        outputs = [each for each in outputs if each.noise is None or each.noise > least * each.rms]
    is_small = bool(sides.reference.golden) and any(each.mean <= ceiling * each.rms for each in outputs)
    return on_any_rank(is_small) and not on_any_rank(not all(each.numeric for each in found.failures))


def judge_flips(found: Judgement, sides: Sides) -> Judgement:
    """`sides` has the opposite samples. Where they show flips, only what those cannot explain is still wrong."""
    paths = _wrong_gradients(found)
    measures = [(each.finding, each.times_further(), each.beyond_flips()) for each in _doubted(found, sides)]
    if has_rare_flips(sides.reference):
        explains = shows_flips(sides.noise, paths)
    else:
        explains = bool(measures) and statistics.median(further for _, further, _ in measures) <= FURTHER
    if not on_any_rank(explains):
        return found
    again = judge(replace(sides, gradient_ties=True))
    again.findings[:0] = [
        replace(each, text=f"{fault}, which flips do not explain") for each, _, fault in measures if fault
    ]
    again.reference = found.reference
    again.add([ties_caveat(paths)])
    return again


def rests_on_flips(judgement: Judgement) -> bool:
    return on_any_rank(any(each.kind is CaveatKind.GRADIENT_TIES for each in judgement.caveats))


def ties_caveat(paths: Collection[str]) -> Caveat:
    text = f"{listed(paths, 1) or 'on another rank'}: a derivative such as ReLU's has near ties on these inputs"
    return Caveat(CaveatKind.GRADIENT_TIES, f"{text}, so flips count as noise, in which a fault could hide")


def shows_flips(noise: Sequence[Reference], paths: Collection[str]) -> bool:
    """Whether two opposite samples fail to cancel, as a smooth model's do. Those would only be a looser limit."""

    def errors(sample: Reference) -> Iterator[Tensor | None]:
        pairs = zip(sample.eager.every, sample.golden.every if sample.golden else (), strict=False)
        found = (_gradients(pair, path) for pair in pairs for path in paths)
        return (each[0] - each[1] if each else None for each in found)

    return any(
        up is not None and down is not None and 2 * (up + down).norm() > (up - down).norm()
        for one, other in zip(noise[::2], noise[1::2], strict=False)
        for up, down in zip(errors(one), errors(other), strict=False)
    )


class _Doubted(NamedTuple):
    """One gradient that missed a limit, on each side."""

    finding: Finding
    candidate: Tensor
    eager: Tensor
    golden: Tensor
    samples: list[Tensor]

    def times_further(self) -> float:
        """From eager, than other rounding takes it. A golden that is far off for another reason changes nothing."""
        own, *others = (float((each - self.eager).norm()) for each in (self.candidate, *self.samples))
        return own / max(*others, 1e-30)

    def beyond_flips(self) -> str | None:
        """Under much noise the rule sees little. But flips hardly stretch a gradient, and wipe out no part of it."""
        return self._stretched() or self._turned() or self._lost()

    def _stretched(self) -> str | None:
        rounded, size = (self.eager, *self.samples), float(self.golden.norm())
        noise = max(float((each - self.golden).norm()) for each in rounded)
        own, *others = (float(each.norm()) for each in (self.candidate, *rounded))
        allowed = max(SIZE_ROOM * max(abs(each - size) for each in others), LEAST_SIZE_ROOM * noise)
        return None if abs(own - size) <= allowed else f"its norm is {own:.3g} and golden's {size:.3g}"

    def _turned(self) -> str | None:
        def cosine(one: Tensor) -> float:
            return float((one * self.golden.conj()).real.sum() / (one.norm() * self.golden.norm()).clamp_min(1e-30))

        own, *others = map(cosine, (self.candidate, *self.samples))
        lowest, room = min(others), ANGLE_ROOM * (max(others) - min(others))
        if lowest < 0.5 or own >= lowest - max(lowest / 2, room):
            return None
        return f"its cosine with golden is {own:.2f}, and no sample's is under {lowest:.2f}"

    def _lost(self) -> str | None:
        for axis, length in enumerate(self.golden.shape):
            if self.golden.numel() >= LEAST_SLICE * length:
                tensors = self.candidate, self.golden, self.eager, *self.samples
                norms = torch.stack([each.movedim(axis, 0).reshape(length, -1).norm(dim=1) for each in tensors])
                # In a tiny batch a slice may rest on one tie. Then others are zero too, or come and go.
                always, ever = (norms[1:] == 0).all(0), (norms[1:] == 0).any(0)
                if (ever & ~always).any() or 16 * always.sum() > length:
                    continue
                is_solid = (4 * norms[1:].amin(0) > norms[1:].amax(0)) & (16 * norms[1] > norms[1].median())
                if len(lost := (is_solid & (norms[0] == 0)).nonzero()):
                    return f"it is zero in {len(lost)} of {length} slices of axis {axis}, first at {int(lost[0])}"
        return None


def _doubted(found: Judgement, sides: Sides) -> Iterator[_Doubted]:
    reference = sides.reference
    for finding in (each for each in found.failures if each.check is CheckId.GRADIENTS):
        if ours := sides.candidate.find(finding.call or 1, finding.repeat):
            calls = [ours, *(reference.counterpart(each, ours) for each in (reference.eager, reference.golden))]
            named = _gradients(calls, finding.path)
            if named and (samples := _gradients([drawn for drawn, _ in sides.samples(ours) if drawn], finding.path)):
                yield _Doubted(finding, named[0], named[1], named[2], samples)


def _wrong_gradients(found: Judgement) -> list[str]:
    return list(dict.fromkeys(each.path for each in found.failures if each.check is CheckId.GRADIENTS and each.path))


def _gradients(calls: Sequence[CallRecord | None], path: str | None) -> list[Tensor]:
    """From all of them, or else from none."""
    found = [each.gradients.get(path) if each and path else None for each in calls]
    plain = [each for each in found if each is not None and has_storage(each)]
    if len(plain) < len(found) or len({each.shape for each in plain}) != 1:
        return []
    return [each.to(torch.promote_types(each.dtype, torch.float32)) for each in plain]
