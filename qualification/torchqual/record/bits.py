"""Equality bit for bit, checksums, and samples of large tensors."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchqual._util.sampling import sample_step
from torchqual._util.spill import page_out
from torchqual._util.tree import Flat, plain_tensor

SAMPLE = 2**12
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_LANES = 4093  # a prime, so that the rows of a matrix do not line up with them


def same_bits(one: Any, other: Any) -> bool:
    """For two leaves of a Flat. NaN equals NaN."""
    if not (isinstance(one, Tensor) and isinstance(other, Tensor)):
        return type(one) is type(other) and one == other
    if one is other:
        return True
    if one.is_nested or other.is_nested or one.is_quantized or other.is_quantized:
        one, other = plain_tensor(one), plain_tensor(other)
    if one.shape != other.shape or one.dtype != other.dtype:
        return False
    same = torch.equal(*_words(_bytes(one), _bytes(other).to(one.device)))
    page_out(one, other)
    return same


def same_leaves(one: Flat, other: Flat) -> bool:
    return one.keys() == other.keys() and all(same_bits(leaf, other[path]) for path, leaf in one.items())


def sample_of(tensor: Tensor, count: int = SAMPLE) -> Tensor:
    """About `count` evenly spread elements, or all of a smaller tensor."""
    whole = plain_tensor(tensor).reshape(-1)
    return whole[:: sample_step(whole.numel(), count)]


def checksums(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """Made where the tensors lie, which on a GPU is far quicker than hashing. Wider than 64 bits, one gets none."""
    sums: dict[torch.device, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        if tensor.itemsize in _INTEGERS:
            total = _checksum(tensor)
            sums.setdefault(total.device, {})[name] = total
    # One wait for each device, not one for each tensor.
    return {
        name: total
        for named in sums.values()
        for name, total in zip(named, torch.stack(list(named.values())).tolist(), strict=True)
    }


def _checksum(tensor: Tensor) -> Tensor:
    """Each lane of elements has a factor of its own. In a plain sum, an optimiser's steps up and down would cancel."""
    bits = _bytes(tensor).view(_INTEGERS[tensor.itemsize])
    whole, rest = bits.split([len(bits) - len(bits) % _LANES, len(bits) % _LANES])
    lanes = whole.reshape(-1, _LANES).sum(0, dtype=_INTEGERS[max(bits.itemsize, 4)]).long()
    lanes[: len(rest)] += rest
    return (lanes * _factors(bits.device)).sum()


@functools.cache
def _factors(device: torch.device) -> Tensor:
    return (torch.randint(2**62, (_LANES,), generator=torch.Generator().manual_seed(0), device="cpu") | 1).to(device)


def _words(*sides: Tensor) -> list[Tensor]:
    """A CPU compares eight bytes as quickly as one."""
    fit = all(len(each) and len(each) % 8 == each.storage_offset() % 8 == each.data_ptr() % 8 == 0 for each in sides)
    return [each.view(torch.int64) if fit else each for each in sides]


def _bytes(tensor: Tensor) -> Tensor:
    flat = plain_tensor(tensor).resolve_conj().resolve_neg().reshape(-1)
    return (flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)
