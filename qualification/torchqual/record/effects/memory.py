"""What a call's outputs share memory with, and whether they survive later calls."""

from typing import NamedTuple

from torch import Tensor

from torchqual._util.tree import has_storage, overlap
from torchqual.record.bits import same_bits
from torchqual.record.recording import Alias, CallRecord


def aliases(outputs: dict[str, Tensor], others: dict[Alias, Tensor]) -> dict[str, list[Alias]]:
    by_storage: dict[int, list[tuple[Alias, Tensor]]] = {}
    for alias, tensor in others.items():
        if has_storage(tensor):
            by_storage.setdefault(tensor.untyped_storage().data_ptr(), []).append((alias, tensor))
    found: dict[str, list[Alias]] = {}
    starts: dict[int, str] = {}
    for path, tensor in outputs.items():
        if has_storage(tensor):
            neighbours = by_storage.get(tensor.untyped_storage().data_ptr(), ())
            found[path] = [alias for alias, other in neighbours if overlap(tensor, other)]
            # Outputs may be interleaved views of one buffer, so only a common start proves common elements.
            if (first := starts.setdefault(tensor.data_ptr(), path)) != path:
                found[path].append(Alias(first))
    return found


class _Held(NamedTuple):
    record: CallRecord
    path: str
    tensor: Tensor


class HeldOutputs:
    """Keeps every output alive, as a caller may, to see whether a later call spoils it."""

    def __init__(self) -> None:
        self.held: list[_Held] = []
        self.by_address: dict[int, list[_Held]] = {}

    def add(self, record: CallRecord, outputs: dict[str, Tensor]) -> None:
        fresh = [_Held(record, path, tensor.detach()) for path, tensor in outputs.items()]
        addresses = [(each.tensor.data_ptr(), each) for each in fresh if has_storage(each.tensor)]
        # Equal inputs overwrite an output with equal values, which only its address gives away.
        for address, _ in addresses:
            for earlier in self.by_address.pop(address, ()):
                _mark(earlier)
        for address, each in addresses:
            self.by_address.setdefault(address, []).append(each)
        self.held += fresh

    def mark_changed(self) -> None:
        for each in self.held:
            try:
                survived = same_bits(each.tensor, each.record.outputs[each.path])
            except RuntimeError:  # CUDA graphs make an overwritten output unreadable
                survived = False
            if not survived:
                _mark(each)


def _mark(held: _Held) -> None:
    if held.path not in held.record.overwritten:
        held.record.overwritten.append(held.path)
