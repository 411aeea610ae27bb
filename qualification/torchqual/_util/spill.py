"""Recorded tensors in mapped files, so that memory does not grow with the number of calls.

They stay ordinary tensors, which nobody may write to. Whoever has read a large one calls `page_out` on it.
"""

import ctypes
import io
import mmap
import pickle
import tempfile
import weakref
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage
from torch.utils.serialization import config as serialization

from torchqual._util.pages import advise
from torchqual._util.tree import has_storage

LEAST_BYTES = 2**20
ROOM_BYTES = 2**24
"""What one recording may keep in memory."""

_mapped: "weakref.WeakValueDictionary[int, UntypedStorage]" = weakref.WeakValueDictionary()
"""By address. Dropping the pages of any other memory would lose its contents."""


class Spill:
    """Takes the tensors of one recording."""

    def __init__(self) -> None:
        self.room = ROOM_BYTES

    def add(self, tensors: Iterable[Tensor]) -> None:
        large = {id(each): each for each in tensors if _is_large(each) and _mapping(each) is None}
        size = sum(each.nbytes for each in large.values())
        if size <= self.room:
            self.room -= size
            return
        with suppress(OSError, RuntimeError):  # a full disk costs only the memory
            _move_to_a_file(list(large.values()))


def page_out(*values: object) -> None:
    for value in values:
        if isinstance(value, Tensor) and _is_large(value):
            _drop_pages(_mapping(value))


def save(value: object, path: Path, pickle_module: ModuleType = pickle) -> None:
    """The file appears whole."""
    partial = path.with_suffix(".partial")
    try:
        with _PagingOut(io.FileIO(partial, "w")) as file, serialization.patch({"save.compute_crc32": False}):  # type: ignore[attr-defined]
            torch.save(value, file, pickle_module)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def load(path: Path) -> Any:
    return torch.load(path, weights_only=False, mmap=True, map_location=lambda storage, _: _noted(storage))


class _PagingOut(io.BufferedWriter):
    def write(self, data: Any) -> int:
        count = super().write(data)
        if count >= LEAST_BYTES:
            _drop_pages(_mapped.get(np.frombuffer(data, np.uint8).ctypes.data))
        return count


def _move_to_a_file(tensors: list[Tensor]) -> None:
    spans = []
    with tempfile.NamedTemporaryFile(prefix="torchqual-") as file:
        for tensor in tensors:
            storage, start = tensor.untyped_storage(), file.seek(-file.tell() % mmap.PAGESIZE, io.SEEK_CUR)
            file.write((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()))
            spans.append(slice(start, file.tell()))
        file.flush()
        whole = UntypedStorage.from_file(file.name, False, file.tell())
    for tensor, span in zip(tensors, spans, strict=True):
        with torch.inference_mode(tensor.is_inference()):
            tensor.set_(_noted(whole[span]), tensor.storage_offset(), tensor.shape, tensor.stride())


def _is_large(tensor: Tensor) -> bool:
    return has_storage(tensor) and tensor.is_cpu and tensor.nbytes >= LEAST_BYTES


def _mapping(tensor: Tensor) -> UntypedStorage | None:
    return _mapped.get(tensor.untyped_storage().data_ptr())


def _noted(storage: Any) -> Any:
    if storage.nbytes() >= LEAST_BYTES:
        _mapped[storage.data_ptr()] = storage
    return storage


def _drop_pages(storage: UntypedStorage | None) -> None:
    """The next read finds them in the file again."""
    if storage is not None:
        advise(storage.data_ptr(), storage.nbytes(), mmap.MADV_DONTNEED)
