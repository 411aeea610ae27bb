"""What the start-up gate and its worker tell each other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torchqual.comparison import Bounds
from torchqual.declare.target import Arguments
from torchqual.declare.variant import Variant
from torchqual.findings import Caveat, Finding


@dataclass(frozen=True)
class GateJob:
    calls: list[Arguments]
    run: Callable[..., Any] | None
    target: str
    bounds: Bounds | None
    recipe: Variant
    keep: Sequence[str]
    cache: Path | None
    device: torch.device
    settings: Any
    kernels: bool | None = None


class Validated(NamedTuple):
    """Plain data, which a lease can carry out of its own process."""

    package: Path | None = None
    compile_s: float = 0.0
    reused: bool = False
    findings: Sequence[Finding] = ()
    caveats: Sequence[Caveat] = ()
