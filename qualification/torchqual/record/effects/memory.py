"""What a call's outputs share memory with, and whether they survive later calls."""

import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torchqual._util.tree import has_storage, overlap
from torchqual.record.bits import same_bits
from torchqual.record.recording import Alias, CallRecord

LEAST_CALLS, MOST_BYTES = 2, 2**25
"""Outputs are held for that many calls, and beyond them as far as they fit."""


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


@dataclass(eq=False)
class _Held:
    record: CallRecord
    path: str
    tensor: Tensor
    address: int = 0
    nbytes: int = 0


class HeldOutputs:
    """Keeps outputs alive, as a caller may, to see whether a later call spoils them.

    Of the older ones it lets go where nobody else has their memory, since then nobody can write to it.
    """

    def __init__(self) -> None:
        self.recent: deque[list[_Held]] = deque()
        self.recent_bytes = 0
        self.shared: list[_Held] = []
        self.by_address: dict[int, list[_Held]] = {}

    def add(self, record: CallRecord, outputs: dict[str, Tensor]) -> None:
        fresh = [_Held(record, path, tensor.detach()) for path, tensor in outputs.items()]
        addresses = [(each.tensor.data_ptr(), each) for each in fresh if has_storage(each.tensor)]
        # Equal inputs overwrite an output with equal values, which only its address gives away.
        for address, _ in addresses:
            for earlier in self.by_address.pop(address, ()):
                _mark(earlier)
        for address, each in addresses:
            each.address, each.nbytes = address, each.tensor.nbytes
            self.by_address.setdefault(address, []).append(each)
        self.recent.append(fresh)
        self.recent_bytes += sum(each.nbytes for each in fresh)
        while len(self.recent) > LEAST_CALLS and self.recent_bytes > MOST_BYTES:
            self._let_go(self.recent.popleft())

    def mark_changed(self) -> None:
        _mark_changed([*self.shared, *(each for call in self.recent for each in call)])

    def _let_go(self, call: list[_Held]) -> None:
        self.recent_bytes -= sum(each.nbytes for each in call)
        _mark_changed(call)
        intact = [each for each in call if each.path not in each.record.overwritten]
        # Memory that torch only borrows, as from NumPy, has an owner whom it cannot see.
        owned = [each for each in intact if each.address and each.tensor.untyped_storage().resizable()]
        views = [(weakref.ref(each.tensor.untyped_storage()), _geometry(each.tensor)) for each in owned]
        for each in owned:
            each.tensor = each.tensor.new_empty(0)
        gone = set()
        for each, (storage, geometry) in zip(owned, views, strict=True):
            if (alive := storage()) is None:
                gone.add(each)
                self.by_address.pop(each.address, None)
            else:
                each.tensor.set_(alive, *geometry)
        self.shared += [each for each in intact if each not in gone]


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _mark_changed(held: list[_Held]) -> None:
    for each in held:
        try:
            survived = same_bits(each.tensor, each.record.outputs[each.path])
        except RuntimeError:  # CUDA graphs make an overwritten output unreadable
            survived = False
        if not survived:
            _mark(each)


def _mark(held: _Held) -> None:
    if held.path not in held.record.overwritten:
        held.record.overwritten.append(held.path)
