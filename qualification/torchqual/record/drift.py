"""Whether repeated calls differ because of the model's state, or only as any two runs do, as with atomic additions."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from torchqual.record.bits import same_bits, sample_of
from torchqual.record.recording import CallRecord, Recording

ROOM = 3.0
Part = Callable[[CallRecord], Mapping[str, Any]]
PARTS: tuple[Part, ...] = (
    lambda call: call.outputs,
    lambda call: call.written,
    lambda call: call.state,
    lambda call: call.gradients,
    lambda call: {name: update.after - update.before for name, update in call.updates.items()},
)


def differs_only_by_chance(eager: Recording, second: Recording) -> bool:
    """`second` made the first calls on a model of its own, which has no state to differ by."""
    for part in PARTS:
        chance = max(_distance(part(one), part(other)) for one, other in zip(second.calls, eager.calls, strict=True))
        for call in eager.repeats:
            if not _distance(part(call), part(eager.calls[call.number - 1])) <= ROOM * chance < float("inf"):
                return False
    return True


def _distance(one: Mapping[str, Any], other: Mapping[str, Any]) -> float:
    """Relative, and over samples of all the tensors together."""
    if one.keys() != other.keys():
        return float("inf")
    apart = size = 0.0
    for path, ours in one.items():
        theirs = other[path]
        if (
            isinstance(ours, Tensor)
            and isinstance(theirs, Tensor)
            and ours.is_floating_point()
            and ours.shape == theirs.shape
        ):
            actual, expected = (sample_of(each).double().nan_to_num(0, 0, 0) for each in (ours, theirs))
            apart += float((actual - expected).square().sum())
            size += float(expected.square().sum())
        elif not same_bits(ours, theirs):
            return float("inf")
    return (apart / size) ** 0.5 if size else apart
