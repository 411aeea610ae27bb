"""All that the rule needs of a block from one GPU kernel, where the plain path makes dozens of passes."""

import importlib.util
import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from torchqual.comparison.spread import BIN_SHIFT, BINS, TILE, Reduced, Sums

LEAST_ELEMENTS, LEAST_SIDE = 2**24, 64
WORTH_ELEMENTS = 2**32
"""The plain path takes as long over these as the kernel takes to compile, so it has the first of them."""
HEIGHT, WIDTH, STEP, WARPS = 128, 128, 16, 4
"""The patch that one program reads, and how many of its rows at a time."""
REPLICAS = 64
"""Of each histogram, since additions to one address wait for each other."""
TOLERANCE = 1e-4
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
        if not (fits and cls.trusted and device.type == "cuda" and all(each.itemsize > 1 for each in tensors)):
            return False
        cls.seen += shape.numel()
        return cls.seen > WORTH_ELEMENTS and importlib.util.find_spec("triton") is not None

    @classmethod
    def distrust(cls, why: str) -> None:
        cls.trusted = False
        log.warning("the comparison's GPU kernel %s, so torchqual does without it", why)


def reduce_block(candidate: Tensor, eager: Tensor, golden: Tensor) -> tuple[list[Reduced], Tensor]:
    """Each quantity, and eager's sum of squares. The tensors are contiguous and finite."""
    from torchqual.comparison.fused_kernel import reduce_patches

    *lead, height, width = eager.shape
    planes, down, across = eager.numel() // (height * width), -(-height // HEIGHT), -(-width // WIDTH)
    with eager.device:
        rows = torch.empty(4 * QUANTITIES + 1, across, *lead, height, dtype=torch.float32)
        columns = torch.empty(2 * QUANTITIES, down, *lead, width, dtype=torch.float32)
        tiles = torch.empty(QUANTITIES, *lead, height // TILE, width // TILE, dtype=torch.float32)
        bins = torch.zeros(QUANTITIES, REPLICAS, BINS, dtype=torch.int32)
    with torch.cuda.device_of(eager):
        reduce_patches[planes * down * across,](
            *(candidate, eager, golden, rows, columns, tiles, bins, planes, height, width),
            *(HEIGHT, WIDTH, STEP, REPLICAS, BINS),
            num_warps=WARPS,
        )
    sizes, signed, squares = rows[: 3 * QUANTITIES].sum(1).split(QUANTITIES)
    peaks, (down_sizes, down_signed) = rows[3 * QUANTITIES : -1].amax(1), columns.sum(1).split(QUANTITIES)
    counts, squares = bins.sum(1), squares.flatten(1).sum(1)
    counts[:, 0] = eager.numel() - counts.sum(1)
    return [
        Reduced(
            Sums(sizes[k], down_sizes[k]), Sums(signed[k], down_signed[k]), squares[k], peaks[k], tiles[k], counts[k]
        )
        for k in range(QUANTITIES)
    ], rows[-1].sum()


def agrees(found: list[Reduced], eager_squares: Tensor, quantities: Tensor, eager: Tensor) -> bool:
    """Whether plain torch gives what the kernel has `found` for these stacked quantities."""
    sizes = quantities.abs()
    rows, columns = sizes.sum(-1), sizes.sum(-2)
    tiles = sizes.unfold(-2, TILE, TILE).unfold(-2, TILE, TILE).sum((-2, -1))
    squares, peaks = quantities.square().flatten(1).sum(1), sizes.amax(-1)
    # Sums are taken in another order, so each may be off by a share of the sizes that went into it.
    expected = [
        ([each.sizes.rows for each in found], rows, rows),
        ([each.signed.rows for each in found], quantities.sum(-1), rows),
        ([each.sizes.columns for each in found], columns, columns),
        ([each.signed.columns for each in found], quantities.sum(-2), columns),
        ([each.squares for each in found], squares, squares),
        ([each.peaks for each in found], peaks, peaks),
        ([each.tiles for each in found], tiles, tiles),
        ([eager_squares], (total := eager.square().sum().float()), total),
    ]
    ours, theirs, scale = (
        torch.cat([each.reshape(-1) for each in side])
        for side in zip(*((torch.stack(one), other, size) for one, other, size in expected), strict=True)  # type: ignore[arg-type]
    )
    places = (sizes[1:].flatten(1).view(torch.int32) >> BIN_SHIFT).long()
    counts = places.new_zeros(len(places), BINS).scatter_add_(1, places, torch.ones_like(places))
    same_counts = torch.stack([each.counts for each in found[1:]]) == counts  # type: ignore[misc]
    return bool(((ours == theirs) | ((ours - theirs).abs() <= TOLERANCE * scale)).all() & same_counts.all())
