"""The change that the gate makes to a model. Its worker validates a model that has been through the very same."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

from torchqual.declare.target import locate
from torchqual.recipes.packages.aoti import signed_as
from torchqual.recipes.packages.dispatcher import Dispatcher
from torchqual.recipes.packages.handle import Package
from torchqual.recipes.stand_ins.weights import refuse_new_weights, release_weights

Handle = Package | Dispatcher


def handle_of(path: Path) -> Handle:
    return Dispatcher(path) if path.is_dir() else Package(path)


def swap(model: Any, target: str, handle: Handle, keep: Iterable[str]) -> int:
    """Put `handle` in the target's place, and return the bytes of eager weights that this released."""
    owner, name = locate(model, target)
    setattr(owner, name, signed_as(handle, getattr(owner, name)))
    refuse_new_weights(owner, name)
    # Other methods of the same module may need the weights that a method other than `forward` uses.
    return release_weights(owner, keep) if name == "forward" and isinstance(owner, nn.Module) else 0
