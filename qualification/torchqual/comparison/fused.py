"""All that the rule needs of a block from one GPU kernel, where the plain path makes dozens of passes."""

import functools
import importlib.util
import logging
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchqual._util.sampling import sample_step
from torchqual.comparison.spread import BIN_SHIFT, BINS, TILE, Reduced, Sums

LEAST_ELEMENTS, LEAST_SIDE = 2**24, 64
WORTH_ELEMENTS = 2**32
"""The plain path takes as long over these as the kernel takes to compile, so it has the first of them."""
HEIGHT, WIDTH, STEP, WARPS = 128, 256, 4, 1
"""The patch that one program reads, and how many of its rows at a time."""
REPLICAS = 64
"""Of each histogram, since additions to one address wait for each other."""
SAMPLE, TAIL, TOLERANCE = 2**16, 0.03, 1e-4
QUANTITIES = 4
"""Golden, candidate − eager, candidate − golden and eager − golden."""

log = logging.getLogger(__name__)


class Kernel:
    """Whether it is used in this process. Triton is among what is judged, so one wrong answer ends that."""

    seen = 0
    trusted = True

    @classmethod
    def suits(cls, tensors: Sequence[Tensor], device: torch.device) -> bool:
        shape = tensors[0].shape
        fits = len(shape) > 1 and min(shape[-2:]) >= LEAST_SIDE and shape.numel() >= LEAST_ELEMENTS
        at_hand = all(each.is_cuda and each.is_contiguous() and each.itemsize > 1 for each in tensors)
        if not (
            fits and at_hand and cls.trusted and device.type == "cuda" and len({each.device for each in tensors}) == 1
        ):
            return False
        cls.seen += shape.numel()
        return cls.seen > WORTH_ELEMENTS and importlib.util.find_spec("triton") is not None

    @classmethod
    def distrust(cls, why: str) -> None:
        cls.trusted = False
        log.warning("the comparison's GPU kernel %s, so torchqual does without it", why)


class Tails:
    """Counting every error in its bin would take most of the kernel's time, and p99 needs only the largest.

    So the kernel counts from a floor upwards. The bins below it, which only a picture shows, come from a sample.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.count = tensors[0].numel()
        sample = [each.view(-1)[:: sample_step(self.count, SAMPLE)] for each in tensors]
        self.sampled = _counts(_quantities(*sample)[1:].abs_())
        self.floors = (self.sampled.cumsum(1) <= (1 - TAIL) * len(sample[0])).sum(1).clamp_(min=1).int()

    def below(self, counted: Tensor) -> Tensor | None:
        """What to add to the kernel's counts. None where the sample has misled, so that p99 is not among them."""
        left = self.count - counted.sum(1, keepdim=True)
        sampled = (self.sampled * (torch.arange(BINS, device=left.device) < self.floors[:, None])).double()
        rest = (sampled * left / sampled.sum(1, keepdim=True).clamp(min=1)).long()
        rest[:, :1] += left - rest.sum(1, keepdim=True)
        return rest if ((left[:, 0] < 0.99 * (self.count - 1) - 1) | (self.floors == 1)).all() else None


def reduce_block(tensors: Sequence[Tensor], floors: Tensor) -> tuple[list[Reduced], Tensor]:
    """Each quantity, and eager's sum of squares. The candidate, eager and golden are contiguous and finite."""
    from torchqual.comparison.fused_kernel import reduce_patches

    *lead, height, width = tensors[0].shape
    planes, down, across = math.prod(lead), -(-height // HEIGHT), -(-width // WIDTH)
    new = functools.partial(tensors[0].new_empty, dtype=torch.float32)
    rows, columns = new((4 * QUANTITIES + 1, across, *lead, height)), new((2 * QUANTITIES, down, *lead, width))
    tiles = new((QUANTITIES - 1, *lead, height // TILE, width // TILE))
    bins = floors.new_zeros(QUANTITIES - 1, REPLICAS, BINS)
    with torch.cuda.device_of(rows):
        reduce_patches[planes * down * across,](
            *(*tensors, rows, columns, tiles, bins, floors, planes, height, width),
            *(HEIGHT, WIDTH, STEP, REPLICAS, BINS),
            num_warps=WARPS,
        )
    sizes, signed, squares = rows[: 3 * QUANTITIES].sum(1).split(QUANTITIES)
    peaks, (down_sizes, down_signed) = rows[3 * QUANTITIES : -1].amax(1), columns.sum(1).split(QUANTITIES)
    each = zip(
        map(Sums, sizes, down_sizes),
        map(Sums, signed, down_signed),
        squares.flatten(1).sum(1),
        peaks,
        (tiles[0], None, tiles[1], tiles[2]),
        (None, *bins.sum(1)),
        strict=True,
    )
    return [Reduced(*parts) for parts in each], rows[-1].sum()


def agrees_on_a_sample(tensors: Sequence[Tensor], floors: Tensor) -> Tensor:
    """Whether plain torch gives the same for some whole rows, on which the very same compiled kernel runs."""
    height, width = tensors[0].shape[-2:]
    planes = [each.view(-1, height, width) for each in tensors]
    top, count = height // 2 // STEP * STEP, max(2 * TILE, SAMPLE // width)
    sample = [each[len(each) // 2, top : top + count] for each in planes]
    (found, eager_squares), quantities = reduce_block(sample, floors), _quantities(*sample)
    sizes = quantities.abs()
    rows, columns, peaks, squares = sizes.sum(-1), sizes.sum(-2), sizes.amax(-1), sizes.square().sum((1, 2))
    tiles = sizes.unfold(-2, TILE, TILE).unfold(-2, TILE, TILE).sum((-2, -1))
    tiles, eager = torch.cat([tiles[:1], tiles[2:]]), sample[1].float().square().sum()
    counts = _counts(sizes[1:].flatten(1)) * (torch.arange(BINS, device=floors.device) >= floors[:, None])
    # Sums are taken in another order, so each may be off by a share of the sizes that went into it.
    expected: list[tuple[list[Any], Tensor, Tensor]] = [
        ([each.sizes.rows for each in found], rows, rows),
        ([each.signed.rows for each in found], quantities.sum(-1), rows),
        ([each.sizes.columns for each in found], columns, columns),
        ([each.signed.columns for each in found], quantities.sum(-2), columns),
        ([each.squares for each in found], squares, squares),
        ([each.peaks for each in found], peaks, peaks),
        ([each.tiles for each in found if each.tiles is not None], tiles, tiles),
        ([eager_squares], eager, eager),
    ]
    ours = torch.cat([part.reshape(-1) for parts, _, _ in expected for part in parts])
    theirs = torch.cat([plain.reshape(-1) for _, plain, _ in expected])
    scale = torch.cat([size.reshape(-1) for _, _, size in expected])
    same_counts = torch.stack([each.counts for each in found if each.counts is not None]) == counts
    return ((ours == theirs) | ((ours - theirs).abs() <= TOLERANCE * scale)).all() & same_counts.all()


def _quantities(candidate: Tensor, eager: Tensor, golden: Tensor) -> Tensor:
    ours, theirs = (each if each.itemsize > 2 else each.float() for each in (candidate, eager))
    return torch.stack([each.float() for each in (golden, ours - theirs, ours - golden, theirs - golden)])


def _counts(sizes: Tensor) -> Tensor:
    """For each row, by bin."""
    places = (sizes.view(torch.int32) >> BIN_SHIFT).long()
    return places.new_zeros(len(places), BINS).scatter_add_(1, places, torch.ones_like(places))
