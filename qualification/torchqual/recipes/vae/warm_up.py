"""Warm-up for a VAE that `set_up_vae` prepared: compile every declared shape before the first request."""

import functools
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from torchqual._compat.dynamo import graphs_compiled, never_falling_back
from torchqual._util.devices import own_random_state, synchronize
from torchqual._util.errors import DeclarationError, first_line
from torchqual._util.tree import tensors_in
from torchqual.declare.target import parameters_of
from torchqual.recipes.vae.vae3d import EncodeBy, setup_of

# The first pass compiles; the second may, where the first call left state behind; the third must not.
PASSES = 3


class WarmUpError(RuntimeError):
    """A declared shape is not ready to be served by compiled code."""


@dataclass
class WarmedShape:
    """One declared shape of one path."""

    path: str
    """encode, decode or encode_dynamic."""
    frames: int
    size: tuple[int, int]
    """Height and width in pixels, for decode too."""
    seconds: float = 0.0
    error: Exception | None = field(default=None, repr=False)

    def __str__(self) -> str:
        outcome = f"failed: {first_line(self.error)}" if self.error else f"warmed in {self.seconds:.1f} s"
        return f"{self.path} {self.frames}×{self.size[0]}×{self.size[1]} {outcome}"


@dataclass(frozen=True)
class WarmUp:
    """What warmed and what failed. Each failure keeps its exception."""

    warmed: tuple[WarmedShape, ...]
    failed: tuple[WarmedShape, ...]
    eager_reason: str | None = None

    def raise_on_failure(self) -> "WarmUp":
        if self.failed:
            raise WarmUpError("; ".join(map(str, self.failed))) from self.failed[0].error
        return self

    def __str__(self) -> str:
        note = [f"nothing was compiled: {self.eager_reason}"] if self.eager_reason else []
        return "\n".join([*note, *map(str, self.warmed + self.failed)])


def warm_up_vae(
    vae: Any,
    size: tuple[int, int] = (480, 832),
    *,
    encode_frames: Iterable[int] = (1, 9),
    decode_frames: Iterable[int] = (1, 2),
    dynamic_sizes: Iterable[tuple[int, int]] | None = None,
    autocast: torch.dtype | None = None,
    dtype: torch.dtype | None = None,
    batch: int = 1,
    channels: int = 3,
    call_kwargs: Mapping[str, Any] | None = None,
) -> WarmUp:
    """Run each declared shape until none compiles any more. One failure does not stop the others.

    Sizes are (height, width) in pixels; `dynamic_sizes` defaults to `size` in both orientations. `decode_frames` counts
    latent frames. `dtype` is that of the inputs, by default the weights'.
    """
    setup = setup_of(vae)
    if setup is None:
        raise DeclarationError(f"call set_up_vae on this {type(vae).__name__} before warm_up_vae")
    if autocast not in (None, torch.float16, torch.bfloat16):
        raise DeclarationError(f"autocast={autocast!r}: give torch.bfloat16, torch.float16 or None")
    size = _size("size", size)
    sizes = dict.fromkeys((size, size[::-1])) if dynamic_sizes is None else dynamic_sizes
    for name, value in (("encode_frames", encode_frames), ("decode_frames", decode_frames), ("dynamic_sizes", sizes)):
        if not isinstance(value, Iterable):
            raise DeclarationError(f"{name}: {value!r} is not a list")
    shapes = [
        *(WarmedShape("encode", _count("encode_frames", frames), size) for frames in encode_frames),
        *(WarmedShape("decode", _count("decode_frames", frames), size) for frames in decode_frames),
        *(WarmedShape("encode_dynamic", 1, _size("dynamic_sizes", each)) for each in sizes),
    ]
    weight = next((each for each in parameters_of(vae).values() if each.is_floating_point()), torch.empty(0))
    zeros = functools.partial(torch.zeros, device=weight.device, dtype=dtype or weight.dtype)
    pixels = (_count("batch", batch), _count("channels", channels))

    @functools.cache
    def latent_shape() -> torch.Size:
        frames = shapes[0].frames if shapes[0].path == "encode" else 1
        return _latent(EncodeBy(vae, "eager")(zeros(*pixels, frames, *size))).shape

    def run(shape: WarmedShape) -> None:
        with torch.no_grad(), torch.autocast(weight.device.type, autocast, enabled=autocast is not None):
            like = latent_shape() if shape.path == "decode" else (*pixels, 0, *shape.size)
            getattr(vae, shape.path)(zeros(*like[:2], shape.frames, *like[3:]), **(call_kwargs or {}))
        synchronize(weight.device)

    with own_random_state(weight.device), never_falling_back():
        for _ in range(PASSES):
            compiled = [shape for shape in shapes if not shape.error and _compiles(run, shape)]
            if not compiled:
                break
    for shape in compiled:
        shape.error = WarmUpError("it compiles again on every call; TORCH_LOGS=recompiles names the guard")
    return WarmUp(
        tuple(shape for shape in shapes if not shape.error),
        tuple(shape for shape in shapes if shape.error),
        setup.eager_reason,
    )


def _compiles(run: Callable[[WarmedShape], None], shape: WarmedShape) -> bool:
    """Run one shape, and note its time and any failure. True if that compiled a graph."""
    graphs, start = graphs_compiled(), time.perf_counter()
    try:
        run(shape)
    except Exception as error:
        shape.error = error
    shape.seconds += time.perf_counter() - start
    return not shape.error and graphs_compiled() > graphs


def _latent(encoded: Any) -> torch.Tensor:
    """The latent in what `encode` returns: a tensor or a distribution, bare or inside a tuple or an output class."""
    encoded = encoded[0] if isinstance(encoded, tuple | list) else getattr(encoded, "latent_dist", encoded)
    if not isinstance(encoded, torch.Tensor):
        encoded = getattr(encoded, "mean", encoded)
    for tensor in tensors_in(encoded).values():
        if tensor.dim() == 5:
            return tensor
    raise WarmUpError(f"encode returned a {type(encoded).__name__} with no 5-D latent, so decode's shape is unknown")


def _count(name: str, value: Any) -> int:
    if type(value) is not int or value < 1:
        raise DeclarationError(f"{name}: {value!r} is not a positive integer")
    return value


def _size(name: str, value: Any) -> tuple[int, int]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise DeclarationError(f"{name}: {value!r} is not a (height, width) pair")
    return _count(name, value[0]), _count(name, value[1])
