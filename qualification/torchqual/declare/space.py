"""The inputs that production may bring: their declaration, and how a tensor takes another size."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchqual._util.errors import DeclarationError

LAYOUTS = ("contiguous", "channels_last", "transposed", "strided")


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """Variations of the first input.

    sizes: named sizes, each `(least, greatest)` or a sequence such as `range(16, 129, 16)`.
    axes: which axes have them, by argument position or keyword: `{0: {0: "batch"}, "mask": {0: "batch"}}`.
    make: instead of `axes`, a function `(device, **sizes)` that returns one input.
    layouts: memory layouts for the tensors, from LAYOUTS.
    values: `(least, greatest)` for the elements of floating-point tensors.
    strategy: instead of all that, a Hypothesis strategy that draws whole inputs.
    examples, recompiles: the budget. The sweep stops at whichever is spent first.
    """

    sizes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    axes: Mapping[int | str, Mapping[int, str]] = field(default_factory=dict)
    make: Callable[..., Any] | None = None
    layouts: Sequence[str] = ()
    values: tuple[float, float] | None = None
    strategy: Any = None
    examples: int = 12
    recompiles: int = 6
    seed: int = 0

    def __post_init__(self) -> None:
        named = {name for axes in self.axes.values() for name in axes.values()}
        varied = bool(self.sizes or self.layouts or self.values)
        for wrong, message in (
            (varied == (self.strategy is not None), "give sizes, layouts or values, or else a strategy"),
            (self.make and self.axes, "give `axes` or `make`, not both"),
            (
                not self.make and named != set(self.sizes),
                f"`axes` uses {sorted(named)}, `sizes` has {sorted(self.sizes)}",
            ),
            (not all(self.choices().values()), "each size needs (least, greatest) or a sequence that is not empty"),
            (not set(self.layouts) <= set(LAYOUTS), f"`layouts` takes names from {LAYOUTS}"),
            (self.values and self.values[0] > self.values[1], "`values` is (least, greatest)"),
            (self.examples < 1 or self.recompiles < 0, "`examples` must be 1 or more, and `recompiles` 0 or more"),
        ):
            if wrong:
                raise DeclarationError(f"Sweep: {message}")

    def choices(self) -> dict[str, Sequence[int]]:
        """Each size's values, ascending."""

        def ascending(size: Sequence[int]) -> Sequence[int]:
            if isinstance(size, tuple) and len(size) == 2:
                return range(size[0], size[1] + 1)
            return size if isinstance(size, range) and size.step > 0 else sorted(set(size))

        return {name: ascending(size) for name, size in self.sizes.items()}


def resized(tensor: Tensor, sizes: Mapping[int, int]) -> Tensor:
    """Cropped or repeated, so that token ids and masks stay valid. The order of its axes in memory stays."""
    order = tensor.dim_order()
    for axis, size in sizes.items():
        tensor = tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
