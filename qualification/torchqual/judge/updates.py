"""The steps that an optimiser takes within a call.

Where a gradient is only rounding, Adam makes a whole step of it, in either direction. So a step is judged only at
the elements whose gradients have agreed between the sides so far.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from torchqual.findings import CheckId, Finding, Kind
from torchqual.judge.sides import Sides, finding_in
from torchqual.record.bits import sample_of
from torchqual.record.recording import CallRecord, gradient_path

AGREEMENT = 0.25
"""Of eager's gradient at an element."""
LEAST_SHARE, MOST_SHARE = 0.01, 0.5
"""Of eager's step. The candidate's may always be off by the first, and by more than the second only if eager's is."""
NOISE_ROOM, LEAST_NOISE_ROOM, GRADIENT_ROOM = 4.0, 1.5, 8.0
FLIPS = 3
"""How many 16-bit weights may round the other way, however few there are."""


def wrong_updates(sides: Sides) -> Iterator[Finding]:
    trusted: dict[str, Tensor] = {}
    disagreement: dict[str, float] = {}
    if not any(call.updates for call in (*sides.candidate.every, *sides.reference.eager.every)):
        return
    for ours, theirs in sides.pairs():
        for name in ours.trained & theirs.trained:
            actual, expected = (sample_of(call.gradients[gradient_path(name)]) for call in (ours, theirs))
            if actual.shape != expected.shape:
                continue  # the gradients check says so
            apart, size = (actual - expected).abs().double(), expected.abs().double()
            agreed = apart <= AGREEMENT * size
            # Of a gradient that is rounding throughout, some elements agree by chance.
            trusted[name] = trusted.get(name, agreed) & agreed & (agreed[size > 0].float().mean().nan_to_num(1) >= 0.5)
            share = float(apart[agreed].sum() / size[agreed].sum()) if size[agreed].any() else 0.0
            disagreement[name] = max(disagreement.get(name, 0.0), share)
        golden = sides.reference.counterpart(sides.reference.golden, ours)
        for name in theirs.updates | ours.updates:
            if not theirs.updates and not (golden and golden.updates):
                text = "the candidate changed it, and eager did not"
                yield finding_in(ours, CheckId.SIDE_EFFECTS, Kind.STATE, name, text)
            elif name in trusted and trusted[name].any():
                yield from _judge(name, ours, theirs, golden, trusted[name], disagreement[name])


def _judge(
    name: str, ours: CallRecord, theirs: CallRecord, golden: CallRecord | None, where: Tensor, disagreement: float
) -> Iterator[Finding]:
    def step(call: CallRecord) -> Tensor:
        before, after = call.updates.get(name) or (torch.zeros(where.shape),) * 2
        wide = torch.promote_types(after.dtype, torch.float64)
        return (after.to(wide) - before.to(wide))[where]

    weight = (theirs.updates.get(name) or ours.updates[name]).before[where]
    actual, expected = step(ours), step(theirs)
    finite = expected.isfinite()
    if not finite.any():
        return
    last_place = (torch.finfo(weight.dtype).eps * weight.abs().double())[finite]
    # In 16 bits a whole step may be one last place, so that is no allowance there.
    apart = (actual - expected).abs()[finite] - (last_place if weight.itemsize > 2 else 0)
    error, size = float(apart.clamp_min(0).sum()), float(expected[finite].abs().sum())
    noise = 0.0
    if golden:  # its step as eager's dtype would have kept it
        kept = (weight + step(golden)).to(weight.dtype) - weight.to(expected.dtype)
        noise = float((expected - kept)[finite].abs().sum())
    usual = max(NOISE_ROOM * noise, (LEAST_SHARE + GRADIENT_ROOM * disagreement) * size)
    flip = max(expected[finite].abs().max(), min(actual[finite].abs().max(), last_place.max()))
    allowed = max(min(usual, MOST_SHARE * size), LEAST_NOISE_ROOM * noise) + (
        FLIPS * float(flip) if weight.itemsize <= 2 else 0.0
    )
    if not error <= allowed:
        count = int(finite.count_nonzero())
        figures = f"{error / count:.3g} from eager's step of {size / count:.3g}, allowed {allowed / count:.3g}"
        text = f"its step is on average {figures}"
        yield finding_in(ours, CheckId.SIDE_EFFECTS, Kind.UPDATE, name, text, numeric=True)
