"""The inputs that production may bring: their declaration, and points in that space."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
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
            return size if isinstance(size, range) and size.step > 0 else sorted(size)

        return {name: ascending(size) for name, size in self.sizes.items()}


@dataclass(frozen=True)
class Point:
    sizes: tuple[tuple[str, int], ...] = ()
    layout: str | None = None
    values: int | None = None
    """Seeds the drawn values. None keeps the first input's own."""

    def __str__(self) -> str:
        parts = [f"{name}={size}" for name, size in self.sizes]
        parts += [f"layout={self.layout}"] * bool(self.layout) + [f"values=draw {self.values}"] * (
            self.values is not None
        )
        return ", ".join(parts) or "the first input"

    def sized(self, name: str, size: int) -> "Point":
        return replace(self, sizes=tuple({**dict(self.sizes), name: size}.items()))


def landmarks(sweep: Sweep) -> Iterator[Point]:
    """The ends, an odd size, each layout and the value range: where kernels most often go wrong."""
    choices = sweep.choices()

    def odd(sizes: Sequence[int]) -> int:
        upper = sizes[len(sizes) // 2 :]
        return next((size for size in upper[:64] if size % 2), upper[0])

    least, greatest, middle = (
        Point(tuple((name, pick(sizes)) for name, sizes in choices.items()))
        for pick in (lambda sizes: sizes[0], lambda sizes: sizes[-1], odd)
    )
    yield from (middle, least, greatest)
    yield from (replace(middle, layout=layout) for layout in sweep.layouts)
    if sweep.values:
        yield replace(middle, values=0)
    yield from (least.sized(name, sizes[-1]) for name, sizes in choices.items())


def simpler(sweep: Sweep, point: Point) -> Iterator[Point]:
    """Points below `point`, the boldest first."""
    if point.layout:
        yield replace(point, layout=None)
    if point.values is not None:
        yield replace(point, values=None)
    for name, sizes in sweep.choices().items():
        at = sizes.index(dict(point.sizes)[name])
        steps = [0, 1, 2, *(at - (at >> shift) for shift in range(1, at.bit_length())), at - 2, at - 1]
        yield from (point.sized(name, sizes[index]) for index in sorted(set(steps)) if 0 <= index < at)


def resized(tensor: Tensor, sizes: Mapping[int, int]) -> Tensor:
    """Cropped or repeated, so that token ids and masks stay valid. The order of its axes in memory stays."""
    order = tensor.dim_order()
    for axis, size in sizes.items():
        tensor = tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def varied(tensor: Tensor, sweep: Sweep, point: Point, generator: torch.Generator) -> Tensor:
    if point.values is not None and sweep.values and tensor.is_floating_point():
        low, high = sweep.values
        share = torch.rand(tensor.shape, generator=generator, dtype=torch.float64)
        tensor = torch.empty_like(tensor).copy_(low + (high - low) * (1.1 * share - 0.05).clamp(0, 1))  # with both ends
    if point.layout == "contiguous":
        return tensor.contiguous()
    if point.layout == "channels_last" and tensor.ndim > 2:
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    if point.layout == "transposed" and tensor.ndim > 1:
        return tensor.mT.contiguous().mT
    if point.layout == "strided" and tensor.ndim:
        return tensor.repeat_interleave(2, -1)[..., 1::2]
    return tensor
