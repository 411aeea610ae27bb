"""Regional compilation for training with activation checkpointing."""

from torchqual._util.errors import RecompileLimitError
from torchqual.recipes.regions.diagnostics import Diagnostics, Event
from torchqual.recipes.regions.handle import RegionHandle
from torchqual.recipes.regions.recipe import RegionVariant, regions
from torchqual.recipes.regions.shim import plain_int_shim

__all__ = ["Diagnostics", "Event", "RecompileLimitError", "RegionHandle", "RegionVariant", "plain_int_shim", "regions"]
