"""Run one side's calls until its steady state, and record everything that the checks compare."""

import functools
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

from torch import Tensor

from torchqual._util.devices import captures_completed, is_out_of_memory, random_position, seed_everything, synchronize
from torchqual._util.errors import ContractError, PackageError, UnsupportedTorchError, first_line
from torchqual._util.hashing import hash_text
from torchqual._util.ranks import from_each_rank, leave, on_any_rank
from torchqual._util.spill import Spill
from torchqual._util.tree import Flat, clone, flatten, has_storage, host_copy, snapshot, tensors_in
from torchqual._util.tree.tensors import overlapping_pairs
from torchqual._util.turns import turn
from torchqual.declare.subject import Side
from torchqual.declare.target import Arguments, modules_of, weights_of
from torchqual.record.bits import same_bits, same_leaves
from torchqual.record.calling import call_with_gradients, name_arguments
from torchqual.record.choices.steps import Step, StepRecorder, same_step
from torchqual.record.effects.attributes import Attributes
from torchqual.record.effects.memory import HeldOutputs, aliases
from torchqual.record.effects.state import State
from torchqual.record.evidence import Watch
from torchqual.record.recording import Alias, CallRecord, Layout, Raised, Recording, gradient_path

Watcher = Callable[[CallRecord, Watch], AbstractContextManager[object]]
"""A context for the model's own work in one call."""
StepsByCall = Mapping[tuple[int, int], Sequence[Step] | None]
"""By the call's number and repeat."""
WARM_CALLS = 2
"""CUDA graphs warm up in a shape's first call and record in its second. Only later ones replay."""
MOST_SETTLING_CALLS = 24
"""Three times dynamo's default recompile limit."""


class ModelError(RuntimeError):
    """The model raised, and not the code that records it. Its own error is the cause."""

    call: int | None = None


@contextmanager
def blaming_the_model() -> Iterator[None]:
    try:
        yield
    except UnsupportedTorchError:
        raise
    except Exception as error:
        raise ModelError(first_line(error)) from error


def observe(
    side: Side,
    calls: list[Arguments],
    *,
    plan: Sequence[int] | None = None,
    watch: Watch | None = None,
    source: Any = None,
    count_operators: bool = False,
    settle: bool = False,
    progress: Callable[[str], None] = lambda stage: None,
    around_call: Callable[[int], AbstractContextManager[object]] = nullcontext,
    watcher: Watcher | None = None,
    instead: StepsByCall | None = None,
    like: Recording | None = None,
    keep_gradients: bool = True,
) -> Recording:
    """The calls, which stay as they are, and then the inputs that `plan` names; by default those of `steady_plan`.

    `source` is the model that a candidate was built from. A candidate's exception is recorded. An eager side's is
    raised as ModelError, except in a repeat that nobody planned, which a model without `reset` need not take.
    With `settle`, further passes follow while the side still compiles. `around_call` gets each call's number.
    The pipeline goes on from the steps in `instead`, and not from the target's own results.
    What equals the same call in `like` is not kept a second time.
    """
    observer = _Observer(side, calls, watch or Watch(), source, count_operators, progress, around_call)
    observer.watcher, observer.instead, observer.like = watcher, instead or {}, like
    observer.keep_gradients = keep_gradients
    recording, declaration = observer.recording, side.declaration
    seed_everything()
    draws_on = side.subject.device if source is None else None
    with observer.watch.each_target_call(
        side.model, side.subject.targets, training=declaration.gradients, draws_on=draws_on
    ):
        try:
            observer.make(range(1, len(calls) + 1))
            observer.make(max(from_each_rank(steady_plan(recording.calls)), key=len) if plan is None else plan)
            recording.attributes = observer.attributes.result()
            if settle and plan:
                observer.settle(plan)
        except ModelError as error:
            if source is not None:
                leave()
            recording.error = Raised(
                str(error), *observer.position, is_out_of_memory(error), isinstance(error.__cause__, ContractError)
            )
            if source is not None:
                traceback.print_exception(error.__cause__)
                return recording
            if plan is not None or not recording.error.repeat:
                error.call = observer.position[0]
                raise
            recording.attributes = observer.attributes.result()
    observer.held.mark_changed()
    observer.state.undo_training()
    return recording


def shape_of(call: CallRecord) -> str:
    """Equal for calls that a compiler has no reason to tell apart."""
    return repr((call.layouts, call.scalars, sorted(call.evidence.target_shapes)))


def steady_plan(calls: list[CallRecord]) -> list[int]:
    """Which inputs to repeat, so that each is seen once its shapes are warm. Each pass begins at the first input."""
    shapes = [shape_of(call) for call in calls]
    seen: Counter[str] = Counter()
    plan: list[int] = []
    waiting, length = set(range(len(calls))), len(calls)
    while True:
        for index, shape in enumerate(shapes[:length]):
            if seen[shape] >= WARM_CALLS:
                waiting.discard(index)
            seen[shape] += 1
        if not waiting:
            return plan
        length = max(waiting) + 1
        plan += range(1, length + 1)


class _Observer:
    def __init__(
        self,
        side: Side,
        calls: list[Arguments],
        watch: Watch,
        source: Any,
        count_operators: bool,
        progress: Callable[[str], None],
        around_call: Callable[[int], AbstractContextManager[object]],
    ) -> None:
        self.side, self.calls, self.watch, self.progress = side, calls, watch, progress
        self.is_eager, self.count_operators, self.around_call = source is None, count_operators, around_call
        holders = [side.model] if source is None else [side.model, source]
        self.state = State(holders, side.subject.targets, training=side.declaration.gradients)
        self.attributes, self.held = Attributes(holders), HeldOutputs()
        self.recording = Recording(initial=self.state.initial)
        if count_operators:
            modules = modules_of(side.model).items()
            with suppress(PackageError):  # a model whose weights are all in its packages has no state dict
                self.recording.state_dict_keys = [prefix + key for prefix, each in modules for key in each.state_dict()]
        self.made: Counter[int] = Counter()
        self.position = 1, 0
        self.watcher: Watcher | None = None
        self.instead: StepsByCall = {}
        self.like: Recording | None = None
        self.keep_gradients = True
        self.spill = Spill()

    def make(self, numbers: Sequence[int]) -> None:
        fresh: list[Arguments] = []
        for number in numbers:
            repeat = self.made[number]
            self.position = number, repeat
            self.made[number] += 1
            self.progress(f"call {number} of {len(self.calls)}" + (f", repeat {repeat}" if repeat else ""))
            if number == 1:
                fresh = clone(self.calls[: max(numbers)])  # together, since calls may share an object such as a cache
            if number == 1 and repeat:
                self.state.undo_training()
                with blaming_the_model():
                    self.side.reset()
            twin = self.recording.calls[number - 1] if repeat else self.like and self.like.find(number, 0)
            with self.around_call(number):
                record = self._call(fresh[number - 1], CallRecord(number, repeat), twin.outputs if twin else Flat())
            if twin:
                _share_what_is_equal(record, twin)
            record.as_at_first = bool(repeat and twin and _did_the_same(record, twin))
            shared = {id(tensor) for tensor in twin.tensors()} if twin else set()
            self.spill.add(tensor for tensor in record.tensors() if id(tensor) not in shared)
            (self.recording.repeats if repeat else self.recording.calls).append(record)

    def settle(self, plan: Sequence[int]) -> None:
        """Go on while a pass still compiles, since what ships is what runs after that."""
        last_pass = range(1, plan[-1] + 1)
        for _ in range(max(MOST_SETTLING_CALLS // len(last_pass), WARM_CALLS)):
            records = self.recording.repeats[-len(last_pass) :]
            if not on_any_rank(any(each.evidence.graphs for each in records) and not records[-1].evidence.fallbacks):
                return
            self.make(last_pass)
        self.recording.settled = False

    def _call(self, call: Arguments, record: CallRecord, expected: Flat) -> CallRecord:
        side, device = self.side, self.side.subject.device
        arguments = name_arguments(call)
        given, before = arguments.tensors(), snapshot(arguments)
        differentiable = (*given.values(), *self.state.parameters().values())
        if side.declaration.gradients and not any(tensor.requires_grad for tensor in differentiable):
            for tensor in given.values():
                tensor.requires_grad_(tensor.is_floating_point())
        dense = {path: tensor for path, tensor in given.items() if has_storage(tensor)}
        _describe_arguments(record, dense, before, real=tensors_in(call).values())
        record.evidence = self.watch.begin_call()
        leaves = {path: tensor for path, tensor in given.items() if tensor.is_leaf}
        position = random_position(device)
        counting = self.count_operators and (record.number, record.repeat) == (1, 1)
        stepwise = side.subject.stepwise and side.subject.piped
        self.watch.steps = StepRecorder(self.instead.get(self.position)) if stepwise else None
        # A candidate's call may compile for minutes, so only eager calls wait for their turn at a GPU.
        with (
            turn(alone=False) if self.is_eager and device.type == "cuda" else nullcontext(),
            self.watch.counting_operators() if counting else nullcontext() as operators,
            captures_completed(device),
            blaming_the_model(),
            self.watcher(record, self.watch) if self.watcher else nullcontext(),
        ):
            synchronize(device)
            started = time.perf_counter()
            result = call_with_gradients(side, call, functools.partial(self._keep_gradients, record, leaves))
            synchronize(device)
            record.seconds += time.perf_counter() - started
        record.steps, self.watch.steps = (self.watch.steps.steps or None) if self.watch.steps else None, None
        self.recording.operators = operators or self.recording.operators
        if (after := random_position(device)) != position:
            record.random = hash_text(after.hex())
        with blaming_the_model():  # CUDA graphs may have overwritten a part of the result already
            record.outputs = _snapshot_unless_known(result, expected)
        outputs = tensors_in(result, "output")
        record.devices = {path: tensor.device.type for path, tensor in outputs.items()}
        weights = {Alias(f"weight {name}", is_weight=True): each for name, each in weights_of(side.model).items()}
        record.aliases = aliases(outputs, {Alias(path): tensor for path, tensor in dense.items()} | weights)
        left = name_arguments(call).items()
        record.written = snapshot(Flat({path: leaf for path, leaf in left if not same_bits(leaf, before.get(path))}))
        kept = self.watch.kept_state()
        self.recording.hides_state |= kept is None
        self.state.record_changes(record, kept)
        self.attributes.note_changes()
        if side.declaration.gradients:
            for tensor in (*leaves.values(), *self.state.parameters().values()):
                tensor.grad = None
        self.held.add(record, flatten(result).tensors())  # arrays too, which may be views of a tensor
        return record

    def _keep_gradients(self, record: CallRecord, leaves: dict[str, Tensor]) -> None:
        """At once, since a training step goes on to clip or clear them. The copying is not part of the call's time."""
        synchronize(self.side.subject.device)
        started, parameters = time.perf_counter(), self.state.parameters()
        for name, tensor in (leaves | parameters).items():
            if tensor.grad is not None and self.keep_gradients:
                record.gradients[gradient_path(name)] = host_copy(tensor.grad)
        record.trained |= {name for name, parameter in parameters.items() if parameter.grad is not None}
        record.seconds -= time.perf_counter() - started


def _snapshot_unless_known(result: Any, expected: Flat) -> Flat:
    """Comparing a large output where it lies is several times quicker than copying it to the host."""

    def kept(path: str, tensor: Tensor) -> Any:
        return expected[path] if has_storage(tensor) and same_bits(tensor, expected.get(path)) else host_copy(tensor)

    leaves = flatten(result, "output").items()
    return Flat({path: kept(path, leaf) if isinstance(leaf, Tensor) else leaf for path, leaf in leaves})


def _describe_arguments(record: CallRecord, dense: dict[str, Tensor], before: Flat, real: Iterable[Tensor]) -> None:
    """`real` are the tensors among the arguments. The others in `dense` stand for floats and lists of numbers."""
    tensors = {id(tensor) for tensor in real}
    record.layouts = {path: Layout(tuple(tensor.shape), tensor.stride()) for path, tensor in dense.items()}
    record.scalars = {path: _scalar(leaf) for path, leaf in before.items() if id(dense.get(path)) not in tensors}
    record.overlapping = overlapping_pairs(dense)
    floats = [tensor for tensor in before.tensors().values() if tensor.is_floating_point() and tensor.numel()]
    sizes = [float(tensor.float().nan_to_num(0, 0, 0).square().mean().sqrt()) for tensor in floats]
    record.input_rms = min(sizes, default=0.0)


def _scalar(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    return leaf.tolist() if leaf.numel() < 16 else None


def _share_what_is_equal(record: CallRecord, twin: CallRecord) -> None:
    """Most repeats give the same bits, and then cost neither memory nor a second comparison."""
    for ours, theirs in zip(record.parts, twin.parts, strict=True):
        ours.update(
            {path: theirs[path] for path, leaf in ours.items() if path in theirs and same_bits(leaf, theirs[path])}
        )
    if record.steps and _same_steps(record, twin):
        record.steps = twin.steps


def _same_steps(one: CallRecord, other: CallRecord) -> bool:
    ours, theirs = one.steps or (), other.steps or ()
    return len(ours) == len(theirs) and all(map(same_step, ours, theirs))


def _did_the_same(record: CallRecord, first: CallRecord) -> bool:
    updates = [Flat({name: each.after for name, each in call.updates.items()}) for call in (record, first)]
    return (
        _same_steps(record, first)
        and all(map(same_leaves, record.parts, first.parts))
        and same_leaves(*updates)
        and (record.aliases, record.devices) == (first.aliases, first.devices)
    )
