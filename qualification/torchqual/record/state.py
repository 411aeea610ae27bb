"""Which of a model's buffers and parameters its calls change."""

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor

from torchqual._compat.dynamo import original_name
from torchqual._util.tree import Flat, has_storage, host_copy, plain_tensor
from torchqual.declare.target import buffers_of, parameters_of

SAMPLE = 2**14
SAMPLED = "a sample of "


def same_bits(one: Any, other: Any) -> bool:
    """For two leaves of a Flat. NaN equals NaN."""
    if not (isinstance(one, Tensor) and isinstance(other, Tensor)):
        return type(one) is type(other) and one == other
    if one.shape != other.shape or one.dtype != other.dtype:
        return False
    return torch.equal(_bytes(one), _bytes(other).to(one.device))


def same_leaves(one: Flat, other: Flat) -> bool:
    return one.keys() == other.keys() and all(same_bits(leaf, other[path]) for path, leaf in one.items())


def _bytes(tensor: Tensor) -> Tensor:
    flat = plain_tensor(tensor).resolve_conj().resolve_neg().reshape(-1)
    return flat.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def sample_of(tensor: Tensor, count: int = SAMPLE) -> Tensor:
    """About `count` evenly spread elements, or the whole of a smaller tensor."""
    whole = plain_tensor(tensor)
    # An odd step, so that it does not keep to the same few columns.
    return whole if whole.numel() <= count else whole.reshape(-1)[:: whole.numel() // count | 1]


class State:
    """Follows the first of `holders` that has each weight: the stand-in, else the model that it was built from.

    A checksum says whether a parameter changed, which costs no memory. In training they are followed call by call
    too: by a sample where a gradient answers for them, and otherwise whole.
    """

    def __init__(self, holders: list[Any], *, training: bool) -> None:
        self.holders, self.training = holders, training
        self.start = Flat({name: host_copy(tensor) for name, tensor in self._followed().items()})
        self.checksums = self._checksums()
        self.initial = Flat()
        """The starting values of whatever has changed."""

    def parameters(self) -> dict[str, Any]:
        return self._named(parameters_of)

    def changed(self, gradients: Container[str] = ()) -> Flat:
        changed = Flat()
        for name, value in self._followed().items():
            start = self.start.get(name)
            if f"gradient of {name}" in gradients and start is not None:
                name, value, start = SAMPLED + name, sample_of(value), sample_of(start).clone()
            if not same_bits(value, start):
                changed[name], self.initial[name] = host_copy(value), start
        return changed

    def changed_parameters(self) -> list[str]:
        return [name for name, checksum in self._checksums().items() if checksum != self.checksums.get(name, checksum)]

    def _followed(self) -> dict[str, Tensor]:
        buffers = {f"buffer {name}": tensor for name, tensor in self._named(buffers_of).items()}
        return buffers | ({f"parameter {name}": p for name, p in self.parameters().items()} if self.training else {})

    def _checksums(self) -> dict[str, str]:
        return {
            name: repr(tensor.detach().sum(dtype=torch.float32).item())
            for name, tensor in self.parameters().items()
            if has_storage(tensor) and tensor.is_floating_point() and tensor.itemsize > 1
        }

    def _named(self, weights_of: Any) -> dict[str, Any]:
        *outer, found = ({original_name(k): v for k, v in weights_of(h).items()} for h in self.holders)
        for weights in outer:
            # A wrapper module puts one prefix before every name.
            last = next(reversed(found), "")
            prefixes = [name.removesuffix(last) for name in weights if f".{name}".endswith(f".{last}")]
            prefix = min(prefixes, key=len, default="")
            found |= {name: weights[prefix + name] for name in found if prefix + name in weights}
        return found
