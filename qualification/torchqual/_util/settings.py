"""The global torch settings that change results."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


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
