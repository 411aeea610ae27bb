"""Sums as a kernel on the CPU adds them: in fp32, term by term. Eager adds pairwise or in fp64.

Equal terms, such as the gradient of a mean, all round the same way. So this error grows with their number, and not
with its root, and no random model of it would do.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torchqual._compat.tensors import named_arguments, operator_name
from torchqual._util.tree import has_storage

LONGEST_RUN = 4096  # Inductor adds longer sums in pieces of this length


def term_by_term(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Any:
    """In place of the `result` of an fp32 sum or mean on the CPU. Any other is returned as it is."""
    if (name := operator_name(operator)) not in ("sum", "mean") or not has_storage(terms := args[0]):
        return result
    if not (terms.is_cpu and terms.ndim and terms.dtype == result.dtype == torch.float32):
        return result
    axes = list(named_arguments(operator, args, kwargs).get("dim") or range(terms.ndim))
    rows = terms.movedim(axes, list(range(-len(axes), 0))).reshape(result.numel(), -1)
    with np.errstate(all="ignore"):
        totals = sum(run.numpy(force=True).cumsum(1)[:, -1] for run in rows.split(LONGEST_RUN, 1))
    return result.copy_(torch.from_numpy(totals / (rows.shape[1] if name == "mean" else 1)).view(result.shape))
