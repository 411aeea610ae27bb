"""One pass over a floating-point output: its size, and the distances between the three results."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchqual.comparison.outliers import outliers
from torchqual.comparison.spread import Block, Gatherer, Spread, blocks, position

# -1e4 as bfloat16 rounds it: the mildest value that models write for "masked out".
MASK_VALUE = -9984.0
OUTLIER = 1 / 8
"""Of the output's RMS. With no error as large, the limit on the maximum is the stricter one."""


@dataclass(frozen=True)
class Reader:
    """Gives matching blocks of the candidate, eager and, if there is one, golden, ready for arithmetic."""

    tensors: list[Tensor]
    plan: list[Block]
    device: torch.device
    unit: float
    """What the values are divided by, to keep their squares in range."""
    finite: bool
    mask: float | None

    def load(self, block: Block) -> list[Tensor]:
        """Non-finite elements, and mask values that both sides share, are read as zero."""
        values = [self._widened(_computable(tensor[block].to(self.device))) for tensor in self.tensors]
        if self.finite and self.mask is None:
            return values
        skip = ~(values[0].isfinite() & values[1].isfinite())
        if self.mask is not None:
            skip |= (values[1] == self.mask / self.unit) & (values[0] == values[1])
        return [value.masked_fill(skip, 0) for value in values]

    def _widened(self, values: Tensor) -> Tensor:
        if self.unit != 1:
            return values.double() / self.unit
        return values if values.itemsize > 2 else values.float()


@dataclass(frozen=True)
class Measurement:
    reader: Reader
    size: Spread
    """Of golden, or of eager without one."""
    eager_rms: float
    difference: Spread
    """Candidate − eager."""
    error: Spread | None
    """Candidate − golden."""
    noise: Spread | None
    """Eager − golden."""
    worst_difference: tuple[int, ...]
    worst_error: tuple[int, ...]
    constant: bool


def block_size(device: torch.device) -> int:
    """On a CPU, what stays in cache; on a GPU, what hides the launches in about 320 MiB."""
    return 2**20 if device.type == "cpu" else 2**24


def counts_in_window(device: torch.device, count: int) -> bool:
    return device.type == "cuda" and count > 2**18 and not torch.are_deterministic_algorithms_enabled()


def parts(device: torch.device, *tensors: Tensor) -> Iterator[tuple[Block, list[Tensor]]]:
    """Matching blocks of tensors of one shape, on `device`."""
    for block in blocks(tensors[0].shape, block_size(device)):
        yield block, [_computable(tensor[block].to(device)) for tensor in tensors]


def extremes(tensor: Tensor, device: torch.device) -> tuple[float, float]:
    """The least and greatest element; NaN if there is one."""
    ends = (part.aminmax() for _, (part,) in parts(device, tensor))
    low, high = next(ends)
    for least, greatest in ends:
        low, high = low.minimum(least), high.maximum(greatest)
    return float(low), float(high)


def measure(
    candidate: Tensor,
    eager: Tensor,
    golden: Tensor | None,
    device: torch.device,
    span: tuple[float, float],
    finite: bool,
    *,
    any_range: bool = False,
) -> Measurement:
    """`span` is eager's extremes, and `finite` says whether the candidate and eager are."""
    low, high = span
    masked = -math.inf < low <= MASK_VALUE
    magnitude = max(abs(high), 0.0 if masked else abs(low))
    extreme = 0 < magnitude < 1e-8 or 1e8 < magnitude < math.inf
    unit = 2.0 ** max(round(math.log2(magnitude)), -1000) if extreme else 1.0
    tensors = [candidate, eager] if golden is None else [candidate, eager, golden]
    plan = list(blocks(eager.shape, block_size(device)))
    reader = Reader(tensors, plan, device, unit, finite, low if masked else None)
    windowed = not any_range and 0 < magnitude < math.inf and counts_in_window(device, eager.numel())
    ceiling = 16 * magnitude / unit if windowed else None

    def gatherer(*, slices: bool = True, quantile: bool = True, signed: bool = True) -> Gatherer:
        return Gatherer(
            eager.shape, plan, device, unit, slices=slices, quantile=quantile, signed=signed, ceiling=ceiling
        )

    size, difference = gatherer(quantile=False, signed=False), gatherer(slices=False, signed=False)
    error, noise = gatherer(), gatherer()
    squares = torch.zeros((), dtype=torch.float64, device=device)
    for number, block in enumerate(plan):
        ours, theirs, *truth = values = reader.load(block)
        size.add(number, values[-1].to(torch.float32, copy=True))
        difference.add(number, (ours - theirs).float())
        flat = theirs.reshape(-1)
        squares += flat.dot(flat)
        if truth:
            error.add(number, (ours - truth[0]).float())
            noise.add(number, (theirs - truth[0]).float())

    del ours, theirs, truth, values, flat
    if not all(each.complete() for each in (difference, error, noise)):
        return measure(candidate, eager, golden, device, span, finite, any_range=True)

    def worst(spread: Spread, reference: int) -> tuple[int, ...]:
        values = reader.load(spread.worst_block)
        distance = (values[0] - values[reference]).abs()
        return position(int(distance.argmax()), distance.shape, spread.worst_block)

    def with_outliers(spread: Spread, side: int) -> Spread:
        def error_in(block: Block) -> Tensor:
            values = reader.load(block)
            return (values[side] - values[2]).abs()

        return replace(spread, outliers=outliers(((block, error_in(block)) for block in plan), unit))

    whole, apart = size.result(), difference.result()
    off, rounding = (None, None) if golden is None else (error.result(), noise.result())
    if off and rounding and max(off.max, rounding.max) > OUTLIER * whole.rms:
        off, rounding = with_outliers(off, 0), with_outliers(rounding, 1)
    return Measurement(
        reader=reader,
        size=whole,
        eager_rms=math.sqrt(float(squares) / eager.numel()) * unit,
        difference=apart,
        error=off,
        noise=rounding,
        worst_difference=worst(apart, 1),
        worst_error=worst(off, 2) if off else (),
        constant=low == high,
    )


def _computable(part: Tensor) -> Tensor:
    """FP8 tensors have no arithmetic of their own."""
    return part.float() if part.is_floating_point() and part.itemsize == 1 else part
