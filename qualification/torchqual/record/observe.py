"""Run one side's calls, and record everything that the checks compare. Records live on the host."""

import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from torchqual._util.devices import random_position, seed_everything, synchronize
from torchqual._util.errors import first_line
from torchqual._util.hashing import hash_text
from torchqual._util.tree import Flat, clone, drained, flatten, has_storage, host_copy, overlap, snapshot, tensors_in
from torchqual._util.turns import turn
from torchqual.declare.declaration import Arguments, Side
from torchqual.declare.target import Call, intercept, weights_of
from torchqual.record.evidence import Evidence, Watch
from torchqual.record.state import State, same_bits


@dataclass
class CallRecord:
    outputs: Flat = field(default_factory=Flat)
    devices: dict[str, str] = field(default_factory=dict)
    written: Flat = field(default_factory=Flat)
    """The arguments that the call changed, as it left them."""
    state: Flat = field(default_factory=Flat)
    """The buffers and trained parameters that differ from the start."""
    gradients: Flat = field(default_factory=Flat)
    aliases: dict[str, list[str]] = field(default_factory=dict)
    """For each output, what it shares memory with."""
    overwritten: list[str] = field(default_factory=list)
    """Outputs that a later call changed, or whose memory it returned again."""
    layouts: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = field(default_factory=dict)
    scalars: dict[str, Any] = field(default_factory=dict)
    overlapping: list[tuple[str, str]] = field(default_factory=list)
    input_rms: float = 0.0
    random: str | None = None
    """Where the call left torch's random streams, if it drew from them."""
    evidence: Evidence = field(default_factory=Evidence)
    seconds: float = 0.0


@dataclass
class Recording:
    calls: list[CallRecord] = field(default_factory=list)
    error: str | None = None
    """What the call after the last recorded one raised."""
    initial: Flat = field(default_factory=Flat)
    changed_parameters: list[str] = field(default_factory=list)
    repeat: Flat | None = None
    """The first call's outputs again, after the others and a reset."""
    eager_operators: Counter[str] = field(default_factory=Counter)


def observe(
    side: Side,
    calls: list[Arguments],
    *,
    watch: Watch | None = None,
    source: Any = None,
    repeat: bool = False,
    tolerant: bool = False,
    progress: Callable[[str], None] = lambda stage: None,
) -> Recording:
    """`source` is the model that a stand-in was built from. With `tolerant`, an exception is recorded, not raised."""
    training, watch = side.declaration.gradients, watch or Watch()
    state = State([side.model] if source is None else [side.model, source], training=training)
    again = clone(calls[0]) if repeat else None
    recording = Recording(initial=state.initial)
    live: list[dict[str, Tensor]] = []
    seed_everything()
    for args, kwargs in calls:
        progress(f"call {len(live) + 1} of {len(calls)}")
        try:
            record, result = _observe_call(side, args, kwargs, state, watch, eager=source is None)
        except Exception as error:
            if not tolerant:
                raise
            traceback.print_exc()
            recording.error = first_line(error)
            break
        recording.calls.append(record)
        live.append(flatten(result).tensors())  # arrays too, which may be views of a tensor
    recording.changed_parameters = state.changed_parameters()
    for record, outputs in zip(recording.calls, live, strict=True):
        record.overwritten = [path for path, tensor in outputs.items() if not _survived(tensor, record.outputs[path])]
    if again and not recording.error:
        _repeat(side, again, watch, recording, live)
    return recording


def call_with_gradients(
    side: Side, args: tuple[Any, ...], kwargs: dict[str, Any], after_backward: Callable[[], None] = lambda: None
) -> Any:
    """One call. In training, unless the pipeline has a backward pass of its own, one under a seeded cotangent."""
    if not side.declaration.gradients:
        with torch.no_grad():
            return drained(side.call(args, kwargs))
    passes = 0

    def own_backward(backward: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        nonlocal passes
        backward(*args, **kwargs)
        passes += 1
        after_backward()

    with torch.enable_grad(), intercept(torch.autograd, "backward", own_backward):
        result = drained(side.call(args, kwargs))
    if not passes:
        outputs = [tensor for tensor in tensors_in(result).values() if tensor.requires_grad]
        generator = torch.Generator(side.subject.device).manual_seed(1)
        # Rounded to bfloat16, so that every precision gets the very same numbers.
        drawn = [torch.randn(out.shape, generator=generator, device=generator.device).bfloat16() for out in outputs]
        if outputs:
            torch.autograd.backward(outputs, [cotangent.to(out) for cotangent, out in zip(drawn, outputs, strict=True)])
        after_backward()
    return result


def name_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Flat:
    named = {f"argument {key}": value for key, value in (*enumerate(args), *kwargs.items())}
    return Flat({path: leaf for name, value in named.items() for path, leaf in flatten(value, name).items()})


def _observe_call(
    side: Side, args: tuple[Any, ...], kwargs: dict[str, Any], state: State, watch: Watch, *, eager: bool
) -> tuple[CallRecord, Any]:
    device, training = side.subject.device, side.declaration.gradients
    arguments = name_arguments(args, kwargs)
    given, before = arguments.tensors(), snapshot(arguments)
    if training and not any(tensor.requires_grad for tensor in (*given.values(), *state.parameters().values())):
        for tensor in given.values():
            tensor.requires_grad_(tensor.is_floating_point())
    dense = {path: tensor for path, tensor in given.items() if has_storage(tensor)}
    floats = [tensor for tensor in before.tensors().values() if tensor.is_floating_point() and tensor.numel()]
    record = CallRecord(
        layouts={path: (tuple(tensor.shape), tensor.stride()) for path, tensor in dense.items()},
        scalars={
            path: _scalar(leaf) for path, leaf in before.items() if path not in dense or f"type({path})" in before
        },
        overlapping=[(one, other) for one, other in combinations(dense, 2) if overlap(dense[one], dense[other])],
        input_rms=min(
            (float(tensor.float().nan_to_num(0, 0, 0).square().mean().sqrt()) for tensor in floats), default=0.0
        ),
        evidence=watch.begin_call(),
    )

    def differentiated() -> dict[str, Tensor]:
        leaves = {path: tensor for path, tensor in given.items() if tensor.is_leaf}
        return leaves | {f"parameter {name}": parameter for name, parameter in state.parameters().items()}

    def keep_gradients() -> None:
        """At once, since a training step goes on to clip or clear them. The copying is not part of the call's time."""
        synchronize(device)
        started = time.perf_counter()
        for path, tensor in differentiated().items():
            if tensor.grad is not None:
                record.gradients[f"gradient of {path}"] = host_copy(tensor.grad)
        record.seconds -= time.perf_counter() - started

    position = random_position(device)
    # A candidate's call may compile for minutes, so only eager calls wait for their turn at a GPU.
    with turn(alone=False) if eager and device.type == "cuda" else nullcontext():
        synchronize(device)
        started = time.perf_counter()
        result = call_with_gradients(side, args, kwargs, keep_gradients)
        synchronize(device)
        record.seconds += time.perf_counter() - started
    if (after := random_position(device)) != position:
        record.random = hash_text(after.hex())
    outputs = tensors_in(result, "output")
    record.outputs = snapshot(result)
    record.devices = {path: tensor.device.type for path, tensor in outputs.items()}
    record.aliases = _aliases(outputs, dense | {f"weight {name}": w for name, w in weights_of(side.model).items()})
    left = name_arguments(args, kwargs)
    record.written = snapshot(
        Flat({path: leaf for path, leaf in left.items() if not same_bits(leaf, before.get(path))})
    )
    record.state = state.changed(record.gradients)
    for tensor in differentiated().values() if training else ():
        tensor.grad = None
    return record, result


def _scalar(leaf: Any) -> Any:
    return (leaf.tolist() if leaf.numel() < 16 else None) if isinstance(leaf, Tensor) else leaf


def _aliases(outputs: dict[str, Tensor], others: dict[str, Tensor]) -> dict[str, list[str]]:
    by_storage: dict[int, list[tuple[str, Tensor]]] = {}
    for name, tensor in others.items():
        if has_storage(tensor):
            by_storage.setdefault(tensor.untyped_storage().data_ptr(), []).append((name, tensor))
    aliases: dict[str, list[str]] = {}
    starts: dict[int, str] = {}
    for path, tensor in outputs.items():
        if has_storage(tensor):
            shared = [
                name
                for name, other in by_storage.get(tensor.untyped_storage().data_ptr(), ())
                if overlap(tensor, other)
            ]
            # Outputs may be interleaved views of one buffer, so only a common start proves common elements.
            first = starts.setdefault(tensor.data_ptr(), path)
            aliases[path] = shared + ([] if first == path else [first])
    return aliases


def _survived(tensor: Tensor, recorded: Tensor) -> bool:
    try:
        return same_bits(tensor, recorded)
    except RuntimeError:  # CUDA graphs make an overwritten output unreadable
        return False


def _repeat(side: Side, call: Arguments, watch: Watch, recording: Recording, live: list[dict[str, Tensor]]) -> None:
    """One more call: it shows what runs eagerly, whether the model has state, and whether outputs are reused."""
    watch.begin_call()
    side.reset()
    try:
        with watch.eager_operators(recording.eager_operators):
            result = call_with_gradients(side, *call)
    except Exception:  # a model that has no `reset` need not take a further call
        traceback.print_exc()
        return
    recording.repeat = snapshot(result)
    for tensor in weights_of(side.model).values():
        tensor.grad = None
    # Equal inputs overwrite an output with equal values, which only its address gives away.
    returned = {tensor.data_ptr() for tensor in flatten(result).tensors().values() if has_storage(tensor)}
    for record, outputs in zip(recording.calls, live, strict=True):
        for path, tensor in outputs.items():
            reused = True
            with suppress(RuntimeError):
                reused = has_storage(tensor) and tensor.data_ptr() in returned
            if reused and path not in record.overwritten:
                record.overwritten.append(path)
