"""Two shapes of gross error that rounding does not make, for outputs where eager has outliers that would hide them.

A sensitive token or channel spoils a whole line, unevenly. A stray write spoils one element alone, or a solid patch.
"""

from collections.abc import Iterable

from torch import Tensor

from torchqual.comparison.spread import LEAST_SLICE, TILE, Block, Slice, position

LONE_SHARE = 1 / 8
"""An element stands alone by as much as it exceeds this share of its row's whole error."""


def outliers(errors: Iterable[tuple[Block, Tensor]], unit: float) -> dict[str, Slice]:
    """Of an absolute error, given in blocks: the worst lone element, and the patch whose least error is greatest."""
    worst: dict[str, Slice] = {}

    def keep(family: str, values: Tensor, block: Block, extent: int) -> None:
        value, place = values.reshape(-1).max(0)
        if family not in worst or float(value) * unit > worst[family].value:
            at = position(int(place), values.shape, block)
            where = [*at[:-2], *(f"{start}:{start + extent}" for start in at[-2:])] if extent > 1 else at
            worst[family] = Slice(max(float(value), 0.0) * unit, f"[{', '.join(map(str, where))}]", extent**2)

    for block, error in errors:
        if error.shape[-1] >= LEAST_SLICE:
            keep("lone element", error - LONE_SHARE * error.sum(-1, keepdim=True), block, 1)
        if error.ndim > 1 and min(error.shape[-2:]) >= TILE:
            keep("solid patch", error.unfold(-2, TILE, 1).amin(-1).unfold(-1, TILE, 1).amin(-1), block, TILE)
    return worst
