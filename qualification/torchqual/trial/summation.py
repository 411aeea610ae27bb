"""Eager as it would round if it added as a compiled kernel may: term by term, and from factors rounded otherwise."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from torchqual._compat.settings import uses_tf32
from torchqual._compat.tensors import TorchDispatchMode, decomposition, pytree
from torchqual._util.tree import has_storage
from torchqual.comparison.precision import FLOAT32, TF32
from torchqual.record.kernels.sums import LONGEST_RUN, term_by_term

SUMS = ("sum", "mean", "var", "var_mean", "std", "linalg_vector_norm")
FIRST_FACTOR = {"convolution": 0, "mm": 0, "bmm": 0, "mv": 0, "dot": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}
HOLD_SUMS = ("batch_norm", "group_norm", "instance_norm", "layer_norm", "softmax", "mse_loss")
# Under inference_mode these arrive whole.
HOLD_PRODUCTS = ("linear", "matmul", "einsum", *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)))
# The error of a running sum of n terms, in units in the last place, over the root of n.
SUM_ERROR = 0.2
# That of n products has two parts: a share of the total, and one of each term, which stays where the total cancels.
TOTAL_ERROR, TERM_ERROR = 0.09, 0.06
FACTOR_ERROR = 0.3
"""Of a factor that is rounded to fewer bits, in units in their last place."""


class RunningSums(TorchDispatchMode):
    """Gives each fp32 sum a random error of the size that a running sum has. The model then carries it on.

    Where TF32 is allowed, a library uses it in some kernels and not in others, so every such product gets its error.
    """

    def __init__(self, seed: int, gain: float = 1.0, *, in_16_bits: bool = False) -> None:
        """`gain` multiplies the errors of adding, and its sign all errors. `in_16_bits` rounds such factors anew."""
        super().__init__()
        self.gain, self.in_16_bits = gain, in_16_bits
        self.generator_on = functools.cache(lambda device: torch.Generator(device).manual_seed(seed))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        operands = [each for each in pytree.tree_leaves(args) if isinstance(each, Tensor)]
        if not (func.namespace == "aten" and operands and all(map(has_storage, operands))):
            return func(*args, **kwargs)
        dtype, place = operands[0].dtype, FIRST_FACTOR.get(name)
        if place is not None and self.in_16_bits and dtype in (torch.float16, torch.bfloat16):
            return func(*self._with_rounded_factors(args, place, torch.finfo(dtype).eps), **kwargs)
        if dtype != torch.float32:
            return func(*args, **kwargs)
        if any(part in name for part in HOLD_SUMS) or name in HOLD_PRODUCTS:
            with self:
                if (result := (decomposition(func) or func.decompose)(*args, **kwargs)) is not NotImplemented:
                    return result
        if place is not None:
            terms = _convolved(*args) if name == "convolution" else args[place].size(-1)
            if uses_tf32(operands[0].device, convolutions=name == "convolution"):
                return func(*self._with_rounded_factors(args, place, TF32.eps), **kwargs)
            factor = self._added(args[place].clone(), TERM_ERROR, terms)
            return self._added(func(*args[:place], factor, *args[place + 1 :], **kwargs), TOTAL_ERROR, terms)
        result = func(*args, **kwargs)
        if name in ("sum", "mean"):
            drift = term_by_term(func, args, kwargs, result.clone()) - result
            result.add_(drift.nan_to_num_(0, 0, 0), alpha=self.gain)
        for total in pytree.tree_leaves(result) if name in SUMS else ():
            self._added(total, SUM_ERROR, min(operands[0].numel() / max(total.numel(), 1), LONGEST_RUN))
        return result

    def _with_rounded_factors(self, args: Any, place: int, eps: float) -> tuple[Any, ...]:
        share = math.copysign(FACTOR_ERROR * eps, self.gain)
        factors = (self._moved(each.clone(), share) for each in args[place : place + 2])
        return *args[:place], *factors, *args[place + 2 :]

    def _added(self, values: Tensor, error: float, terms: float) -> Tensor:
        return self._moved(values, self.gain * error * math.sqrt(terms) * FLOAT32.eps)

    def _moved(self, values: Tensor, share: float) -> Tensor:
        drawn = torch.randn(values.shape, generator=self.generator_on(values.device), device=values.device)
        change = drawn.to(torch.promote_types(values.dtype, drawn.dtype)).mul_(values)
        return values.add_(change.nan_to_num_(0, 0, 0), alpha=share)  # a mask's -inf stays as it is


def _convolved(_: Tensor, weight: Tensor, *options: Any) -> float:
    """How many products each element of a convolution's result adds."""
    _, stride, _, _, transposed, _, groups = options
    inputs = weight.shape[0] / groups / math.prod(stride) if transposed else weight.shape[1]
    return float(inputs * math.prod(weight.shape[2:]))
