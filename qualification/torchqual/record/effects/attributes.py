"""The state that a model keeps in plain Python attributes, which an exported graph does not update."""

from collections import Counter, deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from torchqual._compat.dynamo import original_name
from torchqual._compat.tensors import version_of
from torchqual.declare.target import modules_of, unwrapped
from torchqual.record.recording import Attribute


class _Seen(NamedTuple):
    summary: object
    """What two sides must agree on."""
    detail: object = None
    """What shows a change, but may differ between sides."""


class Attributes:
    def __init__(self, holders: list[Any]) -> None:
        self.holders, self.torchs_own = holders, set(vars(nn.Module()))
        self.seen = [dict(self._read(holder)) for holder in holders]
        self.changes: list[Counter[str]] = [Counter() for _ in holders]

    def note_changes(self) -> None:
        for index, holder in enumerate(self.holders):
            now = dict(self._read(holder))
            self.changes[index].update(name for name, seen in now.items() if seen != self.seen[index].get(name))
            self.seen[index] = now

    def result(self) -> dict[str, Attribute]:
        """Each attribute as it is on the holder where it changed most often."""
        found: dict[str, Attribute] = {}
        for seen, changes in zip(self.seen, self.changes, strict=True):
            for name, (summary, _) in seen.items():
                if name not in found or changes[name] > found[name].changes:
                    found[name] = Attribute(summary, changes[name])
        return found

    def _read(self, model: Any) -> Iterator[tuple[str, _Seen]]:
        owners = {
            original_name(f"{prefix}{path}.".removeprefix(".").replace("..", ".")): module
            for prefix, root in modules_of(model).items()
            for path, module in root.named_modules()
        }
        for prefix, owner in ({"": unwrapped(model)} | owners).items():
            for name, value in getattr(owner, "__dict__", {}).items():
                if name not in self.torchs_own and (seen := _see(value)):
                    yield prefix + name, seen


def _see(value: Any) -> _Seen | None:
    if value is None or type(value) in (bool, int, str):
        return _Seen(value)
    if isinstance(value, float):
        return _Seen("a float", value.hex())
    if isinstance(value, Tensor):
        return _Seen("a tensor", (id(value), version_of(value)))
    if isinstance(value, list | tuple | dict | set | deque):
        return _Seen(f"{len(value)} items")
    return None
