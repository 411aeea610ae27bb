"""The `cast` recipe: the target in another dtype, behind the interface that it has today."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchqual._compat.tensors import pytree
from torchqual._util.errors import DeclarationError
from torchqual.comparison import Bounds
from torchqual.comparison.metrics import Budget
from torchqual.declare.target import Call, as_model, locate, modules_of, weights_of
from torchqual.declare.variant import Example, Lossy, TargetStep, Variant

BUDGETS = {torch.bfloat16: Bounds(relative_rms=0.05), torch.float16: Bounds(relative_rms=0.01)}


def cast(
    dtype: torch.dtype, variant: Variant | Callable[[Any, Example], Any], *, budget: Budget | None = None
) -> Variant:
    """Cast the target's weights and arguments to `dtype`, and its results back. Then apply `variant`.

    `budget` is how far the cast alone may move the outputs.
    """
    if not isinstance(dtype, torch.dtype) or dtype not in BUDGETS:
        raise DeclarationError(f"cast takes torch.bfloat16 or torch.float16 first, and then a variant, not {dtype!r}")
    inner = Variant(variant)
    if inner.lossy:
        raise DeclarationError("cast cannot wrap a variant that has a lossy step already; cast the model in `model`")
    lossy = Lossy(_step(dtype), BUDGETS[dtype] if budget is None else budget)
    return Variant(inner, lossy=lossy, settings={**inner.settings, "cast": dtype})


@functools.cache
def _step(dtype: torch.dtype) -> "_Cast":
    """Variants that have the very same step share their eager recordings."""
    return _Cast(dtype)


@dataclass(frozen=True)
class _Cast(TargetStep):
    dtype: torch.dtype

    def __call__(self, model: Any, targets: Sequence[str] = ("forward",)) -> Any:
        model = as_model(model, targets)
        places = [locate(model, target) for target in targets]
        before = [_largest_weight(owner, target).dtype for (owner, _), target in zip(places, targets, strict=True)]
        for (owner, name), target, outside in zip(places, targets, before, strict=True):
            for module in modules_of(owner).values():
                module.to(self.dtype)
            method = getattr(owner, name)
            vars(owner)[name] = _CastingCall(method, self.dtype, outside, _largest_weight(owner, target))
        return model


def _largest_weight(owner: Any, target: str) -> Tensor:
    weights = [each for each in weights_of(owner).values() if each.is_floating_point()]
    if not weights:
        raise DeclarationError(f"cast found no floating-point weight in the target {target!r}")
    return max(weights, key=Tensor.numel)


class _CastingCall:
    def __init__(self, method: Call, dtype: torch.dtype, outside: torch.dtype, weight: Tensor) -> None:
        functools.update_wrapper(self, method, updated=())  # pipelines inspect the signature
        self.method, self.dtype, self.outside, self.weight = method, dtype, outside, weight

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        def inward(value: Any) -> Any:
            # Golden's weights are cast up again, and it starts from the same rounded arguments.
            is_float = isinstance(value, Tensor) and value.is_floating_point()
            return value.to(self.dtype).to(self.weight.dtype) if is_float else value

        def outward(value: Any) -> Any:
            return value.to(self.outside) if isinstance(value, Tensor) and value.dtype == self.dtype else value

        args, kwargs = pytree.tree_map(inward, (args, kwargs))
        return pytree.tree_map(outward, self.method(*args, **kwargs))
