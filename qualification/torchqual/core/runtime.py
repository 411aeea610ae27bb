"""Seeds, devices and the global torch settings that change results."""

import gc
import random
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from typing import Any

import numpy as np
import torch

SEED = 0


def seed_everything(seed: int = SEED) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


@contextmanager
def own_random_state(device: torch.device) -> Iterator[None]:
    """Seeding inside the block leaves the caller's random streams as they were."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


def random_position(device: torch.device) -> bytes:
    """Where torch's random streams stand."""
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    return torch.cat(states).numpy().tobytes()


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def release_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def triton_version() -> str | None:
    return next((found.version for found in metadata.distributions(name="triton")), None)


def memory_errors(device: torch.device) -> int:
    """How often this process has run out of device memory, also where that was handled."""
    return torch.cuda.memory_stats(device).get("num_ooms", 0) if device.type == "cuda" else 0


@contextmanager
def frozen_heap() -> Iterator[None]:
    """Spares each `release_memory` in the block a walk over all that was imported."""
    already = gc.get_freeze_count()
    gc.freeze()
    try:
        yield
    finally:
        if not already:
            gc.unfreeze()


def _precision_switches() -> list[Any]:
    backends: Any = torch.backends
    return [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul]


def uses_tf32(device: torch.device, convolutions: bool) -> bool:
    """Whether fp32 products may be rounded to ten bits. For cuDNN that is torch's default."""
    matmul, conv, *_ = (switch.fp32_precision for switch in _precision_switches())
    return device.type == "cuda" and (matmul == "tf32" or (convolutions and conv == "tf32"))


@contextmanager
def without_tf32() -> Iterator[None]:
    before = [(switch, switch.fp32_precision) for switch in _precision_switches()]
    # Only where it matters: torch refuses to mix this interface with the older `allow_tf32`.
    changed = [(switch, value) for switch, value in before if value in ("tf32", "bf16")]
    try:
        for switch, _ in changed:
            switch.fp32_precision = "ieee"
        yield
    finally:
        for switch, value in changed:
            switch.fp32_precision = value


def read_settings() -> dict[str, Any]:
    """What a conftest.py or a service may have set, and a child process must set too."""
    matmul, conv, _, cpu_matmul = (switch.fp32_precision for switch in _precision_switches())
    return {
        "matmul_precision": "medium" if cpu_matmul == "bf16" else "high" if matmul == "tf32" else "highest",
        "cudnn_tf32": conv == "tf32",
        "cudnn_benchmark": torch.backends.cudnn.benchmark,
        "cudnn_deterministic": torch.backends.cudnn.deterministic,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "deterministic_warn_only": torch.is_deterministic_algorithms_warn_only_enabled(),
        "default_dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "threads": torch.get_num_threads(),
    }


def apply_settings(settings: dict[str, Any]) -> None:
    if settings == read_settings():
        return
    torch.set_float32_matmul_precision(settings["matmul_precision"])
    torch.backends.cudnn.allow_tf32 = settings["cudnn_tf32"]
    torch.backends.cudnn.benchmark = settings["cudnn_benchmark"]
    torch.backends.cudnn.deterministic = settings["cudnn_deterministic"]
    torch.use_deterministic_algorithms(settings["deterministic"], warn_only=settings["deterministic_warn_only"])
    torch.set_default_dtype(getattr(torch, settings["default_dtype"]))
    torch.set_num_threads(settings["threads"])
