"""Finds the modules to compile, and refuses a model that cannot take them. Changes nothing."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from torchqual._compat.checkpoint import unwrap
from torchqual._compat.dynamo import is_compiled, original_name
from torchqual._util.errors import DeclarationError
from torchqual.declare.target import modules_of
from torchqual.recipes.regions.plan import Plan
from torchqual.recipes.regions.region import Region


def select(model: Any, plan: Plan) -> dict[str, nn.Module]:
    """The regions by name. A module that is reached twice is one region."""
    for name, region in installed(model):
        if region.plan.scope != plan.scope:
            raise DeclarationError(
                f"mixed scopes: {name} is a {region.plan.scope!r} region; close it before installing {plan.scope!r}"
            )
    found: dict[nn.Module, str] = {}
    for path in plan.blocks:
        for name, wrapper in _blocks(_follow(model, path, ""), path):
            _refuse_compiled(name, wrapper)
            module, checkpointed = unwrap(wrapper)
            if not checkpointed:
                raise DeclarationError(
                    f"{name} ({type(module).__name__}) is not in a checkpoint wrapper; "
                    "apply torch's checkpoint_wrapper to each block first"
                )
            if plan.scope == "feed_forward":
                module = unwrap(_follow(module, plan.feed_forward, f"{name}."))[0]
                name = f"{name}.{plan.feed_forward}"
            found.setdefault(module, name)
    _refuse_nesting(model, found)
    return {name: module for module, name in found.items()}


def installed(model: Any) -> Iterator[tuple[str, Region]]:
    for name, module in _modules(model):
        if region := _region_of(module):
            yield name, region


def _region_of(module: nn.Module) -> Region | None:
    forward = vars(module).get("forward")
    while forward is not None and not isinstance(forward, Region):
        forward = getattr(forward, "__wrapped__", None)
    return forward if forward and not forward.closed else None


def _modules(model: Any) -> Iterator[tuple[str, nn.Module]]:
    for prefix, root in modules_of(model).items():
        for name, module in root.named_modules():
            yield original_name(f"{prefix}{name}.").rstrip(".") or "the model", module


def _follow(node: Any, path: str, prefix: str) -> nn.Module:
    for name in path.split("."):
        if not hasattr(node, name):
            children = [child for child, _ in node.named_children()] if isinstance(node, nn.Module) else []
            hint = f"; its submodules are {', '.join(children)}" if children else ""
            raise DeclarationError(f"{prefix}{path}: {type(node).__name__} has no {name!r}{hint}")
        node = getattr(node, name)
    if not isinstance(node, nn.Module):
        raise DeclarationError(f"{prefix}{path} is a {type(node).__name__}, not a module")
    return node


def _blocks(module: nn.Module, path: str) -> list[tuple[str, nn.Module]]:
    if not isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential):
        return [(path, module)]
    if not len(module):
        raise DeclarationError(f"{path} holds no blocks")
    return [(f"{path}.{name}", child) for name, child in module.named_children()]


def _refuse_compiled(name: str, module: nn.Module) -> None:
    if is_compiled(module) or _region_of(module):
        raise DeclarationError(f"nested compilation: {name} is already compiled, and overlaps a region")


def _refuse_nesting(model: Any, regions: dict[nn.Module, str]) -> None:
    owners = {part: name for region, name in regions.items() for part in region.modules() if part is not region}
    for name, module in _modules(model):
        if module in owners or not regions.keys().isdisjoint(module.modules()):
            _refuse_compiled(name, module)
        if module in owners and module in regions:
            raise DeclarationError(f"nested compilation: {name} is inside {owners[module]}; name only one of them")
        if module in owners and isinstance(module, FSDPModule | FullyShardedDataParallel):
            raise DeclarationError(
                f"{name} is sharded on its own inside {owners[module]}, and FSDP's hooks cannot be compiled; "
                "shard whole blocks"
            )
