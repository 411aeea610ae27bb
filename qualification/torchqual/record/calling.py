"""One call of a side, as inference or training makes it."""

from collections.abc import Callable
from typing import Any

import torch

from torchqual._util.tree import Flat, drained, flatten, tensors_in
from torchqual.declare.subject import Side
from torchqual.declare.target import Arguments, Call, intercept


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
        generator = torch.Generator(side.subject.device).manual_seed(1)
        # Rounded to bfloat16, so that every precision gets the very same numbers.
        drawn = [torch.randn(out.shape, generator=generator, device=generator.device).bfloat16() for out in outputs]
        if outputs:
            torch.autograd.backward(outputs, [cotangent.to(out) for cotangent, out in zip(drawn, outputs, strict=True)])
        after_backward()
    return result


def name_arguments(call: Arguments) -> Flat:
    args, kwargs = call
    named = {f"argument {key}": value for key, value in (*enumerate(args), *kwargs.items())}
    return Flat({path: leaf for name, value in named.items() for path, leaf in flatten(value, name).items()})
