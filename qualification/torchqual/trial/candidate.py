"""Build a variant's stand-in, run it under watch, and judge it."""

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from torchqual._compat.inductor import inductor_settings
from torchqual._util.devices import release_memory, seed_everything, synchronize
from torchqual._util.errors import DeclarationError
from torchqual._util.tree import clone, has_storage, tensors_in
from torchqual.declare.declaration import Arguments, Side
from torchqual.declare.target import locate, parameters_of, stand_in
from torchqual.declare.variant import Example, Variant
from torchqual.judge.judge import Judgement, judge
from torchqual.recipes.packages.dispatcher import Dispatcher
from torchqual.recipes.packages.handle import Package
from torchqual.recipes.stand_ins.lending import lending_stand_in
from torchqual.record.evidence import Watch
from torchqual.record.observe import Recording, observe
from torchqual.record.reference import Reference, Step, golden_step, reference_for
from torchqual.record.summation import RunningSums

DRAWS = 6
HOPELESS = 100
"""Past this many times its limit, no further sample of the noise could excuse an error."""


@dataclass
class Candidate:
    side: Side
    source: Any
    """The model that the variant was given."""
    variant: Variant
    build_s: float

    @classmethod
    def build(cls, side: Side, variant: Variant, example: Example) -> "Candidate":
        seed_everything()
        started = time.perf_counter()
        with torch.set_grad_enabled(side.declaration.gradients):
            built = variant(side.model, example)
        synchronize(side.subject.device)
        seconds = time.perf_counter() - started
        return cls(replace(side, model=_as_stand_in(built, side.model, example.target)), side.model, variant, seconds)

    @property
    def step(self) -> Step:
        return self.variant.lossy.step if self.variant.lossy else None

    def observe(
        self,
        calls: list[Arguments],
        watch: Watch,
        *,
        repeat: bool = False,
        progress: Callable[[str], None] = lambda stage: None,
    ) -> Recording:
        declaration = self.side.declaration
        with watch.each_target_call(self.side.model, declaration.target, training=declaration.gradients):
            return observe(
                self.side, calls, watch=watch, source=self.source, repeat=repeat, tolerant=True, progress=progress
            )

    def judge(self, recording: Recording, reference: Reference, calls: list[Arguments]) -> Judgement:
        """Where a limit is only just missed, eager's noise is sampled again before the verdict stands.

        One sample can be small by luck, above all for tiny outputs and for errors that all elements share.
        """
        subject, kind = self.side.subject, self.side.subject.kind
        judged = functools.partial(
            judge, recording, reference, self.variant, kind.bounds, subject.device, gradients=kind.gradients
        )
        first = judged(resampled=True)
        missed = [
            (check, call, output.path, limit)
            for check, call, output in first.measured
            for limit in output.limits
            if not limit.held
        ]
        in_doubt = any(
            limit.basis == "direct" or (limit.basis == "rule" and limit.used < HOPELESS) for *_, limit in missed
        )
        if not (in_doubt and reference.golden and any(finding.numeric for finding in first.failures)):
            return first
        doubted = frozenset(path for check, _, path, _ in missed if check == "gradients")
        last = max(call for _, call, *_ in missed)
        draws = list(self.noise_draws(calls[:last], doubted))
        second = judged(draws=draws, resampled=sum(bool(draw.golden) for draw in draws) >= DRAWS / 2)
        second.notes.append(f"eager's noise was also sampled on up to {DRAWS} slightly changed inputs")
        return second

    def noise_draws(self, calls: list[Arguments], gradients: frozenset[str] | None = None) -> Iterator[Reference]:
        """Of the gradients, which may be many times a model's size, only those named are kept."""
        floats = any(tensor.is_floating_point() for tensor in tensors_in(calls).values())
        for seed in range(DRAWS):
            with suppress(Exception):  # the model may refuse the changed inputs, or a second copy may not fit
                drawn = self._draw(clone(calls), seed, weights_too=not floats)
                if gradients is not None:
                    _keep_gradients(drawn, gradients)
                yield drawn
            release_memory()

    def _draw(self, calls: list[Arguments], seed: int, *, weights_too: bool) -> Reference:
        def side(step: Step, *, golden: bool = False) -> Side:
            return replace(self.side.subject.side(step, golden=golden), direct=self.side.direct)

        def jittered(fresh: Side) -> Side:
            # A quantised weight stays as it is, so the one that golden has in its place must too.
            _jitter([weight for name, weight in parameters_of(fresh.model).items() if name not in fixed], seed)
            return fresh

        eager = side(self.step)
        weights, for_golden = parameters_of(eager.model).items(), golden_step(eager, self.step)
        fixed = {name for name, weight in weights if not has_storage(weight) or weight.itemsize == 1}
        changed = jittered if weights_too else lambda fresh: fresh
        _jitter(list(tensors_in(calls).values()), seed)
        with RunningSums(seed) if seed % 2 else nullcontext():
            return reference_for(changed(eager), lambda: changed(side(for_golden, golden=True)), calls)


def _keep_gradients(drawn: Reference, names: frozenset[str]) -> None:
    """The others become None: a missing gradient would be judged as zeros."""
    for recording in filter(None, (drawn.eager, drawn.golden)):
        for call in recording.calls:
            call.gradients.update(dict.fromkeys(call.gradients.keys() - names))


def _jitter(tensors: list[torch.Tensor], seed: int) -> None:
    """Shrink each element by up to an eighth, which keeps signs, zeros and probabilities valid."""
    generator = torch.Generator().manual_seed(seed)
    for tensor in tensors:
        if has_storage(tensor) and tensor.is_floating_point() and 0 not in tensor.stride():
            tensor.detach().mul_((1 - torch.rand(tensor.shape, generator=generator) / 8).to(tensor.device))


@contextmanager
def aligned_random(reference: Reference) -> Iterator[None]:
    """For a model that draws random numbers, make Inductor draw them as eager does."""
    with inductor_settings({"fallback_random": True}) if reference.random else nullcontext():
        yield


def _as_stand_in(built: Any, model: Any, target: str) -> Any:
    if isinstance(built, Variant):
        raise DeclarationError("the variant returned a recipe; apply it, as in inductor()(model, example)")
    if isinstance(built, torch.nn.Module) or not callable(built):
        with suppress(DeclarationError):
            locate(built, target)
            return built
    if not callable(built):
        raise DeclarationError(f"the variant returned {built!r:.80}; return the compiled model")
    if target != "forward" and hasattr(built, target.split(".")[0]):
        return built
    # A bare callable takes the target's place, so that the pipeline still finds the model's other attributes.
    twin = (stand_in if isinstance(built, Package | Dispatcher) else lending_stand_in)(model, target, lambda _: built)
    if target == "forward":  # it stands for the whole call, so the model's hooks are its business
        twin._forward_hooks.clear()
        twin._forward_pre_hooks.clear()
    return twin
