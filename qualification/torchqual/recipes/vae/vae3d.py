"""The `vae3d` recipe: a video VAE in channels-last layout, with static encode and decode and a dynamic encode."""

import logging
import types
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from torchqual._compat.dynamo import prefer_dynamic, uncompiled
from torchqual._util.errors import DeclarationError
from torchqual._util.switches import read_switch
from torchqual.declare.target import Call, modules_of, parameters_of, shallow_copy
from torchqual.declare.variant import Example, Variant
from torchqual.recipes.inductor import copying_outputs, uses_cuda_graphs
from torchqual.recipes.tuning.autotune import reuse_autotuning

MODE = "max-autotune-no-cudagraphs"
SWITCH = "TORCHQUAL_VAE_EAGER"

Route = Literal["static", "dynamic", "eager"]

log = logging.getLogger(__name__)

# Every route goes through the VAE's own `encode`, so slicing, offload hooks and the result's type stay as they are.
_route: ContextVar[Route] = ContextVar("torchqual_vae_route", default="static")


@dataclass(frozen=True)
class VaeSetup:
    """What `set_up_vae` did."""

    methods: tuple[str, ...]
    """The names of the methods that are now compiled."""
    eager_reason: str | None = None

    @property
    def compiled(self) -> bool:
        return self.eager_reason is None

    def __str__(self) -> str:
        if self.eager_reason:
            return f"every path stays eager, in the default layout: {self.eager_reason}"
        return f"compiled, in channels_last_3d: {' and '.join(self.methods)}"


def vae3d(*, dynamic_encode: bool = False, **compile_kwargs: Any) -> Variant:
    """`set_up_vae(model, **compile_kwargs)`.

    With `dynamic_encode`, the stand-in's `encode` takes the dynamic path, so that it is judged against eager `encode`.
    """
    options = _options(compile_kwargs)

    def build(model: Any, example: Example) -> Any:
        allowed = ("encode",) if dynamic_encode else ("encode", "decode", "_encode", "_decode", "forward")
        if example.target not in allowed:
            wanted = "'encode'" if dynamic_encode else "'encode' or 'decode'"
            raise DeclarationError(
                f"vae3d takes the VAE itself as the model, and target = {wanted}, not {example.target!r}"
            )
        set_up_vae(model, **options)
        if not dynamic_encode:
            return model
        twin = shallow_copy(model)
        twin.encode = model.encode_dynamic
        return twin

    return Variant(build, settings={"recipe": "vae3d", "dynamic_encode": dynamic_encode, **options})


def set_up_vae(vae: Any, **compile_kwargs: Any) -> VaeSetup:
    """Compile `vae` in place, and give it `encode_dynamic` if it can encode. A second call does nothing.

    Call it once the weights have their device and dtype. Compiling itself happens on first use: see `warm_up_vae`.
    """
    vae = uncompiled(vae)
    if done := setup_of(vae):
        return done
    options = _options(compile_kwargs)
    halves = [name for name in ("encode", "decode") if callable(getattr(vae, name, None))]
    if not halves:
        raise DeclarationError(
            f"vae3d needs a model with an `encode` or a `decode` method; {type(vae).__name__} has no encode and no "
            "decode. For a pipeline, pass its `vae`"
        )
    if reason := _eager_reason():
        setup = VaeSetup((), reason)
        log.warning("%s: %s", type(vae).__name__, setup)
    else:
        setup = _compile(vae, halves, options)
    if "encode" in halves:
        vars(vae)["encode_dynamic"] = EncodeBy(vae, "dynamic")
    # On the object, not in a table of ids: a new model can have a dead one's id.
    vars(vae)["torchqual_vae_setup"] = setup
    return setup


def setup_of(vae: Any) -> VaeSetup | None:
    return getattr(vae, "torchqual_vae_setup", None)


@contextmanager
def by_route(route: Route) -> Iterator[None]:
    token = _route.set(route)
    try:
        yield
    finally:
        _route.reset(token)


class EncodeBy:
    """The VAE's `encode`, by another route than the static one."""

    def __init__(self, vae: Any, route: Route) -> None:
        self.vae, self.route = vae, route

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with by_route(self.route):
            return self.vae.encode(*args, **kwargs)


class _Compiled:
    """Stands for one method. An object, not a closure, so that a copy of the VAE runs on the copy's weights."""

    def __init__(self, vae: Any, name: str, method: Call, options: Mapping[str, Any]) -> None:
        self.vae, self.name, self.method, self.options = vae, name, method, dict(options)
        self.functions: dict[Route, Call] = {}

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "functions": {}}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        route = _route.get()
        if route == "eager":
            return self.method(*args, **kwargs)
        function = self.functions.get(route) or self.functions.setdefault(route, self._compile(route))
        # Graphs are guarded on the grad mode and on inference tensors; one graph is to serve all inference.
        gradients = torch.is_grad_enabled() and any(
            isinstance(value, Tensor) and value.requires_grad
            for value in (*args, *kwargs.values(), *parameters_of(self.vae).values())
        )
        with torch.inference_mode(False), torch.set_grad_enabled(gradients):
            return function(
                *(_channels_last(value, route) for value in args),
                **{name: _channels_last(value, route) for name, value in kwargs.items()},
            )

    def _compile(self, route: Route) -> Call:
        method = self.method

        def call(*args: Any, **kwargs: Any) -> Any:
            return method(*args, **kwargs)

        # Dynamo keeps graphs and the recompile limit per code object; each path of each VAE needs its own.
        name = f"{route}_{self.name.lstrip('_')}"
        own = types.FunctionType(call.__code__.replace(co_name=name), call.__globals__, name, None, call.__closure__)
        # dynamic=True would also make channel counts and Python floats symbolic; the input's marks are enough.
        function = torch.compile(own, dynamic=None if route == "dynamic" else False, **self.options)
        return copying_outputs(function) if uses_cuda_graphs(self.options) else function


def _channels_last(value: Any, route: Route) -> Any:
    if not isinstance(value, Tensor) or value.dim() != 5:
        return value
    # Always a copy: `contiguous` keeps any stride on an axis of size 1, and graphs are guarded on strides.
    video = torch.empty(value.shape, dtype=value.dtype, device=value.device, memory_format=torch.channels_last_3d)
    video.copy_(value)
    if route == "dynamic":
        # An image has a graph of its own. Clips share one, where the VAE's loop over chunks lets them.
        prefer_dynamic(video, (3, 4) if video.shape[2] == 1 else (2, 3, 4))
    return video


def _compile(vae: Any, halves: list[str], options: Mapping[str, Any]) -> VaeSetup:
    reuse_autotuning()
    for module in modules_of(vae).values():
        torch.nn.utils.convert_conv3d_weight_memory_format(module, torch.channels_last_3d)
    names = []
    for public in halves:
        # The public method wraps hooks and result classes around the private one, and those break graphs.
        name = f"_{public}" if callable(getattr(vae, f"_{public}", None)) else public
        outer = getattr(vae, public)
        if (plain := uncompiled(outer)) is not outer:
            vars(vae)[public] = plain
        vars(vae)[name] = _Compiled(vae, name, uncompiled(getattr(vae, name)), options)
        names.append(name)
    return VaeSetup(tuple(names))


def _options(compile_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    if "dynamic" in compile_kwargs:
        raise DeclarationError("vae3d takes no `dynamic`: encode and decode are static, and encode_dynamic is dynamic")
    # Only Inductor has modes, and torch.compile takes a mode or options, not both.
    if "options" in compile_kwargs or compile_kwargs.get("backend", "inductor") != "inductor":
        return dict(compile_kwargs)
    return {"mode": MODE, **compile_kwargs}


def _eager_reason() -> str | None:
    if read_switch(SWITCH, default=False):
        return f"{SWITCH} is set"
    return f"this is a ROCm build of torch (HIP {torch.version.hip})" if torch.version.hip else None
