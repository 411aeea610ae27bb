"""One call of a side, as inference or training makes it."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchqual._util.tree import Flat, drained, flatten, tensors_in
from torchqual.declare.subject import Side
from torchqual.declare.target import Arguments, Call, intercept

PERIOD = 2**17 - 1
"""A prime, so that no two rows of a cotangent are alike unless they are that many apart."""


def call_with_gradients(
    side: Side, call: Arguments, after_backward: Callable[[], None] = lambda: None, *, drain: bool = True
) -> Any:
    """One call. In training, unless the pipeline has a backward pass of its own, one under a seeded cotangent.

    A generator may run the model as it goes, so it is drained within the call.
    """

    def run() -> Any:
        result = side.call(*call)
        return drained(result) if drain else result

    if not side.declaration.gradients:
        with torch.no_grad():
            return run()
    passes = 0

    def own_backward(backward: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        nonlocal passes
        backward(*args, **kwargs)
        passes += 1
        after_backward()

    with torch.enable_grad(), intercept(torch.autograd, "backward", own_backward):
        result = run()
    if not passes:
        outputs = [tensor for tensor in tensors_in(result).values() if tensor.requires_grad]
        if outputs:
            torch.autograd.backward(outputs, list(_cotangents(outputs, side.subject.device)))
        after_backward()
    return result


def _cotangents(outputs: list[Tensor], device: torch.device) -> Iterator[Tensor]:
    start = 0
    for output in outputs:
        count = output.numel()
        numbers = _normal_numbers(device).repeat((start + count) // PERIOD + 1)[start : start + count]
        yield numbers.view(output.shape).to(output, copy=True)
        start = (start + count) % PERIOD


@functools.cache
def _normal_numbers(device: torch.device) -> Tensor:
    """The very same in every precision and on every device, which torch's own would not be. A snapshot needs that."""
    return torch.from_numpy(np.random.RandomState(1).standard_normal(PERIOD)).bfloat16().to(device)


def name_arguments(call: Arguments) -> Flat:
    args, kwargs = call
    named = {f"argument {key}": value for key, value in (*enumerate(args), *kwargs.items())}
    return Flat({path: leaf for name, value in named.items() for path, leaf in flatten(value, name).items()})
