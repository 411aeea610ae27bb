"""What a user declares, and fresh instances of it to run."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from torchqual._util.devices import seed_everything
from torchqual._util.errors import DeclarationError
from torchqual._util.tree import as_calls, clone, drained, tensors_in
from torchqual.comparison import Bounds
from torchqual.declare.space import Sweep
from torchqual.declare.target import as_model, entry, locate, weights_of
from torchqual.declare.variant import Example, Store, Variant, capture

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
CARRIERS = ("folder", "artifacts")


class Declaration:
    """A model, its inputs and its variants. docs/qualify.md describes each member."""

    variants: Mapping[str, Callable[[Any, Example], Any]] | None = None
    bounds: Bounds | None = None
    target: str = "forward"
    replay: bool = False
    gradients: bool = False
    sweep: Sweep | None = None
    min_speedup: float | None = None
    max_warm_start_s: float | None = None
    carried_caches: tuple[str, ...] = ()
    options: dict[str, Any]

    def model(self, device: torch.device) -> Any:
        """A new eager model on `device`, with the same weights every time."""
        raise DeclarationError(f"{type(self).__name__} has no model; add `def model(self, device)` that returns it")

    def inputs(self, device: torch.device) -> Iterable[Any]:
        """The calls, in order: each a tuple of arguments, a dict of keyword arguments, or one tensor."""
        raise DeclarationError(
            f"{type(self).__name__} has no inputs; add `def inputs(self, device)` with a list of them"
        )

    if TYPE_CHECKING:  # overrides take the model's own arguments
        run: Callable[..., Any]
    else:

        def run(self, model, /, *args, **kwargs):
            """The real pipeline around the model. By default, one call of the target."""
            return entry(model, self.target)(*args, **kwargs)

    def reset(self, model: Any) -> None:
        """Clear the model's state, before each further pass over the inputs."""

    def golden(self, device: torch.device) -> Any:
        """The model that is cast up to give golden, or None for no golden."""
        return self.model(device)


def check_declaration(kind: type[Declaration], name: str) -> Variant:
    """The variant `name`, once everything that can be checked without running it is in order."""
    if not isinstance(kind.variants, Mapping) or not kind.variants:
        raise DeclarationError(f'`variants` is {kind.variants!r}; give a dict such as {{"jit": inductor()}}')
    for member, valid, wanted in (
        ("bounds", isinstance(kind.bounds, Bounds | None), "a Bounds, such as Bounds(mean=0.002)"),
        ("target", isinstance(kind.target, str), 'the name of a method or submodule, such as "decode"'),
        ("sweep", isinstance(kind.sweep, Sweep | None), "a Sweep"),
        ("min_speedup", _is_budget(kind.min_speedup), "a positive number"),
        ("max_warm_start_s", _is_budget(kind.max_warm_start_s), "a positive number"),
        ("carried_caches", _are_carriers(kind.carried_caches), f"a tuple from {CARRIERS}"),
    ):
        if not valid:
            raise DeclarationError(f"`{member}` is {getattr(kind, member)!r}; give {wanted}")
    build = {str(key): value for key, value in kind.variants.items()}[name]
    form = "give a recipe such as inductor(), or a function (model, example) that returns the compiled model"
    if not callable(build):
        raise DeclarationError(f"variant {name!r} is {build!r}, which is not callable; {form}")
    if inspect.isfunction(build) and build.__module__.startswith("torchqual.recipes."):
        raise DeclarationError(f"variant {name!r}: call the recipe: {build.__name__}(), not {build.__name__}")
    try:
        inspect.signature(build).bind("model", "example")
    except (TypeError, ValueError) as error:
        raise DeclarationError(f"variant {name!r} cannot be called with (model, example): {error}; {form}") from None
    return build if isinstance(build, Variant) else Variant(build)


def _are_carriers(value: Any) -> bool:
    return isinstance(value, Collection) and all(each in CARRIERS for each in value)


def _is_budget(value: Any) -> bool:
    return value is None or (isinstance(value, Real) and 0 < float(value) < float("inf"))


@dataclass
class Side:
    """One instance of a declaration, with its own model."""

    declaration: Declaration
    model: Any
    subject: "Subject"
    direct: bool
    """Calls go straight to the target, not through `run`."""
    step: Callable[[Any], Any] | None = None
    """The lossy step that the model has been through."""
    quantises_activations: bool | None = None
    """None until record/quantisation.py has looked."""

    def calls(self) -> list[Arguments]:
        """Fresh inputs, which the model may write to."""
        if self.subject.replayed:
            return self.subject.load_replayed()
        seed_everything()
        calls = clone(as_calls(self.declaration.inputs(self.subject.device)))
        tensors = tensors_in(calls).values()
        if self.subject.input_gradients and not any(tensor.requires_grad for tensor in tensors):
            for tensor in tensors:
                tensor.requires_grad_(tensor.is_floating_point())
        return calls

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.direct:
            return self.declaration.run(self.model, *args, **kwargs)
        autocast = self.subject.autocast
        with torch.autocast(self.subject.device.type, autocast) if autocast else nullcontext():
            return entry(self.model, self.declaration.target)(*args, **kwargs)

    def reset(self) -> None:
        self.declaration.reset(self.model)
        seed_everything()


@dataclass(frozen=True)
class Subject:
    """A declaration as one run sees it."""

    kind: type[Declaration]
    device: torch.device
    options: dict[str, Any] = field(default_factory=dict)
    replayed: Path | None = None
    """The calls that eager's pipeline made, which then take the place of `inputs` and `run`."""
    autocast: torch.dtype | None = None
    """What was in force around the target, for calls that bypass the pipeline."""
    input_gradients: bool = False
    """Unless the declaration marks some inputs itself, all floating-point ones require gradients."""

    @property
    def piped(self) -> bool:
        return self.kind.run is not Declaration.run and self.replayed is None

    def side(self, step: Callable[[Any], Any] | None = None, *, golden: bool = False) -> Side:
        """A fresh eager side, after the lossy `step` if there is one."""
        declaration = self.kind()
        declaration.options = self.options
        seed_everything()
        model = declaration.golden(self.device) if golden else declaration.model(self.device)
        if model is None and not golden:
            raise DeclarationError("`model` returned None; return the eager model")
        if model is not None:
            model = as_model(step(model) if step else model, self.kind.target)
            locate(model, self.kind.target)
            if lazy := [name for name, weight in weights_of(model).items() if torch.nn.parameter.is_lazy(weight)]:
                raise DeclarationError(f"the weight {lazy[0]} is lazy; call the model once in `model`, to make it")
        return Side(declaration, model, self, direct=self.replayed is not None, step=step)

    def example(self, store: Path | None = None) -> Example:
        """The first call of the target, captured on a throwaway side so that it advances no state."""
        side = self.side()
        args, kwargs = side.calls()[0]
        seed_everything()
        with torch.set_grad_enabled(self.kind.gradients):
            example = capture(side.model, lambda _: drained(side.call(args, kwargs)), self.kind.target)
        return replace(example, store=Store(store) if store else None)

    def load_replayed(self) -> list[Arguments]:
        assert self.replayed

        def place(storage: Any, location: str) -> Any:
            return storage if location == "cpu" else storage.to(device=self.device)

        return torch.load(self.replayed, map_location=place, weights_only=False)
