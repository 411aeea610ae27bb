"""Fresh instances of a declaration, to run."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchqual._util.devices import seed_everything
from torchqual._util.errors import DeclarationError
from torchqual._util.tree import as_calls, clone, drained, tensors_in
from torchqual.declare.declaration import Declaration
from torchqual.declare.target import Arguments, as_model, entry, locate, targets_of, weights_of
from torchqual.declare.variant import Example, Store, apply_step, capture

Step = Callable[[Any], Any] | None
"""A lossy step, where there is one."""


@dataclass(frozen=True)
class Route:
    """How a call reaches the model: through the declaration's `run`, or straight at the target."""

    direct: bool = False
    autocast: torch.dtype | None = None
    """What was in force around the target, for calls that bypass the pipeline."""
    target: str | None = None
    """Which of several targets such calls reach."""
    plain_attention: bool = False
    """Fused attention kernels each draw their dropout masks in a way of their own, so two sides must use none."""


@dataclass
class Side:
    """One instance of a declaration, with its own model."""

    declaration: Declaration
    model: Any
    subject: "Subject"
    step: Step = None
    """The lossy step that the model has been through."""
    quantises_activations: bool | None = None
    """None until record/quantisation.py has looked."""

    def calls(self) -> list[Arguments]:
        """Fresh inputs, which the model may write to."""
        return self.subject.load_replayed() if self.subject.replayed else self.declared_calls()

    def declared_calls(self) -> list[Arguments]:
        seed_everything()
        calls = clone(as_calls(self.declaration.inputs(self.subject.device), self.subject.device))
        tensors = tensors_in(calls).values()
        if self.subject.input_gradients and not any(tensor.requires_grad for tensor in tensors):
            for tensor in tensors:
                tensor.requires_grad_(tensor.is_floating_point())
        return calls

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        route = self.subject.route
        with ExitStack() as stack:
            if route.plain_attention:
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            if not route.direct:
                return self.declaration.run(self.model, *args, **kwargs)
            if route.autocast:
                stack.enter_context(torch.autocast(self.subject.device.type, route.autocast))
            return entry(self.model, self.subject.targets[0])(*args, **kwargs)

    def reset(self) -> None:
        self.declaration.reset(self.model)
        seed_everything()


@dataclass(frozen=True)
class Subject:
    """A declaration as one run sees it."""

    declared: type[Declaration]
    device: torch.device
    options: dict[str, Any] = field(default_factory=dict)
    replayed: Path | None = None
    """The calls that eager's pipeline made, which then take the place of `inputs`."""
    route: Route = field(default_factory=Route)
    input_gradients: bool = False
    """Unless the declaration marks some inputs itself, all floating-point ones require gradients."""
    watched: bool = False
    """Whether eager chooses or draws, so that golden has to follow it."""
    stepwise: bool = False
    """Whether the target's own results are judged too, each time that the pipeline calls it."""

    @property
    def targets(self) -> tuple[str, ...]:
        return (self.route.target,) if self.route.target else targets_of(self.declared.target)

    @property
    def piped(self) -> bool:
        has_pipeline = self.declared.run is not Declaration.run or not isinstance(self.declared.target, str)
        return has_pipeline and not self.route.direct

    def routed(self, route: Route) -> "Subject":
        """Replayed calls are the target's, so the pipeline does not take them."""
        return replace(self, route=route, replayed=self.replayed if route.direct else None)

    def side(self, step: Step = None, *, golden: bool = False) -> Side:
        """A fresh eager side, after the lossy `step` if there is one."""
        declaration = self.declared()
        declaration.options = self.options
        seed_everything()
        model = declaration.golden(self.device) if golden else declaration.model(self.device)
        if model is None and not golden:
            raise DeclarationError("`model` returned None; return the eager model")
        if model is not None:
            model = as_model(apply_step(step, model, targets_of(self.declared.target)), self.declared.target)
            for target in self.targets:
                locate(model, target)
            if lazy := [name for name, weight in weights_of(model).items() if torch.nn.parameter.is_lazy(weight)]:
                raise DeclarationError(f"the weight {lazy[0]} is lazy; call the model once in `model`, to make it")
        return Side(declaration, model, self, step)

    def example(self, store: Path | None = None) -> Example:
        """The first call of the target, captured on a throwaway side so that it advances no state."""
        side = self.side()
        args, kwargs = side.calls()[0]
        seed_everything()
        with torch.set_grad_enabled(self.declared.gradients):
            example = capture(side.model, lambda _: drained(side.call(args, kwargs)), self.declared.target)
        kept = Store(store) if store else None
        return replace(
            example, store=kept, parts={name: replace(each, store=kept) for name, each in example.parts.items()}
        )

    def load_replayed(self) -> list[Arguments]:
        assert self.replayed

        def place(storage: Any, location: str) -> Any:
            return storage if location == "cpu" else storage.to(device=self.device)

        return torch.load(self.replayed, map_location=place, weights_only=False)
