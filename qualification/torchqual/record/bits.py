"""Equality bit for bit, and samples of large tensors."""

from typing import Any

import torch
from torch import Tensor

from torchqual._util.spill import page_out
from torchqual._util.tree import Flat, plain_tensor

SAMPLE = 2**12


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
    # An odd step, so that it does not keep to the same few columns.
    return whole[:: whole.numel() // count | 1]


def _words(*sides: Tensor) -> list[Tensor]:
    """A CPU compares eight bytes as quickly as one."""
    fit = all(len(each) and len(each) % 8 == each.storage_offset() % 8 == each.data_ptr() % 8 == 0 for each in sides)
    return [each.view(torch.int64) if fit else each for each in sides]


def _bytes(tensor: Tensor) -> Tensor:
    flat = plain_tensor(tensor).resolve_conj().resolve_neg().reshape(-1)
    return (flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)
