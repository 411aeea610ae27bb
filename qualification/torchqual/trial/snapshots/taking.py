"""What is kept of eager and golden."""

from pathlib import Path

import torch
from torch import Tensor

from torchqual._util.hashing import hash_text
from torchqual._util.tree import Flat, plain_tensor
from torchqual._util.tree.tensors import as_real
from torchqual.record.bits import sample_of
from torchqual.record.choices.steps import course_of, stacked
from torchqual.record.recording import CallRecord
from torchqual.record.reference import Reference
from torchqual.trial.choices.following import Lead
from torchqual.trial.snapshots.format import FORMAT, Arrays, Call, Choice, Description, Kept, write_snapshot
from torchqual.trial.trial import Trial

MOST_CALLS = 16
ELEMENTS, LEAST_SAMPLE, MOST_SAMPLE = 2**16, 64, 2**12
"""In all the samples of one side together, and in one of them."""
MOST_GRADIENTS = 32
MOST_CHOICES = 2**22
STRETCHES = 256
DIGITS = 12


def chooses(reference: Reference) -> bool:
    return reference.stepwise or any(site.in_doubt for site in reference.sites)


def leaves_of(call: CallRecord) -> Flat:
    """What a pipeline makes of its steps is left out where it is discrete: one flipped tie would change it."""
    outputs = call.outputs.tensors() if call.steps else call.outputs
    kept = {path: leaf for path, leaf in outputs.items() if not call.steps or leaf.is_floating_point()}
    gradients = sorted(call.gradients.tensors().items())
    return Flat(kept | stacked(call.steps or ()) | dict(gradients[:: len(gradients) // MOST_GRADIENTS + 1]))


def real(tensor: Tensor) -> Tensor:
    return as_real(plain_tensor(tensor))


def sample(tensor: Tensor, count: int) -> Tensor:
    """A small tensor keeps its shape, so that its channels are judged at their own scales."""
    whole = real(tensor)
    return whole if whole.numel() <= 2 * count else sample_of(whole, count // 2)


def means(tensor: Tensor) -> Tensor:
    stretches = real(tensor).reshape(-1).tensor_split(min(STRETCHES, tensor.numel()))
    return torch.stack([each.double().nan_to_num(0, 0, 0).mean() for each in stretches])


def digest(value: object) -> str:
    return hash_text(repr(value))[:DIGITS]


def take_snapshot(trial: Trial, path: Path) -> None:
    setup, calls = trial.setup, trial.started.calls[:MOST_CALLS]
    reference, route, arrays = setup.reference, setup.subject.route, Arrays()
    if chooses(reference):
        reference = setup.eager.following(calls, route, Lead([], keep_choices=True)).reference
    eager = reference.eager.calls[:MOST_CALLS]
    parts = [leaves_of(call) for call in eager]
    gradients = frozenset(
        name for part, call in zip(parts, eager, strict=True) for name in part.keys() & call.gradients
    )
    drawn = setup.eager.noise(calls, route, [], gradients) if reference.golden else []
    count = min(max(ELEMENTS // max(sum(len(part.tensors()) for part in parts), 1), LEAST_SAMPLE), MOST_SAMPLE)
    room, kept = MOST_CHOICES, []
    for call, part in zip(eager, parts, strict=True):
        recordings = [reference.golden, *(side for each in drawn for side in (each.eager, each.golden))]
        golden, *noise = (all_of(each.calls[call.number - 1]) if each else {} for each in recordings)
        tensors = {}
        for name, tensor in part.tensors().items():
            alike = [each.get(name) for each in (golden, *noise)]
            truth, *others = (
                each if isinstance(each, Tensor) and each.shape == tensor.shape else None for each in alike
            )
            if tensor.numel():
                tensors[name] = _kept(tensor, truth, others, count, arrays)
        choices = []
        for hint in reference.choices.get(call.number, ()):
            if hint.scores is not None and (room := room - hint.chosen.numel()) >= 0:
                choices.append(Choice(arrays.add(hint.chosen), arrays.add(hint.scores), hint.shape))
        values = {name: digest(leaf) for name, leaf in part.items() if not isinstance(leaf, Tensor)}
        kept.append(Call(tensors, values, digest(course_of(call.steps)), choices))
    identity = setup.exact.identity
    weights = {name: value[:DIGITS] for name, value in trial.started.weights.items()}
    device = setup.subject.device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    write_snapshot(path, Description(FORMAT, str(torch.__version__), name, identity.inputs, weights, kept), arrays)


def all_of(call: CallRecord) -> Flat:
    return Flat(call.results | call.gradients)


def _kept(eager: Tensor, golden: Tensor | None, others: list[Tensor | None], count: int, arrays: Arrays) -> Kept:
    def add(tensor: Tensor) -> int:
        return arrays.add(sample(tensor, count))

    is_float, is_sampled = real(eager).is_floating_point(), sample(eager, count).numel() < eager.numel()
    pairs = zip(others[::2], others[1::2], strict=True) if is_float else ()
    return Kept(
        tuple(eager.shape),
        str(eager.dtype),
        count,
        add(eager),
        add(golden) if is_float and golden is not None else None,
        arrays.add(means(golden if is_float and golden is not None else eager)) if is_sampled else None,
        [(add(one), add(other)) for one, other in pairs if one is not None and other is not None],
    )
