"""Content hashes of tensors, trees and files."""

import hashlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchqual.core.tree import flatten, plain_tensor


def hash_tensor(tensor: Tensor) -> str:
    """By dtype, shape and values; the memory layout does not count."""
    tensor = plain_tensor(tensor)
    if hasattr(tensor, "__tensor_flatten__"):  # a quantised weight wraps plain tensors
        return hash_tree({name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]})
    digest = hashlib.sha256(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    if tensor.numel() and not tensor.is_meta:
        digest.update(
            tensor.to("cpu", memory_format=torch.contiguous_format, copy=True).view(-1).view(torch.uint8).numpy().data
        )
    return digest.hexdigest()


def hash_tree(tree: Any) -> str:
    leaves = flatten(tree).items()
    return hash_text(repr([(path, hash_tensor(leaf) if isinstance(leaf, Tensor) else leaf) for path, leaf in leaves]))


def hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
