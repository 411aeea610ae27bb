"""May this compiled model ship in place of the eager one?

Names load on first use: pytest imports this package in every run, and most runs never need torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchqual.checks.qualification import Qualification
    from torchqual.comparison import Bounds, Comparison, compare
    from torchqual.recipes.aoti import aoti, package
    from torchqual.recipes.autotune import reuse_autotuning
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
    "Comparison": "comparison",
    "Example": "recipes.variant",
    "GateError": "recipes.gate",
    "Hardware": "recipes.variant",
    "Lossy": "recipes.variant",
    "Package": "recipes.handle",
    "Qualification": "checks.qualification",
    "Variant": "recipes.variant",
    "aoti": "recipes.aoti",
    "capture": "recipes.variant",
    "compare": "comparison",
    "inductor": "recipes.inductor",
    "package": "recipes.aoti",
    "regions": "recipes.regions",
    "reuse_autotuning": "recipes.autotune",
    "set_up_vae": "recipes.vae3d",
    "startup_gate": "recipes.gate",
    "vae3d": "recipes.vae3d",
    "warm_up_vae": "recipes.vae3d_warm_up",
}

__all__ = [
    "Bounds",
    "Comparison",
    "Example",
    "GateError",
    "Hardware",
    "Lossy",
    "Package",
    "Qualification",
    "Variant",
    "aoti",
    "capture",
    "compare",
    "inductor",
    "package",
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
