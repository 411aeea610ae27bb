"""Content hashes of tensors, trees and files."""

import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchqual._util.devices import synchronize
from torchqual._util.limits import usable_cores
from torchqual._util.spill import page_out
from torchqual._util.tree import flatten, has_storage, plain_tensor
from torchqual._util.tree.tensors import gathered, inner_tensors

MOST_THREADS, PIECE_BYTES = 12, 2**23


def hash_tensor(tensor: Tensor) -> str:
    """By dtype, shape and values; the memory layout does not count."""
    tensor = gathered(tensor)
    if inner := inner_tensors(tensor):
        return hash_tree(inner)
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    tensor = plain_tensor(tensor).resolve_conj().resolve_neg()
    digest = hashlib.sha256(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    if tensor.numel() and not tensor.is_meta:
        rows = torch.atleast_1d(tensor)
        for piece in rows.split(max(1, PIECE_BYTES * len(rows) // rows.nbytes)):
            # A GPU fills pageable memory for one thread at a time. torch never frees pinned memory, so it stays small.
            pinned = piece.is_cuda and piece.nbytes <= PIECE_BYTES
            on_host = torch.empty(piece.shape, dtype=piece.dtype, device="cpu", pin_memory=pinned).copy_(piece)
            digest.update(on_host.view(-1).view(torch.uint8).numpy().data)
        page_out(tensor)
    return digest.hexdigest()


def hash_tensors(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """A few at a time, since hashing lets go of the interpreter's lock."""
    dense = {name: tensor for name, tensor in tensors.items() if has_storage(tensor)}
    for device in {tensor.device for tensor in dense.values()}:
        synchronize(device)  # the threads do not share this one's stream
    with ThreadPoolExecutor(min(MOST_THREADS, usable_cores())) as pool:
        hashes = dict(zip(dense, pool.map(hash_tensor, dense.values()), strict=True))
    return {name: hashes.get(name) or hash_tensor(tensor) for name, tensor in tensors.items()}


def hash_tree(tree: Any) -> str:
    leaves = flatten(tree, tensor_facts=False)  # hash_tensor reads a tensor in its own way, which stored keys rest on
    return hash_text(repr(list((leaves | hash_tensors(leaves.tensors())).items())))


def hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
