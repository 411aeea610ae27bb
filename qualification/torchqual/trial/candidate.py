"""A variant's stand-in: built, and run under watch."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from torchqual._compat.dynamo import reset_compiler
from torchqual._compat.inductor import drawing_as_eager, eager_bernoulli
from torchqual._compat.kernels.mapping import mapping_kernels
from torchqual._compat.tensors import FORWARD_HOOKS
from torchqual._util.devices import seed_everything, synchronize
from torchqual._util.errors import DeclarationError
from torchqual.declare.subject import Side
from torchqual.declare.target import Arguments, locate, modules_of, stand_in
from torchqual.declare.variant import Example, Variant
from torchqual.recipes.packages.dispatcher import Dispatcher
from torchqual.recipes.packages.handle import Package
from torchqual.recipes.stand_ins.lending import lending_stand_in
from torchqual.record.evidence import Watch
from torchqual.record.observe import observe
from torchqual.record.recording import Recording
from torchqual.record.reference import Reference
from torchqual.trial.kernels.inspector import Inspector
from torchqual.trial.stages import Blame, Progress, Stage, silent


@dataclass
class Candidate:
    side: Side
    source: Any
    """The model that the variant was given."""
    inspector: Inspector
    watch: Watch
    watched: bool = True
    """Watching slows each call a little, so a candidate that is to be timed goes without."""
    aligned: bool = False
    """Whether Inductor is made to draw random numbers as eager does."""
    unfused_bernoulli: bool = False
    """Whether that operator is left to eager too. Such a build shares no cache entry, so only some models get one."""
    build_s: float = 0.0

    @classmethod
    def build(
        cls,
        side: Side,
        variant: Variant,
        example: Example,
        *,
        watched: bool = True,
        aligned: bool = False,
        unfused_bernoulli: bool = False,
    ) -> "Candidate":
        roots = modules_of(side.model).items()
        inspector = Inspector([prefix + name for prefix, root in roots for name, _ in root.named_modules()])
        candidate = cls(side, side.model, inspector, Watch(inspector), watched, aligned, unfused_bernoulli)
        seed_everything()
        started = time.perf_counter()
        with candidate.running(), torch.set_grad_enabled(side.declaration.gradients):
            built = variant(side.model, example)
        synchronize(side.subject.device)
        candidate.build_s = time.perf_counter() - started
        candidate.side = replace(side, model=_as_stand_in(built, side.model, example))
        for runtime in candidate.watch.runtimes:
            runtime.adopt(variant, candidate.side.model, side.subject.targets)
        return candidate

    @contextmanager
    def running(self) -> Iterator[None]:
        """Any call may compile."""
        with ExitStack() as stack, mapping_kernels():
            if self.watched:
                stack.enter_context(self.watch.active())
            if self.aligned:
                stack.enter_context(drawing_as_eager())
            if self.unfused_bernoulli:
                stack.enter_context(eager_bernoulli())
            yield

    @contextmanager
    def from_the_start(self) -> Iterator[None]:
        """The calls in the block meet the graphs that they met at first. Those come from the caches.

        torch.compile replaces its graph for one shape with a dynamic one once it has seen a second shape.
        """
        graphs = self.watch.graphs
        reset_compiler()
        try:
            yield
        finally:
            self.watch.graphs = graphs

    def observe(
        self, calls: list[Arguments], reference: Reference, progress: Progress = silent, *, further: bool = False
    ) -> Recording:
        """The calls that eager made, and more while it still compiles. In `further` ones, kernels are judged too."""
        with self.running():
            return observe(
                self.side,
                calls,
                plan=reference.eager.plan,
                watch=self.watch,
                source=self.source,
                count_operators=reference.eager.operators is not None,
                settle=reference.eager.error is None,
                progress=lambda call: progress(Stage(f"compiling and running {call}", Blame.VARIANT_IF_FATAL)),
                around_call=(lambda _: self.inspector.judging()) if further else self.inspector.noting,
            )


def _as_stand_in(built: Any, model: Any, example: Example) -> Any:
    target = example.target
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
    if example.parts:
        raise DeclarationError("the variant returned a function; with several targets, return the whole model")
    # A bare callable takes the target's place, so that the pipeline still finds the model's other attributes.
    twin = (stand_in if isinstance(built, Package | Dispatcher) else lending_stand_in)(model, target, lambda _: built)
    if target == "forward":  # it stands for the whole call, so the model's hooks are its business
        for hooks in FORWARD_HOOKS:
            vars(twin)[hooks].clear()
    return twin
