"""The global torch settings that change results. A child process must share them, and a cache key must hold them."""

import functools
import importlib
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import attention

from torchqual._compat.probe import NATIVE_OVERRIDES, Feature, require
from torchqual._util.errors import UnsupportedTorchError

Value = bool | int | str | list[int] | list[str] | None
Settings = dict[str, Value]
"""By name, since each torch has its own set. The order is fixed, and the values survive JSON."""

BACKEND_SWITCH = re.compile(
    r"_set_((?:cublas|cudnn_|mkldnn_|onednn_|miopen_|nnpack_|cpu_allow_|math_sdp_|sdp_|sm_carveout|qengine|"
    r"deterministic_fill|\w+_preferred_backend)\w*)"
)
"""Whole families of `torch._C`'s setters, so that a switch that a later torch adds to one is carried too."""

FP32_SCOPES = (
    "generic.all",
    *(f"{backend}.{operator}" for backend in ("cuda", "mkldnn") for operator in ("all", "matmul", "conv", "rnn")),
)
"""Each comes after the one that it inherits from."""


@dataclass(frozen=True)
class Switch:
    read: Callable[[], Any]
    write: Callable[[Any], object]


def read_settings() -> Settings:
    """What a conftest.py or a service may have set. Reading does not initialise CUDA."""
    return {name: switch.read() for name, switch in (_fp32_switches() | _other_switches()).items()}


def apply_settings(settings: Mapping[str, Value]) -> None:
    for name, switch in (_fp32_switches() | _other_switches()).items():
        if name in settings and switch.read() != settings[name]:
            switch.write(settings[name])


def uses_tf32(device: torch.device, convolutions: bool) -> bool:
    """Whether fp32 products may be rounded to ten bits. For cuDNN that is torch's default."""
    rounded = _fp32_precision("cuda.matmul") == "tf32" or (convolutions and _fp32_precision("cuda.conv") == "tf32")
    return device.type == "cuda" and rounded


@contextmanager
def without_tf32() -> Iterator[None]:
    """Through both of torch's interfaces: reading the older one raises unless it agrees with the newer one."""
    before = {name: switch.read() for name, switch in _fp32_switches().items()}
    exact = {name: "ieee" if value in ("tf32", "bf16") else value for name, value in before.items()}
    try:
        apply_settings(exact | {"float32_matmul_precision": "highest", "cudnn_allow_tf32": False})
        yield
    finally:
        apply_settings(before)


@functools.cache
def _fp32_switches() -> dict[str, Switch]:
    """The older interface comes first, because setting it also writes to the newer one."""
    require(Feature.SWITCHES)
    switches = {
        "float32_matmul_precision": Switch(_older_matmul_precision, torch.set_float32_matmul_precision),
        "cudnn_allow_tf32": Switch(_older_cudnn_tf32, torch._C._set_cudnn_allow_tf32),
    }
    for scope in FP32_SCOPES:
        read, write = functools.partial(_fp32_precision, scope), functools.partial(_set_fp32_precision, scope)
        switches[f"fp32_precision.{scope}"] = Switch(read, write)
    return switches


def _fp32_precision(scope: str) -> str:
    require(Feature.SWITCHES)
    return torch._C._get_fp32_precision_getter(*scope.split("."))


def _set_fp32_precision(scope: str, value: str) -> None:
    """torch does not tell whether a value was inherited. It is, wherever that gives the same."""
    backend, operator = scope.split(".")
    torch._C._set_fp32_precision_setter(backend, operator, "none")
    if _fp32_precision(scope) != value:
        torch._C._set_fp32_precision_setter(backend, operator, value)


def _older_matmul_precision() -> str:
    """Where torch refuses to say, because the two interfaces disagree, the refusal tells."""
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:
        pass
    try:
        rounded = torch.backends.cuda.matmul.allow_tf32
    except RuntimeError:
        rounded = _fp32_precision("cuda.matmul") != "tf32"
    if not rounded:
        return "highest"
    return "high" if _fp32_precision("mkldnn.matmul") == "bf16" else "medium"


def _older_cudnn_tf32() -> bool:
    try:
        return torch.backends.cudnn.allow_tf32
    except RuntimeError:
        return not _fp32_precision("cuda.conv") == _fp32_precision("cuda.rnn") == "tf32"


@functools.cache
def _other_switches() -> dict[str, Switch]:
    einsum = torch.backends.opt_einsum
    switches = {
        "default_dtype": Switch(
            lambda: str(torch.get_default_dtype()).removeprefix("torch."),
            lambda name: torch.set_default_dtype(getattr(torch, name)),
        ),
        "deterministic": Switch(torch.get_deterministic_debug_mode, _set_deterministic),
        "threads": Switch(torch.get_num_threads, torch.set_num_threads),
        # torch has no getter, but the processor flushes Python's floats too.
        "flush_denormal": Switch(lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
        "mha_fastpath": Switch(torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
        "flash_attention": Switch(attention.current_flash_attention_impl, _set_flash_attention),
        "opt_einsum_enabled": _attribute(einsum, "enabled"),
        "opt_einsum_strategy": _attribute(einsum, "strategy"),
        "cudnn_benchmark_limit": _attribute(torch.backends.cudnn, "benchmark_limit"),
    }
    if hasattr(torch.backends, "python_native"):  # torch 2.11 has none
        for kind in ("dsl_names", "op_symbols", "dispatch_keys"):
            switches[f"python_native_disabled_{kind}"] = _native_overrides(kind)
    for setter in sorted(dir(torch._C)):
        # The fp32 switches hold the TF32 flags of cuBLAS and cuDNN.
        if (found := BACKEND_SWITCH.fullmatch(setter)) and found[1] not in ("cublas_allow_tf32", "cudnn_allow_tf32"):
            getter = "_get_" + re.sub(r"sdp_use_(\w+)", r"\1_sdp_enabled", found[1])
            if hasattr(torch._C, getter):
                switches[found[1]] = _backend_switch(getattr(torch._C, getter), getattr(torch._C, setter))
    return switches


def _set_deterministic(mode: int) -> None:
    """Unlike `set_deterministic_debug_mode`, this also tells Inductor."""
    torch.use_deterministic_algorithms(mode > 0, warn_only=mode == 1)


def _set_flash_attention(name: str | None) -> None:
    if name is None:
        attention.restore_flash_attention_impl()
    else:
        attention.activate_flash_attention_impl(name)


def _attribute(owner: object, name: str) -> Switch:
    return Switch(lambda: getattr(owner, name), lambda value: setattr(owner, name, value))


def _native_overrides(kind: str) -> Switch:
    """Which of torch's own Triton and CuTe kernels for its operators are turned off."""
    registry = importlib.import_module("torch._native.registry")
    if lacking := list(NATIVE_OVERRIDES.missing()):
        raise UnsupportedTorchError(f"torch {torch.__version__} has python_native, but lacks {', '.join(lacking)}")

    def read() -> list[str]:
        return sorted(getattr(registry._filter_state, f"_{kind}"))

    def write(names: list[str]) -> None:
        if read():
            registry.reenable_op_overrides(**{f"enable_{kind}": read()})
        if names:
            registry.deregister_op_overrides(**{f"disable_{kind}": names})

    return Switch(read, write)


def _backend_switch(getter: Callable[[], Any], setter: Callable[..., None]) -> Switch:
    """Holds a pair of flags as a list of integers, and a member of one of torch's enums as its name."""
    sample = getter()
    if isinstance(sample, tuple):
        return Switch(lambda: [int(flag) for flag in getter()], lambda flags: setter(*map(bool, flags)))
    if members := getattr(type(sample), "__members__", None):
        return Switch(lambda: getter().name, lambda name: setter(members[name]))
    return Switch(getter, setter)
