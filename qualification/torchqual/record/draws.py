"""A random model's results under many seeds, for comparing distributions where values cannot be compared."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchqual._util.devices import seed_everything
from torchqual._util.tree import clone, flatten, host_copy, plain_tensor
from torchqual._util.tree.tensors import as_real
from torchqual.declare.subject import Side
from torchqual.declare.target import Arguments
from torchqual.record.calling import call_with_gradients, name_arguments
from torchqual.record.effects.state import State
from torchqual.record.observe import blaming_the_model
from torchqual.record.recording import CallRecord, gradient_path

SEEDS, MOST_INPUTS = 48, 3
OUTPUT_SAMPLE, GRADIENT_SAMPLE = 2**14, 2**8


class Place(NamedTuple):
    call: int
    path: str
    is_gradient: bool = False


class Drawn(NamedTuple):
    samples: Tensor | None
    """With the seeds on a first axis. None where the tensor's shape depends on the seed."""
    varies: bool
    """Anywhere, also outside the samples, as the few filled rows of an embedding's gradient do."""


class _Sample(NamedTuple):
    shape: torch.Size
    values: Tensor
    checksum: tuple[int, int]


Draws = dict[Place, Drawn]


def record_draws(side: Side, calls: list[Arguments], first_seed: int) -> Draws:
    state = State([side.model], side.subject.targets, training=side.declaration.gradients)
    samples: dict[Place, list[_Sample]] = {}
    for seed in range(first_seed, first_seed + SEEDS):
        with blaming_the_model():
            side.reset()
        seed_everything(seed)
        for number, call in enumerate(clone(calls[:MOST_INPUTS]), 1):
            for place, sample in _draw(side, call, number, state).items():
                samples.setdefault(place, []).append(sample)
        state.undo_training()
    return {place: _together(drawn) for place, drawn in samples.items()}


def _together(drawn: list[_Sample]) -> Drawn:
    if len(drawn) < SEEDS or len({each.shape for each in drawn}) > 1:
        return Drawn(None, varies=True)
    return Drawn(torch.stack([each.values for each in drawn]), len({each.checksum for each in drawn}) > 1)


def _draw(side: Side, call: Arguments, number: int, state: State) -> dict[Place, _Sample]:
    drawn, record = {}, CallRecord()
    leaves = {path: each for path, each in name_arguments(call).tensors().items() if each.is_leaf} | state.parameters()

    def keep_gradients() -> None:
        for name, tensor in leaves.items():
            if tensor.grad is not None:
                drawn[Place(number, gradient_path(name), is_gradient=True)] = _grid(tensor.grad, GRADIENT_SAMPLE)
                record.trained.add(name)

    with blaming_the_model():
        for path, leaf in flatten(call_with_gradients(side, call, keep_gradients)).items():
            if isinstance(leaf, Tensor | int):
                drawn[Place(number, path)] = _grid(torch.as_tensor(leaf), OUTPUT_SAMPLE)
    if side.declaration.gradients:
        state.record_changes(record, None)
        for tensor in leaves.values():
            tensor.grad = None
    return drawn


def _grid(tensor: Tensor, most: int) -> _Sample:
    """Evenly spaced elements along each axis, so that noise which an axis shares still shows."""
    whole = as_real(plain_tensor(tensor))
    steps = [1] * whole.ndim
    while math.prod(lengths := [-(-size // step) for size, step in zip(whole.shape, steps, strict=True)]) > most:
        steps[lengths.index(max(lengths))] += steps[lengths.index(max(lengths))] + 1  # odd, to meet every channel
    bits = whole.float().reshape(-1).view(torch.int32)
    # The second sum tells two orders of the same values apart.
    checksum = int(bits.sum(dtype=torch.int32)), int(bits.cumsum(0, dtype=torch.int32).sum(dtype=torch.int32))
    return _Sample(whole.shape, host_copy(whole[tuple(slice(None, None, step) for step in steps)].float()), checksum)
