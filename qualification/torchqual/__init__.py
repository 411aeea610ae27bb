"""May this compiled model ship in place of the eager one?

Names load on first use: pytest imports this package in every run, and most runs never need torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from torchqual._util.version import __version__ as __version__

if TYPE_CHECKING:
    from torchqual._util.errors import (
        ContractError,
        DeclarationError,
        GateError,
        PackageError,
        RecompileLimitError,
        ReportError,
        UnsupportedTorchError,
        WarmUpError,
    )
    from torchqual.comparison import Bounds, Comparison, compare
    from torchqual.declare.space import Sweep
    from torchqual.declare.variant import Example, Hardware, Lossy, Variant, capture
    from torchqual.gate.startup import startup_gate
    from torchqual.plugin.qualification import Qualification
    from torchqual.recipes.cast import cast
    from torchqual.recipes.fp8 import fp8, quantize_fp8
    from torchqual.recipes.inductor import inductor
    from torchqual.recipes.onnx.model import OnnxModel
    from torchqual.recipes.onnx.recipe import onnx
    from torchqual.recipes.packages.aoti import TUNED, aoti, package
    from torchqual.recipes.packages.bucket_shapes import Bucket, orientations
    from torchqual.recipes.packages.buckets import buckets
    from torchqual.recipes.packages.dispatcher import Dispatcher
    from torchqual.recipes.packages.handle import Package
    from torchqual.recipes.regions import regions
    from torchqual.recipes.tuning.autotune import reuse_autotuning
    from torchqual.recipes.vae.vae3d import set_up_vae, vae3d
    from torchqual.recipes.vae.warm_up import warm_up_vae


_HOMES = {
    "Bounds": "comparison",
    "Bucket": "recipes.packages.bucket_shapes",
    "Comparison": "comparison",
    "Dispatcher": "recipes.packages.dispatcher",
    "Example": "declare.variant",
    "ContractError": "_util.errors",
    "DeclarationError": "_util.errors",
    "GateError": "_util.errors",
    "PackageError": "_util.errors",
    "RecompileLimitError": "_util.errors",
    "ReportError": "_util.errors",
    "UnsupportedTorchError": "_util.errors",
    "WarmUpError": "_util.errors",
    "Hardware": "declare.variant",
    "Lossy": "declare.variant",
    "OnnxModel": "recipes.onnx.model",
    "Package": "recipes.packages.handle",
    "Qualification": "plugin.qualification",
    "TUNED": "recipes.packages.aoti",
    "Sweep": "declare.space",
    "Variant": "declare.variant",
    "aoti": "recipes.packages.aoti",
    "buckets": "recipes.packages.buckets",
    "capture": "declare.variant",
    "cast": "recipes.cast",
    "compare": "comparison",
    "fp8": "recipes.fp8",
    "inductor": "recipes.inductor",
    "onnx": "recipes.onnx.recipe",
    "orientations": "recipes.packages.bucket_shapes",
    "package": "recipes.packages.aoti",
    "quantize_fp8": "recipes.fp8",
    "regions": "recipes.regions",
    "reuse_autotuning": "recipes.tuning.autotune",
    "set_up_vae": "recipes.vae.vae3d",
    "startup_gate": "gate.startup",
    "vae3d": "recipes.vae.vae3d",
    "warm_up_vae": "recipes.vae.warm_up",
}

__all__ = [
    "TUNED",
    "Bounds",
    "Bucket",
    "Comparison",
    "ContractError",
    "DeclarationError",
    "Dispatcher",
    "Example",
    "GateError",
    "Hardware",
    "Lossy",
    "OnnxModel",
    "Package",
    "PackageError",
    "Qualification",
    "RecompileLimitError",
    "ReportError",
    "Sweep",
    "UnsupportedTorchError",
    "Variant",
    "WarmUpError",
    "aoti",
    "buckets",
    "capture",
    "cast",
    "compare",
    "fp8",
    "inductor",
    "onnx",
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
