"""Tensors, operators and trees."""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from torchqual._compat.probe import Feature, require

__all__ = ["TorchDispatchMode", "pytree"]
Call = Callable[..., Any]
CHILDREN, FORWARD_HOOKS = "_modules", ("_forward_hooks", "_forward_pre_hooks")
"""Attributes of a module."""


def version_of(tensor: torch.Tensor) -> int:
    """Counts in-place writes. Inference tensors keep no count."""
    require(Feature.TENSORS)
    return -1 if tensor.is_inference() else tensor._version


def writes_in_place(operator: Any) -> bool:
    require(Feature.TENSORS)
    return bool(operator._schema.is_mutable)


def named_arguments(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    require(Feature.TENSORS)
    return {**dict(zip((each.name for each in operator._schema.arguments), args, strict=False)), **kwargs}


def is_operator(function: Any) -> bool:
    """Whether it is one overload of an operator, and so has a schema and tags."""
    require(Feature.TENSORS)
    return isinstance(function, torch._ops.OpOverload)


def operator_name(function: Any) -> str:
    """`gt` for `aten.gt.Scalar`. Empty for a higher-order operator."""
    return function.overloadpacket.__name__ if is_operator(function) else ""


def decomposition(operator: Any) -> Call | None:
    """The operator in terms of simpler ones."""
    require(Feature.TENSORS)
    from torch._decomp import decomposition_table

    return decomposition_table.get(operator)


def before_loading_into(module: torch.nn.Module, hook: Callable[..., None]) -> None:
    """The public form of this hook holds on to `module`, which a copy or a pickle would then drag along."""
    require(Feature.TENSORS)
    module._register_load_state_dict_pre_hook(hook)


def is_convolution(module: torch.nn.Module) -> bool:
    require(Feature.TENSORS)
    return isinstance(module, torch.nn.modules.conv._ConvNd)


def children_of(module: torch.nn.Module) -> dict[str, torch.nn.Module | None]:
    """The table itself, which can be changed without the module's `__setattr__`."""
    require(Feature.TENSORS)
    return module._modules


def weight_tables(module: torch.nn.Module) -> tuple[MutableMapping[str, Any], ...]:
    """Every table in which the module itself may hold a tensor."""
    require(Feature.TENSORS)
    return module._parameters, module._buffers, vars(module)


def storage_key(tensor: torch.Tensor) -> int:
    """Equal for a tensor and its views, also for the fake tensors of a traced graph."""
    require(Feature.TENSORS)
    return tensor.untyped_storage()._cdata


def is_pytree_node(kind: type) -> bool:
    return kind in pytree.SUPPORTED_NODES
