"""Eager and golden on other calls than the declared ones: a sweep's, and further samples of the noise."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

import torch

from torchqual._util.devices import release_memory
from torchqual._util.tree import clone, has_storage, tensors_in
from torchqual.declare.subject import Route, Side, Step, Subject
from torchqual.declare.target import Arguments, parameters_of
from torchqual.record.observe import ModelError, observe
from torchqual.record.recording import Recording
from torchqual.record.reference import Reference, golden_step, reference_for
from torchqual.trial.choices.following import Followed, Lead, follow
from torchqual.trial.summation import RunningSums

NOISE_DRAWS = 6
REACH = 4
"""Times a kernel's rounding, so that a tie which the kernel flipped is all but sure to flip in some sample."""


class Eager(Protocol):
    """`reference` and `exact` raise ModelError for calls that eager refuses."""

    def reference(self, calls: list[Arguments], route: Route) -> Reference: ...

    def exact(self, calls: list[Arguments], route: Route) -> Recording:
        """Eager without the variant's lossy step."""

    def following(self, calls: list[Arguments], route: Route, lead: Lead) -> Followed:
        """With the candidate's choices, as far as they can be found."""

    def noise(
        self, calls: list[Arguments], route: Route, plan: Sequence[int], gradients: frozenset[str], ties: bool = False
    ) -> list[Reference]:
        """For slightly changed calls. Of the gradients, which may be very large, only those named are kept.

        With `ties`, for the same calls instead, in pairs whose rounding is exaggerated in opposite directions.
        """


@dataclass
class LocalEager(Eager):
    """In this process, which is sound as long as the variant has patched nothing that eager calls."""

    subject: Subject
    step: Step = None
    _sides: dict[tuple[bool, bool], Side] = field(default_factory=dict)

    def reference(self, calls: list[Arguments], route: Route) -> Reference:
        eager = self._kept(route, self.step)
        return reference_for(eager, lambda: self._kept(route, golden_step(eager, self.step), golden=True), calls)

    def exact(self, calls: list[Arguments], route: Route) -> Recording:
        return observe(self._kept(route, None), calls, plan=())

    def following(self, calls: list[Arguments], route: Route, lead: Lead) -> Followed:
        return follow(self.subject.routed(route), self.step, calls, lead)

    def noise(
        self, calls: list[Arguments], route: Route, plan: Sequence[int], gradients: frozenset[str], ties: bool = False
    ) -> list[Reference]:
        drawn = []
        for seed in range(NOISE_DRAWS):
            # A missing sample excuses nothing. The model may refuse the changed inputs, or a second copy may not fit.
            with suppress(ModelError, torch.OutOfMemoryError):
                drawn.append(self._draw(clone(calls), route, plan, seed, ties=ties))
                _keep_gradients(drawn[-1], gradients)
            release_memory()
        return drawn

    def release(self) -> None:
        self._sides.clear()

    def _kept(self, route: Route, step: Step, *, golden: bool = False) -> Side:
        key = step is not None, golden
        if key not in self._sides:
            self._sides[key] = self.subject.side(step, golden=golden)
        side = self._sides[key]
        side.subject = self.subject.routed(route)
        if side.model is not None:
            side.reset()
        return side

    def _draw(self, calls: list[Arguments], route: Route, plan: Sequence[int], seed: int, *, ties: bool) -> Reference:
        weights_too = not (ties or any(tensor.is_floating_point() for tensor in tensors_in(calls).values()))

        def changed(side: Side) -> Side:
            # A quantised weight stays as it is, so the one that golden has in its place must too.
            if weights_too:
                _jitter([weight for name, weight in parameters_of(side.model).items() if name not in fixed], seed)
            return side

        subject = self.subject.routed(route)
        eager = subject.side(self.step)
        weights, for_golden = parameters_of(eager.model).items(), golden_step(eager, self.step)
        fixed = {name for name, weight in weights if not has_storage(weight) or weight.itemsize == 1}
        rounding: RunningSums | None
        if ties:
            rounding = RunningSums(seed // 2, gain=REACH * (-1) ** seed, in_16_bits=True)
        else:
            _jitter(list(tensors_in(calls).values()), seed)
            rounding = RunningSums(seed) if seed % 2 else None
        return reference_for(
            changed(eager), lambda: changed(subject.side(for_golden, golden=True)), calls, plan, around_eager=rounding
        )


def _keep_gradients(drawn: Reference, paths: frozenset[str]) -> None:
    """The others become None: a missing gradient would be judged as zeros."""
    for recording in filter(None, (drawn.eager, drawn.golden)):
        for call in recording.every:
            call.gradients.update(dict.fromkeys(call.gradients.keys() - paths))


def _jitter(tensors: list[torch.Tensor], seed: int) -> None:
    """Shrink each element by up to an eighth, which keeps signs, zeros and probabilities valid."""
    generator = torch.Generator().manual_seed(seed)
    for tensor in tensors:
        if has_storage(tensor) and tensor.is_floating_point() and tensor.itemsize > 1 and 0 not in tensor.stride():
            tensor.detach().mul_((1 - torch.rand(tensor.shape, generator=generator) / 8).to(tensor.device))
