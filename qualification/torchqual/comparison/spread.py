"""Statistics of one error tensor, gathered block by block so that memory does not grow with its size."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

TILE = 4
LEAST_SLICE = TILE * TILE  # smaller slices say no more than the maximum does
MOST_SLICES = 2**20
EXACT_P99 = 2**22
# The top 16 bits of a float32 keep 7 of its mantissa, so a bin is at most 0.8% wide.
BIN_SHIFT, BINS = 16, 2**15
WINDOW = 64 * 128
"""Bins that fit a GPU's shared memory, where counting is twenty times as fast."""

Block = tuple[slice, ...]


@dataclass(frozen=True)
class Slice:
    """The worst slice of one family: along an axis, or among the tiles, rows or columns."""

    value: float
    where: str
    size: int


class _Patches(NamedTuple):
    """Each block's worst patch of one family. They stay in tensors, so that a GPU is not waited for."""

    means: Tensor
    places: Tensor
    grids: dict[int, tuple[tuple[int, ...], tuple[int, int]]]
    """By block: the shape that a place counts in, and the patch's extent."""


class Sums(NamedTuple):
    rows: Tensor
    """Over the last axis, or over all where no slice is judged."""
    columns: Tensor | None
    """Over the axis before it, and over the others too where no patch is judged."""


class Reduced(NamedTuple):
    """What is kept of one block."""

    sizes: Sums
    signed: Sums
    squares: Tensor
    peaks: Tensor
    """The greatest size, or that of each row."""
    tiles: Tensor | None
    counts: Tensor | None
    """By bin."""


@dataclass(frozen=True)
class Spread:
    count: int
    mean: float
    rms: float
    max: float
    bias: float
    worst_block: Block
    p99: float
    """Rounded up where it is not exact; `p99_low` is rounded down."""
    p99_low: float
    slices: dict[str, Slice] = field(default_factory=dict)
    slice_biases: dict[str, Slice] = field(default_factory=dict)
    octaves: dict[int, int] = field(default_factory=dict)
    outliers: dict[str, Slice] = field(default_factory=dict)
    least_slices: dict[int, float] = field(default_factory=dict)
    """By axis, the least mean of a slice that is not all zero."""


def blocks(shape: Sequence[int], limit: int) -> Iterator[Block]:
    """Index tuples that cover `shape` in pieces of about `limit` elements, and never cut a tile."""
    steps, room = [], limit
    for axis in reversed(range(len(shape))):
        if axis == len(shape) - 1:
            step = min(shape[axis], room // (TILE if len(shape) > 1 else 1))
        else:
            step = min(shape[axis], room)
        if axis >= len(shape) - 2 and step < shape[axis]:
            step = max(TILE, step - step % TILE)
        steps.append(max(step, 1))
        room //= steps[-1]
    starts = [range(0, size, step) for size, step in zip(shape, reversed(steps), strict=True)]
    for corner in itertools.product(*starts):
        yield tuple(slice(start, start + step) for start, step in zip(corner, reversed(steps), strict=True))


def position(flat_index: int, shape: Sequence[int], block: Block) -> tuple[int, ...]:
    """Where element `flat_index` of a block with this shape is in the whole tensor."""
    index = []
    for size, part in zip(reversed(shape), reversed(block), strict=True):
        flat_index, offset = divmod(flat_index, size)
        index.append(part.start + offset)
    return tuple(reversed(index))


class Gatherer:
    """Takes float32 blocks of a signed error. `unit` undoes the scaling that keeps their squares in range."""

    def __init__(
        self,
        shape: Sequence[int],
        plan: list[Block],
        device: torch.device,
        unit: float,
        *,
        slices: bool,
        quantile: bool,
        signed: bool,
        ceiling: float | None = None,
    ) -> None:
        """With `ceiling`, only errors in the 64 octaves under it are counted; `complete` tells if those were all."""
        self.shape, self.count, self.unit = tuple(shape), math.prod(shape), unit
        self.quantile = quantile
        axes = [
            axis
            for axis, size in enumerate(shape)
            if slices and 1 < size <= MOST_SLICES and self.count // size >= LEAST_SLICE
        ]
        self.sums = {axis: torch.zeros(shape[axis], dtype=torch.float64, device=device) for axis in axes}
        self.signed_sums = {axis: torch.zeros_like(sums) for axis, sums in self.sums.items() if signed}
        self.local = slices and len(shape) > 1
        self.bins = torch.zeros(BINS if quantile else 0, dtype=torch.int64, device=device)
        self.kept: list[Tensor] = []
        self.window = None
        if quantile and ceiling:
            top = (math.frexp(ceiling)[1] + 127) * 128
            self.window = slice(top - WINDOW, top)
            self.nonzero = self.bins.new_zeros(())
        # Made beforehand: a small tensor kept from each block would pin that block's memory in the host's heap.
        self.blocks, self.totals = plan, torch.zeros(len(plan), 4, dtype=torch.float32, device=device)
        self.peak_rows: dict[int, tuple[Tensor, torch.Size]] = {}
        self.patches = {
            family: _Patches(self.totals.new_full((len(plan),), -1), self.bins.new_zeros(len(plan)), {})
            for family in (("tile", "row", "column") if self.local else ())
        }

    def reduce(self, error: Tensor) -> Reduced:
        """Overwrites `error`, a block that must be dense, in any order of axes."""
        signed = self._sums(error, self.signed_sums)
        size = error.abs_()
        sizes = Sums(size.sum(-1), size.sum(-2)) if self.local else self._sums(size, self.sums)
        flat = size.as_strided((size.numel(),), (1,))
        tiles = None
        if self.local and min(size.shape[-2:]) >= TILE:
            strips = size.unfold(-2, TILE, TILE).sum(-1)[..., : size.shape[-1] // TILE * TILE]
            tiles = sum((strips[..., k::TILE] for k in range(1, TILE)), strips[..., ::TILE])
        if self.quantile and self.count <= EXACT_P99:
            self.kept.append(flat)
        return Reduced(sizes, signed, flat.dot(flat), flat.amax(), tiles, self._counts(flat) if self.quantile else None)

    def add(self, number: int, reduced: Reduced) -> None:
        """Takes that block of the plan."""
        block, peak = self.blocks[number], reduced.peaks
        if peak.ndim:
            peak, place = peak.reshape(-1).max(0)
            self.peak_rows[number] = place, reduced.peaks.shape
        figures = [reduced.sizes.rows.sum(), reduced.squares, peak, reduced.signed.rows.sum()]
        torch.stack(figures, out=self.totals[number])
        self._add_slices(self.signed_sums, block, reduced.signed)
        self._add_slices(self.sums, block, reduced.sizes)
        if self.local:
            self._add_patches(number, reduced)
        if self.quantile and reduced.counts is not None:
            self.bins[self.window or slice(None)].add_(reduced.counts)

    def complete(self) -> bool:
        return self.window is None or bool(self.bins[self.window].sum() == self.nonzero)

    @staticmethod
    def _sums(values: Tensor, axes: Collection[int]) -> Sums:
        last = values.ndim - 1
        columns = values[None].sum(list(range(values.ndim))) if last in axes else None
        return Sums(values.sum(-1) if axes else values.sum(), columns)

    def _counts(self, sizes: Tensor) -> Tensor:
        bits = sizes.view(torch.int32)
        if self.window is None:
            return torch.bincount(bits >> BIN_SHIFT, minlength=BINS)
        self.nonzero += torch.linalg.vector_norm(sizes, 0).long()
        edges = self.window.start << BIN_SHIFT, self.window.stop << BIN_SHIFT
        return torch.histc(bits if bits.is_cuda else bits.double(), WINDOW, *edges).long()  # a CPU's takes no integers

    def _add_slices(self, totals: dict[int, Tensor], block: Block, sums: Sums) -> None:
        for axis, total in totals.items():
            source = sums.columns if axis == len(self.shape) - 1 else sums.rows
            assert source is not None
            others = [other for other in range(source.ndim) if other != min(axis, source.ndim - 1)]
            total[block[axis]].add_(source.sum(others) if others else source)

    def _add_patches(self, number: int, reduced: Reduced) -> None:
        """Keep this block's worst tile, and its worst single row and column of one plane."""
        rows, columns = reduced.sizes
        assert columns is not None
        height, width = rows.shape[-1], columns.shape[-1]
        sums = {}
        if reduced.tiles is not None and reduced.tiles.numel():
            sums["tile"] = reduced.tiles, (TILE, TILE)
        if width >= LEAST_SLICE:
            sums["row"] = rows[..., None], (1, width)
        if height >= LEAST_SLICE:
            sums["column"] = columns[..., None, :], (height, 1)
        for family, (totals, extent) in sums.items():
            patches, (total, place) = self.patches[family], totals.reshape(-1).max(0)
            patches.means[number], patches.places[number] = total / math.prod(extent), place
            patches.grids[number] = tuple(totals.shape), extent

    def result(self) -> Spread:
        if self.window is not None:
            self.bins[0] = self.count - self.nonzero
        # What is left is many small steps, which a GPU would have to be waited for one by one.
        totals, self.bins = self.totals.cpu().double(), self.bins.cpu()
        for sums in (self.sums, self.signed_sums):
            sums.update({axis: total.cpu() for axis, total in sums.items()})
        size, squares, _, bias = (totals.sum(0) / self.count).tolist()
        largest, worst = totals[:, 2].max(0)
        low, high = self._p99(float(largest)) if self.quantile else (float(largest),) * 2
        octaves = self.bins.numpy().reshape(-1, 128).sum(1).tolist()  # torch would wake all its threads for this
        shift = round(math.log2(self.unit)) - 127
        return Spread(
            count=self.count,
            mean=size * self.unit,
            rms=math.sqrt(squares) * self.unit,
            max=float(largest) * self.unit,
            bias=bias * self.unit,
            worst_block=self._around_peak(int(worst)),
            p99=high * self.unit,
            p99_low=low * self.unit,
            slices=self._worst_slices(self.sums)
            | {name: self._worst_patch(each) for name, each in self.patches.items() if each.grids},
            slice_biases=self._worst_slices(self.signed_sums),
            least_slices=self._least_slices(),
            octaves={exponent + shift: count for exponent, count in enumerate(octaves) if count and exponent},
        )

    def _around_peak(self, number: int) -> Block:
        block = self.blocks[number]
        if number not in self.peak_rows:
            return block
        place, shape = self.peak_rows[number]
        return *(slice(at, at + 1) for at in position(int(place), shape, block[:-1])), block[-1]

    def _p99(self, largest: float) -> tuple[float, float]:
        rank = 0.99 * (self.count - 1)  # as numpy.quantile interpolates
        ranks = [math.floor(rank), math.ceil(rank)]
        if self.kept:
            top = torch.cat(self.kept).topk(self.count - ranks[0]).values
            below, above = float(top[-1]), float(top[ranks[0] - ranks[1] - 1])
            exact = below if below == above else below + (above - below) * (rank - ranks[0])
            return exact, exact
        found = torch.searchsorted(self.bins.cumsum(0), torch.tensor(ranks), right=True).int() << BIN_SHIFT
        share = torch.tensor([1 - rank % 1, rank % 1], dtype=torch.float64)
        low = found.view(torch.float32).double() @ share
        high = torch.where(found > 0, found + (2**BIN_SHIFT - 1), 0).view(torch.float32).double() @ share
        return float(low), min(largest, float(high))

    def _worst_slices(self, sums: dict[int, Tensor]) -> dict[str, Slice]:
        worst = {}
        for axis, total in sums.items():
            value, index = total.abs().max(0)
            size = self.count // self.shape[axis]
            where = ", ".join(str(int(index)) if other == axis else ":" for other in range(len(self.shape)))
            worst[f"axis {axis}"] = Slice(float(value) / size * self.unit, f"[{where}]", size)
        return worst

    def _least_slices(self) -> dict[int, float]:
        return {
            axis: float(total.where(total > 0, math.inf).min()) / (self.count // self.shape[axis]) * self.unit
            for axis, total in self.sums.items()
        }

    def _worst_patch(self, patches: _Patches) -> Slice:
        means = patches.means.tolist()
        number = max(range(len(means)), key=means.__getitem__)
        block, (grid, extents) = self.blocks[number], patches.grids[number]
        *lead, row, column = position(int(patches.places[number]), grid, block)
        where = list(map(str, lead))
        for at, part, extent in zip((row, column), block[-2:], extents, strict=True):
            start = part.start + (at - part.start) * extent
            where.append(f"{start}:{start + extent}" if extent > 1 else str(start))
        return Slice(means[number] * self.unit, f"[{', '.join(where)}]", math.prod(extents))
