"""Points in a sweep's space, and the input at each."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

import torch
from torch import Tensor

from torchqual._util.errors import DeclarationError
from torchqual._util.tree import as_calls, has_storage, map_tensors
from torchqual.declare.space import Sweep, resized
from torchqual.declare.target import Arguments


class Fill(StrEnum):
    """What padding, black frames and saturated ones look like."""

    ZERO_ROWS = "zero rows"
    ZEROS = "zeros"
    CONSTANT = "constant"


@dataclass(frozen=True)
class Point:
    sizes: tuple[tuple[str, int], ...] = ()
    """Empty for the first input's own."""
    layout: str | None = None
    values: int | None = None
    """Seeds the drawn values. None keeps the first input's own."""
    fill: Fill | None = None

    def __str__(self) -> str:
        parts = [f"{name}={size}" for name, size in self.sizes]
        if self.layout:
            parts.append(f"layout={self.layout}")
        if self.values is not None:
            parts.append(f"values=draw {self.values}")
        if self.fill:
            parts.append(f"values={self.fill}")
        return ", ".join(parts) or "the first input"

    def sized(self, name: str, size: int) -> "Point":
        return replace(self, sizes=tuple({**dict(self.sizes), name: size}.items()))

    def lies_in(self, sweep: Sweep) -> bool:
        choices = sweep.choices()
        sized = [name for name, _ in self.sizes] == list(choices) and all(n in choices[name] for name, n in self.sizes)
        return sized and self.layout in (None, *sweep.layouts) and (self.values is None or bool(sweep.values))


def landmarks(sweep: Sweep) -> list[Point]:
    """An odd size, the ends, each layout, the value range and a power of two: where kernels most often go wrong."""
    choices = sweep.choices()

    def odd(sizes: Sequence[int]) -> int:
        upper = sizes[len(sizes) // 2 :]
        return next((size for size in upper[:64] if size % 2), upper[0])

    def round_size(sizes: Sequence[int]) -> int:
        powers = [2**exponent for exponent in range(int(sizes[-1] - 1).bit_length())]
        return max((size for size in powers if size in sizes), default=sizes[0])

    least, greatest, middle = (
        Point(tuple((name, pick(sizes)) for name, sizes in choices.items()))
        for pick in (lambda sizes: sizes[0], lambda sizes: sizes[-1], odd)
    )
    return [
        middle,
        least,
        greatest,
        *(replace(middle, layout=layout) for layout in sweep.layouts),
        *([replace(middle, values=0)] if sweep.values else []),
        *(least.sized(name, sizes[-1]) for name, sizes in choices.items()),
        Point(tuple((name, round_size(sizes)) for name, sizes in choices.items())),
    ]


def planned(sweep: Sweep) -> list[Point]:
    """The landmarks, and then points that depend on the seed alone."""
    draw, choices = random.Random(sweep.seed), sweep.choices()

    def size(sizes: Sequence[int]) -> int:
        return sizes[int(draw.random() ** 2 * len(sizes))]  # small sizes are cheap, and as often wrong

    drawn = [
        Point(
            tuple((name, size(sizes)) for name, sizes in choices.items()),
            draw.choice([None, *sweep.layouts]),
            draw.randrange(1, 1000) if sweep.values else None,
        )
        for _ in range(4 * sweep.examples)
    ]
    return list(dict.fromkeys(landmarks(sweep) + drawn))[: sweep.examples]


def fills(sweep: Sweep) -> list[Fill]:
    """Those that stay within the declared values."""
    return list(Fill) if not sweep.values or sweep.values[0] <= 0 <= sweep.values[1] else [Fill.CONSTANT]


def simpler(sweep: Sweep, point: Point) -> Iterator[Point]:
    """Points below `point`, the boldest first."""
    if point.layout:
        yield replace(point, layout=None)
    if point.values is not None:
        yield replace(point, values=None)
    for name, size in point.sizes:
        sizes = sweep.choices()[name]
        at = sizes.index(size)
        steps = [0, 1, 2, *(at - (at >> shift) for shift in range(1, at.bit_length())), at - 2, at - 1]
        yield from (point.sized(name, sizes[index]) for index in sorted(set(steps)) if 0 <= index < at)


def sized_input(sweep: Sweep, first: Arguments, device: torch.device, point: Point) -> Arguments:
    sizes = dict(point.sizes)
    if sweep.sizes and not sizes:
        return first
    if sweep.make:
        torch.manual_seed(sweep.seed)
        return as_calls([sweep.make(device, **sizes)])[0]
    named: dict[Any, Any] = {**dict(enumerate(first[0])), **first[1]}
    for key, axes in sweep.axes.items():
        tensor = named.get(key)
        if not isinstance(tensor, Tensor) or not all(-tensor.ndim <= axis < tensor.ndim for axis in axes):
            raise DeclarationError(f"Sweep: the first input has no tensor argument {key!r} with the axes {list(axes)}")
        wanted = {axis: sizes[name] for axis, name in axes.items()}
        named[key] = resized(tensor.detach(), wanted).requires_grad_(tensor.requires_grad)
    return tuple(named[index] for index in range(len(first[0]))), {key: named[key] for key in first[1]}


def varied(call: Arguments, sweep: Sweep, point: Point) -> Arguments:
    """With the point's values and layout."""
    generator = torch.Generator().manual_seed(point.values or 0)

    def vary(tensor: Tensor) -> Tensor:
        if not has_storage(tensor):
            return tensor
        changed = tensor.detach()
        if tensor.is_floating_point():
            changed = _with_values(changed, sweep, point, generator)
        return _laid_out(changed, point.layout).detach().requires_grad_(tensor.requires_grad)

    return map_tensors(vary, call)


def _with_values(tensor: Tensor, sweep: Sweep, point: Point, generator: torch.Generator) -> Tensor:
    if point.fill is Fill.ZERO_ROWS and tensor.ndim > 1:
        padded = tensor.clone()
        padded[..., tensor.shape[-2] // 2 :, :] = 0
        return padded
    if point.fill in (Fill.ZEROS, Fill.CONSTANT):
        constant = sweep.values[1] if sweep.values else 1.0
        return torch.full_like(tensor, 0.0 if point.fill is Fill.ZEROS else constant)
    if point.values is not None and sweep.values:
        low, high = sweep.values
        share = torch.rand(tensor.shape, generator=generator, dtype=torch.float64)
        return torch.empty_like(tensor).copy_(low + (high - low) * (1.1 * share - 0.05).clamp(0, 1))  # with both ends
    return tensor


def _laid_out(tensor: Tensor, layout: str | None) -> Tensor:
    if layout == "contiguous":
        return tensor.contiguous()
    if layout == "channels_last" and tensor.ndim > 2:
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    if layout == "transposed" and tensor.ndim > 1:
        return tensor.mT.contiguous().mT
    if layout == "strided" and tensor.ndim:
        return tensor.repeat_interleave(2, -1)[..., 1::2]
    return tensor
