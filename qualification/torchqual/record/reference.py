"""The eager and golden results of a declaration, computed once and shared by its variants."""

import functools
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from filelock import FileLock, Timeout

from torchqual._compat.dynamo import compiler_imported
from torchqual._util.devices import release_memory, seed_everything
from torchqual._util.errors import DeclarationError, first_line
from torchqual._util.hashing import hash_tensors, hash_text, hash_tree
from torchqual._util.tree import Flat, clone, drained, has_storage
from torchqual._util.turns import PATIENCE_S
from torchqual.comparison import Bounds, Precision, compare
from torchqual.comparison.precision import for_quantised_activations
from torchqual.declare.declaration import Arguments, Declaration, Side, Subject
from torchqual.declare.target import Call, intercept, locate, weights_of
from torchqual.record.evidence import Watch, holds_compiled_module
from torchqual.record.golden import Boundary, run_golden, working_dtype, working_precision
from torchqual.record.observe import Recording, observe
from torchqual.record.quantisation import quantises_activations
from torchqual.record.state import same_leaves

Step = Callable[[Any], Any] | None


@dataclass
class Identity:
    """Hashes by which two sides are known to start from the same place."""

    weights: dict[str, str]
    inputs: str

    @classmethod
    def of(cls, side: Side, calls: list[Arguments]) -> "Identity":
        return cls(hash_tensors(weights_of(side.model)), hash_tree(calls))

    @property
    def all_weights(self) -> str:
        return hash_text(repr(self.weights))

    def require(self, other: "Identity", between: str) -> None:
        differing = [name for name in self.weights | other.weights if self.weights.get(name) != other.weights.get(name)]
        cure = "torch, NumPy and `random` are seeded first, so look for a generator, clock or shared object of its own"
        if differing:
            raise DeclarationError(
                f"`model` gave different weights {between} ({differing[0]}, {len(differing)} in all); "
                f"build a new model from the same weights each time: {cure}"
            )
        if self.inputs != other.inputs:
            raise DeclarationError(f"`inputs` gave different inputs {between}; make them the same each time: {cure}")


@dataclass
class Reference:
    eager: Recording
    golden: Recording | None
    precision: Precision
    autocast: torch.dtype | None = None
    identity: Identity = field(default_factory=lambda: Identity({}, ""))
    second: Recording | None = None
    """Another run of eager, where it gave other bits."""
    unrepeatable: str | None = None
    stateful: bool = False
    """Whether a call, even after `reset`, depends on the calls before it."""
    resets: bool = False
    """Whether the declaration has a `reset`, which does bring eager back to its start."""
    input_gradients: bool = False
    ran_compiled: bool = False
    peak_bytes: int = 0
    notes: list[str] = field(default_factory=list)

    @property
    def random(self) -> bool:
        return any(call.random for call in self.eager.calls)

    def beyond_rounding(self, one: Flat, other: Flat, bounds: Bounds | None) -> str | None:
        """The first output that differs between two runs of one side by more than rounding could."""
        share = bounds.mismatches if bounds else 0.0
        rounding = Bounds(relative_rms=self.precision.ceiling, mismatches=share, finite=False)
        reasons = () if same_leaves(one, other) else compare(one, other, bounds=rounding).mismatches
        return reasons[0].path if reasons else None

    def settled(self, subject: Subject) -> Subject:
        """The subject as it was recorded."""
        return replace(subject, input_gradients=self.input_gradients)

    def save(self, path: Path) -> None:
        partial = path.with_suffix(".partial")
        try:
            torch.save(self, partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    @staticmethod
    def load(path: Path) -> "Reference":
        return torch.load(path, weights_only=False, mmap=True)


def record_reference(subject: Subject, step: Step = None, full: Reference | None = None) -> Reference:
    """Run eager twice and golden once. Only one model is on the device at a time.

    `full` is the reference without the lossy `step`, whose golden may serve again.
    """
    if not subject.kind.gradients:
        return _record(subject, step, full.golden if full else None)
    try:
        return _record(replace(subject, input_gradients=True), step)
    except RuntimeError as error:  # an input that is written to, or goes to NumPy, cannot require a gradient
        note = f"the inputs' gradients are not compared, since eager then raises {first_line(error)}"
    release_memory()
    reference = _record(subject, step)
    reference.notes.append(note)
    return reference


def golden_step(eager: Side, step: Step) -> Step:
    """The step that golden takes, if any.

    Quantised tensors cannot be cast up. Quantised activations can, but golden would round them too, and its distance
    from eager would be a few chance flips. So the golden of both is the full-precision model's.
    """
    weights = [weight for weight in weights_of(eager.model).values() if weight.is_floating_point()]
    castable = all(has_storage(weight) and weight.itemsize > 1 for weight in weights)
    return step if step and castable and not quantises_activations(eager) else None


def _record(subject: Subject, step: Step, full_golden: Recording | None = None) -> Reference:
    on_gpu = subject.device.type == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(subject.device)
    side = subject.side(step)
    calls = side.calls()
    identity, compiled = Identity.of(side, calls), holds_compiled_module(side.model)
    for_golden = golden_step(side, step)
    reference, boundary, dtype = _eager(side, calls, repeat=True)
    reference.identity, reference.input_gradients = identity, subject.input_gradients
    reference.peak_bytes = torch.cuda.max_memory_allocated(subject.device) if on_gpu else 0
    del side, calls
    release_memory()

    side = subject.side(step)
    calls = side.calls()
    identity.require(Identity.of(side, calls), "on two calls")
    with Watch().active() if compiler_imported() else nullcontext(Watch()) as watch:
        second = observe(side, calls, watch=watch)
    reference.ran_compiled = compiled or any(call.evidence.entries.total() for call in second.calls)
    _note_repeatability(subject, reference, second)
    del side, calls
    release_memory()

    if full_golden and not for_golden:
        reference.golden = full_golden
    else:
        _add_golden(reference, lambda: subject.side(for_golden, golden=True), Side.calls, boundary, dtype, subject)
        release_memory()
    return reference


def reference_for(eager: Side, golden: Callable[[], Side], calls: list[Arguments]) -> Reference:
    """Eager and golden for other calls than the declared ones."""
    reference, boundary, dtype = _eager(eager, clone(calls), repeat=False)
    _add_golden(reference, golden, lambda _: clone(calls), boundary, dtype, eager.subject, eager.direct)
    return reference


def record_missing(
    full: Path, own: Path, step: Step, record: Callable[[Step, Reference | None], Reference | None], timeout: float = -1
) -> None:
    """The full-precision reference, then the one after a variant's lossy `step`. `record` gives None to stop."""
    for path, applied in {full: None, own: step}.items():
        with FileLock(path.with_suffix(".lock"), timeout=timeout):
            if not path.exists():
                if (reference := record(applied, Reference.load(full) if applied else None)) is None:
                    return
                reference.save(path)
                del reference  # before the next one is recorded


def recorded_once(path: Path, record: Callable[[], Reference]) -> Reference:
    """By whichever process comes first. One without a golden, which memory may have cost it, is not handed on."""
    # A neighbour that hangs must cost only its own variant.
    with suppress(Timeout), FileLock(path.with_suffix(".lock"), timeout=PATIENCE_S):
        if path.exists():
            return Reference.load(path)
        if (reference := record()).golden:
            with suppress(OSError, RuntimeError):  # a full disk must not cost the sweep this input
                reference.save(path)
        return reference
    return record()


def record_target_calls(side: Side, calls: list[Arguments]) -> tuple[list[Arguments], torch.dtype | None]:
    """The calls that the pipeline makes on the target, as they were before it ran, and the autocast around them."""
    made: list[Arguments] = []

    def note(method: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with torch.inference_mode(False):
            made.append(clone((args, kwargs)))
        return method(*args, **kwargs)

    boundary, target = Boundary(), side.declaration.target
    seed_everything()
    with (
        boundary.listening(side.model, target, side.subject.device),
        intercept(*locate(side.model, target), note),
        torch.set_grad_enabled(side.declaration.gradients),
    ):
        for args, kwargs in calls:
            drained(side.call(args, kwargs))
    _require_calls(boundary, target)
    return made, boundary.autocast


def with_replay(subject: Subject, folder: Path) -> Subject:
    """For `replay = True`: the subject whose inputs are the calls that eager's pipeline made. Records them once."""
    if not subject.kind.replay:
        return subject
    path, dtype_file = folder / "replayed.pt", folder / "autocast.pt"
    if not dtype_file.exists():
        side = subject.side()
        made, autocast = record_target_calls(side, side.calls())
        torch.save(made, path, pickle_module=cloudpickle, pickle_protocol=4)
        torch.save(autocast, dtype_file)
    return replace(subject, replayed=path, autocast=torch.load(dtype_file))


def _eager(side: Side, calls: list[Arguments], *, repeat: bool) -> tuple[Reference, Boundary, torch.dtype]:
    boundary, target, device = Boundary(), side.declaration.target, side.subject.device
    dtype = working_dtype(side.model, target, calls)
    with boundary.listening(side.model, target, device):
        recording = observe(side, calls, repeat=repeat)
    _require_calls(boundary, target)
    precision = working_precision(side.model, dtype, boundary, device)
    if (boundary.autocast or dtype).itemsize >= 4 and quantises_activations(side):
        precision = for_quantised_activations(precision)
    return Reference(recording, None, precision, boundary.autocast), boundary, dtype


def _require_calls(boundary: Boundary, target: str) -> None:
    if not boundary.calls:
        raise DeclarationError(
            f"the pipeline never called the model's {target!r}; call it in `run`, "
            "or set `target` to the method or submodule that `run` does call"
        )


def _add_golden(
    reference: Reference,
    make: Callable[[], Side],
    calls: Callable[[Side], list[Arguments]],
    boundary: Boundary,
    dtype: torch.dtype,
    subject: Subject,
    direct: bool = False,
) -> None:
    sides: list[Side] = []

    def model() -> Any:
        sides.clear()
        sides.append(make())
        return sides[0].model

    def run(_: Any) -> Recording:
        side = sides.pop()
        return observe(side, calls(side))

    piped = subject.piped and not direct
    reference.golden, note = run_golden(model, run, subject.kind.target, boundary, dtype, subject.device, piped=piped)
    reference.notes += [note] if note else []


def _note_repeatability(subject: Subject, reference: Reference, second: Recording) -> None:
    beyond_rounding = functools.partial(reference.beyond_rounding, bounds=subject.kind.bounds)
    for number, (first, again) in enumerate(zip(reference.eager.calls, second.calls, strict=True), 1):
        if not (same_leaves(first.outputs, again.outputs) and same_leaves(first.gradients, again.gradients)):
            reference.second = second
        if not reference.unrepeatable and (path := beyond_rounding(again.outputs, first.outputs)):
            reference.unrepeatable = (
                f"eager is not repeatable: under one seed, two runs differ by more than rounding "
                f"in call {number}, {path}; look for a generator that is not seeded, a clock, "
                "or state that outlives the model"
            )
    if reference.second and not reference.unrepeatable:
        reference.notes.append("two runs of eager differ in their last bits, which counts as noise")
    repeat = reference.eager.repeat
    reference.stateful = repeat is None or bool(beyond_rounding(repeat, reference.eager.calls[0].outputs))
    reference.resets = subject.kind.reset is not Declaration.reset and not reference.stateful
