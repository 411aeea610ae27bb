"""The worker's copies of the service's model. The service holds one copy of the weights, and the worker one more."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from torchqual._util.devices import release_memory
from torchqual.declare.subject import Route, Side, Step, Subject
from torchqual.declare.target import Arguments, modules_of
from torchqual.gate.swap import Handle
from torchqual.recipes.stand_ins.weights import release_weights
from torchqual.record.quantisation import quantises_activations
from torchqual.record.recording import Recording
from torchqual.record.reference import Reference
from torchqual.trial.choices.following import Followed, Lead
from torchqual.trial.eager import Eager, LocalEager


@dataclass
class Copies:
    file: Path
    handles: list[Handle] = field(default_factory=list)
    _eager: "weakref.WeakSet[nn.Module]" = field(default_factory=weakref.WeakSet)

    def fresh(self) -> Any:
        """A new copy, which takes the room of the package."""
        for handle in self.handles:
            handle.unload()
        release_memory()
        model = torch.load(self.file, weights_only=False)
        self._eager.update(modules_of(model).values())
        return model

    def spare(self, model: Any) -> None:
        """The caller answers for the weights of this copy."""
        self._eager -= set(modules_of(model).values())

    def release_eager(self) -> None:
        """For when the earlier copies have done their work, though something may still refer to them."""
        for module in self._eager:
            release_weights(module)
        release_memory()


@dataclass(frozen=True)
class SteppedSubject(Subject):
    """Knows whether its lossy step quantises activations. Each side would load a second model to find that out."""

    quantises_activations: bool = False

    @classmethod
    def of(cls, subject: Subject, step: Step) -> "SteppedSubject":
        without_model = Side(subject.declared(), None, subject, step=step)
        return cls(subject.declared, subject.device, quantises_activations=quantises_activations(without_model))

    def side(self, step: Step = None, *, golden: bool = False) -> Side:
        side = super().side(step, golden=golden)
        if step:
            side.quantises_activations = self.quantises_activations
        return side


@dataclass
class EagerInTurn(Eager):
    """Keeps no model between questions, so that the package has room again."""

    subject: Subject
    step: Step
    copies: Copies

    def reference(self, calls: list[Arguments], route: Route) -> Reference:
        with self._eager() as eager:
            return eager.reference(calls, route)

    def exact(self, calls: list[Arguments], route: Route) -> Recording:
        with self._eager() as eager:
            return eager.exact(calls, route)

    def following(self, calls: list[Arguments], route: Route, lead: Lead) -> Followed:
        with self._eager() as eager:
            return eager.following(calls, route, lead)

    def noise(
        self, calls: list[Arguments], route: Route, plan: Sequence[int], gradients: frozenset[str], ties: bool = False
    ) -> list[Reference]:
        with self._eager() as eager:
            return eager.noise(calls, route, plan, gradients, ties)

    @contextmanager
    def _eager(self) -> Iterator[LocalEager]:
        eager = LocalEager(self.subject, self.step)
        try:
            yield eager
        finally:
            eager.release()
            self.copies.release_eager()
