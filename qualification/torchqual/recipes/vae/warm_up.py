"""Warm-up for a VAE that `set_up_vae` prepared: compile every declared shape before the first request."""

import functools
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from torchqual._compat.dynamo import graphs_compiled, never_falling_back
from torchqual._util.devices import own_random_state, synchronize
from torchqual._util.errors import DeclarationError, WarmUpError, first_line
from torchqual.declare.target import parameters_of
from torchqual.recipes.vae.latents import LatentShape, lacks_encoder, shape_from_decoding, shape_from_encoding
from torchqual.recipes.vae.vae3d import by_route, setup_of

# The first pass compiles; the second may, where the first call left state behind; the third must not.
PASSES = 3
ENCODE_FRAMES, DECODE_FRAMES = (1, 9), (1, 2)

ByHalf = torch.dtype | None | Mapping[str, torch.dtype | None]
"""One dtype for both halves of the VAE, or one under each of "encode" and "decode"."""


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
        lines = [str(shape) for shape in self.warmed + self.failed]
        if self.eager_reason:
            lines.insert(0, f"nothing was compiled: {self.eager_reason}")
        return "\n".join(lines)


def warm_up_vae(
    vae: Any,
    size: tuple[int, int] = (480, 832),
    *,
    encode_frames: Iterable[int] | None = None,
    decode_frames: Iterable[int] | None = None,
    dynamic_sizes: Iterable[tuple[int, int]] | None = None,
    dynamic_frames: Iterable[int] | None = None,
    latent_shape: LatentShape | None = None,
    autocast: ByHalf = None,
    dtype: ByHalf = None,
    batch: int = 1,
    channels: int = 3,
    call_kwargs: Mapping[str, Any] | None = None,
) -> WarmUp:
    """Run each declared shape until none compiles any more. One failure does not stop the others.

    Sizes are (height, width) in pixels, and `decode_frames` counts latent frames. `dtype` is that of the inputs, by
    default the weights'. By default, a half that the VAE lacks is left out. docs/vae3d.md gives the other defaults.
    """
    setup = setup_of(vae)
    if setup is None:
        raise DeclarationError(f"call set_up_vae on this {type(vae).__name__} before warm_up_vae")
    size = _size("size", size)
    if latent_shape is not None:
        latent_shape = _latent_shape(latent_shape)
    calls = _Calls(vae, size, _count("batch", batch), _count("channels", channels), autocast, dtype, call_kwargs or {})

    with own_random_state(calls.device), never_falling_back():
        encodes = _counts("encode_frames", encode_frames, ENCODE_FRAMES if calls.can_encode else ())
        decodes = _counts("decode_frames", decode_frames, DECODE_FRAMES if calls.can_decode else ())
        clips = _counts("dynamic_frames", dynamic_frames, (1, *encodes))
        if dynamic_sizes is None:
            dynamic_sizes = dict.fromkeys((size, size[::-1])) if calls.can_encode else ()
        sizes = [_size("dynamic_sizes", each) for each in _listed("dynamic_sizes", dynamic_sizes)]
        shapes = [
            *(WarmedShape("encode", frames, size) for frames in encodes),
            *(WarmedShape("decode", frames, size) for frames in decodes),
            *(WarmedShape("encode_dynamic", frames, each) for frames in clips for each in sizes),
        ]

        @functools.cache
        def latent() -> LatentShape:
            return latent_shape or calls.find_latent_shape(encodes[0] if encodes else 1)

        def run(shape: WarmedShape) -> None:
            extents = latent() if shape.path == "decode" else (channels, *shape.size)
            calls.on_zeros(shape.path, shape.frames, *extents)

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


class _Calls:
    """Calls the VAE as the service will."""

    def __init__(
        self,
        vae: Any,
        size: tuple[int, int],
        batch: int,
        channels: int,
        autocast: ByHalf,
        dtype: ByHalf,
        kwargs: Mapping[str, Any],
    ) -> None:
        self._vae, self._size, self._batch, self._channels, self._kwargs = vae, size, batch, channels, kwargs
        self._autocast, self._dtype = _by_half("autocast", autocast), _by_half("dtype", dtype)
        if not set(self._autocast.values()) <= {None, torch.float16, torch.bfloat16}:
            raise DeclarationError(f"autocast={autocast!r}: give torch.bfloat16, torch.float16 or None")
        weight = next((each for each in parameters_of(vae).values() if each.is_floating_point()), torch.empty(0))
        self.device, self._weight_dtype = weight.device, weight.dtype

    @functools.cached_property
    def can_encode(self) -> bool:
        with by_route("eager"):
            return not lacks_encoder(self._vae, lambda: self.on_zeros("encode", 1, self._channels, *self._size))

    @property
    def can_decode(self) -> bool:
        return callable(getattr(self._vae, "decode", None))

    def find_latent_shape(self, frames: int) -> LatentShape:
        with by_route("eager"):
            if self.can_encode:
                return shape_from_encoding(self.on_zeros("encode", frames, self._channels, *self._size))
            return shape_from_decoding(self._vae, functools.partial(self.on_zeros, "decode", 1), self._size)

    def on_zeros(self, path: str, frames: int, channels: int, height: int, width: int) -> object:
        half = "decode" if path == "decode" else "encode"
        autocast, dtype = self._autocast[half], self._dtype[half] or self._weight_dtype
        with torch.no_grad(), torch.autocast(self.device.type, autocast, enabled=autocast is not None):
            zeros = torch.zeros(self._batch, channels, frames, height, width, device=self.device, dtype=dtype)
            result = getattr(self._vae, path)(zeros, **self._kwargs)
        synchronize(self.device)
        return result


def _compiles(run: Callable[[WarmedShape], None], shape: WarmedShape) -> bool:
    """Run one shape, and note its time and any failure. True if that compiled a graph."""
    graphs, start = graphs_compiled(), time.perf_counter()
    try:
        run(shape)
    except Exception as error:
        shape.error = error
    shape.seconds += time.perf_counter() - start
    return not shape.error and graphs_compiled() > graphs


def _by_half(name: str, given: ByHalf) -> dict[str, torch.dtype | None]:
    halves = dict(given) if isinstance(given, Mapping) else {"encode": given, "decode": given}
    if halves.keys() != {"encode", "decode"} or not all(
        isinstance(each, torch.dtype | None) for each in halves.values()
    ):
        raise DeclarationError(f"{name}={given!r}: give a dtype or None, or a dict of one for 'encode' and 'decode'")
    return halves


def _listed(name: str, values: Any) -> list[Any]:
    if not isinstance(values, Iterable):
        raise DeclarationError(f"{name}: {values!r} is not a list")
    return list(values)


def _counts(name: str, values: Any, default: Iterable[int]) -> list[int]:
    counts = [_count(name, value) for value in _listed(name, default if values is None else values)]
    return list(dict.fromkeys(counts))


def _count(name: str, value: Any) -> int:
    if type(value) is not int or value < 1:
        raise DeclarationError(f"{name}: {value!r} is not a positive integer")
    return value


def _size(name: str, value: Any) -> tuple[int, int]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise DeclarationError(f"{name}: {value!r} is not a (height, width) pair")
    return _count(name, value[0]), _count(name, value[1])


def _latent_shape(value: Any) -> LatentShape:
    if not isinstance(value, tuple | list) or len(value) != 3:
        raise DeclarationError(f"latent_shape: {value!r} is not (channels, height, width)")
    channels, height, width = (_count("latent_shape", each) for each in value)
    return channels, height, width
