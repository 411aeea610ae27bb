"""The Triton kernel behind fused.py. Importing it needs Triton."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def _reduce(
    values: tensor,
    quantity: constexpr,
    rows: tensor,
    row_stride: tensor,
    in_rows: tensor,
    tiles: tensor,
    tile_stride: tensor,
    in_tiles: tensor,
    bins: tensor,
    bin_stride: constexpr,
    floors: tensor,
) -> tensor:
    """Writes what belongs to these rows alone, and returns the absolute values."""
    sizes = tl.abs(values)
    tl.store(rows + quantity * row_stride, tl.sum(sizes, 1), in_rows)
    tl.store(rows + (4 + quantity) * row_stride, tl.sum(values, 1), in_rows)
    tl.store(rows + (8 + quantity) * row_stride, tl.sum(values * values, 1), in_rows)
    tl.store(rows + (12 + quantity) * row_stride, tl.max(sizes, 1), in_rows)
    if quantity != 1:  # no patch of candidate − eager is judged
        cut = tl.reshape(sizes, (sizes.shape[0] // 4, 4, sizes.shape[1] // 4, 4))
        tl.store(tiles + (2 * quantity // 3) * tile_stride, tl.sum(tl.sum(cut, 3), 1), in_tiles)
    if quantity > 0:  # golden's own quantile is not needed
        places = sizes.to(tl.int32, bitcast=True) >> 16
        counted = places >= tl.load(floors + quantity - 1)
        tl.atomic_add(bins + (quantity - 1) * bin_stride + places, 1, counted, sem="relaxed")
    return sizes


@triton.jit(do_not_specialize=["planes", "height"])
def reduce_patches(
    candidate: tensor,
    eager: tensor,
    golden: tensor,
    rows: tensor,
    columns: tensor,
    tiles: tensor,
    bins: tensor,
    floors: tensor,
    planes: tensor,
    height: tensor,
    width: tensor,
    HEIGHT: constexpr,
    WIDTH: constexpr,
    STEP: constexpr,
    REPLICAS: constexpr,
    BINS: constexpr,
) -> None:
    down, across, number = tl.cdiv(height, HEIGHT), tl.cdiv(width, WIDTH), tl.program_id(0)
    plane, below, beside = number // (down * across), number // across % down, number % across
    column, tile_column = beside * WIDTH + tl.arange(0, WIDTH), beside * (WIDTH // 4) + tl.arange(0, WIDTH // 4)
    row_stride, tile_stride = across * planes * height, planes * (height // 4) * (width // 4)
    bins += number % REPLICAS * BINS
    bin_stride: constexpr = REPLICAS * BINS
    zero = tl.zeros((WIDTH,), tl.float32)
    size0, size1, size2, size3, signed0, signed1, signed2, signed3 = zero, zero, zero, zero, zero, zero, zero, zero
    for top in range(below * HEIGHT, tl.minimum((below + 1) * HEIGHT, height), STEP):
        row, tile_row = top + tl.arange(0, STEP), top // 4 + tl.arange(0, STEP // 4)
        at, in_rows = (plane * height + row[:, None]) * width + column[None, :], row < height
        inside = in_rows[:, None] & (column[None, :] < width)
        ours, theirs, truth = (
            tl.load(candidate + at, inside, 0),
            tl.load(eager + at, inside, 0),
            tl.load(golden + at, inside, 0),
        )
        if ours.dtype.primitive_bitwidth < 32:
            ours, theirs = ours.to(tl.float32), theirs.to(tl.float32)
        own = rows + (beside * planes + plane) * height + row
        own_tiles = tiles + (plane * (height // 4) + tile_row[:, None]) * (width // 4) + tile_column[None, :]
        in_tiles = (tile_row[:, None] < height // 4) & (tile_column[None, :] < width // 4)
        tl.store(own + 16 * row_stride, tl.sum(theirs * theirs, 1).to(tl.float32), in_rows)

        values = truth.to(tl.float32)
        sizes = _reduce(values, 0, own, row_stride, in_rows, own_tiles, tile_stride, in_tiles, bins, bin_stride, floors)
        size0, signed0 = size0 + tl.sum(sizes, 0), signed0 + tl.sum(values, 0)
        values = (ours - theirs).to(tl.float32)
        sizes = _reduce(values, 1, own, row_stride, in_rows, own_tiles, tile_stride, in_tiles, bins, bin_stride, floors)
        size1, signed1 = size1 + tl.sum(sizes, 0), signed1 + tl.sum(values, 0)
        values = (ours - truth).to(tl.float32)
        sizes = _reduce(values, 2, own, row_stride, in_rows, own_tiles, tile_stride, in_tiles, bins, bin_stride, floors)
        size2, signed2 = size2 + tl.sum(sizes, 0), signed2 + tl.sum(values, 0)
        values = (theirs - truth).to(tl.float32)
        sizes = _reduce(values, 3, own, row_stride, in_rows, own_tiles, tile_stride, in_tiles, bins, bin_stride, floors)
        size3, signed3 = size3 + tl.sum(sizes, 0), signed3 + tl.sum(values, 0)

    own_columns, stride = columns + (below * planes + plane) * width + column, down * planes * width
    totals = (size0, size1, size2, size3, signed0, signed1, signed2, signed3)
    for index in tl.static_range(8):
        tl.store(own_columns + index * stride, totals[index], column < width)
