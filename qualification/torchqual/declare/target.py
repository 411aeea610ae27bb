"""The part of a model that gets compiled: finding it, replacing it and listening to its calls."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

from torch import nn

from torchqual._compat.tensors import children_of
from torchqual._util.errors import DeclarationError

Call = Callable[..., Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def targets_of(target: str | Sequence[str]) -> tuple[str, ...]:
    return (target,) if isinstance(target, str) else tuple(target)


class Function(nn.Module):
    """Gives a plain callable a `forward`, so that it can be treated like any model. Its attributes stay in reach."""

    def __init__(self, function: Call) -> None:
        super().__init__()
        vars(self).update(forward=function, _function=function)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(self._function, name):
            return getattr(self._function, name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in getattr(vars(self).get("_function"), "__dict__", ()):
            setattr(self._function, name, value)
        else:
            super().__setattr__(name, value)


def as_model(model: Any, target: str | Sequence[str]) -> Any:
    is_function = callable(model) and not isinstance(model, nn.Module)
    return Function(model) if is_function and "forward" in targets_of(target) else model


def unwrapped(model: Any) -> Any:
    """What `as_model` was given."""
    return model._function if isinstance(model, Function) else model


def locate(model: Any, target: str) -> tuple[Any, str]:
    """The object that owns the target, and its method's name: `forward` where the target is a submodule."""
    owner, node = model, model
    for name in target.split("."):
        if not hasattr(node, name):
            raise DeclarationError(
                f"target {target!r}: {type(node).__name__} has no attribute {name!r}; "
                "name a method or submodule of the model, with dots for nested ones"
            )
        owner, node = node, getattr(node, name)
    if isinstance(node, nn.Module) and name != "forward":
        return node, "forward"
    if not callable(node):
        raise DeclarationError(f"target {target!r} is a {type(node).__name__}; name a method or a submodule")
    return owner, name


def entry(model: Any, target: str) -> Call:
    """The target as a pipeline calls it, so with a module's hooks."""
    owner, name = locate(model, target)
    return owner if name == "forward" and callable(owner) else getattr(owner, name)


def stand_in(model: Any, target: str, replace: Callable[[Call], Call]) -> Any:
    """A twin of `model` whose target is `replace(target)`. It shares the weights; `model` stays as it was.

    A twin, unlike a proxy, keeps its class, and routes the model's own calls (`generate` calling `forward`).
    """
    twin = node = shallow_copy(as_model(model, target))
    *parents, last = target.split(".")
    if locate(twin, target)[1] != last:
        parents.append(last)
    for name in parents:
        child = shallow_copy(getattr(node, name))
        is_submodule = isinstance(node, nn.Module) and name in children_of(node)
        table = children_of(node) if is_submodule else vars(node)
        table[name] = child
        node = child
    owner, name = locate(twin, target)
    vars(owner)[name] = replace(getattr(owner, name))
    return twin


def shallow_copy(model: Any) -> Any:
    """Same class, children and tensors, but attributes and hooks of its own."""
    base: Any = SimpleNamespace if isinstance(model, SimpleNamespace) else object
    twin = base.__new__(type(model))
    registries = vars(nn.Module()) if isinstance(model, nn.Module) else {}
    vars(twin).update({name: copy.copy(value) if name in registries else value for name, value in vars(model).items()})
    return twin


@contextmanager
def intercept(owner: Any, name: str, around: Callable[[Call, tuple[Any, ...], dict[str, Any]], Any]) -> Iterator[None]:
    """Route calls of `owner.name` through `around(method, args, kwargs)`. Recursive calls pass straight through."""
    method, own, inside = getattr(owner, name), name in vars(owner), False

    # Pipelines inspect the signature; copying __dict__ would make dynamo mistake this for a compiled function.
    @functools.wraps(method, updated=())
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        nonlocal inside
        if inside:
            return method(*args, **kwargs)
        inside = True
        try:
            return around(method, args, kwargs)
        finally:
            inside = False

    vars(owner)[name] = intercepted
    try:
        yield
    finally:
        if own:
            vars(owner)[name] = method
        else:
            del vars(owner)[name]


@contextmanager
def intercept_targets(
    model: Any, targets: Sequence[str], around: Callable[[str, Call, tuple[Any, ...], Mapping[str, Any]], Any]
) -> Iterator[set[str]]:
    """`intercept` for each target, with its name first. One that another target calls passes straight through.

    Yields the targets that have been called, in either way.
    """
    called: set[str] = set()
    running: list[str] = []

    def outermost(target: str, method: Call, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        called.add(target)
        if running:
            return method(*args, **kwargs)
        running.append(target)
        try:
            return around(target, method, args, kwargs)
        finally:
            running.pop()

    with ExitStack() as stack:
        for target in targets:
            stack.enter_context(intercept(*locate(model, target), functools.partial(outermost, target)))
        yield called


def never_called(target: str) -> DeclarationError:
    return DeclarationError(
        f"the pipeline never called the model's {target!r}; call it in `run`, "
        "or set `target` to the method or submodule that `run` does call"
    )


def modules_of(model: Any) -> dict[str, nn.Module]:
    """The model itself, or the modules that a pipeline object holds, by prefix."""
    if isinstance(model, Function):
        return modules_of(getattr(model._function, "__self__", model._function))
    if isinstance(model, nn.Module):
        return {"": model}
    held = inspect.getclosurevars(model).nonlocals if inspect.isfunction(model) else getattr(model, "__dict__", {})
    return {f"{name}.": value for name, value in held.items() if isinstance(value, nn.Module)}


def parameters_of(model: Any) -> dict[str, Any]:
    return {prefix + name: p for prefix, module in modules_of(model).items() for name, p in module.named_parameters()}


def buffers_of(model: Any) -> dict[str, Any]:
    return {prefix + name: b for prefix, module in modules_of(model).items() for name, b in module.named_buffers()}


def weights_of(model: Any) -> dict[str, Any]:
    return parameters_of(model) | buffers_of(model)
