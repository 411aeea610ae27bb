"""The values and the memory of any kind of tensor."""

import mmap
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchqual._util.pages import advise

HUGE_PAGE = 2**21
LARGEST_DENSE = 2**28
"""A sparse tensor with more elements than this stands for its stored values alone."""


def host_copy(tensor: Tensor) -> Tensor:
    tensor = plain_tensor(tensor)
    if tensor.nbytes < 2 * HUGE_PAGE:
        return tensor.to("cpu", copy=True)
    # Filling new memory takes several times as long in small pages, one fault each.
    copy = torch.empty_like(tensor, device="cpu")
    advise(copy.data_ptr(), copy.nbytes, mmap.MADV_HUGEPAGE)
    return copy.copy_(tensor)


def plain_tensor(tensor: Tensor) -> Tensor:
    """The dense, whole, detached values of a tensor that may be sharded, sparse, nested, quantised or a subclass.

    Where one tensor cannot say it all, `other_facts` has the rest.
    """
    if has_storage(tensor):
        return tensor.detach()
    tensor = gathered(tensor)
    if tensor.is_nested:
        return _padded(tensor.detach().unbind())
    if inner := inner_tensors(tensor):
        return plain_tensor(next(iter(inner.values())))
    if tensor.is_quantized:
        return tensor.int_repr()
    if _too_large_to_fill(tensor):
        return _coordinates(tensor).values()
    if tensor.layout != torch.strided:
        return tensor.detach().to_dense()
    return tensor.detach().as_subclass(Tensor)


def as_real(tensor: Tensor) -> Tensor:
    """A complex tensor's two parts on a last axis. Any other as it is."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def other_facts(tensor: Tensor) -> dict[str, object]:
    """What a tensor holds beside its `plain_tensor`, by name."""
    if is_distributed(tensor):
        return {}
    if tensor.is_nested:
        return {"shapes": [tuple(piece.shape) for piece in tensor.unbind()]}
    if tensor.is_quantized and tensor.qscheme() == torch.per_tensor_affine:
        return {"q_scale": tensor.q_scale(), "q_zero_point": tensor.q_zero_point()}
    if tensor.is_quantized:
        return {
            "q_scale": tensor.q_per_channel_scales(),
            "q_zero_point": tensor.q_per_channel_zero_points(),
            "q_axis": tensor.q_per_channel_axis(),
        }
    if _too_large_to_fill(tensor):
        return {"shape": tuple(tensor.shape), "indices": _coordinates(tensor).indices()}
    # torch keeps its own notes on a tensor under private names.
    facts = {name: value for name, value in vars(tensor).items() if not name.startswith("_")}
    if inner := inner_tensors(tensor):
        facts |= inner | {"shape": tuple(tensor.shape), "dtype": tensor.dtype}
        del facts[next(iter(inner))]
    return facts


def tensor_kind(tensor: Tensor) -> str | None:
    """None for an ordinary tensor, and for one that only waits to become one."""
    if is_distributed(tensor):
        return None
    if tensor.is_nested:
        return "nested tensor"
    if type(tensor) is not Tensor and not isinstance(tensor, torch.nn.Parameter):
        return type(tensor).__name__
    if tensor.is_quantized:
        return f"{tensor.dtype} tensor"
    return None if tensor.layout == torch.strided else f"{tensor.layout} tensor"


def has_values(tensor: Tensor) -> bool:
    """False for a meta tensor, and for a wrapper that does not show what it wraps."""
    if has_storage(tensor) or is_distributed(tensor):
        return True
    if _is_wrapper(tensor):
        inner = inner_tensors(tensor)
        return bool(inner) and all(map(has_values, inner.values()))
    return not tensor.is_meta


def gathered(tensor: Any) -> Tensor:
    """The whole of a sharded tensor, or the result of a collective. Any other tensor as it is."""
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.detach().full_tensor()
    return tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor


def inner_tensors(tensor: Tensor) -> dict[str, Tensor]:
    """The tensors that a wrapper subclass, such as a quantised weight, keeps its values in."""
    if hasattr(tensor, "__tensor_flatten__"):
        return {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
    if _is_wrapper(tensor):
        return {name: value for name, value in vars(tensor).items() if isinstance(value, Tensor)}
    return {}


def has_storage(tensor: Tensor) -> bool:
    """Whether it is an ordinary tensor, whose elements lie in memory as its strides say."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return False
    return not (tensor.is_nested or tensor.is_quantized or tensor.is_meta) and tensor.numel() > 0


def overlap(one: Tensor, other: Tensor) -> bool:
    """Whether the stretches of memory that two tensors span have a byte in common."""
    if not (has_storage(one) and has_storage(other)) or one.device != other.device:
        return False
    return one.data_ptr() < _end(other) and other.data_ptr() < _end(one)


def overlapping_pairs(tensors: Mapping[str, Tensor]) -> list[tuple[str, str]]:
    """By one sweep over their addresses, since a call may have thousands."""
    spans = [
        (str(each.device), each.data_ptr(), _end(each), name) for name, each in tensors.items() if has_storage(each)
    ]
    pairs: list[tuple[str, str]] = []
    still_open: list[tuple[str, int, str]] = []
    for device, start, end, name in sorted(spans):
        still_open = [each for each in still_open if each[0] == device and each[1] > start]
        pairs += [(min(name, other), max(name, other)) for _, _, other in still_open]
        still_open.append((device, end, name))
    return sorted(pairs)


def _end(tensor: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.itemsize


def is_distributed(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor") or hasattr(tensor, "trigger_wait")


def _is_wrapper(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def _too_large_to_fill(tensor: Tensor) -> bool:
    return tensor.layout != torch.strided and not tensor.is_mkldnn and tensor.numel() > LARGEST_DENSE


def _coordinates(sparse: Tensor) -> Tensor:
    return sparse.detach().to_sparse_coo().coalesce()


def _padded(pieces: tuple[Tensor, ...]) -> Tensor:
    """torch's own padding of a jagged tensor has a length that depends on what the tensor has cached."""
    if not pieces:
        return torch.empty(0)
    longest = [max(sizes) for sizes in zip(*(piece.shape for piece in pieces), strict=True)]
    padded = pieces[0].new_zeros(len(pieces), *longest)
    for row, piece in zip(padded, pieces, strict=True):
        row[tuple(map(slice, piece.shape))] = piece
    return padded
