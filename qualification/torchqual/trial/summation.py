"""Eager as it would round if it added term by term, as a compiled kernel may, and not pairwise or in fp64."""

import math
from typing import Any

import torch
from torch import Tensor

from torchqual._compat.tensors import TorchDispatchMode, decomposition, pytree

SUMS = ("sum", "mean", "var", "var_mean", "std", "linalg_vector_norm")
HOLD_SUMS = ("batch_norm", "group_norm", "layer_norm", "softmax", "mse_loss")
LONGEST_RUN = 4096  # Inductor adds longer sums in pieces of this length
ERROR = 0.2  # of a running sum of n terms, in units in the last place, over the root of n


class RunningSums(TorchDispatchMode):
    """Gives each fp32 sum a random error of the size that a running sum has. The model then carries it on."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if not (args and isinstance(args[0], Tensor) and args[0].dtype == torch.float32):
            return func(*args, **kwargs)
        if name.endswith(HOLD_SUMS) and (parts := decomposition(func)):
            with self:
                return parts(*args, **kwargs)

        def rounded(total: Tensor) -> Tensor:
            terms = min(args[0].numel() / max(total.numel(), 1), LONGEST_RUN)
            error = ERROR * math.sqrt(terms) * 2**-23 * torch.randn(total.shape, generator=self.generator)
            return total.add_(total * error.to(total))

        result = func(*args, **kwargs)
        return pytree.tree_map_only(Tensor, rounded, result) if name in SUMS else result
