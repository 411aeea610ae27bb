"""One operator of a graph at a higher precision."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchqual._compat.kernels.maps import Step
from torchqual._compat.tensors import is_operator, named_arguments, pytree
from torchqual.record.kernels.operators import Role, function_of, is_fp8, is_torchs_own, name_of, role_of

_OF_A_LIBRARY = re.compile(r"^_(?!unsafe_|scaled_mm$|scaled_dot_product_flash_attention_for_cpu)|cudnn|miopen|mkldnn")


def applies(step: Step) -> bool:
    """Not to a direct call of a library, which may misread another dtype: cuDNN's attention takes fp32 for fp16."""
    name = name_of(step)
    is_direct = role_of(step) is Role.ACCUMULATES and _OF_A_LIBRARY.search(name)
    reinterprets_bits = step.operator == "torch.ops.aten.view.dtype"
    return (is_torchs_own(step) or name == "flex_attention") and not (is_direct or reinterprets_bits)


def call(step: Step, args: Sequence[Any], kwargs: Mapping[str, Any], high: torch.dtype) -> Any:
    function = function_of(step.operator)
    leaves = pytree.tree_leaves((args, kwargs))
    floats = {each.dtype for each in leaves if isinstance(each, Tensor) and each.is_floating_point()}
    # In `x > 0.2`, eager rounds the number to the tensor's dtype, and a kernel need not.
    is_pointwise = role_of(step) is Role.CHOOSES and torch.Tag.pointwise in function.tags
    has_number = is_pointwise and any(isinstance(each, int | float) for each in leaves)
    # An embedding's whole table need not be cast up for a few of its rows.
    exact = role_of(step) in (Role.MOVES, Role.CHOOSES) and len(floats) < 2 and not has_number

    def widen(value: Any) -> Any:
        dtype = value.dtype if isinstance(value, Tensor) else value
        if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize < high.itemsize):
            return value
        if isinstance(value, Tensor):
            return value if exact else value.to(high)
        return value if is_fp8(dtype) else high  # rounding to FP8 is quantising, which the model asks for

    args, kwargs = pytree.tree_map(widen, (args, kwargs))
    if not is_operator(function):
        return function(*args, **kwargs)
    named = _with_indices_in_range(named_arguments(function, args, kwargs))
    if step.operator == "torch.ops.aten._scaled_mm.default":
        product = (named["self"] * named["scale_a"]) @ (named["mat2"] * named["scale_b"])
        return product if named.get("bias") is None else product + named["bias"]
    return function(*list(named.values())[: len(args)], **{name: named[name] for name in kwargs})


def _with_indices_in_range(named: dict[str, Any]) -> dict[str, Any]:
    """An index that is computed from other roundings may leave its range, which on a GPU would end the process."""

    def clamped(index: Any, size: int, least: int = 0) -> Any:
        is_index = isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64)
        return index.clamp(least, size - 1) if is_index and size else index

    source, indices = next(iter(named.values()), None), named.get("indices")
    if not (isinstance(source, Tensor) and source.ndim):
        return named
    if isinstance(indices, list):
        return named | {
            "indices": [clamped(each, size, -size) for each, size in zip(indices, source.shape, strict=False)]
        }
    if next(iter(named)) == "weight" and indices is not None:
        return named | {"indices": clamped(indices, len(source))}
    if "index" in named and "dim" in named:
        return named | {"index": clamped(named["index"], source.shape[named["dim"]])}
    return named
