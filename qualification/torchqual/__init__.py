"""May this compiled model ship in place of the eager one?

Names load on first use: pytest imports this package in every run, and most runs never need torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchqual.checks.qualification import Qualification
    from torchqual.comparison import Bounds, Comparison, compare
    from torchqual.harness.space import Sweep
    from torchqual.recipes.aoti import TUNED, aoti, package
    from torchqual.recipes.autotune import reuse_autotuning
    from torchqual.recipes.bucket_shapes import Bucket, orientations
    from torchqual.recipes.buckets import buckets
    from torchqual.recipes.dispatcher import Dispatcher
    from torchqual.recipes.fp8 import fp8, quantize_fp8
    from torchqual.recipes.gate import GateError, startup_gate
    from torchqual.recipes.handle import Package
    from torchqual.recipes.inductor import inductor
    from torchqual.recipes.regions import regions
    from torchqual.recipes.vae3d import set_up_vae, vae3d
    from torchqual.recipes.vae3d_warm_up import warm_up_vae
    from torchqual.recipes.variant import Example, Hardware, Lossy, Variant, capture

__version__ = "0.1.0"

_HOMES = {
    "Bounds": "comparison",
    "Bucket": "recipes.bucket_shapes",
    "Comparison": "comparison",
    "Dispatcher": "recipes.dispatcher",
    "Example": "recipes.variant",
    "GateError": "recipes.gate",
    "Hardware": "recipes.variant",
    "Lossy": "recipes.variant",
    "Package": "recipes.handle",
    "Qualification": "checks.qualification",
    "TUNED": "recipes.aoti",
    "Sweep": "harness.space",
    "Variant": "recipes.variant",
    "aoti": "recipes.aoti",
    "buckets": "recipes.buckets",
    "capture": "recipes.variant",
    "compare": "comparison",
    "fp8": "recipes.fp8",
    "inductor": "recipes.inductor",
    "orientations": "recipes.bucket_shapes",
    "package": "recipes.aoti",
    "quantize_fp8": "recipes.fp8",
    "regions": "recipes.regions",
    "reuse_autotuning": "recipes.autotune",
    "set_up_vae": "recipes.vae3d",
    "startup_gate": "recipes.gate",
    "vae3d": "recipes.vae3d",
    "warm_up_vae": "recipes.vae3d_warm_up",
}

__all__ = [
    "TUNED",
    "Bounds",
    "Bucket",
    "Comparison",
    "Dispatcher",
    "Example",
    "GateError",
    "Hardware",
    "Lossy",
    "Package",
    "Qualification",
    "Sweep",
    "Variant",
    "aoti",
    "buckets",
    "capture",
    "compare",
    "fp8",
    "inductor",
    "orientations",
    "package",
    "quantize_fp8",
    "regions",
    "reuse_autotuning",
    "set_up_vae",
    "startup_gate",
    "vae3d",
    "warm_up_vae",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
