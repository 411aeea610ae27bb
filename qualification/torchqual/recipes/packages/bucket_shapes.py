"""Shape buckets: how one captured call becomes the example call of each package."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from torchqual._compat.tensors import pytree
from torchqual._util.errors import DeclarationError
from torchqual.declare.space import resized
from torchqual.declare.target import Call
from torchqual.declare.variant import Example


@dataclass(frozen=True)
class Bucket:
    """The captured call with some axes resized: `sizes` maps an argument's name to {axis: size}.

    `dynamic_shapes` replaces the recipe's for this bucket.
    """

    sizes: Mapping[str, Mapping[int, int]] = field(default_factory=dict)
    dynamic_shapes: Any = None


Buckets = Mapping[str, Bucket] | Callable[[Mapping[str, Any]], Mapping[str, Bucket]]
"""Buckets by name, or a function that makes them from the captured arguments."""


def orientations(*arguments: str, axes: tuple[int, int] = (-2, -1)) -> Buckets:
    """A landscape and a portrait bucket, whichever way the captured call was turned.

    `arguments` name the tensors to turn, and `axes` their height and width.
    """
    if not arguments:
        raise DeclarationError("orientations needs the name of an argument to turn, such as 'hidden_states'")

    def both(captured: Mapping[str, Any]) -> dict[str, Bucket]:
        sizes = {name: [_tensor(captured, name, axis).shape[axis] for axis in axes] for name in arguments}
        height, width = sizes[arguments[0]]
        if height == width:
            raise DeclarationError(f"{arguments[0]} was captured at {height}×{width}; a square has no orientations")
        kept = Bucket({name: dict(zip(axes, size, strict=True)) for name, size in sizes.items()})
        turned = Bucket({name: dict(zip(axes, size[::-1], strict=True)) for name, size in sizes.items()})
        return {"landscape": kept, "portrait": turned} if width > height else {"landscape": turned, "portrait": kept}

    return both


def bucket_calls(
    target: Call, example: Example, shapes: Buckets, dynamic_shapes: Any
) -> dict[str, tuple[Example, Any]]:
    """Each bucket's example call, and its `dynamic_shapes` as torch.export wants them."""
    parameters = inspect.signature(target).parameters.values()
    positional = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    names = [positional[i] if i < len(positional) else f"args[{i}]" for i in range(len(example.args))]
    captured = dict(zip(names, example.args, strict=True)) | example.kwargs
    calls = {}
    for name, bucket in check_buckets(shapes(captured) if callable(shapes) else shapes).items():
        values = dict(captured)
        for argument, sizes in bucket.sizes.items():
            for axis, size in sizes.items():
                values[argument] = resized(_tensor(values, argument, axis), {axis: size})
        call = dataclasses.replace(
            example, args=tuple(values[each] for each in names), kwargs={each: values[each] for each in example.kwargs}
        )
        own = dynamic_shapes if bucket.dynamic_shapes is None else bucket.dynamic_shapes
        calls[name] = call, _completed(own, values)
    return calls


def check_buckets(shapes: Any) -> Mapping[str, Bucket]:
    if not isinstance(shapes, Mapping) or not shapes:
        raise DeclarationError(f"buckets needs a dict from name to Bucket, or orientations(...), not {shapes!r}")
    for name, bucket in shapes.items():
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
            raise DeclarationError(f"the bucket name {name!r} names a file; use letters, digits, '_', '-' and '.'")
        if not isinstance(bucket, Bucket) or not all(isinstance(each, Mapping) for each in bucket.sizes.values()):
            raise DeclarationError(f"bucket {name!r} is {bucket!r}; write Bucket({{'argument': {{axis: size}}}})")
        for argument, sizes in bucket.sizes.items():
            if bad := [size for size in sizes.values() if type(size) is not int or size < 1]:
                raise DeclarationError(f"bucket {name!r}: the size {bad[0]!r} for {argument} is not a positive integer")
    return shapes


def _tensor(captured: Mapping[str, Any], name: str, axis: int) -> Tensor:
    value = captured.get(name)
    if not isinstance(value, Tensor):
        tensors = ", ".join(each for each, value in captured.items() if isinstance(value, Tensor))
        raise DeclarationError(f"the captured call has no tensor named {name!r}; it has {tensors}")
    if type(axis) is not int or not -value.ndim <= axis < value.ndim:
        raise DeclarationError(f"{name} has shape {list(value.shape)}, so no axis {axis!r}")
    return value


def _completed(dynamic_shapes: Any, values: Mapping[str, Any]) -> Any:
    """Arguments that a dict leaves out are static."""
    if not isinstance(dynamic_shapes, Mapping):
        return dynamic_shapes
    if unknown := [name for name in dynamic_shapes if name not in values]:
        raise DeclarationError(f"dynamic_shapes names {unknown[0]!r}; the captured call has {', '.join(values)}")
    return {name: dynamic_shapes.get(name, pytree.tree_map(lambda _: None, value)) for name, value in values.items()}
