"""Which of a model's buffers and parameters its calls change."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchqual._compat.dynamo import original_name
from torchqual._util.tree import Flat, has_storage, host_copy
from torchqual.declare.target import buffers_of, parameters_of
from torchqual.record.bits import checksums, same_bits, sample_of
from torchqual.record.recording import CallRecord, Update


class State:
    """Follows the first of `holders` that has each weight: the stand-in, else the model that it was built from.

    A checksum says whether a call changed a parameter, which costs no memory. A trained one is then recorded by a
    sample, since its gradient answers for the rest, and any other is recorded whole.
    """

    def __init__(self, holders: list[Any], targets: Sequence[str], *, training: bool) -> None:
        self.holders, self.targets, self.training = holders, targets, training
        self.initial = Flat()
        """The starting values of whatever has changed."""
        self.start = Flat({name: host_copy(tensor) for name, tensor in self._weights(buffers_of, "buffer").items()})
        trainable = {name: each for name, each in self.parameters().items() if training and each.requires_grad}
        # A sharded parameter is put back from its own shard.
        self.untrained = {
            name: host_copy(each) if has_storage(each) else each.detach().clone() for name, each in trainable.items()
        }
        self.samples = {name: host_copy(sample_of(each)) for name, each in self.untrained.items()}
        self.checksums = self._checksums(self.parameters())
        self.trained: set[str] = set()
        self.moved: set[str] = set()

    def parameters(self, kept: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        return self._weights(parameters_of, "parameter", kept)

    def record_changes(self, record: CallRecord, kept: Mapping[str, Tensor] | None) -> None:
        """`kept` are the weights that a runtime holds itself."""
        for name, value in self._weights(buffers_of, "buffer", kept).items():
            if not same_bits(value, self.start.get(name)):
                record.state[name], self.initial[name] = host_copy(value), self.start.get(name)
        parameters, before = self.parameters(kept), self.checksums
        self.checksums = self._checksums(parameters)
        self.trained |= record.trained & self.samples.keys()
        for name, checksum in self.checksums.items():
            if checksum == before.get(name, checksum):
                continue
            self.moved.add(name)
            if name in self.trained:
                record.updates[name] = Update(self.samples[name], host_copy(sample_of(parameters[name])))
                self.samples[name] = record.updates[name].after
            else:
                record.state[name] = host_copy(parameters[name])

    def undo_training(self) -> None:
        """So that a further pass drifts no further from the other side than the first did."""
        parameters = self.parameters()
        with torch.no_grad():
            for name in sorted(self.moved & self.trained):  # every rank gathers its shards in one order
                parameters[name].copy_(self.untrained[name])
                self.samples[name] = host_copy(sample_of(parameters[name]))
                self.checksums |= self._checksums({name: parameters[name]})
        self.moved.clear()

    def _checksums(self, parameters: dict[str, Tensor]) -> dict[str, int]:
        return checksums(
            {name: each for name, each in parameters.items() if has_storage(each) or name in self.untrained}
        )

    def _weights(
        self, weights_of: Callable[[Any], dict[str, Tensor]], role: str, kept: Mapping[str, Tensor] | None = None
    ) -> dict[str, Tensor]:
        *outer, found = (
            {original_name(name): weight for name, weight in weights_of(holder).items()} for holder in self.holders
        )
        for weights in outer:
            # A wrapper module puts one prefix before every name.
            last = next(reversed(found), "")
            prefixes = [name.removesuffix(last) for name in weights if f".{name}".endswith(f".{last}")]
            prefix = min(prefixes, key=len, default="")
            # A stand-in that has let go of its weights holds empty ones.
            found |= {name: own for name in found if (own := weights.get(prefix + name)) is not None and own.numel()}
        for name, value in (kept or {}).items():
            if full := self._full_name(name, found):
                found[full] = value
        return {f"{role} {name}": weight for name, weight in found.items()}

    def _full_name(self, name: str, weights: dict[str, Tensor]) -> str | None:
        """A runtime names a weight from the module that it compiled, which is usually the target or its owner."""
        likely = [f"{owner}.{name}" for target in self.targets for owner in (target, target.rpartition(".")[0])]
        others = [full for full in weights if full.endswith(f".{name}")]
        return next((full for full in (*likely, name, *others) if full in weights), None)
