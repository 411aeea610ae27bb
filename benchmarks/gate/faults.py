"""Faults to plant in a correct output. None of them looks at a gate's limits."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

LARGE = 1000
"""Elements from which a shift of the size of the noise can be told from the noise."""
FEW = 16
LEAST_SIZE = 1e-4
"""Of a channel that is worth losing: fp16 has no normal number much smaller."""


def planted(output: Tensor, eager: Tensor, golden: Tensor, usual_noise: float) -> Iterator[tuple[str, Tensor]]:
    """`usual_noise` is over all the calls, since a tiny output's own may be small by luck."""
    size = float(golden.double().square().mean().sqrt())
    noise = float((eager.double() - golden.double()).square().mean().sqrt())
    middle = tuple(length // 2 for length in output.shape)

    def added(where: Any, amount: Any) -> Tensor:
        changed = output.to(torch.float64, copy=True)
        changed[where] += amount
        return changed.to(output.dtype)

    yield "NaN", added(middle, torch.nan)
    yield "extra axis", output[None]
    yield "other dtype", output.double()
    # An output that is only what rounding left of zero has no size to be wrong by.
    if noise >= size / 10:
        return
    yield "wild element", added(middle, 10 * size)
    yield "scaled", output * (1 + max(0.001 if output.dtype == torch.float32 else 0.25, 20 * usual_noise / size))
    if (channels := small_channels(eager, golden)) is not None:
        yield "small channels lost", added(channels, -output[channels].double())
    if output.numel() < LARGE:
        return
    yield "shift by one", output.roll(1, -1)
    yield "bias of twice the noise", added(..., 2 * noise)
    yield "five times the noise", added(..., 5 * noise * torch.randn(output.shape, generator=torch.Generator()))
    if output.ndim > 1 and min(output.shape[-2:]) >= 8:
        rows, columns = (slice(at, at + 4) for at in middle[-2:])
        yield "4×4 patch", added((*middle[:-2], rows, columns), size)
        yield "row", added((..., middle[-2], slice(None)), size)
        yield "last column", added((..., -1), size)


def small_channels(eager: Tensor, golden: Tensor) -> tuple[slice | Tensor, ...] | None:
    """Those under a hundredth of the largest, where they are a quarter of an axis and eager gets them within 1%."""
    for axis, length in enumerate(golden.shape):
        truth, theirs = (side.double().movedim(axis, 0).reshape(length, -1) for side in (golden, eager))
        sizes = truth.abs().mean(1)
        small = (sizes < sizes.max() / 100) & (sizes > LEAST_SIZE)
        truth, theirs = truth[small], theirs[small]
        if len(truth) >= length / 4 and truth.numel() >= FEW and (theirs - truth).norm() < truth.norm() / 100:
            return (*[slice(None)] * axis, small)
    return None
