"""One pass over a floating-point output: its size, and the distances between the three results."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchqual._util.errors import first_line
from torchqual.comparison import fused
from torchqual.comparison.outliers import outliers
from torchqual.comparison.spread import Block, Gatherer, Spread, blocks, position

# -1e4 as bfloat16 rounds it: the mildest value that models write for "masked out".
MASK_VALUE = -9984.0
OUTLIER = 1 / 8
"""Of the output's RMS. With no error as large, the limit on the maximum is the stricter one."""
KERNEL_BLOCK = 2**28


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


def fits_at_once(count: int, device: torch.device) -> bool:
    """Whether three results of this many elements may be copied to the device whole. Neighbours keep most of it."""
    return count <= block_size(device) or (
        device.type == "cuda" and 16 * count <= torch.cuda.mem_get_info(device)[0] / 8
    )


def counts_in_window(device: torch.device, count: int) -> bool:
    return device.type == "cuda" and count > 2**18 and not torch.are_deterministic_algorithms_enabled()


def parts(device: torch.device, *tensors: Tensor) -> Iterator[tuple[Block, list[Tensor]]]:
    """Matching blocks of tensors of one shape, on `device`."""
    for block in blocks(tensors[0].shape, block_size(device)):
        yield block, [_computable(tensor[block].to(device)) for tensor in tensors]


def extremes(tensor: Tensor, device: torch.device) -> tuple[float, float]:
    """The least and greatest element; NaN if there is one."""
    in_place = _is_on(tensor, device) and tensor.is_cuda and tensor.is_contiguous() and tensor.itemsize > 1
    ends = iter([tensor.aminmax()]) if in_place else (part.aminmax() for _, (part,) in parts(device, tensor))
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
    windowed = 0 < magnitude < math.inf and counts_in_window(device, eager.numel())
    ceiling = 16 * magnitude / unit if windowed else None

    use_kernel = golden is not None and finite and not masked and unit == 1 and fused.Kernel.suits(tensors, device)
    gathered = (use_kernel and _gather_by_kernel(reader)) or _gather(reader, ceiling)
    if not all(each.complete() for each in gathered.gatherers):
        gathered = _gather(reader, None)
    size, difference, error, noise = gathered.gatherers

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
        eager_rms=math.sqrt(float(gathered.eager_squares) / eager.numel()) * unit,
        difference=apart,
        error=off,
        noise=rounding,
        worst_difference=worst(apart, 1),
        worst_error=worst(off, 2) if off else (),
        constant=low == high,
    )


class _Gathered(NamedTuple):
    gatherers: list[Gatherer]
    """Of golden or else eager, candidate − eager, candidate − golden and eager − golden."""
    eager_squares: Tensor

    @classmethod
    def empty(cls, reader: Reader, plan: list[Block], ceiling: float | None = None) -> "_Gathered":
        def gatherer(*, slices: bool = True, quantile: bool = True, signed: bool = True) -> Gatherer:
            shape, device, unit = reader.tensors[1].shape, reader.device, reader.unit
            return Gatherer(shape, plan, device, unit, slices=slices, quantile=quantile, signed=signed, ceiling=ceiling)

        gatherers = [gatherer(quantile=False, signed=False), gatherer(slices=False, signed=False)]
        return cls([*gatherers, gatherer(), gatherer()], torch.zeros((), dtype=torch.float64, device=reader.device))


def _quantities(values: list[Tensor]) -> Iterator[Tensor]:
    """One at a time, since each is as large as a block."""
    ours, theirs, *truth = values
    yield values[-1].to(torch.float32, copy=True)
    yield (ours - theirs).float()
    for golden in truth:
        yield (ours - golden).float()
        yield (theirs - golden).float()


def _gather(reader: Reader, ceiling: float | None) -> _Gathered:
    gathered = _Gathered.empty(reader, reader.plan, ceiling)
    for number, block in enumerate(reader.plan):
        values = reader.load(block)
        for gatherer, quantity in zip(gathered.gatherers, _quantities(values), strict=False):
            gatherer.add(number, gatherer.reduce(quantity))
            del quantity
        flat = values[1].reshape(-1)
        gathered.eager_squares.add_(flat.dot(flat))
    return gathered


def _gather_by_kernel(reader: Reader) -> _Gathered | None:
    tensors, plan = reader.tensors, reader.plan
    if tensors[1].shape[-2:].numel() <= block_size(reader.device):  # no block cuts a plane, so none shows in a result
        plan = list(blocks(tensors[1].shape, KERNEL_BLOCK))
    tails, gathered = fused.Tails(tensors), None
    try:
        for number, block in enumerate(plan):
            quantities, squares = fused.reduce_block([each[block].contiguous() for each in tensors], tails.floors)
            gathered = gathered or _Gathered.empty(reader, plan)  # while the kernel runs
            for gatherer, reduced in zip(gathered.gatherers, quantities, strict=True):
                gatherer.add(number, reduced)
            gathered.eager_squares.add_(squares)
            del quantities, reduced
        agrees = fused.agrees_on_a_sample(tensors, tails.floors)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        fused.Kernel.distrust(f"raised {first_line(error)}")
        return None
    assert gathered
    below = tails.below(torch.stack([each.bins for each in gathered.gatherers[1:]]))
    if not agrees:
        fused.Kernel.distrust("disagrees with plain torch")
    if not agrees or below is None:
        return None
    for gatherer, counts in zip(gathered.gatherers[1:], below, strict=True):
        gatherer.bins += counts
    return gathered


def _is_on(tensor: Tensor, device: torch.device) -> bool:
    return tensor.device.type == device.type and device.index in (None, tensor.device.index)


def _computable(part: Tensor) -> Tensor:
    """FP8 tensors have no arithmetic of their own."""
    return part.float() if part.is_floating_point() and part.itemsize == 1 else part
